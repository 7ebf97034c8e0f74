"""What a dashboard says holds all afternoon: through restarts, failures, cells run again and very many results."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.view.browser.dashboards import GOOD, TRUST, answer, card, state, status, tab
from tests.view.browser.notebook import button, plot, screenshot, trace, wait_for_points

MODEL = """
    import os, time, torch
    from rleval_nb import Evaluator
    from tests.helpers import *

    class Fickle(Countdown):
        def step(self, action):
            if os.path.exists("fail"):
                raise ValueError("the simulator crashed")
            while os.path.exists("hold"):
                time.sleep(0.01)
            return super().step(action)

    policy = linear()
"""
# Its two episodes have 2 and 3 steps, and each step earns the bias.
WATCH = "evaluator = Evaluator(Fickle, policy, num_trajectories=2, every=100, busy_policy='queue'); evaluator"
TRAIN = """
    for step in range({first}, {last} + 1):
        policy.bias.data[0] = step / 100
        evaluator.tick(step)
"""
_KERNEL = "window.jupyterapp.shell.currentWidget.sessionContext"


def restart(book):
    book.page.evaluate(f"{_KERNEL}.restartKernel()")


def expect_saved_summary(book, index, score, points):
    """In the page of a notebook that has been opened again."""
    summary = book.cell(index).locator(".rl-saved")
    expect(summary.get_by_role("row").filter(has_text="Latest")).to_contain_text(score)
    expect(summary.locator("img")).to_be_visible()
    outputs = json.loads(book.path.read_text())["cells"][index]["outputs"]
    assert "".join(outputs[1]["data"]["image/svg+xml"]).count("<circle") == points
    expect(book.cell(index).get_by_text("Error displaying widget")).to_be_attached()
    expect(book.cell(index).get_by_text("Error displaying widget")).to_be_hidden()


@pytest.mark.parametrize("kernel", ["current", "ipykernel6"])
def test_a_restart_ends_the_live_view_and_the_saved_output_has_the_latest_result(notebook, kernel):
    endless = "\n    while True: time.sleep(0.01)"
    study = "from rleval_nb import Study; Study([evaluator.run])"
    book = notebook(
        MODEL, WATCH, TRAIN.format(first=1, last=200), study, TRAIN.format(first=201, last=400) + endless, kernel=kernel
    )
    for index in range(4):
        book.run(index)
    dashboard, study = book.dashboard(1), book.dashboard(3)
    wait_for_points(dashboard, "returns", "mean", 2)
    dashboard.get_by_role("tab", name="Overview").focus()
    dashboard.evaluate("root => root.dataset.mark = 'first view'")
    book.start(4)  # no wait(), and no end of the cell
    wait_for_points(dashboard, "returns", "mean", 4)
    expect(book.cell(1).locator(".rl-saved")).to_contain_text("step 400")
    expect(book.cell(1).locator(".rl-saved")).to_be_hidden()
    expect(dashboard).to_have_attribute("data-mark", "first view")

    restart(book)
    for view in (dashboard, study):
        expect(state(view)).to_have_text("No longer live")
        expect(view.locator(".rl-title").first.get_by_role("button")).to_have_count(0)
    assert trace(dashboard, "returns", "mean") == [2.5, 5, 7.5, 10]
    screenshot(dashboard, "no-longer-live")
    tab(dashboard, "Episodes")
    expect(dashboard.locator("tbody tr")).to_have_count(2)
    expect(button(dashboard, re.compile("Replay|baseline"))).to_have_count(0)
    tab(dashboard, "Compare")
    expect(button(dashboard, "Play")).to_have_count(0)

    book.reload()
    expect_saved_summary(book, 1, "10.0", 4)
    screenshot(book.cell(1), "saved")


def test_the_saved_output_follows_after_a_reload_too_and_a_shut_down_kernel_is_noticed(notebook):
    book = notebook(MODEL, WATCH, TRAIN.format(first=1, last=100), TRAIN.format(first=101, last=300))
    for index in range(3):
        book.run(index)
    wait_for_points(book.dashboard(1), "returns", "mean", 1)
    book.reload()
    wait_for_points(book.dashboard(1), "returns", "mean", 1)
    book.page.evaluate(f"{_KERNEL}.session.kernel.reconnect()")  # as after a laptop's sleep
    book.run(3)
    wait_for_points(book.dashboard(1), "returns", "mean", 3)
    expect(button(book.dashboard(1), "Evaluate now")).to_be_visible()
    expect(book.cell(1).locator(".rl-saved")).to_contain_text("step 300")
    book.page.evaluate(f"{_KERNEL}.shutdown()")
    expect(state(book.dashboard(1))).to_have_text("No longer live")
    book.reload()
    expect_saved_summary(book, 1, "7.50", 3)


def test_a_replaced_model_a_failure_and_a_cancel_are_in_the_header(notebook):
    retrain = "policy = linear(); policy.bias.data[0] = 7"
    book = notebook(
        MODEL, WATCH, "policy = torch.nn.Sequential(policy)", retrain, "for step in (100, 200): evaluator.tick(step)"
    )
    for index in range(3):  # a wrapper around the same weights is no other policy
        book.run(index)
    dashboard, evaluate = book.dashboard(1), button(book.dashboard(1), "Evaluate now")
    evaluate.click()
    expect(answer(dashboard, TRUST)).to_have_text("No warnings")

    book.run(3)
    expect(status(dashboard)).to_contain_text("'policy' was given another object")
    evaluate.click()
    wait_for_points(dashboard, "returns", "mean", 2)
    expect(answer(dashboard, GOOD)).to_have_text("2.50")
    expect(answer(dashboard, TRUST)).to_have_text("1 warning")
    expect(state(dashboard)).to_have_text("Earlier policy")
    screenshot(dashboard, "stale")
    book.run(1)
    evaluate.click()
    expect(dashboard.locator(".rl-answer > strong")).to_have_text(["17.5", "–", "No warnings"])

    book.touch("fail")
    evaluate.click()
    expect(state(dashboard)).to_have_text("Failed")
    expect(status(dashboard)).to_contain_text("the simulator crashed")
    screenshot(dashboard, "failed")
    book.touch("hold"), (book.folder / "fail").unlink()
    book.run(4)
    expect(status(dashboard)).to_contain_text(re.compile("Evaluating.*1 waiting.*the simulator crashed"))

    # Read within the click itself, before the kernel can have answered.
    assert button(dashboard, "Cancel").evaluate("button => (button.click(), button.textContent)") == "Cancelling…"
    expect(state(dashboard)).to_have_text("Cancelled")
    expect(status(dashboard)).to_contain_text("Cancelled the evaluation at step 100 and 1 waiting request.")
    expect(card(dashboard, TRUST)).to_contain_text("the simulator crashed")
    screenshot(dashboard, "cancelled")
    (book.folder / "hold").unlink()
    evaluate.click()
    expect(answer(dashboard, GOOD)).to_have_text("17.5")
    expect(state(dashboard)).to_have_text("Idle")
    expect(dashboard.locator("header")).not_to_contain_text("crashed")


def test_a_double_click_is_one_action_and_shortcuts_reach_jupyterlab(notebook):
    count = "evaluator.wait(); print([len(each.returns) for each in evaluator.run.results])"
    book = notebook(MODEL, WATCH, count)
    book.run(0), book.run(1)
    dashboard, keyboard, downloads = book.dashboard(1), book.page.keyboard, []
    book.page.on("download", lambda download: downloads.append(download))
    button(dashboard, "Evaluate now").dblclick()
    wait_for_points(dashboard, "returns", "mean", 1)
    with book.page.expect_download():
        button(dashboard, "Export report").dblclick()
    button(dashboard, "Confirm best").dblclick()
    button(dashboard, "Evaluate now").focus()
    keyboard.down("Enter"), keyboard.down("Enter"), keyboard.up("Enter")  # held, and not JupyterLab's "edit the cell"
    wait_for_points(dashboard, "returns", "mean", 2)
    tab(dashboard, "Episodes")
    button(dashboard, "Pin as baseline").dblclick(delay=150)
    expect(button(dashboard, "Unpin baseline")).to_be_visible()
    assert book.run(2) == "[2, 100, 2]" and len(downloads) == 1

    cells, active = book.page.locator(".jp-Notebook .jp-Cell"), re.compile("jp-mod-active")
    tab(dashboard, "Overview")
    keyboard.press("ArrowRight")  # the tabs' own
    expect(dashboard.get_by_role("tab", name="Episodes")).to_be_focused()
    keyboard.press("ArrowDown")
    expect(book.cell(2)).to_have_class(active)
    for place in (dashboard.get_by_role("tab", name="Overview"), plot(dashboard, "returns"), answer(dashboard, GOOD)):
        before = cells.count()
        book.cell(0).locator(".cm-content").click()  # keys would be typed there
        place.click()
        expect(book.cell(1)).to_have_class(active)
        keyboard.press("b")
        expect(cells).to_have_count(before + 1)
    tab(dashboard, "Compare")
    first = dashboard.get_by_role("combobox", name="First snapshot")
    first.focus()
    keyboard.press("ArrowDown")  # the list's own
    expect(first).to_have_value("3")
    expect(book.cell(1)).to_have_class(active)
    with book.page.expect_request(lambda request: request.method == "PUT" and "training.ipynb" in request.url):
        keyboard.press("Control+s")


MANY = """
    import numpy as np
    from rleval_nb import Run
    from tests.synthetic import drifting_normalizer, evaluation_of, journal_of

    journal = journal_of("long")

    def add(first, last):
        for index in range(first, last + 1):
            returns = np.sin(index * np.arange(1, 21.0)) + np.log(index) + 50 * (index == 1234)
            journal.add_evaluation(evaluation_of(returns, 10 * index, normalizers=(drifting_normalizer(17, 1),)))

    add(1, 40)
    Run(journal)
"""


def test_nodes_and_memory_stay_bounded_and_a_zoom_brings_the_detail_back(notebook):
    book = notebook(MANY, "add(41, 140)", "add(141, 1500)", "add(1501, 6000)")
    dashboard, tools = book.dashboard(0), book.page.context.new_cdp_session(book.page)

    def measure(index, results):
        book.run(index)
        shown = f"plot => plot.data.find(each => each.name === 'mean').x.at(-1) === {10 * results}"
        book.page.wait_for_function(shown, arg=plot(dashboard, "returns").element_handle())
        tools.send("HeapProfiler.collectGarbage")
        return dashboard.locator("*").count(), tools.send("Runtime.getHeapUsage")["usedSize"]

    nodes, heap = zip(*(measure(*each) for each in enumerate((40, 140, 1500, 6000))), strict=True)
    assert max(nodes) - nodes[0] < 200
    assert heap[3] - heap[2] < 3e6  # 4,500 rows would take 10 MB
    assert max(trace(dashboard, "returns", "mean")) > 50

    plot(dashboard, "returns").evaluate(
        "async plot => (await rlevalPlotly).relayout(plot, {'xaxis.range': [20_005, 20_205]})"
    )
    has_all = (
        "plot => plot.data.find(each => each.name === 'mean').x.filter(x => x > 20_005 && x < 20_205).length === 20"
    )
    book.page.wait_for_function(has_all, arg=plot(dashboard, "returns").element_handle())
