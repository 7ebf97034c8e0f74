"""Runs the checks: the costly ones only when they are due, and none so that its own failure costs the number."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rleval_nb.checks.base import Check, Remedied
from rleval_nb.checks.evidence import Evidence
from rleval_nb.errors import message_of
from rleval_nb.records import Finding
from rleval_nb.rollout.episodes import Observer
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

PERIOD = 20  # evaluations, from one run of the costly checks to the next

PASSED, NOT_NEEDED, NOT_RUN = "passed", "does not apply", "could not run"
_CORRECTIONS = {"mixed-rows", "shared-rows", "untrue-shortcut", "recorded-return", "whole-game"}


def _failure(check: Check, error: Exception) -> Finding:
    text = f"The check '{check.title or type(check).__name__}' could not run: {message_of(error)}"
    return Finding("check-failed", text, is_note=True)


def attempt(check: Check, hook: Callable[[], Iterable[Finding] | None]) -> list[Finding]:
    try:
        return list(hook() or ())
    except Remedied:
        raise
    except Exception as error:
        return [_failure(check, error)]


@dataclass
class _Report:
    findings: list[Finding]
    applied: bool = True
    step: int | None = None  # for a costly check, that of the job which it saw

    @property
    def has_failed(self) -> bool:
        return any(finding.code == "check-failed" for finding in self.findings)


class _Watcher(Observer):
    """Stands for a check in the episode loop, until one of its hooks raises."""

    def __init__(self, check: Check, report: _Report) -> None:
        for name in ("on_observation", "on_action", "on_step"):
            if getattr(type(check), name) is not getattr(Observer, name):
                setattr(self, name, partial(self._call, getattr(check, name)))
        self._check, self._report, self._is_broken = check, report, False

    def _call(self, hook: Callable[..., None], *arguments: Any) -> None:
        if not self._is_broken:
            try:
                hook(*arguments)
            except Exception as error:
                self._is_broken = True
                self._report.findings.append(_failure(self._check, error))


class Schedule:
    """When a worker's costly checks are due, and what they found last."""

    def __init__(self) -> None:
        self.standing: dict[type[Check], _Report] = {}
        self._signature: object = None
        self._jobs = 0
        self._has_looked_again = False

    def is_due(self, signature: object) -> bool:
        return signature != self._signature or self._jobs >= PERIOD

    def count(self, signature: object, looks_again: bool) -> None:
        self._jobs = 1 if self.is_due(signature) else self._jobs + 1
        self._signature = signature
        if looks_again and not self._has_looked_again:
            self._jobs, self._has_looked_again = PERIOD, True


class Inspection:
    """The checks of one job. ``signature`` changes with anything that makes the costly ones due."""

    def __init__(
        self, kinds: Sequence[type[Check]], setup: Setup, job: Job, schedule: Schedule, signature: object
    ) -> None:
        self._kinds, self._setup, self._job, self._schedule, self._signature = kinds, setup, job, schedule, signature
        is_due = schedule.is_due(signature)
        self._evidence = evidence = Evidence(setup)
        self._checks = {kind(): _Report([]) for kind in kinds if is_due or not kind.is_costly}
        self.observers: list[Observer] = [evidence] if is_due else []
        for check, report in self._checks.items():
            check.evidence, report.step = evidence, job.step if check.is_costly else None
            report.findings += attempt(check, partial(check.on_start, setup, job))
            if check.watches_steps() and not report.has_failed:
                self.observers.append(_Watcher(check, report))

    def _conclude(self, check: Check, report: _Report, outcome: Outcome) -> Iterable[Finding]:
        report.applied = check.applies(self._setup, self._job, outcome)
        return check.on_rollout(self._setup, self._job, outcome) if report.applied else ()

    def conclude(self, outcome: Outcome) -> None:
        """Adds the findings and the verdicts. Raises Remedied."""
        for check, report in self._checks.items():
            if not report.has_failed:
                report.findings += attempt(check, partial(self._conclude, check, report, outcome))
        reports = self._schedule.standing | {type(check): report for check, report in self._checks.items()}
        self._schedule.standing = {kind: report for kind, report in reports.items() if kind.is_costly}
        self._schedule.count(self._signature, self._evidence.is_thin)
        outcome.findings += [finding for kind in self._kinds for finding in reports[kind].findings]
        for title in dict.fromkeys(filter(None, (kind.title for kind in self._kinds))):
            applied = [reports[kind] for kind in self._kinds if kind.title == title and reports[kind].applied]
            when = "".join({f" at step {each.step:,}" for each in applied if each.step is not None})
            has_failed = any(each.has_failed for each in applied)
            outcome.checked[title] = NOT_RUN if has_failed else PASSED + when if applied else NOT_NEEDED


def verdicts(kinds: Sequence[type[Check]], checked: Mapping[str, str], findings: Sequence[Finding]) -> dict[str, str]:
    """For each title, from the workers' own verdict and from all findings, muted or not."""
    found = dict(checked)
    for title in checked:
        codes = {code for kind in kinds if kind.title == title for code in kind.codes}
        own = [finding for finding in findings if finding.code in codes]
        warned = [finding.code for finding in own if not finding.is_note]
        corrected = [finding.code for finding in own if finding.code in _CORRECTIONS]
        word, named = ("failed", warned) if warned else ("corrected", corrected) if corrected else ("noted", [])
        if own:
            found[title] = f"{word}: {', '.join(dict.fromkeys(named or [finding.code for finding in own]))}"
    return found
