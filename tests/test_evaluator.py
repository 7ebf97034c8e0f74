"""The public calls, the busy policies, and the life of an evaluator."""

import _thread
import gc
import io
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from tensordict import TensorDict

import rleval_nb
from rleval_nb import EvaluationError, Evaluator
from rleval_nb.engine.backlog import MAX_WAITING
from rleval_nb.view import progress_bar
from tests.helpers import PATIENCE, Countdown, Gate, lengths, linear, on_path
from tests.page import Page


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.opened.set()


@pytest.fixture
def gated(evaluator_for, gate):
    """Makes an evaluator that is in the middle of an evaluation at step 0."""

    def make(policy=None, **options):
        evaluator = evaluator_for(gate.env, linear() if policy is None else policy, num_trajectories=1, **options)
        assert evaluator.trigger_eval(step=0)
        gate.wait_until_entered()
        return evaluator

    return make


def steps(evaluator):
    return [result.step for result in evaluator.run.results]


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "rleval-worker"]


def test_a_result_has_torchrls_keys_and_a_t_interval(evaluator_for):
    seen = []
    evaluator = evaluator_for(Countdown, linear(bias=2), num_trajectories=5, on_result=seen.append, log_prefix="val")
    result, returns = evaluator.evaluate(step=torch.tensor(7)), 2.0 * np.array(lengths(5))
    assert result.pop("val/fps") > 0
    assert result == {
        "val/reward": 8,
        "val/reward_std": pytest.approx(returns.std(ddof=1)),
        "val/num_episodes": 5,
        "val/episode_length": 4,
        "val/step": 7,
    }
    assert all(type(value) in (int, float) for value in result.values())
    assert result.interval == pytest.approx(stats.t.interval(0.95, 4, 8, stats.sem(returns)))
    assert isinstance(seen[0], TensorDict) and seen[0]["val/reward"] == 8


def test_changing_a_result_never_changes_the_run(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=2)
    result = evaluator.evaluate()
    result["eval/reward"], result.returns[:] = 0, 0
    result.warnings.append("mine")
    result.settings["seed"] = 5
    evaluator.run.results.clear()
    again = evaluator.run.latest
    assert (again["eval/reward"], again.returns.tolist(), again.warnings, again.settings["seed"]) == (
        2.5,
        [2, 3],
        [],
        0,
    )


def test_steps_count_requests_until_one_is_given(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1)
    evaluator.evaluate(), evaluator.evaluate()
    assert evaluator.run.figure("returns").layout.xaxis.title.text == "evaluation"
    evaluator.tick(50)
    snapshot = evaluator.snapshot()
    evaluator.evaluate(), evaluator.evaluate(step=80), evaluator.evaluate(), evaluator.evaluate(snapshot)
    assert steps(evaluator) == [0, 1, 50, 80, 80, 50]
    assert len({result.id for result in evaluator.run.results}) == 6
    assert evaluator.run.figure("returns").layout.xaxis.title.text == "training step"


def test_tick_evaluates_once_for_each_crossing(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, every=100, busy_policy="queue")
    for step in (0, 99, 100, 100, 150, 730, np.int64(799), 800.0, 50, 120):
        evaluator.tick(step)
    assert evaluator.wait() is None  # results of ticks are not for poll
    assert steps(evaluator) == [100, 730, 800, 120]


def test_trigger_eval_copies_the_weights_before_it_returns(gated, gate):
    policy = linear()
    evaluator = gated(policy)
    for weights in (None, policy.state_dict(), TensorDict.from_module(policy)):
        policy.bias.data.fill_(3)
        evaluator.trigger_eval(weights, step=1)
        policy.bias.data.fill_(100)
    gate.opened.set()
    assert [evaluator.wait().mean, evaluator.poll().mean, evaluator.poll()] == [2, 6, None]


@pytest.mark.parametrize(
    ("policy", "accepted", "expected"),
    [("latest", True, [0, 3]), ("queue", True, [0, 1, 2, 3]), ("skip", False, [0]), ("error", None, [0])],
)
def test_busy_policies(gated, gate, policy, accepted, expected):
    evaluator = gated(busy_policy=policy, every=3)
    for step in (1, 2):
        if accepted is None:
            with pytest.raises(RuntimeError, match="already pending"):
                evaluator.trigger_eval(step=step)
        else:
            assert evaluator.trigger_eval(step=step) is accepted
    evaluator.tick(3)
    assert evaluator.pending and evaluator.poll() is None and evaluator.wait(0.01) is None
    gate.opened.set()
    assert evaluator.wait().step == 0
    assert steps(evaluator) == expected and not evaluator.pending


@pytest.mark.parametrize("policy", ["latest", "skip", "error"])
def test_evaluate_and_clicks_are_never_skipped_or_replaced(gated, gate, policy):
    evaluator = gated(busy_policy=policy, every=1)
    page = Page(evaluator)
    page.send("evaluate")
    caller = threading.Thread(target=evaluator.evaluate, kwargs={"step": 5})
    caller.start()
    page.wait_for(lambda state: state["status"]["queued"] == 2)
    evaluator.tick(6), evaluator.tick(7)
    gate.opened.set()
    caller.join()
    evaluator.wait()
    assert steps(evaluator) == [0, 0, 5] + [7] * (policy == "latest")


def test_the_queue_has_a_bound(gated):
    evaluator = gated(busy_policy="queue")
    assert all(evaluator.trigger_eval() for _ in range(MAX_WAITING))
    with pytest.warns(RuntimeWarning, match=f"queue is full.*{MAX_WAITING} are waiting"):
        assert evaluator.trigger_eval() is False
    evaluator.cancel()


def test_a_click_evaluates_what_the_latest_request_did(evaluator_for):
    evaluator, live = evaluator_for(Countdown, linear(), num_trajectories=1), linear(bias=2)
    page = Page(evaluator)

    def click():
        page.send("evaluate")
        evaluator.wait()
        return evaluator.run.latest.mean, evaluator.run.latest.step

    assert click() == (2, 0)
    evaluator.trigger_eval(live, step=10)
    live.bias.data.fill_(3)
    evaluator.tick(20)
    assert click() == (6, 20)
    evaluator.trigger_eval(Evaluator.extract_weights(live), step=30)
    live.bias.data.fill_(4)
    evaluator.tick(40)
    assert click() == (6, 30)


@pytest.mark.parametrize("path", ["fast", "fast env", "general"])
def test_cancel_takes_effect_within_one_env_step(evaluator_for, gate, path):
    evaluator = evaluator_for(lambda: on_path(path, env=gate.env), linear(), busy_policy="queue", num_trajectories=5)
    evaluator.trigger_eval(), evaluator.trigger_eval()
    gate.wait_until_entered()
    evaluator.cancel()
    assert not evaluator.pending
    gate.opened.set()
    assert evaluator.evaluate().returns.tolist() == lengths(5)
    assert gate.steps == 1 + sum(lengths(5)) + lengths(1)[0]  # a check plays the first episode again
    assert len(evaluator.run.results) == 1 and not evaluator.run.failures


def test_interrupting_evaluate_cancels_it(evaluator_for, gate):
    evaluator = evaluator_for(gate.env, linear(), num_trajectories=1)
    interrupter = threading.Thread(target=lambda: (gate.wait_until_entered(), _thread.interrupt_main()))
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        evaluator.evaluate()
    interrupter.join()
    assert not evaluator.pending
    gate.opened.set()
    assert evaluator.evaluate().mean == 2 and len(evaluator.run.results) == 1


class Fragile(Countdown):
    def step(self, action):
        if action[0] < 0:
            raise ValueError("negative thrust")
        return super().step(action)


def test_evaluate_raises_with_the_causes_traceback(evaluator_for):
    evaluator = evaluator_for(Fragile, linear(), num_trajectories=1)
    with pytest.raises(EvaluationError, match="ValueError: negative thrust") as caught:
        evaluator.evaluate(linear(bias=-1))
    assert isinstance(caught.value.__cause__, ValueError)
    assert evaluator.evaluate().mean == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weights", [linear(bias=-1), {"weight": torch.zeros(1, 3)}])
def test_a_background_failure_warns_once_on_the_callers_thread(evaluator_for, weights, capfd):
    evaluator = evaluator_for(Fragile, linear(), num_trajectories=1)
    assert evaluator.trigger_eval(weights, step=4)
    with pytest.warns(RuntimeWarning, match="step 4 failed") as caught:
        assert evaluator.wait() is None
    assert len(caught) == 1 and caught[0].filename == __file__
    (failure,) = evaluator.run.failures
    assert failure.step == 4 and "Traceback" in failure.traceback and failure.message in str(caught[0].message)
    evaluator.tick(5), evaluator.trigger_eval()
    assert evaluator.wait().mean == 2
    assert capfd.readouterr() == ("", "")


def test_warnings_in_the_background_become_notes(evaluate, capfd):
    def make_env():
        warnings.warn("an old simulator", stacklevel=1)
        return Countdown()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        result = evaluate(make_env, linear(), num_trajectories=2)
        assert warnings.filters == filters
    assert (
        result.notes == ["Python warning: an old simulator [python-warning]"]
        and not caught
        and capfd.readouterr() == ("", "")
    )


def fail(*_args, **_kwargs):
    raise OSError("no luck")


class FailingLogger:
    log_scalar = fail


@pytest.mark.parametrize("option", [{"on_result": fail}, {"logger": FailingLogger()}])
def test_a_raising_listener_loses_no_result(evaluator_for, option):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, **option)
    evaluator.trigger_eval()
    with pytest.warns(RuntimeWarning, match="no luck"):
        assert evaluator.wait().mean == 2


@pytest.mark.parametrize(
    ("metrics_fn", "message"),
    [(fail, "no luck"), (lambda _: {"many": torch.ones(2)}, "'many'"), (lambda _: {"reward": 0}, "built-in")],
)
def test_a_bad_metrics_fn_loses_no_result(evaluate, metrics_fn, message):
    result = evaluate(Countdown, linear(), num_trajectories=1, metrics_fn=metrics_fn)
    assert result["eval/reward"] == 2 and message in result.warnings[0]


def test_a_callback_may_use_the_evaluator_without_a_deadlock(evaluator_for):
    def on_result(result):
        evaluator.wait()
        if result["eval/step"] == 0:
            evaluator.trigger_eval(step=1)
            evaluator.evaluate()

    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, on_result=on_result)
    evaluator.trigger_eval(step=0)
    with pytest.warns(RuntimeWarning, match="callback cannot wait"):
        evaluator.wait()
    assert steps(evaluator) == [0, 1]


class Tracked(Countdown):
    open = 0

    def __init__(self):
        super().__init__()
        Tracked.open += 1

    def close(self):
        Tracked.open -= 1


def test_shutdown_releases_everything_and_a_later_request_works():
    with Evaluator(Tracked, linear(), num_trajectories=3) as evaluator:
        evaluator.trigger_eval()
    assert (len(evaluator.run.results), Tracked.open, workers()) == (1, 0, [])
    evaluator.shutdown()
    assert evaluator.evaluate().mean == 3
    evaluator.shutdown()
    assert (Tracked.open, workers()) == (0, [])


def test_leaving_a_with_block_on_an_error_cancels(gated, gate):
    evaluator = gated()
    opener = threading.Thread(target=lambda: (evaluator.wait(), gate.opened.set()))
    with pytest.raises(KeyError), evaluator:
        opener.start()
        raise KeyError
    opener.join()
    assert not evaluator.run.results


def test_shutdown_leaves_a_stuck_thread_behind(evaluator_for, gate):
    factories = iter([gate.env, Countdown])
    evaluator = evaluator_for(lambda: next(factories)(), linear(), num_trajectories=1)
    evaluator.trigger_eval()
    gate.wait_until_entered()
    with pytest.warns(RuntimeWarning, match="still busy"):
        evaluator.shutdown(timeout=0.01)
    assert evaluator.evaluate().mean == 2
    gate.opened.set()
    evaluator.shutdown()
    assert len(evaluator.run.results) == 1


def test_a_new_evaluator_winds_the_idle_ones_down(evaluator_for):
    for _ in range(10):
        older = workers()
        evaluator_for(Tracked, linear(), num_trajectories=2).evaluate()
        for thread in older:
            thread.join(PATIENCE)
    assert (len(workers()), Tracked.open) == (1, 2)


def test_a_dropped_evaluator_is_collected_with_its_thread():
    evaluator = Evaluator(Countdown, linear(), num_trajectories=1)
    evaluator.evaluate()
    widget, reference, (thread,) = evaluator.dashboard(), weakref.ref(evaluator), workers()
    del evaluator
    gc.collect()
    thread.join(PATIENCE)
    widget.close()
    assert reference() is None and not thread.is_alive()


def test_no_weights_are_retained_beyond_the_kept_snapshots(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, keep_best=2, keep_mb=0)
    for bias in (5, 1, 4, 2, 3, 0):
        evaluator.evaluate(linear(bias=1000.5 + bias).state_dict())
    gc.collect()
    biases = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (1,) and each.is_cpu]
    assert {each.item() - 1000.5 for each in biases} & set(range(6)) == {0, 4, 5}


def test_a_terminal_gets_a_progress_bar(evaluator_for, gate, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "0/3" in text:
                gate.opened.set()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress_bar, "DELAY_SECONDS", 0)
    evaluator = evaluator_for(gate.env, linear(), num_trajectories=3, name="mine")
    evaluator.evaluate()
    assert "0/3" in sys.stderr.getvalue()
    assert repr(evaluator).startswith("Evaluator 'mine': 1 evaluation, idle\n  Latest: 3.00")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"policy": None}, ValueError, "policy or policy_factory"),
        ({"policy_factory": linear}, ValueError, "not both"),
        ({"policy": 3}, TypeError, "policy must be callable"),
        ({"env": 3}, TypeError, "env must be"),
        ({"env": "Pendlum-v1"}, ValueError, "Did you mean"),
        ({"num_trajectories": 0}, ValueError, "num_trajectories.*at least 1"),
        ({"every": 2.5}, ValueError, "every must be a whole number"),
        ({"seed": "0"}, TypeError, "seed must be a whole number"),
        ({"busy_policy": "drop"}, ValueError, "'latest', 'skip'"),
        ({"backend": "gpu"}, ValueError, "'thread', 'process'"),
        ({"exploration_type": "greedy"}, ValueError, "'deterministic'"),
        ({"num_workers": 2}, ValueError, "needs backend='process'"),
        ({"train_env": Countdown}, TypeError, "train_env must be"),
        ({"logger": print}, TypeError, "on_result"),
        ({"feature_names": {"observation": "xyz"}}, TypeError, "list of names"),
        ({"env": Countdown(), "backend": "process"}, ValueError, "Pass a function"),
    ],
)
def test_bad_arguments_name_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        Evaluator(**{"env": Countdown, "policy": linear(), **options})


def test_a_step_in_the_place_of_the_weights_is_pointed_out(evaluator_for):
    with pytest.raises(TypeError, match="write step="):
        evaluator_for(Countdown, linear()).trigger_eval(1000)


def test_importing_loads_nothing_and_exports_the_fixed_names():
    code = "import sys; before = set(sys.modules); import rleval_nb; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"rleval_nb"}
    names = [
        "EvaluationError",
        "Evaluator",
        "Result",
        "Run",
        "Snapshot",
        "Study",
        "Task",
        "compare",
        "load_run",
        "report",
    ]
    assert dir(rleval_nb) == names and all(getattr(rleval_nb, name).__name__ == name for name in names)
