"""What the views draw of a training curve: a bounded number of stretches, each with its extremes and its mean."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rleval_nb.records import Training

MAX_STRETCHES = 512
_MAX_EARLIER = 3  # attempts
_MAX_WAITING = 20_000  # points

# The columns of a stretch. The sums are over its FINITE points, and BROKEN_STEP is that of another, or NaN.
LOW_STEP, LOW, HIGH_STEP, HIGH, STEP_SUM, SUM, FINITE, COUNT, LAST_STEP, BROKEN_STEP = range(10)
_NONE = np.zeros((0, 10))


def _grouped(values: np.ndarray, size: int, filler: float) -> np.ndarray:
    return np.concatenate([values, np.full(-len(values) % size, filler)]).reshape(-1, size)


def _extreme(steps: np.ndarray, values: np.ndarray, size: int, sign: int) -> tuple[np.ndarray, np.ndarray]:
    places = _grouped(sign * values, size, np.inf).argmin(axis=1) + np.arange(0, len(values), size)
    return steps[places], values[places]


def _stretches(steps: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    starts, finite = np.arange(0, len(steps), size), np.isfinite(values)
    ends = np.minimum(starts + size, len(steps))
    extremes = [part for s in (1, -1) for part in _extreme(steps, np.where(finite, values, s * np.inf), size, s)]
    sums = [np.add.reduceat(np.where(finite, each, 0), starts) for each in (steps, values, 1)]
    broken = np.fmin.reduceat(np.where(finite, np.nan, steps), starts)
    return np.column_stack([*extremes, *sums, ends - starts, steps[ends - 1], broken])


def _joined(rows: np.ndarray) -> np.ndarray:
    """Each two neighbours as one."""
    starts = np.arange(0, len(rows), 2)
    low, high = _extreme(rows[:, LOW_STEP], rows[:, LOW], 2, 1), _extreme(rows[:, HIGH_STEP], rows[:, HIGH], 2, -1)
    sums = np.add.reduceat(rows[:, STEP_SUM : COUNT + 1], starts)
    last, broken = np.maximum.reduceat(rows[:, LAST_STEP], starts), np.fmin.reduceat(rows[:, BROKEN_STEP], starts)
    return np.column_stack([*low, *high, sums, last, broken])


class Outline(NamedTuple):
    """Within one ``edition``, only the last stretch changes, and others follow it."""

    stretches: np.ndarray = _NONE
    size: int = 1  # of each stretch but the last, in points
    edition: int = 0
    earlier: tuple[np.ndarray, ...] = ()  # the stretches of attempts that were given up

    def extended(self, steps: np.ndarray, values: np.ndarray) -> "Outline":
        rows, size, edition = self.stretches, self.size, self.edition
        while len(rows) + len(steps) / size > MAX_STRETCHES:
            rows, size, edition = _joined(rows) if len(rows) else rows, 2 * size, edition + 1
        if len(rows) and (room := size - int(rows[-1, COUNT])) > 0:
            last = _joined(np.concatenate([rows[-1:], _stretches(steps[:room], values[:room], size)]))
            rows, steps, values = np.concatenate([rows[:-1], last]), steps[room:], values[room:]
        rows = np.concatenate([rows, _stretches(steps, values, size)]) if len(steps) else rows
        return Outline(rows, size, edition, self.earlier)

    def cut(self, step: int) -> "Outline":
        is_kept = self.stretches[:, LAST_STEP] < step
        if is_kept.all():
            return self
        kept, earlier = self.stretches[is_kept], (*self.earlier, self.stretches[~is_kept])[-_MAX_EARLIER:]
        return Outline(kept, self.size if len(kept) else 1, self.edition + 1, earlier)


class TrainingCurve:
    """Points wait until a view asks, so that opening a run with many short events costs little."""

    def __init__(self) -> None:
        self.details: Mapping[str, Any] = {}
        self.version = 0
        self.last_step = -1
        self._outline = Outline()
        self._waiting: list[Training] = []
        self._points = self._previewed = 0
        self._lock = threading.RLock()

    def preview(self, stretch: Training) -> None:
        """Shows points that ``add`` will get later."""
        with self._lock:
            self._previewed += len(stretch.steps)
            self._take(stretch)

    def add(self, event: Training) -> None:
        with self._lock:
            shown = min(self._previewed, len(event.steps))
            self._previewed -= shown
            self._take(Training(event.name, event.steps[shown:], event.values[shown:], event.details))

    def _take(self, stretch: Training) -> None:
        if len(stretch.steps):
            self._waiting.append(stretch)
            self.details, self.last_step, self.version = stretch.details, int(stretch.steps[-1]), self.version + 1
            self._points += len(stretch.steps) + 50  # an event's own size
        if self._points > _MAX_WAITING:
            self.outline()

    def rewind(self, step: int) -> None:
        with self._lock:
            if self.last_step >= step:
                self._outline, self.last_step, self.version = self.outline().cut(step), step - 1, self.version + 1

    def outline(self) -> Outline:
        with self._lock, np.errstate(all="ignore"):
            if waiting := self._waiting:
                steps, values = zip(*((each.steps, each.values) for each in waiting), strict=True)
                outline = self._outline.extended(
                    np.concatenate(steps, dtype=float), np.concatenate(values, dtype=float)
                )
                self._outline, self._waiting, self._points = outline, [], 0
            return self._outline
