"""What follows from a study's scores: each group's aggregates, and the comparisons between groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Literal

from rleval_nb import stats
from rleval_nb.comparison import Comparison
from rleval_nb.errors import count_of, listed
from rleval_nb.study import verdicts
from rleval_nb.study.estimates import Estimate
from rleval_nb.study.samples import Sample, sample_of
from rleval_nb.study.scores import Scores

Figures = tuple[float, float, float]  # an estimate, and the ends of its interval. Any may be NaN
NO_FIGURES = (math.nan, math.nan, math.nan)


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupComparison(Comparison):
    """Also ``probability``, that a run of a beats one of b on a task, with its ``probability_interval``.

    ``more_runs`` is about how many more each group needs on each task to settle a difference of this size. It is None
    after a verdict, without an interval, and where no number would.
    """

    probability: float = math.nan
    probability_interval: stats.Interval | None = None
    p_value: float = math.nan
    more_runs: int | None = None
    remark: str = ""  # why there is no verdict, what would bring one, or how far it holds

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        if not self.p_value < verdicts.ALPHA:
            return "inconclusive"
        return "better" if self.difference > 0 else "worse"

    def __repr__(self) -> str:
        remark = f" {self.remark}" * bool(self.remark)
        return f"{super().__repr__()[:-1]}, probability={self.probability:.3g}){remark}"


def _interval(figures: Figures) -> stats.Interval | None:
    return None if math.isnan(figures[1]) else figures[1:]


def _advised(comparison: GroupComparison, difference: Estimate | None, alpha: float) -> GroupComparison:
    if difference is None or comparison.verdict != "inconclusive":
        return comparison
    more = None
    if comparison.interval is None:
        advice = "A single run gives no interval. Train more seeds."
    elif (needed := verdicts.runs_needed(difference, alpha)) is None:
        advice = f"Not even {verdicts.MAX_RUNS:,} runs would settle a difference this small."
    else:
        more, each = needed - int(difference.sizes.min()), "group and task" if len(difference.sizes) > 2 else "group"
        advice = f"About {count_of(more, 'more run')} for each {each}, {needed:,} in all, would settle it."
    return replace(comparison, more_runs=more, remark=f"{comparison.remark} {advice}".strip())


class Analysis:
    """Each figure is computed when it is first asked for."""

    def __init__(self, scores: Scores, places: Mapping[str, int]) -> None:
        self.scores, self.places = scores, places  # each group's, in the order in which they were first seen
        self._samples: dict[tuple[str, tuple[str, ...]], Sample | None] = {}
        self._estimates: dict[tuple[Sample, str], Estimate] = {}

    def sample(self, group: str, tasks: Sequence[str] | None = None) -> Sample | None:
        """By default on the tasks that all groups have. None if ``Scores.obstacle`` gives a reason."""
        key = group, tuple(self.scores.shared_tasks if tasks is None else tasks)
        if key not in self._samples:
            is_scaled = self.scores.is_scaled if self.scores.shared_tasks else len(key[1]) > 1
            self._samples[key] = sample_of(self.scores, *key, is_scaled)
        return self._samples[key]

    def _estimate(self, sample: Sample, statistic: str) -> Estimate:
        if (sample, statistic) not in self._estimates:
            self._estimates[sample, statistic] = sample.estimate(statistic)
        return self._estimates[sample, statistic]

    def figures(self, sample: Sample | None, statistic: str) -> Figures:
        return NO_FIGURES if sample is None else self._estimate(sample, statistic).bands().at()

    def aggregate(self, group: str, statistic: str) -> Figures:
        return self.figures(self.sample(group), statistic)

    def lone_sizes(self, groups: Sequence[str]) -> dict[str, int]:
        """The runs of each group whose figures have no independent tasks to draw on."""
        designs = {group: own.design for group in groups if (own := self.sample(group, self.tasks_for(*groups)))}
        return {group: each.fewest for group, each in designs.items() if len(each.stratum_sizes) == 1}

    def tasks_for(self, *groups: str) -> list[str]:
        """Those of the aggregates, so that the two agree. If there are none, those that these groups have."""
        return self.scores.shared_tasks or self.scores.tasks_of(groups)

    def _scope(self, a: str, b: str) -> str:
        scores, tasks = self.scores, self.tasks_for(a, b)
        remarks = [f"On {listed(tasks)}."] * (not scores.shared_tasks)
        if early := next(((task, ahead) for task in tasks if (ahead := scores.ahead_on(task, [a, b]))), None):
            remarks.append(f"It holds for an early step: '{early[1]}' trains on beyond {scores.step_of(early[0]):,}.")
        return " ".join(remarks)

    def _compare(self, a: str, b: str) -> tuple[GroupComparison, Estimate | None]:
        tasks = self.tasks_for(a, b)
        first, second = self.sample(a, tasks), self.sample(b, tasks)
        if first is None or second is None:
            obstacles = (f"'{g}' {text}" for g in (a, b) if (text := self.scores.obstacle(g, tasks)))
            remark = f"{', and '.join(obstacles)}." if tasks else "They have no task in common."
            return GroupComparison(math.nan, None, False, remark=remark), None
        difference = self._estimate(first, "mean").minus(self._estimate(second, "mean"))
        figures, probability = difference.bands().at(), first.improvement(second).at()
        comparison = GroupComparison(
            figures[0],
            _interval(figures),
            paired=False,
            probability=probability[0],
            probability_interval=_interval(probability),
            p_value=float(verdicts.p_values(difference)[0]),
            remark=self._scope(a, b),
        )
        return comparison, difference

    def compare(self, a: str, b: str) -> GroupComparison:
        """By the mean, which sees the failed runs that the IQM cuts off, and whose test holds its level."""
        return _advised(*self._compare(a, b), verdicts.ALPHA)

    def _leader_first(self, a: str, b: str) -> tuple[str, str]:
        first, second = (self.figures(self.sample(group, self.tasks_for(a, b)), "mean")[0] for group in (a, b))
        return (b, a) if second > first else (a, b)

    @cached_property
    def comparisons(self) -> dict[tuple[str, str], GroupComparison]:
        """Of all pairs that have a task in common. The p-values, and so the verdicts, are Holm's."""
        pairs = [self._leader_first(*pair) for pair in combinations(self.scores.groups, 2) if self.tasks_for(*pair)]
        found = {pair: self._compare(*pair) for pair in pairs}
        tested = {pair: each.p_value for pair, (each, _) in found.items() if not math.isnan(each.p_value)}
        adjusted = dict(zip(tested, verdicts.holm(list(tested.values())).tolist(), strict=True))
        alpha = verdicts.ALPHA / max(len(tested), 1)
        return {
            pair: _advised(replace(each, p_value=adjusted.get(pair, math.nan)), difference, alpha)
            for pair, (each, difference) in found.items()
        }
