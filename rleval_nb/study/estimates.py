"""Statistics of a group's scores, with 95% intervals that hold for few runs. docs/studies.md has the method.

``values`` is always (row, score). Each row, such as a step of a curve, gets an estimate of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from rleval_nb.stats import QUANTILE, wilson_ends
from rleval_nb.study.design import Design, sums_by

_PRIOR_DEGREES = 6  # how far a rate's observed variance is pulled towards that of tasks that are all alike


class Bands(NamedTuple):
    """One number for each row. The ends are NaN where there is no interval."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def at(self, row: int = 0) -> tuple[float, float, float]:
        return float(self.estimate[row]), float(self.low[row]), float(self.high[row])


def _ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.broadcast(top, bottom).shape, float(otherwise)), where=bottom > 0)


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    variances: np.ndarray  # (row, stratum): what each adds to the variance of the value
    sizes: np.ndarray  # the runs in each stratum
    skew: np.ndarray | float = 0.0  # of the value
    floor: float = -np.inf

    @property
    def standard_error(self) -> np.ndarray:
        return np.sqrt(self.variances.sum(axis=1)) if self.sizes.min() > 1 else np.full(len(self.value), np.nan)

    @property
    def degrees(self) -> np.ndarray:
        """Satterthwaite's."""
        shares = _ratio(self.variances, self.variances.sum(axis=1, keepdims=True), 1 / len(self.sizes))
        return 1 / (shares**2 / np.maximum(self.sizes - 1, 1)).sum(axis=1)

    def bands(self) -> Bands:
        t, error = special.stdtrit(self.degrees, QUANTILE), self.standard_error
        # The Cornish-Fisher term. Few runs misjudge the skew, so it widens one side and never narrows the other.
        shift = self.skew * (2 * t**2 + 1) / 6
        low, high = self.value - error * (t - np.minimum(shift, 0)), self.value + error * (t + np.maximum(shift, 0))
        return Bands(self.value, np.maximum(low, self.floor), high)

    def minus(self, other: "Estimate") -> "Estimate":
        """For a mean on one task, its interval is Welch's."""
        difference = np.where(np.isclose(self.value, other.value, 1e-13, 0), 0, self.value - other.value)
        return Estimate(difference, np.hstack([self.variances, other.variances]), np.append(self.sizes, other.sizes))


def _from_influences(value: np.ndarray, influences: np.ndarray, design: Design, floor: float = -np.inf) -> Estimate:
    """``influences`` is (row, run), and their squares add up to the variance."""
    variances = sums_by(design.stratum_of, influences**2)
    skew = (_ratio(influences, np.sqrt(variances.sum(axis=1, keepdims=True))) ** 3).sum(axis=1)
    return Estimate(value, variances, design.stratum_sizes, skew, floor)


def _bessel(sizes: np.ndarray) -> np.ndarray:
    return np.sqrt(sizes / np.maximum(sizes - 1, 1))


def mean(values: np.ndarray, design: Design, floor: float = -np.inf) -> Estimate:
    """What resampling would give is known exactly, so nothing is drawn."""
    means = design.task_means(values)
    deviations = (values - means[:, design.task_of]) * design.weights * _bessel(design.task_sizes)[design.task_of]
    return _from_influences(means.mean(axis=1), sums_by(design.run_of, deviations), design, floor)


def optimality_gap(values: np.ndarray, design: Design) -> Estimate:
    return mean(1 - np.minimum(values, 1), design, floor=0)


_Weighted = Callable[[np.ndarray, np.ndarray], np.ndarray]  # one row of scores, and (resample, score) weights


def _resampled(statistic: _Weighted, values: np.ndarray, design: Design) -> Estimate:
    value = np.array([statistic(row, design.weights[None])[0] for row in values])
    if design.fewest < 2:
        return _from_influences(value, np.zeros((len(values), design.runs)), design)
    replicates = np.array([statistic(row, design.resampled_weights) for row in values])
    replicates -= replicates.mean(axis=1, keepdims=True)
    # How the replicates move with each run's count says which runs, and so which tasks, their spread comes from.
    shares = replicates @ (design.counts - design.counts.mean(axis=0))
    shares[~shares.any(axis=1)] = 1
    influences = shares * (replicates.std(axis=1, ddof=1) / np.linalg.norm(shares, axis=1))[:, None]
    # The bootstrap is too narrow by this factor, except for the middle of one task's runs.
    if design.tasks > 1:
        influences *= _bessel(design.stratum_sizes)[design.stratum_of]
    return _from_influences(value, influences, design)


def _trimmed_mean(values: np.ndarray, design: Design, cut: int) -> Estimate:
    """Without the weight of ``cut`` scores at each end."""
    share = cut / values.shape[1]

    def trimmed(row: np.ndarray, weights: np.ndarray) -> np.ndarray:
        order = np.argsort(row, kind="stable")
        centre = row[order[len(row) // 2]]  # so that equal scores give exactly that score
        # Rounded, so that a trimmed score weighs nothing however large it is.
        kept = np.diff(weights[:, order].cumsum(axis=1).clip(share, 1 - share), prepend=share).round(14)
        return centre + kept @ (row[order] - centre) / (1 - 2 * share)

    return _resampled(trimmed, values, design) if cut else mean(values, design)


def iqm(values: np.ndarray, design: Design) -> Estimate:
    return _trimmed_mean(values, design, values.shape[1] // 4)


def median(values: np.ndarray, design: Design) -> Estimate:
    """Of the tasks' means, or on one task of its runs."""
    if design.tasks == 1:
        return _trimmed_mean(values, design, (values.shape[1] - 1) // 2)

    def of_tasks(row: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.median(sums_by(design.task_of, weights * row), axis=1) * design.tasks

    return _resampled(of_tasks, values, design)


STATISTICS: dict[str, Callable[[np.ndarray, Design], Estimate]] = {
    "iqm": iqm,
    "mean": mean,
    "median": median,
    "optimality_gap": optimality_gap,
}


def _rate_bands(rate: Estimate, trials: float) -> Bands:
    """Wilson's interval, which has a width at 0 and 1 too. Tasks that differ count for more than ``trials``."""
    p = rate.value.clip(0, 1)
    observed = np.minimum(_ratio(rate.standard_error**2 * trials, p * (1 - p), 1), 1)
    evidence = 4 * p * (1 - p) * (rate.sizes - 1).sum()
    count = trials * (evidence + _PRIOR_DEGREES) / (evidence * observed + _PRIOR_DEGREES)
    low, high = wilson_ends(p, count if rate.sizes.min() > 1 else np.nan)
    return Bands(p, low.clip(0, p), high.clip(p, 1))


def _effective_runs(design: Design) -> float:
    return 1 / (sums_by(design.run_of, design.weights[None]) ** 2).sum()


def share_above(values: np.ndarray, design: Design, thresholds: np.ndarray | float) -> Bands:
    """A performance profile: of one row at many thresholds, or of many rows at one."""
    return _rate_bands(mean((values > np.reshape(thresholds, (-1, 1))).astype(float), design), _effective_runs(design))


def _beaten(own: np.ndarray, design: Design, rivals: np.ndarray, theirs: Design) -> np.ndarray:
    """For each score, the share of its task's rivals that are lower. A tie counts half."""
    shares = np.empty(own.shape)
    for task in range(design.tasks):
        mine = design.task_of == task
        for row, others in enumerate(np.sort(rivals[:, theirs.task_of == task])):
            scores = own[row, mine]
            shares[row, mine] = (others.searchsorted(scores) + others.searchsorted(scores, "right")) / (2 * len(others))
    return shares


def improvement(a: np.ndarray, design_a: Design, b: np.ndarray, design_b: Design) -> Bands:
    """The probability that a run of ``a`` beats one of ``b`` on a task. Both list their tasks in one order."""
    wins, losses = mean(_beaten(a, design_a, b, design_b), design_a), mean(_beaten(b, design_b, a, design_a), design_b)
    both, strata = wins.minus(losses), min(len(wins.sizes), len(losses.sizes))
    n, m = _effective_runs(design_a), _effective_runs(design_b)
    # As many trials as give the variance of Mann and Whitney's statistic where the groups are alike.
    return _rate_bands(Estimate(wins.value, both.variances, both.sizes), 3 * n * m / (n + m + strata))
