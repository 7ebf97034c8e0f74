"""One snapshot on several envs, and what goes with a task: reset options, figures from info, a timeout, best_by."""

import copy
import pickle
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from torchrl.envs import StepCounter, VecNormV2

from rleval_nb import EvaluationError, Task, compare, load_run
from rleval_nb.cli import main
from rleval_nb.engine import watchdog
from tests.conftest import need
from tests.helpers import (
    KINDS,
    PATIENCE,
    Costly,
    Countdown,
    Gate,
    Native,
    Walk,
    batched,
    codes,
    lengths,
    linear,
    plain_loop,
    trained,
    transformed,
)

TASKS = {"nominal": Costly, "heavy": Task(partial(Costly, 0.5), info_metrics={"cost": "sum"})}
BACKENDS = ["thread", "process", pytest.param("ray", marks=pytest.mark.ray)]


class Broken(Countdown):
    def step(self, action):
        raise OSError("the simulator is gone")


class Endless(Countdown):
    def step(self, action):
        return self.observe(), 0.0, False, False, {}


class Logger(dict):
    def log_scalar(self, name, value, step=None):
        self[name] = value, step


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_task_has_its_own_numbers_and_its_own_failures(evaluator_for, backend, request):
    if backend == "ray":
        request.getfixturevalue("ray_cluster")
    tasks = TASKS | {"broken": Broken, "slow": Task(Endless, max_steps=10**9, timeout=0.2)}
    tasks["bonus"] = Task(Costly, reset_options={"bonus": 10}, seed=3, num_trajectories=2, max_steps=None)
    logger, workers = Logger(), {} if backend == "thread" else {"num_workers": 2}
    evaluator = evaluator_for(
        tasks, linear(bias=2), num_trajectories=4, max_steps=4, backend=backend, logger=logger, **workers
    )
    with pytest.warns(RuntimeWarning, match=r"The task '(broken|slow)' failed at step 7.*\[task-failed\]"):
        result = evaluator.evaluate(step=7)
    returns = {name: each.returns.tolist() for name, each in result.tasks.items()}
    assert returns == {"nominal": [4, 6, 8, 8], "heavy": [2, 3, 4, 4], "bonus": [60, 72]}
    assert (result.mean, result["eval/heavy/reward"], result["eval/heavy/cost"]) == (6.5, 3.25, (3 + 6 + 10 + 10) / 4)
    assert result.tasks["heavy"]["eval/cost"] == 7.25 and "eval/cost" not in result
    assert logger == {name: (value, 7) for name, value in result.items()}
    broken, slow = evaluator.run.failures
    assert (broken.task, slow.task) == ("broken", "slow") and "'broken'" in broken.message
    assert "simulator is gone" in broken.message and "timed out: timeout=0.2 s" in slow.message
    assert len(evaluator.run.results) == 1


def test_all_tasks_get_one_snapshot_and_count_as_one_request(evaluator_for):
    gate, policy = Gate(), linear()
    evaluator = evaluator_for({"held": gate.env, "other": Countdown}, policy, num_trajectories=2, busy_policy="skip")
    assert evaluator.trigger_eval()
    gate.wait_until_entered()
    policy.bias.data += 100
    assert not evaluator.trigger_eval()
    gate.opened.set()
    assert evaluator.wait().tasks["other"].returns.tolist() == lengths(2)


def test_a_failing_headline_fails_the_evaluation(evaluator_for):
    evaluator = evaluator_for({"first": Broken, "second": Countdown}, linear())
    with pytest.raises(EvaluationError, match="task 'first'.*simulator is gone"):
        evaluator.evaluate()
    assert [each.task for each in evaluator.run.failures] == ["first"] and not evaluator.run.results


def test_every_kind_of_agent_plays_every_task(evaluate):
    tasks = {"plain": "FrozenLake-v1", "long": Task(partial(gym.make, "FrozenLake-v1", map_name="8x8"), seed=5)}
    table = np.random.default_rng(0).random((64, 4))
    result = evaluate(tasks, table, act=lambda table, state: table[state].argmax(), info_metrics={"prob": "mean"})
    expected = plain_loop(tasks["long"]._env, lambda state: table[int(state)].argmax(), range(5, 25))
    assert result.tasks["long"].returns.tolist() == expected and result["eval/long/prob"] == pytest.approx(1 / 3)


def test_each_task_gets_the_snapshots_statistics_and_is_named_in_its_own_warnings(evaluator_for):
    def make_env(env=Countdown):
        return transformed(VecNormV2(["observation"], decay=1.0), env=env)

    def shifted():
        return gym.wrappers.TransformObservation(Countdown(), lambda observation: observation + 10**6, None)

    tasks = {"a": make_env, "b": make_env, "far": partial(make_env, shifted)}
    evaluator = evaluator_for(tasks, linear((1, 0, 0)), train_env=trained(make_env(), 1_000), num_trajectories=3)
    with pytest.warns(RuntimeWarning, match="In task 'far': "):
        a, b, far = evaluator.evaluate().tasks.values()
    assert a.returns.tolist() == b.returns.tolist() and not a.warnings and "out-of-range" in codes(far.warnings)


def test_a_stored_run_has_the_tasks_in_every_form(evaluator_for, tmp_path, capsys):
    need("av")
    evaluator = evaluator_for(TASKS, linear(), num_trajectories=3, run_dir=tmp_path)
    result = evaluator.evaluate(step=5)
    replay = evaluator.replay(result.tasks["heavy"], 2)
    assert replay.rewards.tolist() == [0.5] * 4 and not replay.warnings
    assert evaluator.replay(result, 2).rewards.tolist() == [1] * 4
    confirmed = evaluator.confirm(result.tasks["heavy"], num_trajectories=5)
    assert confirmed.returns.tolist() == [n / 2 for n in lengths(5, 1_000_000)] and confirmed.confirms == result.id
    run = load_run(tmp_path)
    assert run.results[0] == result == pickle.loads(pickle.dumps(result)) and list(run.results[1].tasks) == list(TASKS)
    frame = run.to_pandas().query("not confirmation")
    assert frame.task.tolist() == ["nominal"] * 3 + ["heavy"] * 3 and frame.on_curve.all()
    assert frame.cost.fillna(-1).tolist() == [-1, -1, -1, 3, 6, 10]
    band, line = run.figure("cost", task="heavy").data
    assert line.y == (pytest.approx(19 / 3),)
    assert band.y[::-1] == pytest.approx(stats.ttest_1samp([3, 6, 10], 0).confidence_interval())
    assert [(each.name, each.y) for each in run.figure("tasks").data[1::2]] == [("nominal", (3,)), ("heavy", (1.5,))]
    assert main(["show", str(tmp_path)]) == 0
    gap = stats.ttest_rel([1, 1.5, 2], [2, 3, 4]).confidence_interval()
    assert f"gap to the headline -1.50 ({gap[0]:.2f} to {gap[1]:.3f}), cost 6.33" in capsys.readouterr().out


def test_naming_the_env_of_a_stored_run_keeps_its_curve_and_its_snapshots(evaluator_for, tmp_path):
    first = evaluator_for(Costly, linear(bias=2), num_trajectories=2, run_dir=tmp_path).evaluate(step=1)
    evaluator = evaluator_for(TASKS, linear(), num_trajectories=2, run_dir=tmp_path)
    later = evaluator.evaluate(step=2)
    assert evaluator.run.to_pandas().on_curve.all() and evaluator.run.best.id == first.id and first.tasks == {}
    assert evaluator.confirm(num_trajectories=2).returns.tolist() == [4, 6]
    with pytest.raises(EvaluationError, match="task 'heavy', which this evaluator lacks"):
        evaluator_for(Costly, linear(), run_dir=tmp_path).confirm(later.tasks["heavy"])


def test_tasks_are_paired_only_on_request(evaluate):
    tasks = evaluate(TASKS | {"other": Task(Costly, seed=1)}, linear(), num_trajectories=4).tasks
    a, b = tasks["nominal"], tasks["heavy"]
    with pytest.warns(UserWarning, match=r"settings differ \(task\)"):
        assert not compare(a, b).paired
    paired = compare(a, b, paired=True)
    assert paired.interval == pytest.approx(stats.ttest_rel(a.returns, b.returns).confidence_interval())
    assert paired.paired and not compare(a, a, paired=False).paired
    with pytest.raises(ValueError, match="equal seeds"):
        compare(a, tasks["other"], paired=True)


@pytest.mark.parametrize("kind", [*KINDS, "act"])
def test_reset_options_and_info_metrics_reach_every_kind_of_env(evaluator_for, kind):
    policy = {"act": lambda observation: np.ones(1, np.float32)} if kind == "act" else {"policy": linear()}
    make_env = Costly if kind == "act" else partial(batched, kind, Costly)
    options = {"reset_options": {"bonus": 2}, "info_metrics": {"cost": "sum", "is_success": "last"}}
    evaluator = evaluator_for(make_env, **policy, num_trajectories=5, **options)
    result, frame = evaluator.evaluate(), evaluator.run.to_pandas()
    assert result.returns.tolist() == [3 * n for n in lengths(5)] and not result.warnings
    assert frame.cost.tolist() == [n * (n + 1) / 2 for n in lengths(5)] and frame.is_success.tolist() == [0, 1, 0, 1, 0]


def test_other_reset_options_start_another_curve(evaluator_for, tmp_path):
    def evaluator_with(options):
        return evaluator_for(Costly, linear(), num_trajectories=1, run_dir=tmp_path, reset_options=options)

    options = {"bonus": np.float32(9), "goal": np.zeros(99), "level": (1, 2), "rule": object()}
    first = evaluator_with(options).evaluate(step=1)
    evaluator_with(copy.deepcopy(options)).evaluate(step=2)
    assert load_run(tmp_path).to_pandas().on_curve.all()
    plain = evaluator_with(None)
    assert plain.run.best is None and plain.evaluate(step=3).mean == plain.run.best.mean == 2
    with pytest.raises(EvaluationError, match="played with reset_options"):
        plain.confirm(first)


def test_an_env_without_gymnasiums_reset_refuses_options(evaluate):
    with pytest.raises(EvaluationError, match="reset_options are for Gymnasium's reset, which Walk lacks"):
        evaluate(Walk, linear(), reset_options={"level": 1})


class Patchy(Countdown):
    """Reports its step on odd steps, and nothing for seed 0."""

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"x": np.array([self.steps]), "inner": {"x": -self.steps}} if self.start and self.steps % 2 else {}
        return *outcome, info | {"name": "text", "pair": np.zeros(2), "never": None}


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("sum", [0, 4, 4, 9]),
        ("mean", [None, 2, 2, 3]),
        ("min", [None, 1, 1, 1]),
        ("max", [None, 3, 3, 5]),
        ("last", [None, 3, 3, 5]),
    ],
)
def test_a_reduction_goes_over_the_steps_that_have_the_key(evaluator_for, how, expected):
    evaluator = evaluator_for(Patchy, linear(), num_trajectories=4, num_envs=3, info_metrics={"x": how})
    result, measured = evaluator.evaluate(), [each for each in expected if each is not None]
    np.testing.assert_equal(evaluator.run.to_pandas().x.to_numpy(), np.array(expected, float))
    assert result["eval/x"] == np.mean(measured) and codes(result.warnings) == ["unmeasured-metric"] * (how != "sum")


def test_entries_and_nested_keys_are_metrics_too(evaluate):
    nested = evaluate(Patchy, linear(), num_trajectories=2, info_metrics={("inner", "x"): "sum"})
    entry = evaluate(
        lambda: transformed(StepCounter()), linear(), num_trajectories=3, info_metrics={"step_count": "max"}
    )
    assert (nested["eval/inner.x"], entry["eval/step_count"]) == (-2, 3)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Costly, {"info_metrics": {"cots": "sum"}}, "'cots' appeared neither.*'cost', 'is_success', 'observation'"),
        (Costly, {"success_key": "success"}, "'success' appeared neither.*'is_success'"),
        (Costly, {"best_by": "cost"}, "best_by='cost' is not among.*'reward'.*info_metrics"),
        (Native, {"info_metrics": {"observation": "sum"}}, r"an entry of shape \(3,\)"),
        (Patchy, {"info_metrics": {"name": "last"}}, "'name', which is a str"),
        (Patchy, {"info_metrics": {"pair": "last"}}, r"an array of shape \(2,\)"),
    ],
)
def test_a_key_that_gives_no_number_is_an_error_that_says_why(evaluate, env, options, message):
    with pytest.raises(EvaluationError, match=message):
        evaluate(env, linear(), num_trajectories=3, **options)


class Careful(Countdown):
    """An episode is a success while the action is below the seed's own bound."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"safe": bool(action[0] < 2 + self.start)}


def test_best_by_chooses_and_keeps_the_best_and_ties_go_to_the_higher_return(evaluator_for, tmp_path):
    options = {"num_trajectories": 3, "success_key": "safe", "keep_best": 1, "keep_mb": 0, "run_dir": tmp_path}
    evaluator = evaluator_for(Careful, linear(), best_by="success_rate", **options)
    for step, bias in enumerate((0.5, 1.5, 1.0, 9, 2.5, 3)):
        evaluator.evaluate(linear(bias=bias), step)
    assert evaluator.run.best.step == load_run(tmp_path).best.step == 1
    assert "Best so far: 100% (95%: 44% to 100%; by success_rate; return 4.50; step 1)" in repr(evaluator)
    by_return = evaluator_for(Careful, linear(), **options)
    by_return.evaluate(step=6)
    by_return.run.snapshot(by_return.run.results[1]).load_into(restored := linear())
    assert by_return.run.best.step == 3 and restored.bias.item() == 1.5


def test_a_result_that_only_happens_to_lack_best_by_stands(evaluator_for):
    def metrics(batch):
        return {"size": 1 / int(batch["action"].max())}

    evaluator = evaluator_for(Countdown, linear(), metrics_fn=metrics, best_by="eval/size", num_trajectories=1)
    for bias in (0, 4, 2, 8):
        evaluator.evaluate(linear(bias=bias))
    assert (len(evaluator.run.results), evaluator.run.best["eval/size"]) == (4, 0.5)


@pytest.mark.parametrize("stuck", ["first", "second"])
def test_a_timeout_ends_a_step_that_never_returns(evaluator_for, monkeypatch, stuck):
    monkeypatch.setattr(watchdog, "OVERTIME_SECONDS", 0)
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.02)
    gate, tasks = Gate(), dict.fromkeys(["first", "second", "third"], Countdown)
    evaluator = evaluator_for(tasks | {stuck: Task(gate.env, timeout=1)}, linear(), num_trajectories=2)
    before = set(threading.enumerate())
    evaluator.trigger_eval()
    result, (failure,) = evaluator.wait(PATIENCE), evaluator.run.failures
    assert failure.task == stuck and "timed out" in failure.message and "Gated.step" in failure.message
    assert result is None if stuck == "first" else [each.mean for each in result.tasks.values()] == [2.5, 2.5]
    gate.opened.set()
    assert list(evaluator.evaluate().tasks) == list(tasks)
    evaluator.shutdown()
    assert len(evaluator.run.failures) == 1 and len(evaluator.run.results) == 1 + (stuck == "second")
    assert not [each for each in set(threading.enumerate()) - before if each.join(PATIENCE) or each.is_alive()]


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        ({}, {}, ValueError, "at least one"),
        ({1: Costly}, {}, ValueError, "strings as names"),
        ({str(i): Costly for i in range(257)}, {}, ValueError, "at most 256"),
        ({"a": Costly, "b": 5}, {}, TypeError, "In task 'b': env must be"),
        (Costly, {"info_metrics": ["cost"]}, TypeError, "must map keys to reductions"),
        (Costly, {"info_metrics": {"cost": "total"}}, ValueError, "Choose from 'sum'"),
        (Costly, {"info_metrics": {"length": "sum"}}, ValueError, "have already"),
        (Costly, {"reset_options": 3}, TypeError, "must be a dict"),
        (Costly, {"timeout": 0}, ValueError, "above 0"),
        (Costly, {"timeout": torch.nan}, ValueError, "above 0"),
        (Costly, {"best_by": None}, TypeError, "best_by must be"),
    ],
)
def test_a_wrong_argument_is_named(evaluator_for, env, options, error, message):
    with pytest.raises(error, match=message):
        evaluator_for(env, linear(), **options)


def test_another_headline_starts_another_curve_and_confirms_no_other_tasks_result(evaluator_for, tmp_path):
    easy, hard, options = partial(Costly, 10), Costly, {"num_trajectories": 1, "run_dir": tmp_path}
    first = evaluator_for({"easy": easy, "hard": hard}, linear(), **options).evaluate(step=1)
    evaluator = evaluator_for({"hard": hard, "easy": easy}, linear(), **options)
    assert [evaluator.evaluate(linear(bias=step), step).mean for step in (2, 3)] == [4, 6] and first.mean == 20
    assert evaluator.run.best.step == 3 and not evaluator.should_stop(patience=2)
    assert evaluator.run.to_pandas().query("on_curve").step.unique().tolist() == [2, 3]
    assert evaluator.confirm(first, num_trajectories=1).mean == 20
    with pytest.raises(EvaluationError, match="task 'easy', which this evaluator lacks"):
        evaluator_for({"hard": hard}, linear(), **options).confirm(first)


def test_a_cost_that_has_appeared_may_vanish_once_the_policy_is_safe(evaluator_for):
    class Risky(Countdown):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"cost": 1, "force": 3} if action[0] > 1 else {}

    evaluator = evaluator_for(Risky, linear(), num_trajectories=1, info_metrics={"cost": "sum", "force": "max"})
    unsafe, safe = evaluator.evaluate(linear(bias=2)), evaluator.evaluate()
    assert (unsafe["eval/cost"], unsafe["eval/force"], safe["eval/cost"]) == (2, 3, 0)
    assert "eval/force" not in safe and codes(safe.warnings) == ["unmeasured-metric"]


def test_tasks_that_reduce_one_key_in_two_ways_say_so(evaluator_for):
    tasks = {how: Task(Costly, info_metrics={"cost": how}) for how in ("sum", "max")}
    evaluator = evaluator_for(tasks, linear(), num_trajectories=1)
    evaluator.evaluate()
    assert "cost 3.00 (no interval, sum)" in repr(evaluator) and "cost 2.00 (no interval, max)" in repr(evaluator)
