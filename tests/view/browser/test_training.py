"""Tasks, training curves, stopping and checkpoints, in the dashboard and the report."""

import csv

import pytest
from playwright.sync_api import expect

from rleval_nb import load_run
from tests.conftest import need
from tests.view.browser.dashboards import GOOD, answer, card, status
from tests.view.browser.notebook import button, plot, screenshot, trace, wait_for_points

SET_UP = """
    import functools, math, os, time, torch
    from rleval_nb import Evaluator, Task
    from tests.helpers import *

    policy = linear()
    tasks = {"nominal": Costly, "<b>heavy": Task(functools.partial(Costly, 0.5), info_metrics={"cost": "sum"})}
    tasks["unseen levels"] = Task(Costly, seed=100, reset_options={"bonus": -1})
    evaluator = Evaluator(tasks, policy, num_trajectories=6, success_key="is_success", run_dir="run", name="Tasks")
    evaluator
"""
TRAIN = """
    for step in range(1, 3_001):
        policy.bias.data[0] = 1 + step / 1_000
        info = {"episode": {"r": 3 + step / 400 + math.sin(step * step)}} if step % 5 == 0 else {}
        loss = {1_700: 9.0, 2_500: math.nan}.get(step, 2 / (1 + step / 300) + 0.2 * math.cos(step * step))
        evaluator.tick(step, info, {"<i>loss": loss, "entropy": 1 - step / 4_000})
        if step % 1_000 == 0:
            evaluator.evaluate()
    while not evaluator.should_stop(target=20):
        time.sleep(0.01)
    print(evaluator.run.stop_reason)
"""


def data_of(scope, name):
    return plot(scope, name).evaluate("plot => plot.data.map(each => [each.name, each.x, each.y])")


def shows_all_columns(scope):
    return scope.locator(".rl-tasks .rl-scroll").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_whole_run_is_followed_and_stopped_during_a_busy_cell(notebook, open_report):
    need("av")
    book = notebook(SET_UP, TRAIN, viewport={"width": 1280, "height": 2200})
    book.run(0)
    dashboard = book.dashboard(0)
    expect(dashboard).to_contain_text("No evaluations yet")
    expect(button(dashboard, "Stop training")).to_be_hidden()
    book.start(1)
    expect(button(dashboard, "Stop training")).to_be_visible()
    wait_for_points(dashboard, "returns", "mean", 3)
    # Each curve comes in its own turn. 3,000 points make stretches of 8.
    wait_for_points(dashboard, "training: entropy", "entropy", 375)
    wait_for_points(dashboard, "training: <i>loss", "&lt;i&gt;loss", 375)
    wait_for_points(dashboard, "returns", "training episode", 600)
    expect(plot(dashboard, "returns").locator(".shape-label-text")).to_have_text("target 20")
    assert max(trace(dashboard, "training: <i>loss", "lowest and highest")) == 9
    assert trace(dashboard, "training: <i>loss", "not finite", "x") == [2_500]
    assert len(trace(dashboard, "returns", "training return (as collected)")) > 30
    rows = dashboard.locator(".rl-tasks tbody tr")
    expect(rows).to_contain_text(["nominal14.7", "<b>heavy7.33", "unseen levels11.0"])
    expect(rows.nth(1)).to_contain_text("-7.33")
    assert shows_all_columns(dashboard)
    screenshot(dashboard, "tasks-light")

    rows.nth(1).click()
    expect(answer(dashboard, GOOD)).to_have_text("7.33")
    wait_for_points(dashboard, "metric: cost", "cost", 3)
    assert trace(dashboard, "returns", "mean") == pytest.approx([11 / 3, 5.5, 22 / 3])
    assert not trace(dashboard, "returns", "training return (as collected)")
    screenshot(dashboard, "tasks-heavy")
    dashboard.get_by_role("tab", name="Episodes").click()
    episodes = dashboard.locator(".rl-episodes tbody")
    expect(episodes.locator("td:nth-child(7)")).to_have_text(["3", "6", "10", "15", "21", "3"])
    button(dashboard, "Replay episode 2").click()
    expect(dashboard).to_contain_text("The return matches the recorded 8.")
    screenshot(dashboard, "tasks-episodes")
    dashboard.get_by_role("combobox", name="Task").select_option("nominal")
    button(dashboard, "Replay episode 2").click()
    expect(dashboard).to_contain_text("The return matches the recorded 16.")

    assert book.is_busy
    button(dashboard, "Stop training").click()
    book.finish()
    assert book.printed(1) == "user"
    expect(dashboard).to_contain_text("At step 3,000: Stop training was pressed.")
    dashboard.get_by_role("tab", name="Overview").click()
    book.use_theme("dark")
    book.page.set_viewport_size({"width": 860, "height": 2200})
    book.page.wait_for_function("plot => plot._fullLayout.width < 800", arg=plot(dashboard, "tasks").element_handle())
    assert shows_all_columns(dashboard)
    screenshot(dashboard, "tasks-dark")

    run = load_run(book.folder / "run")
    for scheme in ("dark", "light"):
        body = open_report(run.to_html(book.folder / "report.html"), color_scheme=scheme).locator("body")
        screenshot(body, f"tasks-report-{scheme}")
    expect(body.locator(".rl-tasks tbody tr")).to_have_count(3)
    expect(body).to_contain_text("Stop training was pressed")
    for name, task in (("returns", None), ("tasks", None), ("training: entropy", None), ("metric: cost", "<b>heavy")):
        body.get_by_role("combobox", name="Task").first.select_option(task or "nominal")
        for (label, x, y), each in zip(data_of(body, name), run.figure(name, task).data, strict=True):
            assert (label, x, y) == (each.name, list(each.x), pytest.approx(list(each.y), rel=1e-4))
    with body.page.expect_download() as download:
        button(body, "Download episodes").click()
    lines = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [(line["task"], line["cost"]) for line in lines[5:8]] == [
        ("nominal", ""),
        ("<b>heavy", "3"),
        ("<b>heavy", "6"),
    ]


AGAIN = """
    import time, torch
    from rleval_nb import Evaluator
    from tests.helpers import *

    evaluator, step = Evaluator(Countdown, linear()), 0

    def train():
        global step
        ticks = 0
        while True:
            step, ticks = step + 1, ticks + 1
            evaluator.tick(step), time.sleep(0.01)
            if evaluator.should_stop():
                return print(ticks > 1, evaluator.run.stop_reason)

    evaluator
"""


@pytest.mark.parametrize("kernel", ["current", "ipykernel6"])
def test_a_stopped_loop_can_be_run_again(notebook, kernel):
    book = notebook(AGAIN, "train()", "print(evaluator.should_stop())", kernel=kernel)
    book.run(0)
    stop = button(book.dashboard(0), "Stop training")
    for _ in range(2):
        book.start(1)
        expect(stop).to_have_attribute("aria-disabled", "false")
        stop.click()
        book.finish()
        assert (book.printed(1), book.run(2)) == ("True user", "True")
        expect(stop).to_have_attribute("aria-disabled", "true")


CHECKPOINTS = """
    import os, time, torch
    from rleval_nb import Evaluator
    from tests.helpers import *

    class Held(Countdown):
        def step(self, action):
            while action[0] == 3 and not os.path.exists("go"):
                time.sleep(0.01)
            return super().step(action)

    for bias in range(1, 5):
        torch.save(linear(bias=bias).state_dict(), f"policy_{bias * 500}.pt")
    results = Evaluator(Held, linear(), num_trajectories=5).evaluate_checkpoints("*.pt")
"""


def test_checkpoints_bring_their_own_live_dashboard(notebook):
    book = notebook(CHECKPOINTS)
    book.start(0)
    dashboard = book.dashboard(0)
    expect(status(dashboard)).to_contain_text("Evaluatingcheckpoint 3 of 4, 0 / 5 episodes")
    wait_for_points(dashboard, "returns", "mean", 2)
    assert dashboard.locator("progress").evaluate("bar => bar.value") == 0.5
    screenshot(dashboard, "checkpoints")
    book.touch("go")
    book.finish()
    expect(card(dashboard, GOOD)).to_contain_text("step 2,000")
    wait_for_points(dashboard, "returns", "mean", 4)
    assert trace(dashboard, "returns", "mean") == [4, 8, 12, 16]
