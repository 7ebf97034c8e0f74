"""One notebook in one page, in each front end."""

import os
import time
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect

_CURRENT = "window.jupyterapp.shell.currentWidget"


class _Opened:
    def __init__(self, lab, page, cells, kernel):
        self.page, self.path = page, lab.write_notebook(cells, kernel)
        self.folder = self.path.parent
        self._open(lab.url, f"{self.folder.name}/{self.path.name}?token={lab.token}")

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def dashboard(self, index):
        return self.cell(index).locator(".rl-live")

    def touch(self, name):
        (self.folder / name).touch()

    def wait_until(self, condition):
        """For what happens on disk, of which no event tells."""
        deadline = time.monotonic() + 30
        while not (found := condition()):
            assert time.monotonic() < deadline, "it never happened"
            self.page.wait_for_timeout(50)
        return found

    def wait_for_file(self, name):
        self.wait_until((self.folder / name).exists)


class Notebook(_Opened):
    """In JupyterLab."""

    module = "jupyterlab"

    def _open(self, server, address):
        self.page.goto(f"{server}/lab/workspaces/{self.folder.name}/tree/{address}")
        self._wait_for_kernel()
        self.command("application:toggle-left-area")

    def _wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(
            f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'", timeout=60_000
        )

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])

    def use_theme(self, scheme):
        self.command("apputils:change-theme", theme=f"JupyterLab {scheme.title()}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {scheme.title()}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def start(self, index):
        """Runs a cell without waiting for it."""
        self.page.evaluate(
            f"""index => {{
                {_CURRENT}.content.deselectAll();
                {_CURRENT}.content.activeCellIndex = index;
                window.running = window.jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            index,
        )

    def finish(self):
        self.page.evaluate("window.running")

    def run(self, index):
        self.start(index)
        self.finish()
        errors = [output for output in self.outputs(index) if output["output_type"] == "error"]
        assert not errors, "\n".join(errors[0]["traceback"])
        return self.printed(index)

    def outputs(self, index):
        return self.page.evaluate(f"index => {_CURRENT}.content.model.cells.get(index).outputs.toJSON()", index)

    def printed(self, index):
        return "".join(output.get("text", "") for output in self.outputs(index)).strip()

    @property
    def is_busy(self):
        return self.page.evaluate(
            f"[...{_CURRENT}.content.model.cells].some(cell => cell.executionState === 'running')"
        )

    def save(self):
        self.page.evaluate(f"{_CURRENT}.context.save()")

    def reload(self):
        self.save()
        self.page.reload()


class Notebook7(Notebook):
    module = "notebook"

    def _open(self, server, address):
        self.page.goto(f"{server}/notebooks/{address}")
        self._wait_for_kernel()


class Voila(_Opened):
    """It runs every cell before it shows any. The page's colour scheme picks its theme."""

    module = "voila"

    def _open(self, server, address):
        self.hosts = set()  # that the page has asked for anything
        self.page.on("request", lambda request: self.hosts.add(urlsplit(request.url.removeprefix("blob:")).hostname))
        is_dark = self.page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches")
        self.page.goto(f"{server}/voila/render/{address}&theme={'dark' if is_dark else 'light'}", timeout=90_000)


def button(scope, name):
    return scope.get_by_role("button", name=name)


def plot(scope, name):
    return scope.locator(f'[data-figure^="{name}"] .js-plotly-plot:visible').first


def trace(scope, figure, name, axis="y"):
    return plot(scope, figure).evaluate(
        "(plot, [name, axis]) => plot.data.find(t => t.name === name)?.[axis] ?? []", [name, axis]
    )


def wait_for_points(scope, figure, name, count):
    condition = "([plot, name, count]) => plot.data.find(t => t.name === name)?.y.length === count"
    scope.page.wait_for_function(condition, arg=[plot(scope, figure).element_handle(), name, count])


def click_at(scope, figure, x, y):
    """A real click at a position in the figure's own units."""
    target = plot(scope, figure)
    target.scroll_into_view_if_needed()
    left, top = target.evaluate(
        """(plot, [x, y]) => {
            const { xaxis, yaxis } = plot._fullLayout, box = plot.getBoundingClientRect();
            return [box.left + xaxis._offset + xaxis.l2p(x), box.top + yaxis._offset + yaxis.l2p(y)];
        }""",
        [x, y],
    )
    scope.page.mouse.move(left, top)  # in one step, because plotly clicks on whatever it last hovered over
    target.locator(".hovertext").first.wait_for()
    scope.page.mouse.click(left, top)


def screenshot(target, name):
    """Saves a picture to look at, if RLEVAL_SCREENSHOTS names a folder."""
    if folder := os.environ.get("RLEVAL_SCREENSHOTS"):
        target.screenshot(path=Path(folder) / f"{name}.png")
