"""Training's own curves as JSON, whole or a part at a time."""

import math
from typing import Any

import numpy as np

from rleval_nb.records import TRAINING_RETURN
from rleval_nb.run import outlines
from rleval_nb.run.history import History
from rleval_nb.view.rows import Row, finite

_RECENT_EPISODES = 20

_REMARKS = {"normalised": "normalised rewards", "changed": "scaled or clipped rewards", "unknown": "as collected"}


def remark(history: History) -> str | None:
    """Says so unless the training return is known to be a sum of the task's own rewards."""
    curve = history.training.get(TRAINING_RETURN)
    return _REMARKS.get(curve.details.get("rewards", "")) if curve else None


def is_other_scale(history: History) -> bool:
    return remark(history) not in (None, _REMARKS["unknown"])


def recent_return(history: History) -> tuple[float, int] | None:
    """The mean of the last episodes, and their number."""
    if (curve := history.training.get(TRAINING_RETURN)) is None:
        return None
    rows = curve.outline().stretches[::-1]
    rows = rows[: np.searchsorted(rows[:, outlines.FINITE].cumsum(), _RECENT_EPISODES) + 1]
    count = int(rows[:, outlines.FINITE].sum())
    return (sum(rows[:, outlines.SUM].tolist()) / count, count) if count else None


def stretch(row: list[float], digits: int) -> list[float | None]:
    """The step and the mean. For several points also their number, the lowest, the highest, and any step of a NaN."""
    count, broken = int(row[outlines.FINITE]), row[outlines.BROKEN_STEP]

    def point(step: float, value: float) -> list[float | None]:
        return [round(step), finite(float(f"{value:.{digits}g}"))] if count else [round(row[outlines.LAST_STEP]), None]

    mean = point(row[outlines.STEP_SUM] / max(count, 1), row[outlines.SUM] / max(count, 1))
    if count == 1 and math.isnan(broken):
        return mean
    extremes = (point(row[at], row[at + 1]) for at in (outlines.LOW_STEP, outlines.HIGH_STEP))
    return [
        *mean,
        count,
        *(value for each in extremes for value in each),
        *([] if math.isnan(broken) else [round(broken)]),
    ]


def lines(outline: outlines.Outline, digits: int = 5) -> list[list[Any]]:
    """The stretches of each earlier attempt, and last those of the curve."""
    return [[stretch(row, digits) for row in each.tolist()] for each in (*outline.earlier, outline.stretches)]


class TrainingFeed:
    """A page gets the stretches of all lines of a curve end to end, and shows a new edition once it has all of it."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._sent: dict[str, tuple[int, int, int | None]] = {}  # the edition, how much of it, and of which version

    def _behind(self) -> list[str]:
        """The one that has waited longest first."""
        curves = self._history.training
        names = [*(name for name in curves if name not in self._sent), *self._sent]
        return [name for name in names if name not in self._sent or self._sent[name][2] != curves[name].version]

    @property
    def is_behind(self) -> bool:
        return bool(self._behind())

    def news(self, room: float) -> list[Row]:
        """About so many bytes of them, and always some."""
        parts: list[Row] = []
        for name in self._behind():
            if (room := room - len(name) - 70) < 0 and parts:
                break
            version, outline = (curve := self._history.training[name]).version, curve.outline()
            edition, start, _ = self._sent.pop(name, (-1, 0, None))
            rows, start = np.concatenate([*outline.earlier, outline.stretches]), start * (edition == outline.edition)
            sent: list[list[float | None]] = []
            for row in rows[start:]:
                if room < 0 and len(sent) > 1:
                    break
                sent.append(stretch(row.tolist(), 5))
                room -= len(str(sent[-1])) - len(sent[-1]) + 2
            is_whole = (end := start + len(sent)) == len(rows)
            # The last stretch may grow, so it is sent again.
            self._sent[name] = outline.edition, max(0, end - is_whole), version if is_whole else None
            lengths = [len(each) for each in (*outline.earlier, outline.stretches)]
            parts.append(
                {"name": name, "edition": outline.edition, "start": start, "lengths": lengths, "stretches": sent}
            )
        return parts
