"""Sums the rewards of episodes that arrive in pieces."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_CUT_SHORT = (
    "The collector marks the end of each batch as truncated, and the first of those were taken for whole episodes. "
    "Pass the collector as train_env."
)


class Frames(NamedTuple):
    """Flat arrays, in which the frames of one trajectory are in the order of time."""

    rewards: Any
    done: Any
    terminated: Any  # or None, like the next two
    sums: Any  # a RewardSum's
    counts: Any  # a StepCounter's
    times: Any  # within the batch


class _Open(NamedTuple):
    total: float
    length: float  # NaN if a part of it was missed
    batch: int  # the last that it was in
    figure: float | None  # its return, should it turn out to have ended there


class Trajectories:
    """By id. One that is absent from more than ``patience`` batches has been given up.

    With ``marks_cuts``, a batch's last step is flagged as truncated in any case, and only a later batch tells more.
    """

    def __init__(self, patience: int, marks_cuts: bool, warn: Callable[[str], None]) -> None:
        self._patience, self._marks_cuts, self._warn = patience, marks_cuts, warn
        self._open: dict[int, _Open] = {}
        self._doubted: dict[int, _Open] = {}  # those that were truncated at the last batch's end
        self._batch = 0

    def _pieces(self, ids: np.ndarray, frames: Frames) -> list[tuple[Any, ...]]:
        ends = np.append(np.flatnonzero((ids[1:] != ids[:-1]) | frames.done[:-1]), len(ids) - 1)
        starts = np.concatenate([[0], ends[:-1] + 1])
        optional = (frames.terminated, frames.sums, frames.counts)
        columns = (
            ids[ends],
            np.add.reduceat(frames.rewards, starts, dtype=float),
            ends - starts + 1,
            frames.times[ends],
            frames.done[ends],
        )
        more = ([None] * len(ends) if each is None else each[ends].tolist() for each in optional)
        return list(zip(*(each.tolist() for each in columns), *more, strict=True))

    def _resume(self, doubted: dict[int, _Open], pieces: list[tuple[Any, ...]]) -> None:
        """An episode that was truncated goes on, and does not start again under the same id."""
        for name, _, length, time, *_, count in pieces:
            if name in doubted and time + 1 == length and (count is None or count == doubted[name].length + length):
                self._marks_cuts, self._open[name] = True, doubted[name]
                self._warn(_CUT_SHORT)

    def returns(self, ids: np.ndarray, frames: Frames, has_gap: bool = False, period: int = 1) -> list[float]:
        """Of the episodes that have ended, the earliest first. With ``has_gap``, frames before these were missed.

        An env's part of the batch can end only after a multiple of ``period`` steps.
        """
        self._batch += 1
        pieces, last_time, is_after_end = self._pieces(ids, frames), int(frames.times.max()), False
        running, batch, ended = self._open, self._batch, list[tuple[int, float]]()
        doubted, self._doubted = self._doubted, {}
        if doubted:
            self._resume(doubted, pieces)
        for name, total, length, time, is_done, is_terminated, summed, count in pieces:
            before = running.pop(name, None)
            if count != length and has_gap and (time + 1 <= length or not is_after_end):
                length = math.nan
            elif count != length and before is not None:
                total, length = total + before.total, length + before.length
            is_after_end, figure = is_done, None
            if is_done and summed is not None:
                figure = summed
            elif is_done and (not math.isnan(length) if count is None else count == length):
                figure = total
            is_doubtful = (
                is_done and not is_terminated and ((time + 1) % period == 0 if self._marks_cuts else time == last_time)
            )
            if not is_done or (is_doubtful and self._marks_cuts):
                running[name] = _Open(total, length, batch, figure)
                continue
            if is_doubtful:
                self._doubted[name] = _Open(total, length, batch, None)
            if figure is not None:
                ended.append((time, figure))
        gone = [running.pop(name) for name in [n for n, each in running.items() if each.batch < batch - self._patience]]
        ended.sort(key=lambda each: each[0])
        return [each.figure for each in gone if each.figure is not None] + [figure for _, figure in ended]


class Lanes:
    """Gives ids to frames that have none. Each row of a batch goes on from that row of the batch before."""

    def __init__(self) -> None:
        self.trajectories = Trajectories(0, False, lambda _: None)
        self._ids: Any = np.zeros(0, int)
        self._seen: np.ndarray | None = None
        self._next = 0

    def ids(self, frames: Frames, steps: int, before: Any = None, after: Any = None) -> np.ndarray:
        """``before`` and ``after`` are an observation around each step, which shows a reset between batches."""
        done = frames.done.reshape(-1, steps)
        begins = np.ones(done.shape, bool)
        begins[:, 1:] = done[:, :-1]
        if len(self._ids) == len(done):
            is_elsewhere = (
                False if before is None or self._seen is None else (before[::steps] != self._seen).any(axis=1)
            )
            begins[:, 0] = (self._ids < 0) | is_elsewhere
        ids = self._next + np.cumsum(begins.ravel()).reshape(done.shape)
        if not begins[:, 0].all():
            ids = np.where(begins.cumsum(axis=1) == 0, self._ids[:, None], ids)
        self._next += int(begins.sum())
        self._ids = np.where(done[:, -1], -1, ids[:, -1])
        self._seen = None if after is None else after[steps - 1 :: steps].copy()
        return ids.ravel()
