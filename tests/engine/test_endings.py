"""Endings, hangs and interrupts: nothing is lost in silence, and the evaluator goes on working."""

import contextlib
import gc
import sys
import threading
import warnings
import weakref

import pytest
from torchrl.envs import ObservationNorm

from rleval_nb import EvaluationError, load_run
from rleval_nb.engine import endings, watchdog
from rleval_nb.envs import claims
from tests.helpers import PATIENCE, Countdown, Gate, linear, transformed
from tests.page import Page
from tests.programs import output_of
from tests.run.folders import steps


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.opened.set()


@pytest.fixture
def held(evaluator_for, gate, tmp_path):
    """Makes an evaluator whose first env is held in its first step, at step 1."""

    def make(**options):
        envs = iter([gate.env()])
        options = {"num_trajectories": 1, "run_dir": tmp_path, "busy_policy": "queue", "every": 1, **options}
        evaluator = evaluator_for(lambda: next(envs, None) or Countdown(), linear(), **options)
        evaluator.tick(1)
        gate.wait_until_entered()
        return evaluator

    return make


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in {"LOOK_SECONDS": 0.01, "HANG_SECONDS": 1.0, "CANCEL_SECONDS": 0.05}.items():
        monkeypatch.setattr(watchdog, name, seconds)


@pytest.mark.parametrize("ending", ["shutdown", "takeover"])
def test_what_is_pending_gets_time_to_finish(held, gate, evaluator_for, tmp_path, monkeypatch, ending):
    evaluator, end = held(), endings.end
    evaluator.tick(2)
    monkeypatch.setattr(endings, "TAKEOVER_SECONDS", PATIENCE)
    monkeypatch.setattr(endings, "end", lambda *given: end(*given[:3], gate.opened.set))  # only once it waits
    evaluator.shutdown(None) if ending == "shutdown" else evaluator_for(Countdown, linear(), run_dir=tmp_path)
    assert steps(load_run(tmp_path)) == [1, 2] and "dropped" not in repr(evaluator)


@pytest.mark.parametrize("reason", ["shutdown", "newer evaluator", "with block"])
def test_what_is_dropped_is_said_and_stored(held, evaluator_for, tmp_path, monkeypatch, reason):
    monkeypatch.setattr(endings, "TAKEOVER_SECONDS", 0)
    monkeypatch.setattr(watchdog, "CANCEL_SECONDS", 0)
    evaluator = held(mute=["stuck-thread"])
    evaluator.tick(2_000)
    with pytest.warns(RuntimeWarning, match=rf"2 evaluations, at steps 1, 2,000, were dropped.*{reason}") as caught:
        if reason == "shutdown":
            evaluator.shutdown(0)
        elif reason == "newer evaluator":
            evaluator_for(Countdown, linear(), run_dir=tmp_path)
        else:
            with contextlib.suppress(KeyError), evaluator:
                raise KeyError
    run = load_run(tmp_path)
    caller = evaluator_for.__code__.co_filename if reason == "newer evaluator" else __file__
    assert caught[0].filename == caller and "2 requests dropped" in repr(run)
    assert "were dropped unfinished" in run.to_html(tmp_path / "report.html").read_text()


def test_at_exit_pending_evaluations_finish_or_are_said_to_be_dropped(tmp_path):
    code = """
        import atexit, os, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from rleval_nb import Evaluator, load_run
        from rleval_nb.engine import endings, watchdog
        from tests.helpers import Countdown, Gate, linear

        class Pooled(Countdown):
            def step(self, action):
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(super().step, action).result()

        def train(env):
            evaluator = Evaluator(env, linear(), every=1, busy_policy="queue", run_dir=folder, num_trajectories=1)
            evaluator.tick(1), evaluator.tick(2)
            return evaluator

        watchdog.CANCEL_SECONDS = 0.2
        for script in ("ends", "raises", "has a thread", "waits at exit", "is too slow", "is interrupted"):
            folder, (reading, writing) = os.path.join(sys.argv[1], script), os.pipe()
            if os.fork() == 0:
                os.dup2(writing, 2)
                if script == "has a thread":
                    threading.Thread(target=lambda: (threading.main_thread().join(), train(Countdown))).start()
                    sys.exit()
                if script == "waits at exit":
                    endings.EXIT_SECONDS, gate = 0.1, Gate()
                    atexit.register(train(gate.env).wait), atexit.register(gate.opened.set)
                    sys.exit()
                endings.EXIT_SECONDS = {"is too slow": 0.1, "is interrupted": 600}.get(script, 60)
                train(Gate().env if script.startswith("is") else Pooled)
                raise {"raises": KeyError, "is interrupted": KeyboardInterrupt}.get(script, SystemExit)
            os.close(writing)
            said = "at steps 1, 2, were dropped unfinished when the interpreter exited" in open(reading).read()
            os.wait()
            run = load_run(folder)
            print(len(run.results), said, "2 requests dropped" in repr(run), flush=True)
    """
    assert output_of(code, tmp_path).splitlines() == ["2 False False"] * 4 + ["0 True True"] * 2


@pytest.mark.parametrize(
    ("policy", "said"),
    [("latest", "2 requests replaced"), ("skip", "3 requests skipped"), ("error", "2 requests skipped")],
)
def test_missed_requests_are_counted_everywhere(held, gate, evaluator_for, tmp_path, policy, said):
    evaluator = held(busy_policy=policy)
    page = Page(evaluator)
    evaluator.tick(2), evaluator.tick(3)
    with contextlib.suppress(RuntimeError):
        evaluator.trigger_eval(step=4)
    page.wait_for(lambda state: state["status"]["missed"] == [said])
    assert said in repr(evaluator)
    evaluator.cancel()
    gate.opened.set()
    evaluator.shutdown()
    run = evaluator_for(Countdown, linear(), run_dir=tmp_path).run
    assert said in repr(run) and said in run.to_html(tmp_path / "report.html").read_text()


def test_a_hang_is_reported_with_its_place_and_cancelling_frees_the_thread_back_end(impatient, held, gate):
    evaluator = held()
    page = Page(evaluator)
    (notice,) = page.wait_for(lambda state: state["status"]["state"] == "hanging" and state["status"]["notices"])
    assert "gate.opened.wait" in notice["traceback"] and "hanging" in repr(evaluator)
    with pytest.warns(RuntimeWarning, match=r"step 1 is hanging.*for 1 s, in Gated.step \(helpers.py, line"):
        evaluator.tick(1)
    evaluator.cancel()
    with pytest.warns(RuntimeWarning, match="stuck-thread"):
        assert evaluator.evaluate(step=2).mean == 2
    page.wait_for(lambda state: state["run"]["trust"][0][1] == "1 warning")
    gate.opened.set()
    page.wait_for(lambda state: state["run"]["trust"][0][1] == "No warnings")  # the thread has come back
    evaluator.shutdown()
    assert steps(evaluator.run) == [2] and not evaluator.run.failures


def test_a_blocking_call_hears_of_a_hang_while_it_blocks(impatient, held):
    evaluator = held(mute=["stuck-thread"])
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="hanging"):
        evaluator.wait()
    with pytest.warns(RuntimeWarning, match="dropped"):
        evaluator.shutdown(None)  # which does not wait for one that hangs


def test_no_ending_waits_for_a_thread_that_was_cancelled_in_vain(impatient, held, gate):
    (evaluator := held()).cancel()
    with pytest.warns(RuntimeWarning, match="stuck-thread"):
        evaluator.shutdown(None)


def test_a_slow_evaluation_that_gets_on_is_no_hang(impatient, evaluator_for, monkeypatch):
    looks, look, seen = threading.Semaphore(0), watchdog.watching, []

    class Slow(Countdown):
        def step(self, action):
            seen.extend(looks.acquire(timeout=PATIENCE) for _ in range(40))  # of the 100 that make a hang
            return super().step(action)

    def counting(progress, then):
        return look(progress, lambda seconds: (looks.release(), then(seconds))[1])

    monkeypatch.setattr(watchdog, "watching", counting)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert evaluator_for(Slow, linear(), num_trajectories=1, seed=4).evaluate().mean == 6
    assert seen == [True] * 6 * 40 * 2  # a check plays the episode again


def test_a_callback_that_hangs_can_be_cancelled_too(impatient, evaluator_for, gate):
    def on_result(result):
        return result["eval/step"] or gate.opened.wait(PATIENCE)

    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, on_result=on_result, mute=["stuck-thread"])
    evaluator.trigger_eval(step=0)
    Page(evaluator).wait_for(lambda state: any("on_result" in each["message"] for each in state["status"]["notices"]))
    evaluator.cancel()
    assert evaluator.evaluate(step=1).mean == 2 and steps(evaluator.run) == [0, 1]


def test_an_env_that_a_hung_thread_is_in_is_not_stepped_by_another(impatient, evaluator_for, gate, monkeypatch):
    monkeypatch.setattr(claims, "_PATIENCE_SECONDS", 0)
    evaluator = evaluator_for(gate.env(), linear(), num_trajectories=1, mute=["stuck-thread"])
    evaluator.trigger_eval()
    gate.wait_until_entered()
    evaluator.cancel()
    with pytest.raises(EvaluationError, match="still in use"):
        evaluator.evaluate()
    gate.opened.set()
    monkeypatch.setattr(claims, "_PATIENCE_SECONDS", PATIENCE)
    assert evaluator.evaluate().mean == 2


def interrupt_at(line, action):
    """Raises KeyboardInterrupt where a signal could, at the nth place. Gives it, since a notebook keeps the last."""
    seen = set()

    def trace(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(OURS):
            seen.add((frame.f_code, frame.f_lasti, frame.f_back.f_lasti))
            if len(seen) > line:
                raise KeyboardInterrupt

    sys.setprofile(trace)
    try:
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)


OURS = ("rleval_nb.engine", "rleval_nb.run", "rleval_nb.threads", "rleval_nb.evaluator", "concurrent")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["constructor", "pin", "tick", "evaluate", "shutdown"])
def test_an_interrupt_anywhere_leaves_evaluator_and_store_usable(evaluator_for, tmp_path, call):
    def make():
        return evaluator_for(Countdown, linear(), num_trajectories=1, every=1, run_dir=tmp_path, keep_mb=0)

    evaluator, kept = make(), []
    result = evaluator.evaluate(step=0)
    actions = {
        "constructor": make,
        "pin": lambda: evaluator.run.pin(result),
        "tick": lambda: evaluator.tick(step),
        "evaluate": lambda: evaluator.evaluate(step=step),
        "shutdown": lambda: evaluator.shutdown(),
    }
    for step in range(1, 1_000):
        if call == "tick":
            evaluator.shutdown()  # so that it has a thread to start
        kept.append(interrupt_at(step - 1, actions[call]))
        evaluator = make() if call == "constructor" else evaluator
        result = evaluator.evaluate(step=step)
        if kept[-1] is None:
            break
    assert len(kept) > 8 and set(steps(load_run(tmp_path))) == set(range(len(kept) + 1))


def test_an_interrupt_or_a_refusal_as_the_thread_starts(evaluator_for, monkeypatch):
    def refuse(error):
        raise error

    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, every=1)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda _: refuse(RuntimeError("can't start new thread")))
        evaluator.tick(1)
        patch.setattr(threading.Thread, "start", lambda _: refuse(KeyboardInterrupt))
        with pytest.warns(RuntimeWarning, match="No thread"), pytest.raises(KeyboardInterrupt):
            evaluator.tick(2)
    evaluator.wait()
    assert steps(evaluator.run) == [2]


def test_a_failed_request_lets_go_of_its_weights_without_a_collection(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(bias=float("nan")), num_trajectories=1)
    gc.disable()
    try:
        weights = weakref.ref((snapshot := evaluator.snapshot())._contents.policy)
        with contextlib.suppress(EvaluationError):
            evaluator.evaluate(snapshot)
        del snapshot
        evaluator.evaluate(linear())
        assert weights() is None
    finally:
        gc.enable()


def norm(loc, key="observation"):
    return ObservationNorm(loc=loc, scale=1.0, in_keys=[key], standard_normal=True)


@pytest.mark.parametrize("policy", ["queue", "latest", "skip"])
def test_statistics_given_last_hold_for_the_next_request(evaluator_for, gate, policy):
    evaluator = evaluator_for(
        lambda: transformed(norm(0.0), env=gate.env), linear((0, 0, -1), 1), num_trajectories=1, busy_policy=policy
    )
    evaluator.trigger_eval(weights_dict={"env.transform[0]": norm(1.0)})
    gate.wait_until_entered()
    evaluator.trigger_eval(weights_dict={"env.transform[0]": norm(2.0)}), evaluator.trigger_eval()
    gate.opened.set()
    evaluator.wait()
    evaluator.evaluate(evaluator.run.snapshot(evaluator.run.results[0]))
    with pytest.raises(EvaluationError, match="NaN"):  # no fault of the statistics
        evaluator.evaluate(linear(bias=float("nan")), weights_dict={"env.transform[0]": norm(3.0)})
    with pytest.raises(EvaluationError, match=r"transform\[7\]"):
        evaluator.evaluate(weights_dict={"env.transform[7]": norm(4.0)})
    evaluator.evaluate()
    later = {"queue": [4, 4], "latest": [4], "skip": []}[policy]
    assert [result.mean for result in evaluator.run.results] == [2, *later, 2, 6]
