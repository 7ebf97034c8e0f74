"""Intervals and differences, as pure functions on one-dimensional arrays. All levels are 95%."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

Interval = tuple[float, float]

QUANTILE = 0.975


@lru_cache(maxsize=64)
def _t_quantile(degrees: float) -> float:
    return float(special.stdtrit(degrees, QUANTILE))


def _around(centre: float, standard_error: float, degrees: float) -> Interval:
    half_width = _t_quantile(degrees) * standard_error
    return centre - half_width, centre + half_width


def variance(values: np.ndarray) -> float:
    """The sample variance: exactly 0 for one value, or for identical ones."""
    if len(values) < 2:
        return 0.0
    shifted = values - values[0]
    deviations = shifted - shifted.sum() / len(values)
    return float(deviations @ deviations) / (len(values) - 1)


def mean(values: np.ndarray) -> float:
    return float(values.sum()) / len(values)


def t_interval(values: np.ndarray) -> Interval | None:
    """Student's interval of the mean, or None for a single value."""
    count = len(values)
    if count < 2:
        return None
    return _around(mean(values), math.sqrt(variance(values) / count), count - 1)


def welch_interval(a: np.ndarray, b: np.ndarray) -> Interval | None:
    """Welch's interval of mean(a) - mean(b), or None if either side has a single value."""
    if min(len(a), len(b)) < 2:
        return None
    difference = mean(a) - mean(b)
    part_a, part_b = variance(a) / len(a), variance(b) / len(b)
    total = part_a + part_b
    if total == 0:
        return difference, difference
    degrees = 1 / ((part_a / total) ** 2 / (len(a) - 1) + (part_b / total) ** 2 / (len(b) - 1))
    return _around(difference, math.sqrt(total), degrees)


def wilson_ends(rate: np.ndarray | float, count: np.ndarray | float) -> tuple[Any, Any]:
    """Of one rate or of many, before they are clipped to 0 and 1."""
    z_squared = float(special.ndtri(QUANTILE)) ** 2
    centre = (count * rate + z_squared / 2) / (count + z_squared)
    half_width = np.sqrt(z_squared * (count * rate * (1 - rate) + z_squared / 4)) / (count + z_squared)
    return centre - half_width, centre + half_width


def wilson_interval(flags: np.ndarray) -> Interval:
    """Wilson's interval of the rate of true flags."""
    low, high = wilson_ends(mean(flags), len(flags))
    return max(0.0, float(low)), min(1.0, float(high))
