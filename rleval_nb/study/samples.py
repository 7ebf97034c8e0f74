"""A group's scores on some tasks, ready for any statistic: at the study's step, or at each step on the way."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rleval_nb.study import estimates
from rleval_nb.study.design import Design
from rleval_nb.study.estimates import Bands, Estimate
from rleval_nb.study.scores import ALWAYS_SCALED, Score, Scores

CURVE_RESAMPLES = 400


class Sample:
    """``members`` are by task. Two samples that are compared have their tasks in one order."""

    def __init__(self, scores: Scores, members: Sequence[Score], is_scaled: bool) -> None:
        self.members, self._scores, self._is_scaled = members, scores, is_scaled
        self._estimates: dict[str, Estimate] = {}
        self.design = Design([each.task for each in members], [id(each.run) for each in members])

    @cached_property
    def _returns(self) -> np.ndarray:
        return np.array([[each.value for each in self.members]])

    def _scaled(self, returns: np.ndarray, is_needed: bool = False) -> np.ndarray:
        if not (self._is_scaled or is_needed):
            return returns
        scaled = np.empty(returns.shape)
        for number, task in enumerate(dict.fromkeys(each.task for each in self.members)):
            own = self.design.task_of == number
            scaled[:, own] = self._scores.scales[task or ""](returns[:, own])
        return scaled

    @property
    def values(self) -> np.ndarray:
        return self._scaled(self._returns)

    def estimate(self, statistic: str) -> Estimate:
        if statistic not in self._estimates:
            values = self._scaled(self._returns, statistic in ALWAYS_SCALED)
            self._estimates[statistic] = estimates.STATISTICS[statistic](values, self.design)
        return self._estimates[statistic]

    def profile(self, thresholds: np.ndarray | float) -> Bands:
        return estimates.share_above(self.values, self.design, thresholds)

    def improvement(self, other: "Sample") -> Bands:
        return estimates.improvement(self._returns, self.design, other._returns, other.design)


class Course(Sample):
    """The same at each point of an axis. Where any run has no score, or is short and may not be, there is none."""

    def __init__(self, scores: Scores, members: Sequence[Score], is_scaled: bool, axis: "Axis") -> None:
        super().__init__(scores, members, is_scaled)
        self.design.resamples, reach = CURVE_RESAMPLES, max(each.series.furthest or 0 for each in members)
        returns, is_short = (np.array(each).T for each in zip(*(e.at(axis.steps_for(e)) for e in members), strict=True))
        is_absent = np.isnan(returns)
        for column, each in enumerate(members):
            steps = axis.steps_for(each)
            if scores.rules.short == "refuse":  # nor is a short run's last score drawn on beyond its step
                is_absent[:, column] |= is_short[:, column] | (
                    each.is_short & (steps > (each.step or 0)) & (steps <= each.goal)
                )
            is_absent[:, column] |= (steps > each.goal) & (is_short[:, column] | (steps > reach))
        self._is_known = ~is_absent.any(axis=1)
        self._returns = np.nan_to_num(returns)

    def _known(self, bands: Bands) -> Bands:
        return Bands(*(np.where(self._is_known, each, np.nan) for each in bands))

    def curve(self, statistic: str) -> Bands:
        return self._known(self.estimate(statistic).bands())

    def profile(self, thresholds: np.ndarray | float) -> Bands:
        return self._known(super().profile(thresholds))

    def improvement(self, other: Sample) -> Bands:
        assert isinstance(other, Course)
        return other._known(self._known(super().improvement(other)))


class Axis:
    """Training steps. Where runs are scored at different steps, the share of the way to each one's own."""

    def __init__(self, members: Sequence[Score], most_points: int, goes_on: bool) -> None:
        """``goes_on`` beyond the step that is scored, as far as any run does."""
        goals = {each.goal for each in members}
        self.is_share = len(goals) > 1
        reached = max((each.series.furthest or 0 for each in members), default=0)
        scored = min(reached, max(goals, default=0))
        self.end = reached if goes_on and not self.is_share else scored
        if self.is_share:
            own = [e.series.steps[e.series.steps <= e.goal] / max(e.goal, 1) for e in members]
        else:
            own = [each.series.steps[each.series.steps <= self.end] for each in members]
        points = np.unique(np.concatenate([*own, [1.0 if self.is_share else scored]]))
        self.marked = scored if not self.is_share and points[-1] > scored else None
        if len(points) > most_points:  # even in steps, and still only where some run has a result
            ends = [points[-1]] if self.marked is None else [self.marked, points[-1]]
            wanted = np.concatenate([np.linspace(points[0], end, most_points) for end in ends])
            points = np.unique(points[(points.searchsorted(wanted, "right") - 1).clip(0)])
        self.points = points

    def steps_for(self, score: Score) -> np.ndarray:
        return np.floor(self.points * score.goal + 1e-3).astype(np.int64) if self.is_share else self.points


def sample_of(scores: Scores, group: str, tasks: Sequence[str], is_scaled: bool) -> Sample | None:
    if scores.obstacle(group, tasks) is not None:
        return None
    # In an order of their own, so that the resamples do not depend on that of rows or folders.
    members = [each for task in sorted(tasks) for each in sorted(scores.counted(group, task), key=lambda e: e.value)]
    return Sample(scores, members, is_scaled)


def courses_of(
    scores: Scores, tasks: Sequence[str], is_scaled: bool, most_points: int, goes_on: bool
) -> tuple[Axis, dict[str, Course]]:
    """For each group that has a run under way on each of the tasks, and none that has only failed."""
    members = {}
    for group in scores.groups:
        begun = [[e for e in scores.counted(group, task) if e.series.furthest is not None] for task in (*tasks, None)]
        if tasks and all(begun[:-1]) and not begun[-1]:
            members[group] = [each for own in begun for each in own]
    axis = Axis([each for own in members.values() for each in own], most_points, goes_on)
    return axis, {group: Course(scores, own, is_scaled, axis) for group, own in members.items()}
