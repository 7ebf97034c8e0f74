"""Intervals, comparisons and confirmations."""

import warnings

import numpy as np
import pytest
from scipy import stats as scipy_stats

from rleval_nb import EvaluationError, compare, stats
from tests.helpers import Countdown, Native, lengths, linear
from tests.synthetic import result_of, run_of

A, B = np.array([3.0, 5, 4, 9, 7, 6]), np.array([1.0, 5, 2, 4, 6, 2])


def test_intervals_match_scipy():
    assert stats.t_interval(A) == pytest.approx(scipy_stats.ttest_1samp(A, 0).confidence_interval())
    assert stats.welch_interval(A, B[:4]) == pytest.approx(
        scipy_stats.ttest_ind(A, B[:4], equal_var=False).confidence_interval()
    )
    for successes in (0, 3, 20):
        expected = scipy_stats.binomtest(successes, 20).proportion_ci(method="wilson")
        assert stats.wilson_interval(np.arange(20) < successes) == pytest.approx(expected, abs=1e-12)


def test_results_with_the_same_seeds_are_paired():
    comparison = compare(result_of(A), result_of(B))
    assert (comparison.paired, comparison.verdict) == (True, "better")
    assert comparison.difference == pytest.approx(14 / 6)
    assert comparison.interval == pytest.approx(scipy_stats.ttest_rel(A, B).confidence_interval())
    assert compare(result_of(B), result_of(A)).verdict == "worse"


def test_other_seeds_get_welchs_interval():
    comparison = compare(result_of(A), result_of(B, seed=100))
    assert (comparison.paired, comparison.verdict) == (False, "inconclusive")
    assert comparison.interval == pytest.approx(scipy_stats.ttest_ind(A, B, equal_var=False).confidence_interval())


def test_whole_batch_seeding_pairs_only_with_the_same_batch_size(evaluate):
    two, again, three = (evaluate(Native(rows), linear(), num_trajectories=6) for rows in (2, 2, 3))
    assert compare(two, again).paired and not compare(two, three).paired


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [0, 100])
def test_identical_returns_and_single_episodes(seed):
    same = compare(result_of([0.1] * 7), result_of([0.1] * 7, seed=seed))
    assert (same.difference, same.interval, same.verdict) == (0, (0, 0), "inconclusive")
    assert compare(result_of([500] * 7), result_of([200] * 7, seed=seed)).interval == (300, 300)
    single = compare(result_of([9]), result_of([1], seed=seed))
    assert (single.difference, single.interval, single.verdict) == (8, None, "inconclusive")


@pytest.mark.parametrize("kind", ["paired", "unpaired", "runs"])
def test_with_no_true_difference_a_verdict_comes_about_5_percent_of_the_time(kind):
    generator, trials = np.random.default_rng(0), 2000

    def sides():
        if kind == "runs":  # runs differ far more than episodes do, which pooling would miss
            return ([run_of([generator.normal(generator.normal(0, 5), 1, 4)]) for _ in range(5)] for _ in "ab")
        if kind == "paired":
            difficulty = generator.normal(0, 5, 10)
            return (result_of(generator.normal(difficulty)) for _ in "ab")
        return result_of(generator.normal(0, 4, 8)), result_of(generator.normal(0, 1, 20), seed=100)

    rate = sum(compare(*sides()).verdict != "inconclusive" for _ in range(trials)) / trials
    assert 0.03 < rate < 0.065


def test_runs_are_compared_by_their_final_scores_with_a_warning_if_few():
    a, b = ([run_of([[100, 100], [score - 1, score + 1]]) for score in side] for side in (A, B))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        comparison = compare(a, b)
    assert comparison.interval == pytest.approx(scipy_stats.ttest_ind(A, B, equal_var=False).confidence_interval())
    with pytest.warns(UserWarning, match="Only 2 and 1 runs"):
        assert compare(a[:2], b[:1]).verdict == "inconclusive"


@pytest.mark.parametrize(
    "sides", [lambda: (result_of(A), [run_of([A])]), lambda: ([], []), lambda: (None, result_of(A))]
)
def test_compare_says_what_it_takes(sides):
    with pytest.raises(TypeError, match="two results.*lists of runs"):
        compare(*sides())


def test_confirm_scores_the_best_on_fresh_seeds_and_stays_out_of_the_curve(evaluator_for):
    logged = []
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=2, on_result=logged.append)
    with pytest.raises(EvaluationError, match="nothing to confirm"):
        evaluator.confirm()
    best, latest = evaluator.evaluate(linear(bias=3), 10), evaluator.evaluate(linear(bias=2), 20)
    first, second = evaluator.confirm(), evaluator.confirm(latest, num_trajectories=5)
    assert (first.step, first.confirms, second.confirms) == (10, best.id, latest.id)
    assert first.returns.tolist() == [3 * n for n in lengths(100, first.seeds[0])] and second.mean == 8
    assert len({*best.seeds, *first.seeds, *second.seeds}) == 107
    run = evaluator.run
    assert first.mean > best.mean and (run.best.id, run.latest.id, len(logged)) == (best.id, latest.id, 2)
    assert next(trace.y for trace in run.figure("returns").data if trace.name == "mean") == (7.5, 5)
    assert "Best so far: 7.50" in repr(run) and "Confirmed: 12.0" in repr(run)
