"""Which step is scored, and what becomes of runs that are short, failed or unlike the others."""

import json
import random
import shutil
from itertools import product

import numpy as np
import pytest

from rleval_nb import EvaluationError, Study, compare, load_run, report
from rleval_nb.records import Stop
from rleval_nb.view.study import page
from tests.helpers import Countdown, lengths, linear
from tests.study.sweeps import add_results, diverged_sweep, frame_of, run_with, told
from tests.synthetic import evaluation_of, write_sb3_log

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).* \[[a-z-]+\]$:UserWarning")


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    return diverged_sweep(tmp_path_factory.mktemp("sweep"))


def test_a_setting_that_diverged_gets_no_figure_and_no_verdict(diverged):
    study = Study(diverged)
    with told() as warned:
        estimates, found = study.aggregate("mean").estimate, study.compare("high", "low")
    assert np.isnan(estimates["high"]) and estimates["low"] == 52
    assert (found.verdict, found.interval) == ("inconclusive", None) and np.isnan(found.probability)
    assert "5 runs of 'high' are short" in warned["short-runs"] and "short='last'" in found.warnings[0]
    scores = study.scores().set_index("run")
    assert scores.loc["high/1"].tolist() == ["high", "Synthetic", 2000, 91, True]
    assert scores.loc["low/1"].tolist() == ["low", "Synthetic", 5000, 51, False]
    assert repr(study).splitlines()[2].endswith("it has only failed from step 3,000: The action is NaN.")
    curve = next(each for each in study.figure("curves", "mean").data if each.name == "high")
    assert curve.y == (82, 92, None, None, None)


def test_the_user_may_count_their_last_scores_or_an_earlier_step(diverged):
    with told() as warned:
        assert Study(diverged, short="last").compare("high", "low").difference == 92 - 52
    assert "Last scores are used" in warned["short-runs"]
    assert "5 short runs counted with the last score" in Study(diverged, short="last").table()
    with told() as warned:
        assert Study(diverged, step=2000).aggregate("mean").estimate.to_dict() == {"high": 92, "low": 22}
    assert not warned
    assert Study(diverged, short="drop").compare("high", "low").remark == "'high' has no run left on 'Synthetic'."
    assert Study(diverged, step="final").scores().groupby("group").short.all().to_dict() == {"high": True, "low": False}


def test_the_report_and_compare_of_lists_are_as_honest(diverged, tmp_path):
    high, low = ([load_run(folder) for folder in (diverged / name).iterdir()] for name in ("high", "low"))
    text = report(high + low, tmp_path / "report.html").read_text()
    assert "high against low: no verdict" in text and text.index("has only failed") < text.index("<h2>Scores")
    with told() as warned:
        compare(high, low)
    assert "from step 2,000 to 5,000" in warned["early-step"]


@pytest.mark.parametrize(
    ("means", "steps", "is_short"),
    [
        ([1, 2, 3, 4], None, False),  # one spacing behind
        ([1, 2, 3], None, True),
        ([1, 2, 3, 4, None], None, False),
        ([1, 2, 3, None, None], None, True),
        ([1, None, None, None, 5], None, False),
        ([1, 2, None, None, None, 6], None, True),  # it recovers, but only after the step
        ([1, 2, 3, 4], [10, 20, 40, 9000], False),  # sparse, but it has not stopped
        ([1, 2], [1000, 3100], False),
        ([1], [4900], False),
        ([1], [1000], True),
        ([1], [6000], True),
        ([None, None], None, True),
        ([], None, True),
    ],
)
def test_a_run_is_short_once_it_is_silent_for_longer_than_its_spacing(means, steps, is_short):
    runs = [run_with(means, "a", steps=steps), run_with([1] * 5, "a"), run_with([2] * 5, "b")]
    study = Study(runs)
    assert study.scores().short.tolist() == [is_short, False, False]
    assert np.isnan(study.aggregate().estimate["a"]) == is_short


def test_a_run_that_never_gave_a_score_holds_up_its_group_until_it_is_dropped():
    runs = [run_with([5, 6], name, env=env) for name in "ab" for env in "XY"] + [run_with([None, None], "a")]
    for short, has_estimate in (("refuse", False), ("last", False), ("drop", True)):
        assert Study(runs, short=short).aggregate().estimate.notna().tolist() == [has_estimate, True]


def test_dropping_all_runs_on_a_hard_task_does_not_drop_the_task():
    runs = [run_with([{"easy": 9, "hard": None}] * 3, "a"), run_with([{"easy": 1, "hard": 1}] * 3, "b")]
    assert Study(runs).scores().short.tolist() == [False, True, False, False]
    assert Study(runs, short="drop").aggregate().estimate.notna().tolist() == [False, True]


def test_a_failed_headline_costs_every_task_its_score():
    means = [{"main": 1, "other": 2}, {"main": None}, {"main": None}]
    assert Study([run_with(means, "a")]).scores()[["task", "short"]].values.tolist() == [
        ["main", True],
        ["other", True],
    ]


def test_the_step_is_the_lowest_of_the_groups_furthest_for_each_task_and_an_early_one_is_warned_of():
    runs = [
        run_with(range(count), name, env=env) for name, env, count in zip("aabb", "XYXY", (2, 6, 9, 5), strict=True)
    ]
    study = Study(runs)
    assert study.scores().step.tolist() == [2000, 5000, 2000, 5000]
    with told() as warned:
        table = study.table()
    assert "On 'X' it is 2,000, where 'a' ends, though 'b' reaches 9,000" in warned["early-step"]
    assert "'Y'" not in warned["early-step"] and "At step 2,000 on X, 5,000 on Y," in table
    assert "early step" in study.compare("a", "b").remark
    with told() as warned:
        assert Study(runs, step="final").scores().step.tolist() == [2000, 6000, 9000, 5000]
        Study(runs, step="final").aggregate()
    assert "from step 2,000" in warned["early-step"]


def test_an_earlier_attempt_and_its_failures_do_not_count(tmp_path):
    run_with([9, None, None, None, None], "a", tmp_path / "a")
    run_with([1, 2], "a", tmp_path / "a")
    study = Study(tmp_path)
    assert study.scores()[["step", "score", "short"]].values.tolist() == [[2000, 2, False]]
    assert "Failed" not in repr(study)


def test_the_reason_names_a_stop_and_a_collapse_is_listed_and_counts():
    stopped, collapsed = run_with([1, 500], "a"), run_with([100, 400, 450, 10, 9], "b")
    stopped._journal.add(Stop("target", 2000))
    text = repr(Study([stopped, run_with([1, 300, 20, 400, 500], "a"), collapsed]))
    assert "Short: a #1 (a, Synthetic). It was stopped at its target, at step 2,000 of 5,000." in text
    assert "Diverged: b #3 (b, Synthetic). Its return fell from 400 to 9" in text and text.count("Diverged") == 1


def test_runs_with_other_settings_are_named():
    runs = [run_with([n], "a", max_steps=200, seed=n, env="Pendulum-v1 > TimeLimit(200)") for n in range(3)]
    with told() as warned:
        Study(runs).aggregate()
    assert not warned
    runs.append(run_with([1], "b", max_steps=50, env="Pendulum-v1(g=5.0) > TimeLimit(200)"))
    with told() as warned:
        assert Study(runs).aggregate().estimate.tolist() == [1, 1]
    assert "On 'Pendulum-v1', max_steps is 50 in 'b #4'; and 200 in 'a #1'" in warned["settings-differ"]
    assert "g=5.0" in warned["settings-differ"]


def test_aggregates_use_the_tasks_that_all_groups_have():
    study = Study(frame_of(a=[[1, 3], [9, 9]], b=[[0, 4]]))
    assert study.aggregate("mean").estimate.tolist() == [0.5, 0.5] and "Not all groups have 'task 1'" in repr(study)
    with told() as warned:
        Study(frame_of(a=[[1, 3], [8, 9]]), ranges={"task 0": (0, 1), "Task 1": (0, 1)}).aggregate()
    assert "none for 'task 1'" in warned["missing-range"] and "It has 'Task 1'" in warned["missing-range"]


def test_a_run_counts_once_however_it_is_given_and_a_copy_is_warned_of(tmp_path):
    first, second = (run_with([1, 2, score], "a", tmp_path / "runs" / str(score)) for score in (3, 5))
    (tmp_path / "runs" / "latest").symlink_to("5")
    (tmp_path / "runs" / "3" / "loop").symlink_to(tmp_path / "runs")
    given = [tmp_path / "runs", first, f"{tmp_path}/runs/../runs/3", load_run(tmp_path / "runs" / "latest"), second]
    assert Study(given).scores().score.tolist() == [3, 5] == Study(tmp_path).scores().score.tolist()
    assert len(Study([memory := run_with([1]), memory]).scores()) == 1
    shutil.copytree(tmp_path / "runs" / "5", tmp_path / "runs" / "backup")
    with told() as warned:
        Study(tmp_path / "runs").aggregate()
    assert "'5', 'backup'" in warned["repeated-run"]


def test_real_evaluators_with_tasks_a_failure_and_a_warning(evaluator_for, tmp_path):
    for bias in (1, 2):
        tasks = {"first": Countdown, "second": Countdown}
        evaluator = evaluator_for(tasks, linear(bias=bias), num_trajectories=3, run_dir=tmp_path / "sgd" / str(bias))
        evaluator.evaluate(step=10), evaluator.evaluate(linear(bias=10 * bias), step=20), evaluator.confirm()
    expected = [bias * np.mean(lengths(3)) for bias in (10, 20, 10, 20)]
    scores = (study := Study(tmp_path)).scores()
    assert scores.score.tolist() == pytest.approx(expected) and set(scores.group) == {"sgd"}
    for step in (30, 40):
        evaluator.trigger_eval(linear(bias=float("nan")), step=step), evaluator.wait()
    assert study.scores().short.all()


def test_a_score_that_came_with_a_warning_is_listed():
    run = run_with([1], "a")
    run._journal.add_evaluation(evaluation_of([1, 2], 2000, warnings=("It is off. [unrepeatable]",)))
    with told() as warned:
        Study([run]).aggregate()
    assert "'a #1' came with warnings (unrepeatable)" in warned["warned-scores"]
    add_results(run._journal, [3], [3000])
    assert "Warned" not in repr(Study([run]))


def test_a_lead_that_rests_on_runs_which_have_just_failed_is_no_verdict():
    low = [run_with([10 + seed, 30 + seed, 50 + seed], "low") for seed in range(5)]
    high = [run_with([80 + seed, 90 + seed, None], "high") for seed in range(5)]
    with told() as warned:
        found = Study(low + high).compare("low", "high")
    assert (found.verdict, found.difference) == ("inconclusive", -40) and "older scores of 5 runs" in found.remark
    assert "'high #6'" in warned["failed-runs"] and "high against low: no verdict" in repr(Study(low + high))
    assert Study(low + high, short="last").compare("high", "low").verdict == "better"
    sound = [run_with([80, 90, 90 + seed], "high") for seed in range(4)]
    assert Study(low + sound + high[:1]).compare("high", "low").verdict == "better"


def test_a_restart_that_only_fails_does_not_inherit_the_earlier_scores(evaluator_for, tmp_path, monkeypatch):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=1, run_dir=tmp_path / "a" / "0")
    first, *_ = [evaluator.evaluate(step=step) for step in (10, 20, 30)]
    broken = linear(bias=float("nan"))
    with monkeypatch.context() as patch, pytest.raises(EvaluationError):
        patch.setattr(Countdown, "step", lambda *_: 1 / 0)
        evaluator.confirm(first)  # which says nothing of where training is
    (tmp_path / "policy_20.pt").write_text("damaged")
    evaluator.evaluate_checkpoints([tmp_path / "policy_20.pt"])  # nor does this
    assert [each.step for each in evaluator.run.failures] == [10, 20]
    assert Study(tmp_path).scores()[["step", "short"]].values.tolist() == [[30, False]]
    for step in (20, 30):
        evaluator.trigger_eval(broken, step=step), evaluator.wait()
    assert Study(tmp_path).scores()[["step", "short"]].values.tolist() == [[10, True]]
    run_with([80, 90, 95], "b", tmp_path / "b"), run_with([None] * 3, "b", tmp_path / "b")
    assert Study(tmp_path / "b").scores().score.isna().all()


def test_two_groups_are_compared_on_all_their_tasks_whatever_a_third_has():
    a, b = ([[mean, mean + 1, mean + 2] for mean in means] for means in ((60, 10, 10), (50, 90, 90)))
    with told() as warned:
        assert Study(frame_of(a=a, b=b, c=[[55, 56]])).compare("a", "b").verdict == "worse"
    assert not warned
    with told() as warned:
        assert Study(frame_of(a=a[:1], b=b)).compare("a", "b").remark == "On 'task 0'."
    assert "'task 1', 'task 2'" in warned["unshared-tasks"]


def test_a_refused_run_does_not_set_the_scale():
    runs = [
        run_with([0, 0, score], name, env=env) for name, score in zip("abc", (0, 5, 10), strict=True) for env in "XY"
    ]
    runs.append(run_with([-1e5], "c", env="X"))
    assert Study(runs).aggregate("mean").estimate.tolist() == pytest.approx([0, 0.5, np.nan], nan_ok=True)


def test_results_from_different_steps_are_stated_and_warned_of():
    runs = [run_with(range(10), name, steps=range(n, 10 * n + 1, n)) for name, n in (("a", 1024), ("b", 1000))]
    with told() as warned:
        table = Study(runs).table()
    assert "about 9,216 for 'a' and 10,000 for 'b'" in warned["uneven-steps"]
    assert "At step 10,000 (by results from up to 784 steps before)" in table
    with told() as warned:
        Study(runs, step=10_240).table()
    assert not warned


def test_a_setting_that_only_some_runs_have_differs_and_a_log_hides_none(tmp_path):
    runs = [run_with([1], "a", env="Ant-v5"), run_with([2], "b", env="Ant-v5", reset_options={"x": 1})]
    with told() as warned:
        Study([*runs, write_sb3_log(tmp_path / "ppo" / "Ant-v5_1", [[3]])]).aggregate()
    assert "reset_options is {'x': 1} in 'b #2'; and None in 'a #1'." in warned["settings-differ"]


def test_a_run_whose_headline_always_failed_is_short_on_the_other_tasks_too():
    study = Study([run_with([{"a": 1, "b": 2}] * 3, "x"), run_with([{"a": None}] * 3, "x")])
    assert study.scores()[["task", "short"]].values.tolist() == [["a", False], ["a", True], ["b", False], ["b", True]]
    assert repr(study).count("Short: x #2 (x, a, b)") == 1


def test_of_very_many_groups_only_the_leader_is_compared():
    text = repr(Study(frame_of(**{f"g{n}": [n, n + 1, n + 2] for n in range(30)})))
    assert text.count(" against ") == text.count("g29 against ") == 20 and "Bonferroni" in text


def test_a_tasks_own_curves_go_on_beyond_the_step_that_is_scored():
    study = Study([run_with([1, 2], "a"), run_with([3, 4, 5, 6], "b"), run_with([7, 8], "c", steps=[3000, 4000])])
    figure = study.figure("curves", "mean", task="Synthetic")
    lines = {each.name: each.y for each in figure.data if each.name in ("a", "b", "c")}
    assert lines == {"a": (1, 2, None, None), "b": (3, 4, 5, 6), "c": (None, None, 7, 8)}
    assert figure.layout.shapes[0].x0 == 2000
    assert next(each.y for each in figure.data if each.name == "c #3") == (7, 8)
    assert next(each.y for each in study.figure("curves").data if each.name == "b") == (3, 4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_every_view_of_any_study_works_and_no_refused_group_has_a_figure(seed):
    pick, runs = random.Random(seed).choice, []
    for _ in range(pick([1, 3, 8])):
        tasks, spacing, count = pick([[None], ["x"], ["x", "y"]]), pick([1, 1000, 2**58]), pick([0, 1, 2, 5])
        means = [{task: pick([None, 0, 1, 5, -1e6]) for task in tasks} for _ in range(count)]
        runs.append(run_with(means, pick("abc"), steps=[spacing * n for n in range(count)]))
    for short, step in product(("refuse", "last", "drop"), (None, "final", 1500)):
        study = Study(runs, short=short, step=step)
        assert json.dumps(page.content(study._now(), ()), allow_nan=False) and repr(study)
        scores, estimates = study.scores(), study.aggregate().estimate
        if short == "refuse" and scores.task.nunique() == 1:
            assert estimates[scores.group[scores.short]].isna().all()
