"""What a study keeps of a run: for each task, the mean returns of its curve, and what went wrong."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rleval_nb import stats
from rleval_nb.records import Evaluation, Failure, Finding, Opening, Stop, StopRule, StoredEvent, Tags
from rleval_nb.run.curve import Curve
from rleval_nb.run.sb3_logs import UNKNOWN_ENV, LogOpening

_TELLING = (Evaluation, Failure, Opening, Stop, StopRule)
# An env's description goes on with its arguments and its layers, which are settings of the task.
_ENV_ID = re.compile(r"(.*?)(?:\(\w+=| > |$)", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Series:
    """One run on one task. ``steps`` rise, and may be none."""

    steps: np.ndarray
    returns: np.ndarray
    failures: Mapping[int, str] = field(default_factory=dict)  # by step
    warnings: Mapping[int, str] = field(default_factory=dict)  # a result's first
    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def failed_steps(self) -> np.ndarray:
        return np.array(sorted(self.failures), np.int64)

    @cached_property
    def furthest(self) -> int | None:
        return max([*self.steps[-1:].tolist(), *self.failures], default=None)

    @cached_property
    def spacing(self) -> float | None:
        """The usual steps between two evaluations, failed or not."""
        tried = np.union1d(self.steps, self.failed_steps) if self.failures else self.steps
        return float(np.median(np.diff(tried))) if len(tried) > 1 else None


@dataclass(frozen=True, eq=False)
class Trace:
    tasks: Mapping[str | None, Series]  # None while nothing shows what its task is
    name: str | None = None  # only if the user gave one
    tags: Tags = field(default_factory=dict)
    stop: str | None = None  # should_stop's reason
    counted: bool = False  # its steps only count requests
    is_log: bool = False  # another tool's, which records few settings
    origin: float = 0.0  # when it began
    doubt: Finding | None = None  # about how it was read
    events: int = 0  # of those that it follows from

    def is_same_as(self, other: "Trace") -> bool:
        """Whether ``other`` is an earlier reading of this run that nothing has been added to."""
        if (self.origin, self.events, self.tasks.keys()) != (other.origin, other.events, other.tasks.keys()):
            return False
        return all(np.array_equal(each.returns, other.tasks[task].returns) for task, each in self.tasks.items())


def _task_name(evaluation: Evaluation) -> str:
    if evaluation.task is not None:
        return evaluation.task
    found = _ENV_ID.match(str(evaluation.settings.get("env", "env")))
    assert found is not None
    return found[1]


def _series(parts: list[Evaluation], failures: list[Failure]) -> Series:
    by_step = {each.step: each for each in parts}
    return Series(
        np.array(list(by_step), np.int64),
        np.array([stats.mean(each.returns) for each in by_step.values()]),
        {each.step: each.message[:300] for each in failures if each.step not in by_step},
        {step: each.warnings[0] for step, each in by_step.items() if each.warnings},
        parts[-1].settings if parts else {},
    )


def _tasks(
    results: list[Evaluation], failures: list[Failure], final: Evaluation | None, opening: Opening
) -> dict[str | None, Series]:
    named = next((each.task for each in reversed(failures) if each.task is not None), opening.settings.get("env"))
    headline = named if final is None else _task_name(final)
    parts: dict[str | None, list[Evaluation]] = {headline: results}
    for part in (part for each in results for part in each.other_tasks):
        parts.setdefault(part.task, []).append(part)
    steps = {each.step for each in results}
    for failure in (each for each in failures if each.task is not None and each.step in steps):
        parts.setdefault(failure.task, [])
    # When the headline fails, no other task is played.
    own = {task: [each for each in failures if each.task in (task, None, headline)] for task in parts}
    return {task: _series(members, own[task]) for task, members in parts.items()}


def _guessed(env: str) -> Finding:
    text = (
        f"Some logs have no Monitor file to say what their env is. By their folders' names, it is taken to be '{env}'."
    )
    if env == UNKNOWN_ENV:
        text = f"Nothing says which env some of the logs are from, so they count as one task, '{env}'. "
        text += "To tell tasks apart, put the env's id in the name of each run's folder."
    return Finding("unknown-task", text, is_note=True)


def _goes_back(failure: Failure, curve: Curve) -> bool:
    """Whether it begins another attempt, as a result at its step would."""
    if (final := curve.final) is None or final.aside or failure.aside is not False:
        return False
    return failure.step < final.step + curve.is_reopened


def trace_of(events: Iterable[StoredEvent], folder_name: str | None = None) -> Trace:
    curve, openings, failures, stop = Curve(), list[Opening](), list[Failure](), None
    count, back_to = 0, math.inf  # the curve moves only with a result, but an attempt may give none
    for event in events:
        count += isinstance(event, _TELLING)
        match event:
            case Evaluation(confirms=None):
                curve.add(event)
                if failures and not event.aside and curve.final is event:  # training went back to before the others
                    failures, back_to = [each for each in failures if each.step <= event.step], math.inf
            case Failure() if not event.aside or curve.final is None or curve.final.aside:
                if event.step < back_to and _goes_back(event, curve):
                    failures, back_to = [each for each in failures if each.step < event.step], event.step
                failures.append(event)
            case Opening():
                openings.append(event)
                curve.is_reopened, stop = True, None
            case StopRule():
                stop = None
            case Stop():
                stop = event.reason
    opening, final = openings[-1] if openings else Opening("run", {}, {}), curve.final
    is_named = opening.is_named or (opening.token is None and folder_name not in (None, opening.name))  # format 1
    return Trace(
        _tasks([each for each in curve.results if each.step < back_to], failures, final, opening),
        opening.name if is_named else None,
        opening.tags,
        stop,
        counted=final is not None and final.counted,
        is_log=isinstance(opening, LogOpening),
        doubt=_guessed(opening.settings["env"]) if isinstance(opening, LogOpening) and opening.is_guess else None,
        origin=openings[0].time if openings else 0.0,
        events=count,
    )
