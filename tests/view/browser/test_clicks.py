"""The buttons work while a cell is running."""

import pytest
from playwright.sync_api import expect

from tests.view.browser.dashboards import state, status
from tests.view.browser.notebook import button, plot, screenshot, trace, wait_for_points

SET_UP = """
    import os, time, ipykernel, torch
    from rleval_nb import Evaluator
    from tests.helpers import *

    torch.set_num_threads(1)
    env, actor = normalised_pendulum(), gaussian_actor()
    env.rollout(200)
    optimiser = torch.optim.Adam(actor.parameters(), 1e-2)

    def train(until, tick=False):
        print("training", flush=True)
        frames = 0
        while not os.path.exists(until):
            batch = env.rollout(20, actor).detach()
            frames += 20
            optimiser.zero_grad()
            actor.get_dist(batch).rsample().square().mean().backward()
            optimiser.step()
            if tick:
                evaluator.tick(frames)

    evaluator = Evaluator(normalised_pendulum, actor, train_env=env, num_trajectories=5, name="</script><b>x", %s)
    evaluator
"""
COUNT = "evaluator.wait(); print(len(evaluator.run.results), ipykernel.version_info[0])"


def start_training(book, index=1):
    book.start(index)
    expect(book.cell(index).locator(".jp-OutputArea")).to_contain_text("training")


@pytest.mark.parametrize(("kernel", "version", "tick"), [("current", 7, False), ("ipykernel6", 6, True)])
def test_train_click_watch_and_export_during_a_busy_cell(notebook, open_report, kernel, version, tick):
    book = notebook(SET_UP % "", f"train('stop', tick={tick})", "print('queued')", COUNT, kernel=kernel)
    book.run(0)
    dashboard = book.dashboard(0)
    expect(dashboard).to_contain_text("No evaluations yet")
    expect(dashboard.locator("h2")).to_have_text("</script><b>x")
    screenshot(dashboard, "empty")
    start_training(book)
    book.start(2)

    for clicks in (1, 2):
        button(dashboard, "Evaluate now").click()
        wait_for_points(dashboard, "returns", "mean", clicks)
        wait_for_points(dashboard, "count", "count", clicks)
    counts, means = trace(dashboard, "count", "count"), trace(dashboard, "mean", "0")
    assert counts[1] > counts[0] > 200 and means[0] != means[1]
    assert len(trace(dashboard, "returns", "episode")) == 10
    returns = trace(dashboard, "returns", "mean")
    with book.page.expect_download() as download:
        button(dashboard, "Export report").click()
    download.value.save_as(book.folder / "report.html")
    assert book.is_busy and book.printed(2) == ""

    book.touch("stop")
    book.finish()
    assert (book.printed(1), book.printed(2)) == ("training", "queued")
    assert book.run(3) == f"2 {version}"  # the clicks arrive again after the cell, and count once

    report = open_report(book.folder / "report.html")
    expect(report.locator("h1")).to_have_text("</script><b>x")
    assert trace(report.locator("body"), "returns", "mean") == returns

    button(dashboard, "Evaluate now").click()  # with an idle kernel
    wait_for_points(dashboard, "returns", "mean", 3)


WHOLE = """
    import os, time, torch
    from rleval_nb import Evaluator
    from tests.helpers import *

    def hold(name):
        print(name, flush=True)
        while not os.path.exists(name):
            time.sleep(0.01)

    def update():
        # Whole weights earn 2 for one episode, and torn ones 202.
        policy.bias.data += 100
        hold("torn")
        while not evaluator._buttons.clicks:  # the page also says that it waits while a click is on its way
            time.sleep(0.01)
        policy.weight.data[0, 2] -= 100

    class Slow(torch.optim.Optimizer):
        def step(self):
            update()

    policy = linear()
    evaluator = Evaluator(Countdown, policy, num_trajectories=1)
    evaluator
"""


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_click_never_gets_torn_weights(notebook, by_hand):
    loop = "update(); hold('later'); evaluator.tick(7)" if by_hand else "Slow(policy.parameters(), {}).step()"
    book = notebook(WHOLE, f"hold('collecting'); {loop}; hold('stop')")
    book.run(0)
    dashboard, output = book.dashboard(0), book.cell(1).locator(".jp-OutputArea")
    book.start(1)
    expect(output).to_contain_text("collecting")
    button(dashboard, "Evaluate now").click()  # nothing has been updated yet
    wait_for_points(dashboard, "returns", "mean", 1)

    book.touch("collecting")
    expect(output).to_contain_text("torn")
    button(dashboard, "Evaluate now").click()
    expect(button(dashboard, "waiting for the cell")).to_be_visible()
    book.touch("torn"), book.touch("later")
    wait_for_points(dashboard, "returns", "mean", 2)
    expect(button(dashboard, "waiting for the cell")).to_have_count(0)
    if not by_hand:
        button(dashboard, "Evaluate now").click()  # long after the last optimiser step
        wait_for_points(dashboard, "returns", "mean", 3)
    assert set(trace(dashboard, "returns", "mean")) == {2} and book.is_busy
    book.touch("stop")


def test_without_the_hook_a_click_waits_for_the_cell_and_says_so(notebook):
    book = notebook(SET_UP % "kernel_hook=False", "train('stop', tick=True)", COUNT)
    book.run(0)
    dashboard = book.dashboard(0)
    start_training(book)
    button(dashboard, "Evaluate now").click()
    expect(button(dashboard, "Evaluate now")).to_have_text("Waiting…")
    expect(status(dashboard)).to_contain_text("waiting for the cell")
    expect(dashboard).to_contain_text("No evaluations yet")
    book.touch("stop")
    wait_for_points(dashboard, "returns", "mean", 1)
    expect(button(dashboard, "Evaluate now")).to_have_text("Evaluate now")
    assert book.run(2) == "1 7"


SLOW_EPISODES = """
    import os, time
    from rleval_nb import Evaluator
    from tests.helpers import *

    class Held(Countdown):
        def step(self, action):
            if os.path.exists("fail"):
                raise ValueError("<i>broken</i> env")
            while self.steps == 3 and not os.path.exists("go"):
                time.sleep(0.01)
            return super().step(action)

    evaluator = Evaluator(Held, linear(), num_trajectories=4)
    evaluator
"""


def test_progress_cancel_failures_and_an_interrupt_during_a_busy_cell(notebook):
    book = notebook(
        SLOW_EPISODES, "print('training', flush=True)\nwhile True: time.sleep(0.01)", "print(evaluator.evaluate().mean)"
    )
    book.run(0)
    dashboard = book.dashboard(0)
    start_training(book)
    button(dashboard, "Evaluate now").click()
    expect(status(dashboard)).to_contain_text("Evaluating2 / 4 episodes")
    wait_for_points(dashboard, "returns", "running", 2)
    assert (
        trace(dashboard, "lengths", "running") == [2, 3]
        and dashboard.locator("progress").evaluate("bar => bar.value") == 0.5
    )
    button(dashboard, "Cancel").click()
    expect(state(dashboard)).to_have_text("Cancelled")
    expect(plot(dashboard, "returns")).to_have_count(0)

    book.touch("fail"), book.touch("go")
    button(dashboard, "Evaluate now").click()
    expect(status(dashboard)).to_contain_text("ValueError: <i>broken</i> env")
    button(dashboard, "Details").click()
    expect(dashboard.locator("pre:visible")).to_contain_text("in step")
    screenshot(dashboard, "failure")
    assert book.printed(1) == "training"

    (book.folder / "fail").unlink()
    book.command("notebook:interrupt-kernel")
    book.finish()
    assert "failed" in book.run(2) and "3.5" in book.printed(2).split()


LEARN = """
    import os, time, torch
    from stable_baselines3.common.callbacks import ConvertCallback
    from rleval_nb import Evaluator
    from tests.sb3.helpers import normalised_ppo, pendulum

    torch.set_num_threads(1)
    model = normalised_ppo()
    evaluator = Evaluator(pendulum, model, num_trajectories=5, name="PPO", feature_names=["cosine", "sine", "spin"])
    evaluator
"""
UNTIL_STOP = """
    print("training", flush=True)
    goes_on = ConvertCallback(lambda *_: time.sleep(0.002) or not os.path.exists("stop"))  # leaves the browser a core
    model.learn(10**9, callback=[evaluator.callback(), goes_on]);
"""


def test_evaluate_now_works_during_learn_and_shows_vecnormalize(notebook):
    book = notebook(LEARN, UNTIL_STOP)
    book.run(0)
    dashboard = book.dashboard(0)
    start_training(book)
    for clicks in (1, 2):
        button(dashboard, "Evaluate now").click()
        wait_for_points(dashboard, "returns", "mean", clicks)
        wait_for_points(dashboard, "count", "count", clicks)
    counts, steps = trace(dashboard, "count", "count"), trace(dashboard, "returns", "mean", "x")
    assert book.is_busy and counts[1] > counts[0] > 1_000 and steps[1] > steps[0]
    book.touch("stop")
    book.finish()
    wait_for_points(dashboard, "returns", "mean", 3)  # the final policy
    screenshot(dashboard, "sb3-light")
    book.use_theme("dark")
    dashboard.get_by_role("tab", name="Normalisers").click()
    expect(plot(dashboard, "inputs")).to_be_visible()
    screenshot(dashboard, "sb3-dark")
