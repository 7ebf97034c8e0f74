"""From a difference between two groups to a verdict, and to the runs that would bring one."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from scipy import special

from rleval_nb.study.estimates import Estimate

ALPHA = 0.05
MAX_RUNS = 10_000
POWER = 0.8


def p_values(difference: Estimate) -> np.ndarray:
    """Two-sided. NaN where there is no interval."""
    error, size = difference.standard_error, np.abs(difference.value)
    with np.errstate(divide="ignore"):
        return 2 * special.stdtr(difference.degrees, -size / np.where((size == 0) & (error == 0), 1, error))


def holm(p: Sequence[float] | np.ndarray) -> np.ndarray:
    """Holm's adjustment, under which any false verdict among all of them has at most the chance of one."""
    order = np.argsort(p)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p, float)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def runs_needed(difference: Estimate, alpha: float = ALPHA) -> int | None:
    """For each group and task, to find a true difference of this size four times in five. None beyond MAX_RUNS."""
    if math.isnan(difference.standard_error[0]):
        return None

    def is_enough(runs: int) -> bool:
        sizes = np.maximum(difference.sizes, runs)
        then = Estimate(difference.value, difference.variances * difference.sizes / sizes, sizes)
        margin = special.stdtrit(then.degrees[0], [1 - alpha / 2, POWER]).sum()
        return bool(abs(difference.value[0]) > margin * then.standard_error[0])

    needed = bisect_left(range(MAX_RUNS + 1), True, int(difference.sizes.min()) + 1, key=is_enough)
    return needed if needed <= MAX_RUNS else None
