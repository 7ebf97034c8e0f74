"""should_stop: a confirmed target, patience, and the button."""

from itertools import count

import pytest
from scipy import stats

from rleval_nb import Task, load_run
from rleval_nb.run.reader import Reader
from rleval_nb.view import kernel
from tests.helpers import Costly, Countdown, Gate, linear
from tests.page import Page


class Lucky(Countdown):
    """Pays once: the action times 10 on the first seeds, and the action plus or minus 5 on all others."""

    def step(self, action):
        reward = action[0] * 10 if self.start < 1_000 else action[0] + (5 if self.start % 2 else -5)
        return self.observe(), float(reward), True, False, {}


def score(evaluator, step, bias, **rule):
    evaluator.evaluate(linear(bias=bias), step)
    evaluator.should_stop(**rule), evaluator.wait()
    return evaluator.should_stop(**rule)


def confirmed(run):
    return [(result.step, len(result.returns), result.mean) for result in run.results if result.confirms]


def test_only_the_lower_end_on_fresh_seeds_stops_training(evaluator_for, tmp_path):
    evaluator = evaluator_for(Lucky, linear(), num_trajectories=2, run_dir=tmp_path, keep_best=0, keep_mb=0)
    margin = -stats.ttest_1samp([5, -5] * 50, 0).confidence_interval()[0]
    assert 0.5 < margin < 1.25
    stops = [score(evaluator, step, bias, target=20) for step, bias in enumerate((1, 3, 20.5, 21.25, 50))]
    assert stops == [False, False, False, True, True] and evaluator.run.stop_reason == "target"
    assert confirmed(evaluator.run) == [(1, 100, 3), (2, 100, 20.5), (3, 100, 21.25)]
    seeds = [seed for result in evaluator.run.results if result.confirms for seed in result.seeds]
    assert len(set(seeds)) == 300 and min(seeds) > 1
    run = load_run(tmp_path)
    run.snapshot(run.results[-2]).load_into(restored := linear())
    assert (run.stop_reason, restored.bias.item(), run.figure().layout.shapes[0].y0) == ("target", 21.25, 20)
    assert "Stopped. At step 3: the snapshot of step 3 is confirmed at the target, 20" in repr(run)


def test_it_never_waits_and_a_confirmation_goes_ahead_of_the_queue(evaluator_for):
    gate = Gate()
    evaluator = evaluator_for(
        gate.env, linear(), num_trajectories=1, every=1, busy_policy="queue", keep_mb=0, keep_best=0
    )
    for step in (1, 2, 3):
        evaluator.tick(step)
        assert not evaluator.should_stop(target=2)
    gate.wait_until_entered()
    assert not evaluator.should_stop(target=2) and evaluator.run.stop_reason is None
    gate.opened.set()
    evaluator.wait()
    assert evaluator.should_stop(target=2) and [each.confirms for each in evaluator.run.results] == [
        None,
        1,
        None,
        None,
    ]


def test_results_from_before_the_first_call_count_and_a_higher_target_goes_on(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=5)
    assert score(evaluator, 1, 2, target=7) and not evaluator.should_stop()
    assert not score(evaluator, 2, 2, target=30) and evaluator.run.stop_reason is None
    assert score(evaluator, 3, 10, target=30) and [step for step, *_ in confirmed(evaluator.run)] == [1, 3]


def test_patience_counts_evaluations_of_training_without_a_new_best(evaluator_for):
    evaluator = evaluator_for(Countdown, policy := linear(bias=0), num_trajectories=1)
    assert not any(score(evaluator, step, bias, patience=3) for step, bias in enumerate((1, 1, 0, 2, 2, 1)))
    page = Page(evaluator)
    page.send("evaluate"), evaluator.wait()
    evaluator.confirm(), evaluator.evaluate(evaluator.snapshot())
    assert len(evaluator.run.results) == 9 and not evaluator.should_stop(patience=3)
    evaluator.evaluate(policy, step=6)
    assert evaluator.should_stop(target=99, patience=3) and evaluator.run.stop_reason == "patience"
    assert score(evaluator, 7, 50, patience=3) and not evaluator.should_stop(patience=4)


@pytest.mark.parametrize("rule", [{"target": 3}, {"patience": 2}])
@pytest.mark.parametrize("again", ["steps go back", "a new evaluator"])
def test_an_earlier_attempt_does_not_stop_the_next(evaluator_for, tmp_path, rule, again):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=5, run_dir=tmp_path)
    assert [score(evaluator, step, 1, **rule) for step in (10, 20, 30)][-1]
    evaluator.tick(30)
    if again == "a new evaluator":
        evaluator = evaluator_for(Countdown, linear(), num_trajectories=5, run_dir=tmp_path)
    evaluator.tick(1 if again == "steps go back" else 31)
    assert not evaluator.should_stop(**rule) and evaluator.run.stop_reason is None
    assert not score(evaluator, 10 if again == "steps go back" else 40, 0.1, **rule)
    assert load_run(tmp_path).stop_reason is None


def test_a_result_that_was_on_its_way_when_the_steps_went_back_does_not_count(evaluator_for):
    evaluator = evaluator_for((gate := Gate()).env, linear(), num_trajectories=1, every=10)
    evaluator.tick(10), evaluator.should_stop(target=1), evaluator.tick(1)
    gate.opened.set(), evaluator.wait()
    assert not evaluator.should_stop(target=1) and not evaluator.pending


def test_the_target_goes_by_best_by(evaluator_for):
    evaluator = evaluator_for(Costly, linear(), success_key="is_success", best_by="success_rate", num_trajectories=2)
    low = stats.binomtest(50, 100).proportion_ci(method="wilson")[0]
    assert not score(evaluator, 1, 100, target=low + 0.001) and evaluator.should_stop(target=low - 0.001)
    with pytest.warns(RuntimeWarning, match=r"target=1 cannot be confirmed.*0\.963"):
        assert not score(evaluator, 2, 1, target=1)


def test_a_metric_without_an_interval_is_confirmed_by_its_value_and_says_so(evaluator_for):
    evaluator = evaluator_for(
        Countdown, linear(), metrics_fn=lambda batch: {"top": batch["action"].max()}, best_by="top"
    )
    with pytest.warns(RuntimeWarning, match="no interval.*unconfirmable-target"):
        assert score(evaluator, 1, 3, target=3)


def test_the_button_shows_once_the_loop_asks(evaluator_for):
    evaluator = evaluator_for(Countdown, linear())
    page = Page(evaluator)
    assert page.wait_for(lambda state: state["status"]["stopping"] is None) and not evaluator.should_stop()
    page.wait_for(lambda state: state["status"]["stopping"] == "possible")
    page.send("stop")
    assert evaluator.should_stop() and evaluator.run.stop_reason == "user"
    page.wait_for(lambda state: state["status"]["stopping"] == "done" and state["run"]["stop"])


def test_a_cancelled_confirmation_is_not_tried_again(evaluator_for):
    evaluator = evaluator_for((gate := Gate()).env, linear(), num_trajectories=1)
    gate.opened.set(), evaluator.evaluate(), gate.opened.clear(), gate.entered.clear()
    evaluator.should_stop(target=1)
    gate.wait_until_entered()
    evaluator.cancel(), gate.opened.set(), evaluator.shutdown()
    assert not evaluator.should_stop(target=1) and not evaluator.run.failures and not evaluator.pending


@pytest.mark.parametrize("rule", [{"target": float("nan")}, {"target": "475"}, {"patience": 0}, {"patience": 1.5}])
def test_a_wrong_rule_is_named(evaluator_for, rule):
    with pytest.raises((TypeError, ValueError), match=next(iter(rule))):
        evaluator_for(Countdown, linear()).should_stop(**rule)


def test_a_confirmation_makes_no_call_of_the_users_raise(evaluator_for):
    evaluator = evaluator_for((gate := Gate()).env, linear(), num_trajectories=1, busy_policy="error", timeout=50)
    gate.opened.set(), evaluator.evaluate(), gate.opened.clear(), gate.entered.clear()
    evaluator.should_stop(target=1)
    gate.wait_until_entered()
    assert evaluator.state_dict()["step_counter"] == 1 and evaluator.trigger_eval()
    assert evaluator._engine.running.request.tasks[0].timeout == 50 * 100
    gate.opened.set()


@pytest.mark.parametrize("changed", [{"reset_options": {"bonus": 1}}, {"info_metrics": {"cost": "mean"}}])
def test_results_whose_best_by_meant_something_else_are_not_compared(evaluator_for, tmp_path, changed):
    def evaluator_with(**options):
        tasks = {"a": Costly, "b": Task(Costly, **{"info_metrics": {"cost": "sum"}} | options)}
        return evaluator_for(tasks, linear(), num_trajectories=2, best_by="b/reward", run_dir=tmp_path)

    evaluator_with().evaluate(linear(bias=50), step=1)
    evaluator = evaluator_with(**changed)
    assert not any(score(evaluator, step, step, patience=2) for step in (2, 3, 4)) and evaluator.run.best.step == 4


def test_a_target_that_changes_at_each_call_stores_little(evaluator_for, tmp_path):
    evaluator = evaluator_for(Countdown, linear(), run_dir=tmp_path)
    assert not any(evaluator.should_stop(target=target) for target in range(2_000))
    evaluator.shutdown()
    history = Reader(tmp_path).history
    assert history.rule.target == 1_999 and len(history.events) < 200


def test_a_first_tick_below_an_evaluated_step_begins_another_attempt(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(bias=0), num_trajectories=1)
    evaluator.evaluate(linear(bias=50), step=10_000)
    evaluator.tick(100)
    assert not evaluator.should_stop(target=40) and not score(evaluator, 200, 0, target=40)
    assert not confirmed(evaluator.run)


def test_a_task_whose_name_begins_with_anothers_has_its_interval(evaluator_for):
    tasks = {"nominal": Countdown, "mass": Countdown, "mass/2x": Lucky}
    evaluator = evaluator_for(tasks, linear(), num_trajectories=2, best_by="mass/2x/reward")
    assert not score(evaluator, 1, 20.5, target=20) and score(evaluator, 2, 21.25, target=20)


def test_a_stopped_loop_starts_afresh_in_a_later_cell_without_a_dashboard(evaluator_for, monkeypatch):
    evaluator, steps = evaluator_for(Countdown, linear(), num_trajectories=1), count(1)

    def run_cell(name, execution, begins_with_a_step=False):
        monkeypatch.setattr(kernel, "main_cell", lambda: (name, execution))
        taken = [evaluator.evaluate(step=next(steps)).step] if begins_with_a_step else []
        while not evaluator.should_stop(patience=2):
            taken.append(evaluator.evaluate(step=next(steps)).step)
        return taken

    assert run_cell("while", "1") == [1, 2, 3] and run_cell("a look", "2") == []
    assert run_cell("while", "3") == [4, 5] and run_cell("for", "4", begins_with_a_step=True) == [6, 7, 8]


def test_a_first_evaluate_between_the_last_result_and_the_last_tick_undoes_no_confirmation(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(bias=50), num_trajectories=1, every=100)
    evaluator.should_stop(target=40), evaluator.tick(100), evaluator.wait(), evaluator.tick(110)
    evaluator.evaluate(linear(bias=0), step=105)
    assert evaluator.should_stop(target=40)


def test_a_stopped_loop_on_another_thread_starts_afresh_with_a_new_cell(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1)
    assert [score(evaluator, step, 1, patience=2) for step in (1, 2, 3)] == [False, False, True]
    evaluator._buttons._new_cell()
    assert [score(evaluator, step, 1, patience=2) for step in (4, 5, 6)] == [False, False, True]


@pytest.mark.filterwarnings("ignore:.*task-failed")
def test_patience_does_not_run_out_on_a_key_that_has_had_no_number(evaluator_for):
    tasks = {"nominal": Countdown, "broken": lambda: 1 / 0}
    evaluator = evaluator_for(tasks, linear(), num_trajectories=1, best_by="broken/reward")
    assert not any(score(evaluator, step, 1, patience=2) for step in (1, 2, 3, 4))
