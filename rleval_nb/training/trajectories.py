"""Sums the rewards of episodes that arrive in pieces."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_CUT_SHORT = (
    "The collector marks the end of each batch as truncated, and the first of those were taken for whole episodes. "
    "Pass the collector as train_env."
)
_OUT_OF_ORDER = (
    "In tick's batch, episodes go on after their end, so the training return may be wrong. Pass the batch before it "
    "is shuffled, and not a sample of a replay buffer."
)


def _is_shuffled(names: list[int], done: np.ndarray) -> bool:
    """Whether a trajectory that has ended comes back after another. Some envs keep one id over several episodes."""
    last = {name: piece for piece, name in enumerate(names)}
    return any(last[names[piece]] > piece and names[piece + 1] != names[piece] for piece in done.nonzero()[0])


class Frames(NamedTuple):
    """Flat arrays, in which the frames of one trajectory are in the order of time."""

    rewards: Any
    done: Any
    times: Any  # within the batch
    terminated: Any = None
    sums: Any = None  # a RewardSum's
    counts_before: Any = None  # a StepCounter's, before and after the step
    counts_after: Any = None

    def only(self, is_kept: np.ndarray) -> "Frames":
        return Frames(*(None if each is None else each[is_kept] for each in self))


class _Open(NamedTuple):
    total: float | None  # None if a part of it was missed
    count_after: int | None
    batch: int  # the last that it was in
    figure: float | None = None  # its return, should it turn out to have ended there


class Trajectories:
    """By id. One that is absent from more than ``patience`` batches has been given up.

    With ``marks_cuts``, a batch's last step is flagged as truncated in any case, and only a later batch tells more.
    Unless it ``goes_on`` after a batch, nothing ever does, and those episodes are left out.
    """

    def __init__(self, patience: int, warn: Callable[[str], None], marks_cuts: bool, goes_on: bool) -> None:
        self._goes_on = goes_on
        self._patience, self._marks_cuts, self._warn = patience, marks_cuts, warn
        self._open: dict[int, _Open] = {}
        self._truncated: dict[int, _Open] = {}  # at the last batch's end, and taken for ended
        self._batch = 0
        self._counts_from_zero = True  # until an episode is seen to begin otherwise, as after no-op steps

    def _before(self, name: int, count: int | None, has_gap: bool, follows_end: bool) -> float | None:
        """The sum of the trajectory's earlier rewards, or None if some were missed."""
        earlier = self._open.pop(name, None)
        if count == 0:
            return 0.0
        if earlier is None and (earlier := self._truncated.get(name)) is not None:
            self._marks_cuts = True
            self._warn(_CUT_SHORT)
        if earlier is not None:
            return earlier.total if (not has_gap if count is None else count == earlier.count_after) else None
        self._counts_from_zero &= count is None or not follows_end
        return 0.0 if follows_end or not (has_gap or (count is not None and self._counts_from_zero)) else None

    def returns(self, ids: np.ndarray, frames: Frames, has_gap: bool = False, period: int = 1) -> list[float]:
        """Of the episodes that have ended, the earliest first. With ``has_gap``, frames before these were missed.

        An env's part of the batch can end only after a multiple of ``period`` steps.
        """
        self._batch += 1
        bounds = ((ids[1:] != ids[:-1]) | frames.done[:-1]).nonzero()[0]
        starts, ends = np.concatenate([[0], bounds + 1]), np.concatenate([bounds, [len(ids) - 1]])
        names, done, times = ids[ends].tolist(), frames.done[ends], frames.times[ends]
        totals = np.add.reduceat(frames.rewards, starts, dtype=float)
        figures, is_ended = totals.copy() if frames.sums is None else frames.sums[ends], done.copy()
        follows_end = frames.times[starts] % (period if period > 1 else len(ids)) > 0
        follows_end[1:] &= done[:-1]
        may_be_cut = (times + 1) % period == 0 if self._marks_cuts else times == times.max()
        known, truncated = self._open.keys() | self._truncated.keys(), {}
        # Any other piece is a whole episode.
        edges = {*(may_be_cut | ~(done & follows_end)).nonzero()[0].tolist(), *map(names.index, known & {*names})}
        if (has_repeats := len({*names}) < len(names)) and not self._marks_cuts and _is_shuffled(names, done):
            self._warn(_OUT_OF_ORDER)
        for piece in range(len(names)) if has_repeats else sorted(edges):
            name, start, end = names[piece], starts[piece], ends[piece]
            counts = (
                (None, None) if frames.counts_after is None else (frames.counts_before[start], frames.counts_after[end])
            )
            before = self._before(name, counts[0], has_gap, follows_end[piece])
            total = None if before is None else before + float(totals[piece])
            figure = None if not done[piece] else total if frames.sums is None else float(figures[piece])
            is_doubtful = may_be_cut[piece] and not (frames.terminated is not None and frames.terminated[end])
            if not done[piece] or (is_doubtful and self._marks_cuts):
                self._open[name], figure = _Open(total, counts[1], self._batch, figure if self._goes_on else None), None
            elif is_doubtful:
                truncated[name] = _Open(total, counts[1], self._batch)
            figures[piece], is_ended[piece] = figure or 0.0, figure is not None
        self._truncated, oldest = truncated, self._batch - self._patience
        gone = [self._open.pop(name) for name in [name for name, each in self._open.items() if each.batch < oldest]]
        in_order = figures[is_ended][times[is_ended].argsort(kind="stable")].tolist()
        return [each.figure for each in gone if each.figure is not None] + in_order
