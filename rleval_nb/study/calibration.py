"""Where the 95% intervals are known to miss their level, so that the views can say so.

``python -m benchmarks coverage`` measures these figures, and checks that they are the ones here.
"""

from typing import NamedTuple

from rleval_nb.study.design import Design

LOWEST, HIGHEST = 93, 98  # percent of studies in which an interval should hold the truth
SIZES = ((1, 3), (1, 5), (1, 10), (1, 20), (3, 3), (3, 5), (3, 10), (10, 3), (10, 5), (10, 10))  # tasks, runs on each

# By statistic and size, the lowest and the highest percentage over normal, skewed and two-peaked scores.
MISSES: dict[str, dict[tuple[int, int], tuple[float, float]]] = {
    "iqm": {(1, 3): (84.4, 96.1), (1, 20): (92.9, 95.6)},
    "mean": {(1, 3): (84.4, 96.2), (1, 5): (86.2, 95.7), (1, 10): (92.6, 98.0)},
    "median": {
        (1, 3): (88.5, 97.9),
        (1, 10): (90.1, 96.3),
        (1, 20): (87.6, 96.9),
        (3, 3): (85.9, 96.4),
        (3, 5): (79.5, 95.0),
        (3, 10): (92.5, 96.8),
        (10, 3): (96.2, 98.4),
        (10, 5): (95.9, 98.1),
    },
    "optimality_gap": {(1, 3): (84.0, 95.5), (1, 5): (86.1, 95.5), (1, 10): (95.3, 98.2)},
    "profile": {(1, 3): (95.0, 100.0)},
    "improvement": {},
}


class Coverage(NamedTuple):
    tasks: int
    runs: int
    low: float
    high: float


def miss(statistic: str, design: Design) -> Coverage | None:
    """At the nearest measured size that is no larger. Tasks that share their runs count as one."""
    tasks = max(tasks for tasks, _ in SIZES if tasks <= len(design.stratum_sizes))
    runs = max((runs for own, runs in SIZES if own == tasks and runs <= design.fewest), default=SIZES[0][1])
    return Coverage(tasks, runs, *found) if (found := MISSES[statistic].get((tasks, runs))) else None
