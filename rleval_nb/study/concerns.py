"""The runs of a study that need attention."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rleval_nb.errors import count_of
from rleval_nb.study.discovery import Found
from rleval_nb.study.scores import Score, Scores

_COLLAPSE = 0.5  # of the span of all returns on the task
_NAMED_TASKS = 3
_KINDS = ("unreadable", "left out", "untagged", "short", "diverged", "failed", "warned")


class Concern(NamedTuple):
    kind: str
    run: Found
    text: str
    group: str | None = None  # None for a run that is left out
    tasks: str = ""


def _spans(scores: Scores) -> dict[str | None, float]:
    returns = defaultdict(list)
    for each in scores.all:
        returns[each.task].append(each.series.returns)
    return {task: float(np.ptp(own)) for task, parts in returns.items() if len(own := np.concatenate(parts))}


def _concern(score: Score, span: float) -> tuple[str, str] | None:
    if score.is_short:
        return "short", score.reason
    series = score.series
    returns = series.returns[series.steps <= score.goal]
    # Two results in a row at each end, so that one unlucky evaluation is not called a collapse.
    peak = np.minimum(returns[:-1], returns[1:]).max(initial=-np.inf)
    if peak - returns[-2:].max() > _COLLAPSE * span > 0:
        return "diverged", f"Its return fell from {peak:.4g} to {score.value:.4g}, which counts as its score."
    if failed := sorted(series.failures):
        last = f"at step {failed[-1]:,}: {series.failures[failed[-1]]}"
        return "failed", f"{count_of(len(failed), 'evaluation')} failed, {'the last ' * (len(failed) > 1)}{last}"
    return ("warned", warning) if (warning := series.warnings.get(score.step or 0)) else None


def concerns(scores: Scores) -> list[Concern]:
    """One of each kind for a run, the gravest first."""
    untagged = f"It has no tag '{scores.rules.by}', and so no group."
    found = [
        Concern(
            "untagged" if not run.trouble else "unreadable" if run.source else "left out", run, run.trouble or untagged
        )
        for run in scores.left_out
    ]
    spans, alike = _spans(scores), defaultdict(list)
    for score in scores.all:
        if concern := _concern(score, spans.get(score.task, 0)):
            alike[concern[0], id(score.run)].append((score, concern[1]))
    for (kind, _), own in alike.items():
        (first, text), tasks = own[0], [score.task for score, _ in own if score.task]
        named = ", ".join(tasks) if len(tasks) <= _NAMED_TASKS else count_of(len(tasks), "task")
        found.append(Concern(kind, first.run, text, first.group, named))
    return sorted(found, key=lambda each: _KINDS.index(each.kind))
