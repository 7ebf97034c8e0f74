"""The page reads at a glance, holds still, and works for everyone: with long names, 12 tasks, and in every state."""

import os

import pytest
from playwright.sync_api import expect

from rleval_nb import Study, load_run
from tests.conftest import need
from tests.study.sweeps import diverged_sweep
from tests.synthetic import SAMPLE
from tests.view.browser.dashboards import GOOD, answer, state, status, tab, tab_to, violations
from tests.view.browser.notebook import button, plot, screenshot, trace, wait_for_points

CROWDED = """
    import functools, os, time, torch
    from rleval_nb import Evaluator, Task
    from tests.helpers import *

    class Fickle(Costly):
        def step(self, action):
            if os.path.exists(f"fail {self.gain:g}"):
                raise ValueError("the simulator crashed, with a message that goes on and on. " * 6)
            while self.steps == 3 and os.path.exists("hold"):
                time.sleep(0.01)
            return super().step(action)

    policy, step = linear(), 0
    names = [f"ALE/Benchmark-with-sticky-actions-and-a-very-long-name/level-{n}-v5" for n in range(1, 13)]
    evaluator = Evaluator(
        {name: functools.partial(Fickle, n) for n, name in enumerate(names, 1)}, policy, every=1_000_000,
        name="PPO with generalised advantage estimation, lr=3e-4, clip=0.2, on the long and winding benchmark",
        tags={"algo": "ppo", "seed": 1, "commit": "0123456789abcdef" * 3}, num_trajectories=5,
        success_key="is_success", info_metrics={"cost": "sum"}, run_dir="run",
    )
    evaluator
"""
TRAIN = """
    for step in range(step + 10_000, step + 1_000_001, 10_000):
        policy.bias.data[0] = 1 + step / 1_000_000
        evaluator.tick(step, {"episode": {"r": 3 + step / 250_000}}, {"train/policy_gradient_loss": 1e6 / step})
    _ = evaluator.should_stop()
"""
# Where the tabs, the main plot and the buttons are, and whether all fits.
PLACES = """root => {
    const origin = root.getBoundingClientRect(), boxes = selector => [...root.querySelectorAll(selector)].map(each => {
        const { left, top, height } = each.getBoundingClientRect();
        return [left - origin.left, top - origin.top, height].map(Math.round);
    });
    return [boxes(".rl-answer, .rl-tabs, [data-command]:not([data-command=stop])"), boxes(".rl-main")[0].slice(0, 2)];
}"""
FITS = """root => root.scrollWidth <= root.clientWidth && root.getBoundingClientRect().right <= innerWidth &&
    [...root.querySelectorAll('.js-plotly-plot')]
        .every(plot => !plot.clientWidth || plot._fullLayout.width === plot.clientWidth)"""
LOOKS = [(700, "dark"), (1600, "light")] + [(700, "light"), (1600, "dark")] * ("RLEVAL_SCREENSHOTS" in os.environ)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("width", "scheme"), LOOKS)
def test_nothing_jumps_from_state_to_state_and_axe_finds_nothing(notebook, width, scheme):
    need("av")
    book = notebook(CROWDED, TRAIN, "_ = evaluator.should_stop()", viewport={"width": width, "height": 2600})
    book.use_theme(scheme)
    book.run(0)
    dashboard = book.dashboard(0)
    expect(dashboard).to_contain_text("No evaluations yet")
    places = dashboard.evaluate(PLACES)

    def look(name, next_step, checks=False):
        expect(status(dashboard)).to_contain_text(next_step)
        book.page.wait_for_function(FITS, arg=dashboard.element_handle())
        assert dashboard.evaluate(PLACES) == places
        assert not checks or violations(dashboard) == []
        screenshot(dashboard, f"{name}-{width}-{scheme}")

    look("empty", "Press “Evaluate now”", checks=True)
    book.touch("hold"), book.run(1)
    expect(status(dashboard)).to_contain_text("2 / 5 episodes")
    look("busy", "“Cancel” drops it")
    (book.folder / "hold").unlink()
    wait_for_points(dashboard, "returns", "mean", 1)
    book.run(1)
    wait_for_points(dashboard, "returns", "mean", 2)
    look("idle", "“Confirm best”")
    expect(dashboard.locator(".rl-switch option").nth(11)).to_have_text("…level-12-v5")
    curve = plot(dashboard, "returns").bounding_box()
    assert curve["y"] + curve["height"] - dashboard.bounding_box()["y"] < 768  # a small laptop's screen
    book.touch("fail 7"), book.run(1)
    wait_for_points(dashboard, "returns", "mean", 3)
    look("failed", "the simulator crashed", checks=True)
    for name in ("Episodes", "Compare", "Normalisers", "Findings"):
        tab(dashboard, name)
        book.page.wait_for_function(FITS, arg=dashboard.element_handle())
        assert violations(dashboard) == []
        screenshot(dashboard, f"{name.lower()}-{width}-{scheme}")
    tab(dashboard, "Overview")
    (book.folder / "fail 7").unlink()
    button(dashboard, "Evaluate now").click()
    wait_for_points(dashboard, "returns", "mean", 4)
    button(dashboard, "Stop training").click()
    expect(state(dashboard)).to_have_text("Stopping")
    book.run(2)
    expect(state(dashboard)).to_have_text("Training stopped")
    look("finished", "“Export report”")


def test_the_keyboard_alone_will_do_and_an_update_keeps_focus_selection_and_legend(notebook):
    need("av")
    book = notebook(CROWDED.replace("range(1, 13)", "range(1, 3)"), TRAIN)
    book.run(0), book.run(1)
    dashboard, press = book.dashboard(0), book.page.keyboard.press

    def evaluate(bias):
        """Without moving the focus."""
        run = "code => { jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code }) }"
        book.page.evaluate(run, f"evaluator.evaluate(linear(bias={bias}))")

    wait_for_points(dashboard, "returns", "mean", 1)
    button(dashboard, "Stop training").focus()
    tab_to(button(dashboard, "Evaluate now")), press("Space")
    wait_for_points(dashboard, "returns", "mean", 2)
    second_task = dashboard.locator(".rl-tasks").get_by_role("button").nth(1)
    tab_to(second_task), press("Enter")
    expect(answer(dashboard, GOOD)).to_have_text("16.0")
    plot(dashboard, "returns").locator(".legend .traces").filter(has_text="episode").first.locator(
        ".legendtoggle"
    ).click()
    is_hidden = "plot => plot._fullData.find(each => each.name === 'episode').visible === 'legendonly'"
    book.page.wait_for_function(is_hidden, arg=plot(dashboard, "returns").element_handle())
    second_task.focus()
    dashboard.locator("h2").evaluate("name => getSelection().selectAllChildren(name)")
    evaluate(2)
    wait_for_points(dashboard, "returns", "mean", 3)
    expect(second_task).to_be_focused()
    assert plot(dashboard, "returns").evaluate(is_hidden)
    assert book.page.evaluate("getSelection().toString()").startswith("PPO with")

    dashboard.get_by_role("tab", name="Overview").focus(), press("ArrowRight")
    tab_to(button(dashboard, "Previous evaluation")), press("Enter")
    tab_to(button(dashboard, "Replay episode 1")), press("Enter")
    expect(dashboard).to_contain_text("The return matches the recorded 12.")
    evaluate(5)
    expect(answer(dashboard, GOOD)).to_have_text("40.0")
    expect(button(dashboard, "Replay episode 1")).to_be_focused()
    expect(dashboard.locator(".rl-chooser h3")).to_contain_text("#2 ")

    button(dashboard, "Latest").click(), button(dashboard, "Pin as baseline").hover(), book.page.mouse.down()
    evaluate(6)  # while the button is down
    expect(book.cell(0).locator(".rl-saved")).to_contain_text("5 evaluations")
    book.page.mouse.up()
    expect(button(dashboard, "Unpin baseline")).to_be_visible()
    expect(dashboard.locator(".rl-chooser h3")).to_contain_text("#4 ")


@pytest.mark.filterwarnings(r"ignore:(?s).* \[[a-z-]+\]$:UserWarning")
@pytest.mark.parametrize(("width", "scheme"), LOOKS)
def test_both_kinds_of_report_pass_axe_and_work_from_the_keyboard(open_report, tmp_path, width, scheme):
    options = {"viewport": {"width": width, "height": 1000}, "color_scheme": scheme}
    page = open_report(load_run(SAMPLE).to_html(tmp_path / "run.html"), **options)
    tab_to(page.get_by_text("What this means").first), page.keyboard.press("Enter")
    expect(page.get_by_text("What to do").first).to_be_visible()
    assert violations(page.locator("html")) == []
    screenshot(page.locator("body"), f"report-{width}-{scheme}")
    tab_to(button(page, "Latest")), page.keyboard.press("Enter")
    expect(button(page, "Latest")).to_have_attribute("aria-pressed", "true")

    page = open_report(Study(diverged_sweep(tmp_path / "runs")).to_html(tmp_path / "study.html"), **options)
    tab_to(page.locator(".rl-concerns").get_by_role("button", name="high/4")), page.keyboard.press("Enter")
    assert trace(page.locator(".rl-run[open]"), "returns", "mean") == [84, 94]
    assert violations(page.locator("html")) == []
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width
    screenshot(page.locator("body"), f"study-{width}-{scheme}")
