"""How often a study's 95% intervals hold the truth, and how often it gives a verdict where there is no difference.

The truth comes from 200,000 runs on each task, through SciPy. The peer is the percentile interval of a stratified
bootstrap, as rliable has it, on the same draws.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from scipy import stats

from benchmarks.timing import Figure
from rleval_nb.study import estimates, verdicts
from rleval_nb.study.calibration import HIGHEST, LOWEST, MISSES, SIZES
from rleval_nb.study.design import Design

TRIALS, PEER_TRIALS, PEER_RESAMPLES, POPULATION = 4_000, 500, 500, 200_000
THRESHOLD, LEAD = 0.6, 0.1  # of the profile, and of the better group in the probability of improvement

Shape = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def _two_peaks(good: float) -> Shape:
    return lambda generator, size: 2 * ((generator.random(size) < good) - good) + generator.normal(0, 0.35, size)


SHAPES: dict[str, Shape] = {
    "normal": lambda generator, size: generator.normal(0, 1, size),
    "skewed": lambda generator, size: generator.exponential(1, size) - 1,
    "two peaks, 70:30": _two_peaks(0.7),
    "two peaks, 50:50": _two_peaks(0.5),
}


def draw(shape: str, trials: int, tasks: int, runs: int, seed: int) -> np.ndarray:
    """Scaled scores, as (trial, task, run). Tasks differ in their level and their spread."""
    levels, spreads = np.random.default_rng(tasks).uniform([0.4, 0.12], [0.8, 0.3], (tasks, 2)).T[..., None]
    return levels + spreads * SHAPES[shape](np.random.default_rng([seed, tasks, runs]), (trials, tasks, runs))


def design_of(tasks: int, runs: int) -> Design:
    return Design(np.repeat(range(tasks), runs).tolist(), range(tasks * runs))


def _flat(scores: np.ndarray) -> np.ndarray:
    return scores.reshape(len(scores), -1)


def _plain(statistic: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Without any code of ours."""
    match statistic:
        case "iqm":
            return stats.trim_mean(_flat(a), 0.25, axis=1)
        case "median":
            return np.median(a[:, 0] if a.shape[1] == 1 else a.mean(axis=2), axis=1)
        case "improvement":
            ranks = stats.rankdata(np.concatenate([a + LEAD, b], axis=2), axis=2)[..., : (runs := a.shape[2])]
            return (ranks.mean(axis=(1, 2)) - (runs + 1) / 2) / runs
    return _flat({"mean": a, "optimality_gap": 1 - np.minimum(a, 1), "profile": a > THRESHOLD}[statistic]).mean(axis=1)


def _ours(statistic: str, a: np.ndarray, b: np.ndarray) -> estimates.Bands:
    design = design_of(*a.shape[1:])
    if statistic == "improvement":
        return estimates.improvement(_flat(a) + LEAD, design, _flat(b), design)
    if statistic == "profile":
        return estimates.share_above(_flat(a), design, THRESHOLD)
    return estimates.STATISTICS[statistic](_flat(a), design).bands()


def _percentile(statistic: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    picks = np.random.default_rng(0).integers(a.shape[2], size=(2, PEER_RESAMPLES, *a.shape[1:]))
    rows = np.arange(a.shape[1])[:, None]
    replicates = [_plain(statistic, x[rows, picks[0]], y[rows, picks[1]]) for x, y in zip(a, b, strict=True)]
    return np.quantile(replicates, [0.025, 0.975], axis=1)


def held(statistic: str, shape: str, tasks: int, runs: int, trials: int, peer: bool = False) -> float:
    """The percentage of trials."""
    truth = _plain(statistic, *(draw(shape, 1, tasks, POPULATION, seed) for seed in (0, 1)))
    a, b = (draw(shape, trials, tasks, runs, seed) for seed in (2, 3))
    low, high = _percentile(statistic, a, b) if peer else _ours(statistic, a, b)[1:]
    return 100 * float(np.mean((low <= truth) & (truth <= high)))


def coverage() -> Iterator[Figure]:
    for statistic, (tasks, runs) in itertools.product(MISSES, SIZES):
        name = f"Coverage (%) of {statistic}, {tasks} tasks of {runs} runs"
        ours = [held(statistic, shape, tasks, runs, TRIALS) for shape in SHAPES]
        peer = [held(statistic, shape, tasks, runs, PEER_TRIALS, peer=True) for shape in SHAPES]
        for shape, own, theirs in zip(SHAPES, ours, peer, strict=True):
            yield Figure(f"{name}, {shape}", own, f">= {LOWEST}" if own < 95 else f"<= {HIGHEST}")
            yield Figure(f"{name}, {shape}: the percentile bootstrap", theirs)
        low, high = MISSES[statistic].get((tasks, runs)) or (max(min(ours), LOWEST), min(max(ours), HIGHEST))
        error = max(abs(min(ours) - low), abs(max(ours) - high))
        yield Figure(f"{name}: how far the views' figures are off", error, "<= 0.1")


def false_verdicts(shape: str, tasks: int, runs: int, groups: int, trials: int) -> float:
    """The percentage of studies of like groups with any verdict, under the default scaling."""
    scores = np.array([draw(shape, trials, tasks, runs, seed) for seed in range(groups)])
    low, high = (extreme(scores, axis=(0, 3), keepdims=True) for extreme in (np.min, np.max))
    design = design_of(tasks, runs)
    found = [estimates.mean(_flat(each), design) for each in (scores - low) / (high - low)]
    p = np.array([verdicts.p_values(a.minus(b)) for a, b in itertools.combinations(found, 2)])
    return 100 * float(np.mean([verdicts.holm(column).min() < verdicts.ALPHA for column in p.T]))


def verdict_rates() -> Iterator[Figure]:
    for groups, (tasks, runs) in itertools.product((2, 6), SIZES):
        for shape in SHAPES:
            name = f"False verdicts (%), {groups} groups, {tasks} tasks of {runs} runs, {shape}"
            yield Figure(name, false_verdicts(shape, tasks, runs, groups, TRIALS), "<= 6")
