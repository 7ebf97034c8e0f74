"""Every view and interaction of the live dashboard."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.conftest import need
from tests.view.browser.conftest import ROOT
from tests.view.browser.dashboards import BETTER, TRUST, answer, card, column, fact, state, status, tab
from tests.view.browser.notebook import button, click_at, plot, screenshot, trace, wait_for_points

RICH = """
    import os, time, torch
    from torchrl.envs import VecNormV2
    from rleval_nb import Evaluator
    from tests.helpers import *

    class Goal(Painted):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"is_success": self.steps == 3}

    def make_env():
        return transformed(VecNormV2(["observation"], decay=1.0), env=Goal)

    training = trained(make_env(), 1000)
    evaluator = Evaluator(
        make_env, linear(), train_env=training, num_trajectories=6, success_key="is_success", name="rich",
        feature_names=["<b>step", "seed", "one"], metrics_fn=lambda batch: {"effort": batch["action"].sum()},
    )
    for step, bias in enumerate((1, 3, 2), 1):
        training.rollout(100, break_when_any_done=False)
        evaluator.evaluate(linear(bias=bias), step * 1000)
    evaluator
"""
BUSY = "print('busy', flush=True)\nwhile not os.path.exists('stop'): time.sleep(0.01)"


def test_every_interaction_during_a_busy_cell(notebook):
    need("av")
    book = notebook(RICH, BUSY, viewport={"width": 1280, "height": 2200})
    book.run(0)
    book.start(1)
    dashboard = book.dashboard(0)
    expect(book.cell(1).locator(".jp-OutputArea")).to_contain_text("busy")
    expect(dashboard.locator(".rl-answer > strong")).to_have_text(["7.33", "Getting worse", "No warnings"])
    expect(card(dashboard, BETTER)).to_contain_text("-3.67 since step 2,000")
    expect(fact(dashboard, "Best")).to_contain_text("11.0")
    expect(fact(dashboard, "Since start")).to_contain_text("+3.67")
    assert trace(dashboard, "metric: effort", "effort") == [22, 66, 44]
    assert trace(dashboard, "success", "ever") == [pytest.approx(4 / 6)] * 3
    constant = dashboard.locator(".rl-note").filter(has_text="[constant-feature]")
    expect(constant).to_contain_text("feature one (env.transform[0]): constant in training")
    expect(constant.locator("small")).to_have_text("At steps 1,000 to 3,000, in 3 results")
    screenshot(dashboard, "overview")

    click_at(dashboard, "returns", 2000, 18)
    episodes = dashboard.get_by_role("tabpanel", name="Episodes")
    expect(episodes.locator("h3").first).to_contain_text("#2 at training step 2,000")
    expect(column(dashboard, 3)).to_have_text(["6", "9", "12", "15", "18", "6"])
    expect(column(dashboard, 6)).to_have_text(["no", "at the end", "on the way", "on the way", "on the way", "no"])
    button(dashboard, "Return").click(), button(dashboard, "Return").click()
    expect(column(dashboard, 1)).to_have_text(["4", "3", "2", "1", "0", "5"])
    assert plot(dashboard, "distribution").evaluate("plot => plot.data[0].x") == [6, 9, 12, 15, 18, 6]

    dashboard.locator("tbody tr").first.click()
    expect(dashboard).to_contain_text("The return matches the recorded 18")
    assert trace(dashboard, "replay", "reward") == [3] * 6
    book.page.wait_for_function(
        "video => video.videoWidth === 48 && video.currentTime > 0", arg=dashboard.locator("video").element_handle()
    )
    screenshot(dashboard, "episodes")

    button(dashboard, "Pin as baseline").click()
    expect(fact(dashboard, "Since baseline")).to_contain_text(re.compile(r"-3.67.*worse \(paired\); step 2,000"))
    button(dashboard, "Confirm best").click()
    expect(fact(dashboard, "Confirmed")).to_contain_text("12.0")

    tab(dashboard, "Normalisers")
    assert plot(dashboard, "inputs").locator(".xtick").first.text_content() == "<b>step"
    screenshot(dashboard, "normalisers")
    click_at(dashboard, "drift", 2000, 1)
    expect(button(dashboard, "seed")).to_have_attribute("aria-pressed", "true")
    assert plot(dashboard, "mean").evaluate("plot => plot.data.map(each => each.name)") == ["seed"]

    # From the keyboard, and with a zoom that an update must keep.
    dashboard.get_by_role("tab", name="Normalisers").press("Home")
    expect(dashboard.get_by_role("tab", name="Overview")).to_be_focused()
    box = plot(dashboard, "returns").bounding_box()
    book.page.mouse.move(box["x"] + 200, box["y"] + 60), book.page.mouse.down()
    book.page.mouse.move(box["x"] + 600, box["y"] + 200, steps=5), book.page.mouse.up()
    zoom = "plot => [plot.layout.xaxis.autorange, plot.layout.xaxis.range]"
    zoomed = plot(dashboard, "returns").evaluate(zoom)
    button(dashboard, "Evaluate now").press("Enter")
    wait_for_points(dashboard, "returns", "mean", 4)
    assert zoomed[0] is False and plot(dashboard, "returns").evaluate(zoom) == zoomed
    assert trace(dashboard, "baseline", "difference") == pytest.approx([0, -11 / 3, -22 / 3])
    assert book.is_busy and book.printed(1) == "busy"
    book.touch("stop")


FINDINGS = """
    import ipywidgets
    from torchrl.envs import VecNormV2
    from rleval_nb import Evaluator
    from tests.helpers import *

    def make_env():
        return transformed(VecNormV2(["observation"], decay=1.0))

    training = trained(make_env(), 4)
    evaluator = Evaluator(make_env, linear(), train_env=training, num_trajectories=2, mute=["constant-feature"])
    ipywidgets.VBox([evaluator.dashboard()])
"""
IMPROVE = """
    for step, frames in enumerate((4, 4, 50, 50), 1):
        training.rollout(frames, break_when_any_done=False)
        evaluator.evaluate(linear(bias=step), 100 * step)
"""


def manual_on(code):
    row = re.search(rf"^\| `{code}` \| (.*) \| (.*) \|$", (ROOT / "docs/findings.md").read_text(), re.MULTILINE)
    meaning, cure = (re.sub(r"`|\[|\]\([^)]*\)", "", cell) for cell in row.groups())
    return [meaning, f"What to do {cure}"]


def test_findings_show_once_with_their_steps_and_a_failed_replay_is_no_failure(notebook):
    need("av")
    book = notebook(FINDINGS, IMPROVE, "evaluator.evaluate(linear(bias=5), 500);", "print(len(evaluator.run.failures))")
    book.run(0)
    dashboard = book.dashboard(0)
    expect(dashboard).to_contain_text("No evaluations yet")
    assert book.run(1) == ""  # the dashboard has the warnings, although it is inside another widget
    expect(dashboard.locator(".rl-warning")).to_have_count(0)
    expect(answer(dashboard, TRUST)).to_have_text("No warnings")
    button(dashboard, "Findings").click()
    dashboard.get_by_text("1 earlier warning").click()
    earlier = dashboard.locator(".rl-message").filter(has_text="At steps 100 to 200, in 2 results")
    expect(earlier).to_contain_text("[few-samples]")
    book.run(2)
    expect(dashboard.locator(".rl-warning")).to_contain_text("[static-statistics] At step 500")
    expect(earlier).to_be_visible()  # the fold has stayed open
    expect(answer(dashboard, TRUST)).to_have_text("1 warning")
    expect(dashboard.get_by_role("tab", name="Findings")).to_have_text("Findings1")
    dashboard.locator(".rl-warning").get_by_text("What this means").click()
    expect(dashboard.locator(".rl-warning details[open] p")).to_have_text(manual_on("static-statistics"))
    screenshot(dashboard, "findings")

    tab(dashboard, "Episodes")
    button(dashboard, "Replay episode 0").click()
    expect(dashboard.locator(".rl-replay")).to_contain_text("No replay. This env cannot render")
    expect(dashboard.locator(".rl-failure")).to_have_count(0)
    screenshot(dashboard, "no-replay")
    assert book.run(3) == "0"


SLOW = """
    import time
    from rleval_nb import Evaluator
    from tests.helpers import *

    class DetectObjects(Unknown):
        def _step(self, tensordict, next_tensordict):
            time.sleep(0.5)
            return next_tensordict

    evaluator = Evaluator(lambda: transformed(DetectObjects()), linear(), num_trajectories=2)
    evaluator.evaluate(step=100), evaluator.evaluate(step=200)
    evaluator
"""


def test_the_cost_names_the_part_that_takes_most_of_the_time(notebook):
    book = notebook(SLOW)
    book.run(0)
    tab(book.dashboard(0), "Findings")
    cost = book.dashboard(0).locator(".rl-cost:visible")
    expect(cost).to_contain_text(re.compile(r"fast env path, thread.*\d+% in the transform DetectObjects"))
    screenshot(book.dashboard(0), "cost")


def test_each_click_acts_on_what_the_one_before_chose_and_plots_follow_the_theme(notebook):
    book = notebook(RICH)
    book.run(0)
    dashboard = book.dashboard(0)
    tab(dashboard, "Episodes")
    expect(column(dashboard, 3)).to_have_text(["4", "6", "8", "10", "12", "4"])
    click_all = """(root, labels) => labels.forEach(label =>
        [...root.querySelectorAll("button")].find(each => each.textContent === label).click())"""
    dashboard.evaluate(click_all, ["‹", "‹", "Return", "Return"])
    expect(column(dashboard, 3)).to_have_text(["6", "5", "4", "3", "2", "2"])

    tab(dashboard, "Overview")
    label = plot(dashboard, "returns").locator(".xtick text").first.element_handle()
    assert label.evaluate("text => getComputedStyle(text).fill") == "rgb(85, 92, 104)"
    book.use_theme("dark")
    is_light = "plot => getComputedStyle(plot.querySelector('.xtick text')).fill === 'rgb(169, 175, 185)'"
    book.page.wait_for_function(is_light, arg=plot(dashboard, "returns").element_handle())


TWO = """
    import os, threading, time, ipywidgets
    from rleval_nb import Evaluator
    from tests.helpers import *
    first = Evaluator(Countdown, linear(), num_trajectories=2, name="first")
    first.evaluate()
    first
"""


def test_two_views_two_evaluators_a_reload_and_shutdown(notebook):
    second = "second = Evaluator(Countdown, linear(bias=2), num_trajectories=2); second"
    book = notebook(TWO, "first.dashboard()", second, BUSY, "first.wait()", "first.shutdown()", "first")
    for index in range(3):
        book.run(index)
    button(book.dashboard(1), "Evaluate now").click()
    button(book.dashboard(2), "Evaluate now").click()

    def check():
        for index, expected in enumerate(([2.5, 2.5], [2.5, 2.5], [5])):
            wait_for_points(book.dashboard(index), "returns", "mean", len(expected))
            assert trace(book.dashboard(index), "returns", "mean") == expected

    check()
    book.run(4)
    assert "2 evaluations" in book.outputs(0)[1]["data"]["text/html"]  # the summary to be saved
    check()
    book.run(5)
    for index in (0, 1):
        expect(book.cell(index).locator(".rl-static img")).to_be_visible()
        assert book.outputs(index)[0]["data"].keys() == {"text/html", "text/plain", "image/svg+xml"}
    screenshot(book.cell(0).locator(".rl-static"), "static")
    book.save()
    command = [sys.executable, "-m", "nbconvert", "--to", "html", "--stdout", book.path]
    assert "Best so far" in subprocess.run(command, capture_output=True, text=True, check=True).stdout

    book.run(6)
    button(book.dashboard(6), "Evaluate now").click()
    wait_for_points(book.dashboard(6), "returns", "mean", 3)

    book.start(3)
    expect(book.cell(3).locator(".jp-OutputArea")).to_contain_text("busy")
    book.reload()
    expect(book.cell(3)).to_be_visible()
    book.touch("stop")
    wait_for_points(book.dashboard(6), "returns", "mean", 3)
    assert trace(book.dashboard(2), "returns", "mean") == [5]
    book.run(5)  # the page has forgotten which output to replace, so the widget has to stay
    button(book.dashboard(6), "Evaluate now").click()
    wait_for_points(book.dashboard(6), "returns", "mean", 4)


def test_a_dashboard_that_was_slow_to_load_catches_up_and_stays_live(notebook):
    # Until anywidget's own timer of two seconds has fired, and a result has been sent.
    held_back = """
    from rleval_nb.view.dashboard import Dashboard
    Dashboard._esm = "await new Promise((end) => setTimeout(end, 2100)); await gate.promise;" + Dashboard._esm"""
    book = notebook(held_back + TWO, "first.evaluate(); first.dashboard().settle()")
    book.page.evaluate("() => { globalThis.gate = Promise.withResolvers() }")
    book.run(0), book.run(1)
    book.page.evaluate("gate.resolve()")
    wait_for_points(book.dashboard(0), "returns", "mean", 2)
    button(book.dashboard(0), "Evaluate now").click()
    wait_for_points(book.dashboard(0), "returns", "mean", 3)
    with book.page.expect_download():
        button(book.dashboard(0), "Export report").click()


def test_running_the_set_up_cell_ten_times_leaves_no_pile(notebook):
    census = """
        ours = [thread for thread in threading.enumerate() if thread.name.startswith("rleval")]
        newest = {thread.name: thread for thread in ours}
        for thread in set(ours) - {newest["rleval-worker"], newest["rleval-watchdog"]}:
            thread.join(30)
        widgets = [type(widget).__name__ for widget in ipywidgets.widgets.widget._instances.values()]
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
        print(sorted(widgets), sum(thread.is_alive() for thread in ours), len(hooks))
    """
    book = notebook(TWO.replace("import os,", "import os, sys,"), census)
    for _ in range(10):
        book.run(0)
    assert book.run(1) == "['Dashboard', 'Layout', '_Plotly'] 2 1"
    wait_for_points(book.dashboard(0), "returns", "mean", 1)


def test_a_stored_run_follows_its_writer_without_torch_or_buttons(notebook, evaluator_for, tmp_path):
    from tests.helpers import Countdown, linear

    writer = evaluator_for(Countdown, linear(), run_dir=tmp_path, num_trajectories=2)
    writer.evaluate()
    book = notebook(
        f"import sys\nfrom rleval_nb import load_run\nload_run({str(tmp_path)!r})", "print('torch' in sys.modules)"
    )
    book.run(0)
    dashboard = book.dashboard(0)
    wait_for_points(dashboard, "returns", "mean", 1)
    writer.evaluate(linear(bias=2))
    wait_for_points(dashboard, "returns", "mean", 2)
    expect(dashboard.locator(".rl-title").get_by_role("button")).to_have_text(["Export report"])
    tab(dashboard, "Episodes")
    expect(button(dashboard, "Replay")).to_have_count(0)
    assert book.run(1) == "False"


RESUMED = """
    from rleval_nb import Evaluator
    from rleval_nb.engine import watchdog
    from tests.helpers import *

    gate = Gate()
    gate.opened.set()
    evaluator = Evaluator(
        gate.env, linear(), num_trajectories=5, name="resumed", tags={"algo": "<b>ppo", "seed": 1}, every=1000,
        busy_policy="skip", keep_best=1, keep_mb=0, seed=2**62 + 1,
        metrics_fn=lambda batch: {"effort": batch["action"].sum()},
    )
    for step, bias in enumerate((1, 2, 3, 6, 2), 1):
        evaluator.evaluate(linear(bias=bias), step * 1000)
    evaluator
"""
RESUMING = """
    for step, bias in enumerate((3.5, 4, 4.5, 5), 3):
        evaluator.evaluate(linear(bias=bias), step * 1000)
    _ = evaluator.evaluate(evaluator.run.snapshot(evaluator.run.best))
"""
HANGING = """
    gate.opened.clear()
    watchdog.HANG_SECONDS = 1
    for step in (7000, 8000, 9000):
        evaluator.tick(step)
"""


def test_a_resumed_run_a_thinned_snapshot_and_a_hang(notebook):
    book = notebook(RESUMED, RESUMING, HANGING, viewport={"width": 1280, "height": 2000})
    book.run(0)
    dashboard = book.dashboard(0)
    wait_for_points(dashboard, "returns", "mean", 5)
    book.run(1)
    wait_for_points(dashboard, "returns", "off the curve", 1)
    assert trace(dashboard, "returns", "mean") == [4, 8, 14, 16, 18, 20]
    assert trace(dashboard, "returns", "earlier attempts", "x") == [3000, 4000, 5000]
    assert trace(dashboard, "metric: effort", "effort, earlier") == [60, 120, 40]
    expect(dashboard.locator(".rl-tags > span")).to_have_text(["algo <b>ppo", "seed 1"])
    expect(fact(dashboard, "Best")).to_contain_text("from an earlier attempt")

    book.run(2)
    expect(state(dashboard)).to_have_text("Hanging")
    expect(dashboard.locator(".rl-missed")).to_contain_text("2 requests skipped")
    expect(status(dashboard)).to_contain_text("in Gated.step (helpers.py")
    screenshot(dashboard, "resumed")
    button(dashboard, "Cancel").click()
    expect(status(dashboard)).to_contain_text("Cancelled the evaluation at step 7,000.")

    click_at(dashboard, "returns", 2000, 8)
    expect(dashboard).to_contain_text("This snapshot was thinned out")
    expect(button(dashboard, "Replay episode")).to_have_count(0)
    expect(column(dashboard, 2)).to_have_text([str(2**62 + 1 + i) for i in range(5)])
    book.use_theme("dark")
    screenshot(dashboard, "thinned-dark")
    button(dashboard, "nearest that is kept: #9 at training step 6,000").click()
    expect(button(dashboard, "Replay episode")).to_have_count(5)
    tab(dashboard, "Overview")
    screenshot(dashboard, "resumed-dark")
