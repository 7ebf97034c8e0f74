"""What follows from a study's scores: each group's aggregates, and the comparisons between groups."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Literal

from rleval_nb import stats
from rleval_nb.comparison import Comparison
from rleval_nb.errors import count_of, listed
from rleval_nb.records import Finding
from rleval_nb.study import doubts, verdicts
from rleval_nb.study.estimates import Estimate
from rleval_nb.study.samples import Sample, sample_of
from rleval_nb.study.scores import Scores

Figures = tuple[float, float, float]  # an estimate, and the ends of its interval. Any may be NaN
MAX_PAIRED_GROUPS = 24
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
    is_withheld: bool = False
    remark: str = ""  # why there is no verdict, what would bring one, or how far it holds

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        if self.is_withheld or not self.p_value < verdicts.ALPHA:
            return "inconclusive"
        return "better" if self.difference > 0 else "worse"

    def __repr__(self) -> str:
        remark = f" {self.remark}" * bool(self.remark)
        return f"{super().__repr__()[:-1]}, probability={self.probability:.3g}){remark}"


def figures_of(sample: Sample | None, statistic: str) -> Figures:
    return NO_FIGURES if sample is None else sample.estimate(statistic).bands().at()


def _interval(figures: Figures) -> stats.Interval | None:
    return None if math.isnan(figures[1]) else figures[1:]


def _advised(comparison: GroupComparison, difference: Estimate | None, alpha: float) -> GroupComparison:
    if difference is None or comparison.p_value < verdicts.ALPHA:
        return comparison
    more = None
    if comparison.interval is None:
        is_single = difference.sizes.min() < 2
        advice = (
            "A single run gives no interval. Train more seeds." if is_single else "Scores this large give no interval."
        )
    elif (needed := verdicts.runs_needed(difference, alpha)) is None:
        advice = f"Not even {verdicts.MAX_RUNS:,} runs would settle a difference this small."
    else:
        more, each = needed - int(difference.sizes.min()), "group and task" if len(difference.sizes) > 2 else "group"
        advice = f"About {count_of(more, 'more run')} for each {each}, {needed:,} in all, would likely settle it."
    return replace(comparison, more_runs=more, remark=f"{comparison.remark} {advice}".strip())


class Analysis:
    """Each figure is computed when it is first asked for."""

    def __init__(self, scores: Scores, places: Mapping[str, int]) -> None:
        self.scores, self.places = scores, places  # each group's, in the order in which they were first seen
        self._samples: dict[tuple[str, tuple[str, ...]], Sample | None] = {}

    def sample(self, group: str, tasks: Sequence[str] | None = None) -> Sample | None:
        """By default on the tasks that all groups have. None if ``Scores.obstacle`` gives a reason."""
        key = group, tuple(self.scores.shared_tasks if tasks is None else tasks)
        if key not in self._samples:
            is_scaled = self.scores.is_scaled if self.scores.shared_tasks else len(key[1]) > 1
            self._samples[key] = sample_of(self.scores, *key, is_scaled)
        return self._samples[key]

    @cached_property
    def findings(self) -> list[Finding]:
        return doubts.findings(self.scores)

    def aggregate(self, group: str, statistic: str) -> Figures:
        return figures_of(self.sample(group), statistic)

    def lone_sizes(self, groups: Sequence[str]) -> dict[str, int]:
        """The runs of each group whose figures have no independent tasks to draw on."""
        designs = {group: own.design for group in groups if (own := self.sample(group, self.scores.tasks_of(groups)))}
        return {group: each.fewest for group, each in designs.items() if len(each.stratum_sizes) == 1}

    def tasks_in(self, pairs: Iterable[tuple[str, str]]) -> list[str]:
        """Those on which any of the pairs is compared."""
        used = {task for pair in pairs for task in self.scores.tasks_of(pair)}
        return [task for task in self.scores.tasks if task in used]

    def _scope(self, a: str, b: str) -> str:
        scores, tasks = self.scores, self.scores.tasks_of([a, b])
        is_usual = len(tasks) == len(scores.tasks)
        remarks = [] if is_usual else [f"On {listed(tasks)}."]
        if any(scores.lags_on(task, [a, b]) for task in tasks):
            remarks.append("Their results are from different steps.")
        if early := next(((task, ahead) for task in tasks if (ahead := scores.ahead_on(task, [a, b]))), None):
            remarks.append(f"It holds for an early step: '{early[1]}' trains on beyond {scores.step_of(early[0]):,}.")
        return " ".join(remarks)

    def _compare(self, a: str, b: str) -> tuple[GroupComparison, Estimate | None]:
        tasks = self.scores.tasks_of([a, b])  # all that they share, so that a third group changes nothing
        first, second = self.sample(a, tasks), self.sample(b, tasks)
        if first is None or second is None:
            obstacles = (f"'{g}' {text}" for g in (a, b) if (text := self.scores.obstacle(g, tasks)))
            remark = f"{', and '.join(obstacles)}." if tasks else "They have no task in common."
            return GroupComparison(math.nan, None, False, remark=remark), None
        difference = first.estimate("mean").minus(second.estimate("mean"))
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
        leader, sample = (a, first) if figures[0] > 0 else (b, second)
        # One failure may be an accident. Several are how a divergence begins, and the older scores then flatter.
        failed = {id(each.run) for each in sample.members if each.has_just_failed}
        if len(failed) > 1 and self.scores.rules.short != "last":
            remark = f"'{leader}' leads on older scores of {len(failed):,} runs whose last evaluation failed."
            comparison = replace(comparison, is_withheld=True, remark=f"{remark} {comparison.remark}".strip())
        return comparison, difference

    def compare(self, a: str, b: str) -> GroupComparison:
        """By the mean, which sees the failed runs that the IQM cuts off, and whose test holds its level."""
        return _advised(*self._compare(a, b), verdicts.ALPHA)

    def _leader_first(self, a: str, b: str) -> tuple[str, str]:
        first, second = (figures_of(self.sample(group, self.scores.tasks_of([a, b])), "mean")[0] for group in (a, b))
        return (b, a) if second > first else (a, b)

    @property
    def has_all_pairs(self) -> bool:
        return len(self.scores.groups) <= MAX_PAIRED_GROUPS

    @cached_property
    def leader(self) -> str:
        means = {
            group: mean for group in self.scores.groups if not math.isnan(mean := self.aggregate(group, "mean")[0])
        }
        return max(means, key=means.__getitem__, default=self.scores.groups[0])

    @cached_property
    def comparisons(self) -> dict[tuple[str, str], GroupComparison]:
        """Of all pairs that have a task in common, with Holm's p-values.

        Of very many groups, only the leader's. It was picked from all, so those get Bonferroni's for all pairs.
        """
        groups = self.scores.groups
        pairs = (
            combinations(groups, 2) if self.has_all_pairs else ((self.leader, g) for g in groups if g != self.leader)
        )
        found = {
            pair: self._compare(*pair) for pair in (self._leader_first(*p) for p in pairs if self.scores.tasks_of(p))
        }
        tested = {pair: each.p_value for pair, (each, _) in found.items() if not math.isnan(each.p_value)}
        count, p = len(tested) if self.has_all_pairs else math.comb(len(groups), 2), list(tested.values())
        corrected = verdicts.holm(p).tolist() if self.has_all_pairs else [min(1, count * each) for each in p]
        adjusted, alpha = dict(zip(tested, corrected, strict=True)), verdicts.ALPHA / max(count, 1)
        return {
            pair: _advised(replace(each, p_value=adjusted.get(pair, math.nan)), difference, alpha)
            for pair, (each, difference) in found.items()
        }
