"""A study's estimates, intervals and verdicts."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import coverage
from rleval_nb import Study, compare
from rleval_nb.study import verdicts
from rleval_nb.study.calibration import MISSES
from tests.study.sweeps import frame_of, run_with, told

pytestmark = pytest.mark.filterwarnings("ignore:.*few-runs")

A, B = np.random.default_rng(0).gamma(2, 0.3, (2, 3, 7))
UNIT = {f"task {number}": (0, 1) for number in range(3)}


def estimates_of(study, group):
    return [study.aggregate(name).estimate[group] for name in ("iqm", "mean", "median", "optimality_gap")]


@pytest.mark.parametrize("runs", [2, 3, 4, 7])
def test_estimates_agree_with_scipy(runs):
    a = A[:, :runs]
    gap = 1 - np.minimum(a, 1).mean()
    expected = [stats.trim_mean(a.ravel(), 0.25), a.mean(), np.median(a.mean(axis=1)), gap]
    assert estimates_of(Study(frame_of(a=a, b=B), ranges=UNIT), "a") == pytest.approx(expected, abs=1e-12)
    one, both = 100 * a[0], np.append(100 * a[0], B[0])
    gap = 1 - (one.mean() - both.min()) / np.ptp(both)  # only this one is scaled on a single task
    expected = [stats.trim_mean(one, 0.25), one.mean(), np.median(one), gap]
    assert estimates_of(Study(frame_of(a=one, b=B[0])), "a") == pytest.approx(expected)


def test_the_default_scaling_is_each_tasks_lowest_and_highest_score():
    study = Study(frame_of(a=[[0, 50], [-1000, -800]], b=[[100, 200], [-600, -200]]))
    assert study.aggregate("mean").estimate.to_dict() == pytest.approx({"a": 0.5 / 4, "b": 3 / 4})
    assert "each task's lowest and highest score" in study.aggregate().attrs["caption"]
    assert study.scores().score.tolist() == [0, 50, -1000, -800, 100, 200, -600, -200]


def test_a_task_with_more_runs_weighs_no_more():
    study = Study(frame_of(a=[[1] * 14, [0, 0]]), ranges=UNIT)
    assert estimates_of(study, "a") == pytest.approx([0.5] * 4)


def test_an_extreme_run_that_the_iqm_cuts_off_leaves_it_exact():
    assert Study(frame_of(a=[-1e18, *range(1, 11), 1e18])).aggregate().estimate["a"] == pytest.approx(5.5, abs=1e-9)


def test_a_mean_of_symmetric_scores_gets_students_interval_and_a_skew_widens_its_own_side():
    for scores, is_skewed in (([1, 2, 3, 4, 5], False), ([1, 2, 2, 3, 9], True)):
        low, high = stats.ttest_1samp(scores, 0).confidence_interval()
        row = Study(frame_of(a=scores)).aggregate("mean").loc["a"]
        assert row.low == pytest.approx(low) and (
            row.high > high + 0.1 if is_skewed else row.high == pytest.approx(high)
        )


def test_intervals_are_seeded_and_leave_the_global_generator_alone():
    before = np.random.get_state()[1].copy()
    assert Study(frame_of(a=A, b=B)).aggregate().equals(Study(frame_of(a=A, b=B)).aggregate())
    shuffled = Study(frame_of(a=A, b=B).sample(frac=1, random_state=0)).aggregate().sort_index()
    assert shuffled.equals(Study(frame_of(a=A, b=B)).aggregate())
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.parametrize("statistic", MISSES)
@pytest.mark.parametrize(("shape", "tasks", "runs"), [("normal", 10, 5), ("skewed", 3, 3)])
def test_intervals_hold_the_truth(statistic, shape, tasks, runs, monkeypatch):
    monkeypatch.setattr(coverage, "POPULATION", 50_000)
    assert 92 <= coverage.held(statistic, shape, tasks, runs, trials=400) <= 98.5


def test_where_intervals_are_known_to_miss_the_views_say_so():
    rough, sound = Study(frame_of(a=A[0, :3])), Study(frame_of(a=A))
    for text in (rough.table(), rough.table("csv"), rough.table("latex"), rough.aggregate().attrs["caption"]):
        assert "rough" in text and "for the IQM with 3 runs on 1 task" in text.replace(", 84 to 97", "")
    assert "rough" in rough.figure("aggregates").layout.title.subtitle.text
    assert "rough" not in sound.aggregate().attrs["caption"] and "rough" in sound.aggregate("median").attrs["caption"]


def test_one_run_gives_an_estimate_and_no_interval():
    study = Study(frame_of(a=[3], b=[1, 2]))
    for name in ("iqm", "mean", "median"):
        assert study.aggregate(name).loc["a"].tolist() == pytest.approx([3, np.nan, np.nan], nan_ok=True)
    found = study.compare("a", "b")
    assert (found.difference, found.interval, found.verdict, found.probability) == (1.5, None, "inconclusive", 1)
    assert found.probability_interval is None and "single run" in repr(found)


def test_on_one_task_a_comparison_is_that_of_compare():
    a, b = ([run_with([score], name) for score in scores] for name, scores in (("a", A[0] + 2), ("b", B[0, :5])))
    found, plain = Study(a + b).compare("a", "b"), compare(a, b)
    welch = stats.ttest_ind(A[0] + 2, B[0, :5], equal_var=False)
    assert found.interval == pytest.approx(welch.confidence_interval()) == plain.interval
    assert found.p_value == pytest.approx(welch.pvalue)
    assert (found.verdict, found.paired, found.more_runs) == ("better", False, None)
    assert Study(a + b).compare("b", "a").verdict == "worse"


def test_the_probability_is_mann_and_whitneys_over_the_tasks_and_a_tie_counts_half():
    a, b = A.round(1), B[:, :4].round(1)
    expected = np.mean([stats.mannwhitneyu(x, y).statistic / 28 for x, y in zip(a, b, strict=True)])
    found = Study(frame_of(a=a, b=b)).compare("a", "b")
    assert found.probability == pytest.approx(expected)
    assert found.probability_interval[0] < expected < found.probability_interval[1]
    low, high = Study(frame_of(a=[7, 8, 9], b=[1, 2, 3])).compare("a", "b").probability_interval
    assert low < 0.6 and high == 1  # a percentile bootstrap would claim certainty


def test_equal_scores_give_no_verdict_by_rounding():
    found = Study(frame_of(a=[0.1] * 3, b=[0.1] * 7)).compare("a", "b")
    assert (found.difference, found.verdict, found.probability, found.more_runs) == (0, "inconclusive", 0.5, None)
    assert Study(frame_of(a=[[500] * 3, [1, 2, 3]], b=[[500] * 3, [1, 2, 3]])).aggregate("mean").estimate["a"] == 0.75


def test_an_inconclusive_comparison_says_how_many_runs_would_settle_it():
    scores = stats.zscore(np.arange(5), ddof=1)
    found = Study(frame_of(a=scores + 0.5, b=scores)).compare("a", "b")
    # Cohen's tables give 64 on each side, for half a standard deviation at a power of 80%.
    assert (found.verdict, found.more_runs) == ("inconclusive", 64 - 5) and "59 more runs" in repr(found)


@pytest.mark.parametrize(("groups", "tasks", "runs"), [(2, 1, 3), (2, 10, 3), (6, 3, 5)])
def test_with_no_true_difference_a_verdict_is_rare(groups, tasks, runs):
    assert 0.5 < coverage.false_verdicts("normal", tasks, runs, groups, 2000) < 6


def test_the_report_corrects_for_its_comparisons_by_holms_method():
    assert verdicts.holm([0.03, 0.01, 0.04, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    base = np.arange(5.0)
    assert 0.05 / 3 < stats.ttest_ind(base + 2.5, base).pvalue < 0.05
    study = Study(frame_of(a=base + 2.5, b=base, c=base + 1.2))
    assert study.compare("a", "b").verdict == "better"
    assert "a against b: inconclusive" in repr(study) and "3 comparisons by Holm's method" in repr(study)


def test_a_run_that_is_scored_on_many_tasks_is_still_one_run():
    scores, ranges = [0.1, 0.3, 0.5, 0.7, 0.9], dict.fromkeys("abcdef", (0, 1))
    runs = [run_with([dict.fromkeys(ranges, score)], "ppo") for score in scores]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    study = Study(runs, ranges=ranges)
    assert study.aggregate("mean").loc["ppo", ["low", "high"]].tolist() == pytest.approx(expected)
    # A DataFrame does not say whether a label is one run, so its scores have to show it.
    frame = study.scores().rename(columns={"score": "return"})
    assert Study(frame, ranges=ranges).aggregate("mean").loc["ppo", ["low", "high"]].tolist() == pytest.approx(expected)
    frame["return"] = np.random.default_rng(0).permuted(np.tile(scores, (6, 1)), axis=1).ravel()
    low, high = Study(frame, ranges=ranges).aggregate("mean").loc["ppo", ["low", "high"]]
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 24) * stats.sem(scores) / 6**0.5)


def line_of(figure, name):
    return next(trace for trace in figure.data if trace.name == name and trace.showlegend is not False)


def test_a_profile_is_the_share_of_runs_above_each_threshold():
    trace = line_of(Study(frame_of(a=A, b=B), ranges=UNIT).figure("profiles"), "a")
    inside = [((x + after) / 2, y) for x, after, y in zip(trace.x, trace.x[1:], trace.y, strict=False) if after > x]
    assert len(inside) > 40 and [y for _, y in inside] == pytest.approx([(x < A).mean() for x, _ in inside], abs=1e-6)


def test_curves_give_each_statistic_at_each_step():
    scores = {step: {"a": A * step / 3, "b": B} for step in (1, 2, 3)}
    study = Study(pd.concat(frame_of(**each).assign(step=step) for step, each in scores.items()), ranges=UNIT)
    plain = {
        "iqm": lambda a: stats.trim_mean(a.ravel(), 0.25),
        "median": lambda a: np.median(a.mean(axis=1)),
        "optimality_gap": lambda a: 1 - np.minimum(a, 1).mean(),
        "profile": lambda a: (a > 0.3).mean(),
        "improvement": lambda a: (a[:, :, None] > B[:, None]).mean(),
    }
    for name, statistic in plain.items():
        trace = line_of(study.figure("curves", name, threshold=0.3, against="b"), "a")
        assert trace.x == (1, 2, 3) and trace.y == pytest.approx([statistic(s["a"]) for s in scores.values()], abs=1e-6)
    assert line_of(study.figure("curves", "mean", task="task 1"), "b").y == pytest.approx([B[1].mean()] * 3)


def test_a_curve_uses_each_runs_last_result_and_tasks_of_other_lengths_share_an_axis():
    runs = [run_with([0, 10], "a", steps=[0, 100]), run_with([4, 6, 20], "a", steps=[20, 60, 100])]
    trace = line_of(Study(runs).figure("curves"), "a")
    assert (trace.x, trace.y) == ((0, 20, 60, 100), (None, 2, 3, 15))
    runs = [run_with([0, 1], "a", steps=[end // 2, end], env=env) for env, end in (("Short", 10), ("Long", 3000))]
    with told():
        trace = line_of(Study(runs, ranges={"Short": (0, 1), "Long": (0, 2)}).figure("curves", "mean"), "a")
    assert (trace.x, trace.y) == ((50, 100), (0, 0.75))
