"""One seed, played side by side by two snapshots."""

import pytest
from playwright.sync_api import expect

from tests.conftest import need
from tests.view.browser.dashboards import tab, tab_to, violations
from tests.view.browser.notebook import button, screenshot, trace

SNAPSHOTS = """
    from rleval_nb import Evaluator
    from tests.helpers import *

    class Lasting(Painted):
        '''An action of n lasts n + seed steps, and pays n at each.'''

        def step(self, action):
            self.steps += 1
            return self.observe(), float(action[0]), self.steps == action[0] + self.start, False, {}

    evaluator = Evaluator(Lasting, linear(), num_trajectories=3, name="Lasting")
    results = [evaluator.evaluate(linear(bias=bias), 100 * bias) for bias in (1, 2, 4)]
    evaluator
"""
# Painted's red is 40 times its step.
SHOWN_STEPS = """(view, expected) => [...view.querySelectorAll("video")].every((video, index) => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(video, 0, 0, 1, 1);
    return Math.round(canvas.getImageData(0, 0, 1, 1).data[0] / 40) === expected[index];
})"""


def expect_frames(view, steps):
    view.page.wait_for_function(f"([view, steps]) => ({SHOWN_STEPS})(view, steps)", arg=[view.element_handle(), steps])


def expect_one_time_line(view):
    """Seed 2 lasts 4 steps with the baseline, and 6 with the latest."""
    expect(view).to_contain_text("step 6 of 6")
    expect(view.locator("figcaption > .rl-muted")).to_have_text(
        ["return 8, ended at step 4", "return 24, ended at step 6"]
    )
    expect_frames(view, [4, 6])
    assert [trace(view, "both rewards", name) for name in ("first", "second")] == [[2] * 4, [4] * 6]
    assert trace(view, "both returns", "second") == [4, 8, 12, 16, 20, 24]
    tab_to(view.get_by_role("slider"))
    for keys, steps in ((["ArrowLeft"], [4, 5]), (["Home", "ArrowRight", "ArrowRight"], [2, 2])):
        for key in keys:
            view.page.keyboard.press(key)
        expect_frames(view, steps)
    expect(view.locator("figcaption > .rl-muted")).to_have_text(["return 4 so far", "return 8 so far"])


@pytest.mark.timeout(240)
def test_the_baseline_and_the_latest_play_on_one_time_line_and_the_report_keeps_them(notebook, open_report):
    need("av")
    book = notebook(SNAPSHOTS, "evaluator.evaluate(linear(bias=3), 500); evaluator.run.to_html('report.html')")
    book.run(0)
    dashboard = book.dashboard(0)
    view = dashboard.locator(".rl-compare")
    tab(dashboard, "Episodes")
    button(dashboard, "Previous evaluation").click(), button(dashboard, "Pin as baseline").click()
    tab(dashboard, "Compare")
    expect(view.locator("option:checked")).to_have_text(
        ["#2 at step 200, baseline: 6.00", "#3 at step 400, best, latest: 20.0", "2: 8.00 → 24.0"]
    )
    tab_to(button(view, "Play side by side"))
    book.page.keyboard.press("Enter")
    expect_one_time_line(view)
    assert violations(dashboard) == []
    screenshot(dashboard, "compare")

    book.run(1)  # a new result leaves the pair and its place on the time line alone
    expect(view.locator("option:checked").nth(1)).to_have_text("#3 at step 400, best: 20.0")
    expect_frames(view, [2, 2])
    button(view, "Play").last.click()
    expect_frames(view, [4, 6])

    report = open_report(book.folder / "report.html").locator(".rl-compare")
    report.get_by_role("combobox").first.focus()
    expect_one_time_line(report)
    expect(button(report, "side by side")).to_be_hidden()
