"""The runs of a study at one moment: the step of each task, each run's score there, and which runs are short."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from rleval_nb.errors import count_of
from rleval_nb.study.discovery import Found
from rleval_nb.study.grouping import groups_of
from rleval_nb.study.traces import Series

SHORT = ("refuse", "last", "drop")  # what may become of a short run
ALWAYS_SCALED = ("optimality_gap",)  # which is a gap to the top of the range
_LONE_SPACING = 0.05  # of its step, for a single result where no run of the task has a spacing
_LAG = 0.03  # of the step
_STOPS = {"target": "at its target", "patience": "by its patience", "user": "by the user"}


@dataclass(frozen=True)
class Rules:
    by: str = "name"
    ranges: Mapping[str, tuple[float, float]] | None = None
    step: int | Literal["final"] | None = None
    short: str = "refuse"


@dataclass(frozen=True, eq=False)
class Score:
    """One run on one task, which is None while nothing shows what it is."""

    group: str
    task: str | None
    run: Found
    series: Series
    goal: int  # the step at which it is scored
    spacing: float

    def at(self, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of these steps, the last return up to it or NaN, and whether the run is short there."""
        series = self.series
        if not len(series.steps):
            return np.full(len(goals), np.nan), np.ones(len(goals), bool)
        last = series.steps.searchsorted(goals, "right") - 1
        reached, failed = series.steps[last], series.failed_steps
        has_failed = failed.searchsorted(goals, "right") > failed.searchsorted(reached, "right")
        is_short = (goals - reached > self.spacing) & (has_failed | (last == len(series.steps) - 1))
        return np.where(last < 0, np.nan, series.returns[last]), is_short | (last < 0)

    @cached_property
    def _own(self) -> tuple[float, bool]:
        value, is_short = self.at(np.array([self.goal]))
        return float(value[0]), bool(is_short[0])

    @property
    def value(self) -> float:
        return self._own[0]

    @property
    def is_short(self) -> bool:
        return self._own[1]

    @cached_property
    def step(self) -> int | None:
        """Of the result that gives its value."""
        steps = self.series.steps
        return None if math.isnan(self.value) else int(steps[steps.searchsorted(self.goal, "right") - 1])

    @property
    def has_just_failed(self) -> bool:
        """Whether its last evaluation up to the step failed, so that its score is an older one, yet it is not short."""
        return not self.is_short and any((self.step or 0) < each <= self.goal for each in self.series.failures)

    @property
    def reason(self) -> str:
        """Why it is short."""
        series, step, trace = self.series, self.step, self.run.trace
        failed = [each for each in sorted(series.failures) if (step is None or each > step) and each <= self.goal]
        if failed := failed or ([] if len(series.steps) else sorted(series.failures)):
            since = "It has no result" if step is None else f"Its last result is at step {step:,}"
            return f"{since}, and it has only failed from step {failed[0]:,}: {series.failures[failed[-1]]}"
        if step is None:
            late = f"Its first result, at step {series.steps[0]:,}," if len(series.steps) else None
            return (
                f"{late} comes after step {self.goal:,}."
                if late
                else "It has no result: it ended early, or has just begun."
            )
        if trace and trace.stop:
            return f"It was stopped {_STOPS.get(trace.stop, trace.stop)}, at step {step:,} of {self.goal:,}."
        return f"It ends at step {step:,} of {self.goal:,}: it has stopped, or is still training."


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_given: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Scores that are all equal become 1."""
        if self.low == self.high:
            return 1 + (values - self.high) / (abs(self.high) or 1)
        return (values - self.low) / (self.high - self.low)


_Member = tuple[str, str | None, Found, Series]


def _with_tasks(members: list[_Member]) -> Iterator[_Member]:
    """A run without a result shows at most its headline. It is taken to have the tasks of those that are like it."""
    tasks: dict[str | None, dict[str, None]] = defaultdict(dict)  # by group, and under None of all
    beside: dict[tuple[str, str | None], dict[str, None]] = defaultdict(dict)  # by group and headline
    for group, task, run, _ in members:
        if task is not None and run.trace:
            tasks[group][task] = tasks[None][task] = beside[group, next(iter(run.trace.tasks))][task] = None
    for group, task, run, series in members:
        likely: list[str | None] = [task]
        if task is None and len(own := tasks[group] or tasks[None]) == 1:
            likely = [*own]
        elif task is not None and run.trace and len(run.trace.tasks) == 1 and not len(series.steps):
            likely = [*beside[group, task]]
        yield from ((group, each, run, series) for each in likely)


class Scores:
    """Never changed. ``all`` is by group, and in each in the order of the runs."""

    def __init__(self, runs: Sequence[Found], rules: Rules) -> None:
        self.runs, self.rules = runs, rules
        grouped = list(zip(groups_of(runs, rules.by), runs, strict=True))
        self.left_out = [run for group, run in grouped if group is None]
        traced = [(group, run, run.trace) for group, run in grouped if group is not None and run.trace]
        members = list(_with_tasks([(g, task, run, s) for g, run, trace in traced for task, s in trace.tasks.items()]))
        self.groups = list(dict.fromkeys(group for group, *_ in members))
        self.tasks = [task for task in dict.fromkeys(task for _, task, _, _ in members) if task is not None]
        self.furthest: dict[str | None, dict[str, int]] = defaultdict(dict)  # by task and group
        spacings: dict[str | None, list[float]] = defaultdict(list)
        for group, task, _, series in members:
            if series.furthest is not None:
                self.furthest[task][group] = max(series.furthest, self.furthest[task].get(group, 0))
            spacings[task] += [series.spacing] if series.spacing else []
        usual = {task: statistics.median(each) for task, each in spacings.items() if each}
        self.cells: dict[tuple[str, str | None], list[Score]] = {}  # by group and task
        for group, task, run, series in members:
            spacing = series.spacing or usual.get(task) or _LONE_SPACING * (series.furthest or 0)
            goal = (series.furthest or 0) if rules.step == "final" else self.step_of(task)
            self.cells.setdefault((group, task), []).append(Score(group, task, run, series, goal or 0, spacing))
        self.all = [each for g in self.groups for task in (*self.tasks, None) for each in self.cells.get((g, task), ())]

    def step_of(self, task: str | None) -> int | None:
        """None if each run has its own."""
        if self.rules.step is None:
            return min(self.furthest[task].values(), default=0)
        return None if self.rules.step == "final" else self.rules.step

    def ahead_on(self, task: str, groups: Sequence[str]) -> str | None:
        """The one of these that goes furthest beyond a step which another group's end has set, if any does."""
        reach = self.furthest[task]
        ahead = max((group for group in groups if group in reach), key=reach.__getitem__, default=None)
        if ahead is None or self.rules.step is not None:
            return None
        return ahead if reach[ahead] - min(reach.values()) > max(e.spacing for e in self.cells[ahead, task]) else None

    def lags_on(self, task: str, groups: Sequence[str]) -> dict[str, float]:
        """For each group, the mean step of the results that give its scores, if those differ by enough to matter."""
        steps = {g: [e.step or 0 for e in self.counted(g, task) if not e.is_short] for g in groups}
        means = {group: statistics.fmean(own) for group, own in steps.items() if own}
        goal = self.step_of(task)
        return means if goal and means and max(means.values()) - min(means.values()) > _LAG * goal else {}

    def tasks_of(self, groups: Sequence[str]) -> list[str]:
        """Those that all of them have. A group of which no task is known has no say."""
        known = [group for group in groups if any((group, task) in self.cells for task in self.tasks)]
        return [task for task in self.tasks if all((group, task) in self.cells for group in known)]

    @cached_property
    def shared_tasks(self) -> list[str]:
        return self.tasks_of(self.groups)

    def counted(self, group: str, task: str | None) -> list[Score]:
        """All but those that the user has dropped."""
        return [
            each for each in self.cells.get((group, task), ()) if not (each.is_short and self.rules.short == "drop")
        ]

    def obstacle(self, group: str, tasks: Sequence[str]) -> str | None:
        """Why the group has no figure over these tasks, as the end of a sentence that starts with its name."""
        short = {each.run.label: each for task in (*tasks, None) for each in self.counted(group, task) if each.is_short}
        if self.rules.short == "refuse" and short:
            return f"has {count_of(len(short), 'short run')}"
        if empty := [label for label, each in short.items() if math.isnan(each.value)]:
            return f"has {count_of(len(empty), 'short run')} without any score to use"
        if lacking := [task for task in tasks if not self.counted(group, task)]:
            return f"has no run{' left' * ((group, lacking[0]) in self.cells)} on '{lacking[0]}'"
        return None if tasks else "has no task that all the others have"

    @cached_property
    def scales(self) -> dict[str, Scale]:
        given, scales = self.rules.ranges or {}, {}
        for task in self.tasks:
            scored = [e for group in self.groups for e in self.cells.get((group, task), ()) if e.step is not None]
            values = [e.value for e in scored if self.rules.short == "last" or not e.is_short] or [
                e.value for e in scored
            ]
            own = Scale(min(values, default=0), max(values, default=1))
            scales[task] = Scale(*given[task], is_given=True) if task in given else own
        return scales

    @property
    def is_scaled(self) -> bool:
        return len(self.tasks) > 1 or any(each.is_given for each in self.scales.values())

    def is_scaled_for(self, statistic: str) -> bool:
        return self.is_scaled or statistic in ALWAYS_SCALED

    @cached_property
    def numbers(self) -> dict[int, int]:
        """Each run's place in ``runs``, by its ``id``."""
        return {id(run): number for number, run in enumerate(self.runs)}

    @property
    def counts_requests(self) -> bool:
        traces = [each.run.trace for each in self.all if each.run.trace and len(each.series.steps)]
        return bool(traces) and all(trace.counted for trace in traces)
