"""Each finding has a code, is shown once, and is heard in a script. No error goes unheard."""

import ast
import asyncio
import html
import re
import shutil
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchrl.envs import RewardScaling

from rleval_nb import EvaluationError, Evaluator, load_run
from rleval_nb.checks.registry import all_codes
from rleval_nb.engine.requests import Score
from tests.conftest import need
from tests.helpers import (
    PATIENCE,
    Countdown,
    Gate,
    codes,
    gaussian_actor,
    linear,
    normalised_pendulum,
    trained,
    transformed,
)
from tests.page import Page
from tests.synthetic import SAMPLE

ROOT = Path(__file__).parents[1]


@contextmanager
def heard():
    """Gives a function that takes the codes of the warnings since it was last called."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def take():
            ours = [each for each in caught if each.category is RuntimeWarning]
            assert all(each.filename == __file__ for each in ours)
            caught.clear()
            return codes(str(each.message) for each in ours)

        yield take


def scaled():
    return transformed(RewardScaling(0, 2))


def test_the_docs_table_the_codes_that_mute_takes_and_the_codes_in_use_are_the_same():
    rows = re.findall(r"^\| `([a-z0-9-]+)` \|", (ROOT / "docs/findings.md").read_text(), re.MULTILINE)
    used = set()
    for path in (ROOT / "rleval_nb").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
            if name in ("Finding", "cls") and call.args and isinstance(call.args[0], ast.Constant):
                used.add(call.args[0].value)
    assert sorted(rows) == sorted(all_codes()) == sorted(used)


def test_a_script_hears_each_new_warning_once_and_no_note(evaluator_for):
    training = trained(normalised_pendulum(), 3)
    options = {"train_env": training, "num_trajectories": 1, "max_steps": 2, "every": 1}
    with heard() as take:
        evaluator = evaluator_for(normalised_pendulum, gaussian_actor(), feature_names={"x": ["y"]}, **options)
        first = evaluator.evaluate(step=0)
        assert take() == codes(first.warnings) == ["few-samples"] and codes(first.notes) == ["bad-feature-names"]
        training.rollout(3)
        assert evaluator.evaluate(step=1).warnings[0] != first.warnings[0] and take() == []  # only the count differs
        for step in (2, 3):
            evaluator.tick(step), evaluator.wait()
        assert take() == ["static-statistics"]


def test_warnings_about_different_things_are_each_heard(evaluator_for):
    names = iter([["q/1"], ["q/1", "q/2"]])
    evaluator = evaluator_for(Countdown, linear(), metrics_fn=lambda _: dict.fromkeys(next(names), "text"))
    for name in ("q/1", "q/2"):
        with pytest.warns(RuntimeWarning, match=name) as caught:
            evaluator.evaluate()
        assert len(caught) == 1


@pytest.mark.parametrize("call", ["tick", "poll", "trigger_eval", "evaluate", "shutdown", "__exit__"])
def test_the_next_call_says_what_happened_in_the_background(evaluator_for, call):
    evaluator = evaluator_for(scaled, linear(), num_trajectories=1, busy_policy="queue")
    page = Page(evaluator)
    with heard() as take:
        evaluator.trigger_eval()
        page.wait_for(lambda state: state.get("rows") and state["status"]["state"] == "idle")
        getattr(evaluator, call)(*{"tick": [5], "__exit__": [None]}.get(call, []))
        assert take() == ["changed-reward"]


def test_shutdown_mentions_a_failure(evaluator_for):
    evaluator = evaluator_for(Countdown, linear(bias=float("nan")))
    page = Page(evaluator)
    evaluator.trigger_eval(step=3)
    page.wait_for(lambda state: state["run"]["failures"] and state["status"]["state"] == "idle")
    with pytest.warns(RuntimeWarning, match=r"step 3 failed: The weight 'bias' holds NaN.*\[evaluation-failed\]"):
        evaluator.shutdown()


def test_a_script_that_just_ends_still_hears():
    code = """
import gc, threading
from rleval_nb import Evaluator
from tests.helpers import Countdown, linear
done = threading.Event()
evaluator = Evaluator(Countdown, policy_factory=lambda _: linear(), on_result=lambda _: done.set(), every=1)
evaluator.tick(1), done.wait()
del evaluator
gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and done.stderr.count("[no-weights]") == 1


def test_a_dashboard_that_is_shown_takes_the_place_of_the_warning(evaluator_for):
    evaluator = evaluator_for(scaled, linear(), num_trajectories=1)
    page = Page(evaluator)
    page.send("shown")
    with heard() as take:
        results = [evaluator.evaluate(step=step) for step in (1_000, 2_000, 3_000)]
        evaluator.shutdown()
        assert take() == []
    shown = [[results[0].warnings[0], "At steps 1,000 to 3,000, in 3 results"]]
    page.wait_for(lambda state: state["run"]["findings"] == {"warnings": shown, "earlier": [], "notes": []})


def test_a_dashboard_that_is_loaded_but_never_drawn_does_not(evaluator_for):
    evaluator = evaluator_for(scaled, linear(), num_trajectories=1)
    Page(evaluator).send("resync")
    with heard() as take:
        result = evaluator.evaluate()
        assert result.warnings and take() == codes(result.warnings)


def test_the_report_has_a_repeated_finding_once_with_its_steps(evaluator_for, tmp_path):
    training = trained(normalised_pendulum(), 3)
    evaluator = evaluator_for(normalised_pendulum, gaussian_actor(), train_env=training, max_steps=2, run_dir=tmp_path)
    for step, frames in ((10, 3), (20, 3), (30, 3), (40, 50), (50, 50)):
        training.rollout(frames)
        evaluator.evaluate(step=step)
    page = html.unescape(load_run(tmp_path).to_html(tmp_path / "report.html").read_text())
    found = re.findall(r"too few samples \((\d+)\).*\[few-samples\] <small[^>]*>([^<]*)", page)
    assert found == [("16", "At steps 10 to 30, in 3 results"), ("118", "At steps 40 to 50, in 2 results")]


def test_muted_codes_are_left_out_everywhere(evaluator_for, tmp_path):
    def make_env():
        warnings.warn("an old simulator", stacklevel=1)
        return scaled()

    mute = ["changed-reward", "python-warning"]
    evaluator = evaluator_for(make_env, policy_factory=lambda _: linear(), mute=mute, run_dir=tmp_path)
    with heard() as take:
        result = evaluator.evaluate()
        evaluator.evaluate_episodes()
        assert take() == ["no-weights"] * 2
    assert (codes(result.warnings), result.notes) == (["no-weights"], [])
    assert load_run(tmp_path).latest.warnings == result.warnings


@pytest.mark.filterwarnings("error")
def test_trouble_outside_results_can_be_muted_too_and_a_failure_stays_in_the_run(evaluator_for):
    mute = {"ignored-argument", "callback-failed", "evaluation-failed"}
    options = {"episode_sampling": "first_done", "on_result": lambda _: 1 / 0, "busy_policy": "queue"}
    evaluator = evaluator_for(Countdown, linear(), mute=mute, **options)
    evaluator.trigger_eval(), evaluator.trigger_eval({}), evaluator.wait()
    assert (len(evaluator.run.results), len(evaluator.run.failures)) == (1, 1)


def test_mute_takes_one_code_and_refuses_an_unknown_one(evaluate):
    assert evaluate(scaled, linear(), mute="changed-reward").warnings == []
    with pytest.raises(ValueError, match="'constant_feature'.*'constant-feature'"):
        Evaluator(Countdown, linear(), mute=["constant_feature"])
    with pytest.raises(TypeError, match="mute must be a list of codes"):
        Evaluator(Countdown, linear(), mute=True)


def test_a_python_warning_in_metrics_fn_becomes_a_note(evaluate):
    result = evaluate(Countdown, linear(), metrics_fn=lambda _: warnings.warn("mean of nothing", stacklevel=1) or {})
    assert result.notes == ["Python warning: mean of nothing [python-warning]"]


def test_a_snapshots_finding_keeps_its_code_on_disk_and_gets_one_if_it_had_none(evaluator_for, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    path = tmp_path / "run/snapshots/1.safetensors"
    with safe_open(path, "pt") as file:
        text = file.metadata()["rleval_nb"]
    findings = '"findings": [{"text": "Old.", "quiet": false}, {"text": "New. [no-weights]", "quiet": true}]'
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"rleval_nb": text.replace('"findings": []', findings)})
    run = load_run(tmp_path / "run")
    evaluator = evaluator_for(normalised_pendulum, linear(), max_steps=2, mute="few-samples", run_dir=tmp_path / "new")
    result = evaluator.evaluate(run.snapshot(run.results[0]))
    again = evaluator.evaluate(load_run(tmp_path / "new").snapshot(result))
    for each in (result, again):
        assert (each.warnings, each.notes) == (["Old. [stored-warning]"], ["New. [no-weights]"])


def test_a_failed_replay_is_not_a_failed_evaluation(evaluator_for):
    need("av")
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1)
    result, page = evaluator.evaluate(), Page(evaluator)
    with heard() as take:
        with pytest.raises(EvaluationError, match="cannot render"):
            evaluator.replay(result, 0)
        assert "cannot render" in page.reply_to("replay", result=result.id, episode=0)["message"]
        evaluator.wait()
        assert take() == [] and not evaluator.run.failures


def test_a_page_is_told_that_its_replay_was_cancelled(evaluator_for):
    need("av")
    gate = Gate()
    evaluator = evaluator_for(gate.env, linear(), num_trajectories=1)
    gate.opened.set()
    result, page = evaluator.evaluate(), Page(evaluator)
    gate.opened.clear(), evaluator.trigger_eval()
    sent = page.send("replay", result=result.id, episode=0)
    page.wait_for(lambda state: state["status"]["queued"] == 1)
    page.send("cancel"), gate.opened.set()
    assert page.wait_for(lambda _: page.replies.get(sent))["message"] == "It was cancelled."


class Stubborn(Countdown):
    def close(self):
        raise OSError("the simulator will not go")


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_an_env_that_fails_to_close_is_heard_of(evaluator_for, backend):
    evaluator = evaluator_for(Stubborn, linear(), num_trajectories=2, backend=backend)
    evaluator.evaluate()
    with pytest.warns(RuntimeWarning, match=r"Closing.*OSError: the simulator will not go.*\[background-error\]"):
        evaluator.shutdown()


def test_a_fault_in_serving_a_click_reaches_the_page_and_the_script_and_not_training(evaluator_for, monkeypatch):
    evaluator = evaluator_for(Countdown, linear())
    page = Page(evaluator)
    monkeypatch.setattr(Score, "of", lambda *_: torch.ones(2).item())
    page.send("evaluate")
    (notice,) = page.wait_for(lambda state: state["status"]["notices"])
    assert "A click raised RuntimeError" in notice["message"] and "Traceback" in notice["traceback"]
    with heard() as take:
        evaluator.tick(1), evaluator.tick(2)
        assert take() == ["background-error"]


class Mute(Exception):
    def __str__(self):
        return self.never_set


def own_cause():
    error = ValueError("round and round")
    error.__cause__ = error
    return error


@pytest.mark.parametrize(("make_error", "text"), [(Mute, "Mute"), (own_cause, "ValueError: round and round$")])
def test_an_error_that_is_hard_to_describe_still_ends_its_request(evaluator_for, make_error, text):
    class Raising(Countdown):
        def step(self, action):
            raise make_error()

    evaluator = evaluator_for(Raising, linear())
    with pytest.raises(EvaluationError, match=text):
        evaluator.evaluate()
    assert not evaluator.pending and len(evaluator.run.failures) == 1


def test_a_failure_that_goes_on_is_heard_three_times_and_again_after_a_result(evaluator_for):
    policy = linear()
    evaluator = evaluator_for(Countdown, policy, num_trajectories=1, every=1)
    with heard() as take:
        for step, bias in enumerate([*[torch.nan] * 6, 1.0, torch.nan], 1):
            policy.bias.data.fill_(bias)
            evaluator.tick(step), evaluator.wait()
            assert take() == ["evaluation-failed"] * (step in (1, 2, 3, 8))
    assert len(evaluator.run.failures) == 7


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_whatever_a_callback_raises_is_heard_of_and_is_no_failure(evaluator_for, error):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, on_result=mock.Mock(side_effect=error))
    with heard() as take:
        assert [evaluator.evaluate(step=5).mean for _ in range(5)] == [2] * 5
        assert take() == ["callback-failed"] * 3 and not evaluator.run.failures


def test_a_slow_callback_does_not_hold_up_the_dashboard(evaluator_for):
    seen = threading.Event()
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, on_result=lambda _: seen.wait())
    page = Page(evaluator)
    evaluator.trigger_eval()
    try:
        assert page.wait_for(lambda state: state["run"]["best"]) == 1 and evaluator.pending
    finally:
        seen.set()


@pytest.mark.parametrize("mute", [[], ["store-failed"]])
def test_a_folder_that_cannot_be_made_is_heard_of_and_shown_unless_muted(tmp_path, mute):
    (tmp_path / "file").touch()
    with heard() as take, Evaluator(Countdown, linear(), run_dir=tmp_path / "file/run", mute=mute) as evaluator:
        status = Page(evaluator).wait_for(lambda state: state["status"])
        assert take() == codes(each["message"] for each in status["notices"]) == ([] if mute else ["store-failed"])
