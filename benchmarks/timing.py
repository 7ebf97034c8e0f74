"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: str = ""  # such as "<= 1.5"

    def __str__(self) -> str:
        verdict = ""
        if self.target:
            sign, bound = self.target.split()
            verdict = (
                "met" if (self.value <= float(bound) if sign == "<=" else self.value >= float(bound)) else "MISSED"
            )
        decimals = 0 if self.value >= 100 else 1 if self.value >= 10 else 2
        return f"| {self.name} | {self.value:,.{decimals}f} | {self.target} | {verdict} |"


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_ratio(rounds: Sequence[Mapping[str, float]], top: str, bottom: str) -> float:
    """Each ratio is taken within one round, so that a change in the machine's speed cancels."""
    return statistics.median(each[top] / each[bottom] for each in rounds if top in each and bottom in each)
