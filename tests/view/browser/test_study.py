"""A study's report, opened from disk with no network, and its live view in JupyterLab."""

from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from rleval_nb import Study
from rleval_nb.view import report
from tests.study.sweeps import add_results, curves_frame, diverged_sweep, run_with
from tests.synthetic import write_sb3_log
from tests.view.browser.dashboards import GOOD, TRUST, answer, violations
from tests.view.browser.notebook import button, click_at, plot, screenshot, trace

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).* \[[a-z-]+\]$:UserWarning")

FIGURES = ("aggregates", "curves", "improvement", "profiles")
LEGEND_FITS = """plot => {
    const [legend, area] = ['.legend', '.nsewdrag'].map(name => plot.querySelector(name).getBoundingClientRect());
    const box = plot.getBoundingClientRect(), isInside = legend.top >= box.top - 1 && legend.right <= box.right + 1;
    return isInside && legend.bottom <= area.top + 1 && area.height > 180;
}"""


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.path().read_bytes().decode()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_report_draws_what_python_does_and_downloads_it(open_report, tmp_path, scheme):
    study = Study(curves_frame(["PPO", "SAC <b>$x$", "TD3"], ["CartPole-v1", "Pendulum-v1", "Reacher-v5"], 5))
    page = open_report(study.to_html(tmp_path / "report.html"), color_scheme=scheme)
    for name in FIGURES:
        drawn = plot(page, name).evaluate("plot => plot.data.map(each => [each.x, each.y])")
        assert drawn == [[list(each.x), list(each.y)] for each in study.figure(name).data]
        expect(page.locator(f'[data-plot="{name}"] .rl-caption')).to_contain_text("step 110,000, with 5 runs")
    screenshot(page.locator("body"), f"study-report-{scheme}")
    for name, kind in (("Markdown", "markdown"), ("CSV", "csv"), ("LaTeX", "latex")):
        assert downloaded(page, name) == study.table(kind)
    page.get_by_label("Which curves to show").select_option("Mean on Pendulum-v1")
    wanted = next(each.y for each in study.figure("curves", "mean", task="Pendulum-v1").data if each.name == "PPO")
    assert trace(page, "curves", "PPO") == list(wanted)
    for name in FIGURES:
        picture = downloaded(page, f"Download the {name} as SVG")
        text = " ".join(ElementTree.fromstring(picture).itertext())
        assert "SAC <b>$x$" in text and "step 110,000" in text
        (tmp_path / f"{name}.svg").write_text(picture)
        (viewer := page.context.new_page()).goto((tmp_path / f"{name}.svg").as_uri())
        screenshot(viewer.locator("svg").first, f"study-svg-{name}")


@pytest.mark.parametrize(("width", "scheme"), [(700, "dark"), (1280, "light")])
def test_twelve_groups_and_fifty_tasks_stay_readable(open_report, tmp_path, width, scheme):
    groups = [f"ppo lr={lr} clip={clip} gae=0.95" for lr in (1e-3, 3e-4, 1e-4, 3e-5) for clip in (0.1, 0.2, 0.3)]
    study = Study(curves_frame(groups, [f"ALE/Game{number}-v5" for number in range(50)], 3, steps=6))
    viewport = {"width": width, "height": 1000}
    page = open_report(study.to_html(tmp_path / "report.html"), viewport=viewport, color_scheme=scheme)
    expect(page.locator(".rl-scores tbody tr")).to_have_count(51)
    expect(page.locator("body")).to_contain_text("66 comparisons by Holm's method")
    for name in ("curves", "profiles"):
        expect(plot(page, name).locator(".legendtext")).to_have_count(12)
        page.wait_for_function(LEGEND_FITS, arg=plot(page, name).element_handle())
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width
    screenshot(page.locator("body"), f"study-large-{width}")


def test_a_report_lists_short_runs_first_and_opens_a_runs_own_views(open_report, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_RUNS", 6)
    page = open_report(Study(diverged_sweep(tmp_path / "runs")).to_html(tmp_path / "report.html"))
    expect(answer(page, TRUST)).to_have_text("Look at 5 runs")
    expect(page.locator(".rl-concerns tbody tr")).to_have_count(5)
    expect(page.locator(".rl-verdicts")).to_contain_text("no verdict")
    expect(page.locator("body")).to_contain_text("lacks the own views of 4 runs")
    screenshot(page.locator("body"), "study-diverged")
    page.locator(".rl-concerns").get_by_role("button", name="high/4").click()
    assert trace(page.locator(".rl-run[open]"), "returns", "mean") == [84, 94]
    page.get_by_label("Filter runs").fill("LOW 3")
    expect(page.locator(".rl-runs tbody tr:visible")).to_contain_text(["low/3"])


@pytest.mark.parametrize(("kernel", "scheme"), [("current", "light"), ("ipykernel6", "dark")])
def test_the_live_view_follows_a_sweep_and_opens_a_run(notebook, kernel, scheme):
    book = notebook(
        """
        import os, sys, threading, time
        from rleval_nb import Study
        os.makedirs("runs", exist_ok=True)
        Study("runs")
        """,
        "while not os.path.exists('stop'): time.sleep(0.01)",
        "print('torch' in sys.modules, sorted(t.name for t in threading.enumerate() if 'rleval' in t.name))",
        kernel=kernel,
    )
    book.use_theme(scheme)
    book.run(0)
    view, folder = book.cell(0).locator(".rl-study"), book.folder / "runs"
    expect(view).to_contain_text("No runs yet")
    book.start(1)  # all that follows happens while a cell is busy, and in another process than the kernel
    runs = [run_with([10 * seed, 50 + 10 * seed], "sac", folder / "sac" / str(seed)) for seed in range(3)]
    expect(view.locator(".rl-scores tbody td").first).to_contain_text("60.0")
    colour = view.locator(".rl-scores .rl-group i").evaluate("e => e.style.background")
    for seed in range(3):
        add_results(runs[seed]._journal, [80 + 10 * seed], [3000])
        write_sb3_log(folder / "a2c" / str(seed), [[seed], [20 + seed], [30 + seed]])
        (folder / "a2c" / str(seed) / "monitor.csv").write_text(
            '#{"t_start": 1, "env_id": "Synthetic"}\nr,l,t\n5,9,1\n'
        )
    expect(view.locator(".rl-scores tbody td:first-of-type")).to_contain_text(["31.0", "90.0"])
    assert view.locator(".rl-scores .rl-group i").last.evaluate("e => e.style.background") == colour
    expect(view.locator(".rl-answer > strong")).to_contain_text(["sac", "Yes"])
    expect(book.cell(0).locator(".rl-saved")).to_contain_text("90.0")
    assert violations(view) == []
    screenshot(view, f"study-live-{scheme}")
    if kernel == "ipykernel6":  # where only an evaluator's tick can look for a click
        book.touch("stop")
        book.finish()
    click_at(view, "curves", 2000, 70)
    expect(view.locator(".rl-opened h3").first).to_have_text("sac/2")
    assert trace(view.locator(".rl-opened"), "returns", "mean") == [20, 70, 100]
    add_results(runs[2]._journal, [123], [4000])
    expect(answer(view.locator(".rl-opened"), GOOD)).to_contain_text("123.0")
    view.locator(".rl-runs").get_by_role("button", name="a2c/1").click()
    expect(answer(view.locator(".rl-opened"), GOOD)).to_contain_text("31.0")
    assert violations(view) == []
    screenshot(view, f"study-live-run-{scheme}")
    view.get_by_role("tab", name="Comparisons").click()
    expect(view.locator(".rl-verdicts")).to_contain_text("better")
    screenshot(view, f"study-live-comparisons-{scheme}")
    assert "sac against a2c: better" in downloaded(book.page, "Export report")
    book.touch("stop")
    book.finish()
    book.run(0)  # the earlier view and its run's dashboard end with their output
    expect(view.locator(".rl-scores")).to_contain_text("31.0")
    assert book.run(2) == "False ['rleval-study']"
    assert "31.0" in book.outputs(0)[1]["data"]["text/html"]
