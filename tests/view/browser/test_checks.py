"""The checks of each result, under "How it was measured"."""

from playwright.sync_api import expect

from tests.view.browser.dashboards import fact
from tests.view.browser.notebook import screenshot

CHECKED = """
    from rleval_nb import Evaluator
    from tests.helpers import *

    class Goal(Countdown):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"solved": None if self.start == 1 else self.steps == 3}

    mixing = Acting(lambda _, x: x[:, 2:].cumsum(0))
    evaluator = Evaluator(Goal, mixing, num_trajectories=4, success_key="solved", name="checked")
    for step in (1000, 2000):
        evaluator.evaluate(step=step)
    evaluator.run.to_html("checked.html")
    evaluator
"""
VERDICTS = {
    "It repeats": "passed at step 1,000",
    "Rows are apart": "corrected: mixed-rows",
    "Success was measured": "failed: unmeasured-success",
    "The action is legal": "passed",
    "The env is training's": "does not apply",
}


def expect_verdicts(view):
    for title, verdict in VERDICTS.items():
        line = view.get_by_role("list", name="Checks").locator("li").filter(has_text=title)
        expect(line.locator("small")).to_have_text(verdict)
        expect(line).to_be_visible()
    expect(view.locator(".rl-episodes td:nth-child(6)")).to_have_text(
        ["no", "not measured", "on the way", "on the way"]
    )
    expect(fact(view, "Success")).to_contain_text("67%")


def test_the_dashboard_and_the_report_list_each_verdict(notebook, open_report):
    book = notebook(CHECKED, viewport={"width": 1280, "height": 1800})
    book.run(0)
    dashboard = book.dashboard(0)
    dashboard.get_by_role("tab", name="Episodes").click()
    dashboard.get_by_text("How it was measured").click()
    for scheme in ("light", "dark"):
        book.use_theme(scheme)
        expect_verdicts(dashboard)
        screenshot(dashboard, f"checks-{scheme}")
        report = open_report(book.folder / "checked.html", color_scheme=scheme).locator("body")
        expect_verdicts(report)
        screenshot(report, f"report-checks-{scheme}")
