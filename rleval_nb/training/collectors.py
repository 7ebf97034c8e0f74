"""What a collector's settings mean for the flags and the ids of its batches."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torchrl.collectors import BaseCollector, Collector, MultiAsyncCollector, MultiSyncCollector

from rleval_nb.adapters.living import instances_of
from rleval_nb.training.lanes import Lanes
from rleval_nb.training.trajectories import Frames, Trajectories

_ASYNC_ROUNDS = 10  # in which each worker of an asynchronous collector is sure to have sent a batch
_UNKNOWN_BATCHES = 100


def find_collector(frames: int, besides: object = None) -> Any:
    """The one that is at work on batches of this size, if there is just one."""
    states = [(each, vars(each)) for each in instances_of(BaseCollector) if each is not besides]
    working = [(each, state) for each, state in states if state.get("_frames") and not state.get("closed", True)]
    found = [each for each, state in working if state.get("requested_frames_per_batch") == frames]
    return found[0] if len(found) == 1 else None


class Count(NamedTuple):
    """What a collector's count of frames says at a tick."""

    is_ahead: bool  # it has collected more than this batch since the last
    has_moved: bool
    may_be_first: bool = False  # of several that were all collected beforehand
    is_over: bool = False


class Origin:
    """Where a series of batches comes from: a collector, or None if that is unknown."""

    def __init__(self, collector: Any, warn: Callable[[str], None]) -> None:
        self.collector, self._settings = collector, vars(collector) if collector is not None else {}
        is_async, marks_cuts = isinstance(collector, MultiAsyncCollector), bool(self._settings.get("set_truncated"))
        patience = _UNKNOWN_BATCHES if collector is None else _ASYNC_ROUNDS * collector.num_workers if is_async else 0
        goes_on = not self._settings.get("reset_at_each_iter")
        self._new_trajectories = partial(Trajectories, patience, warn, marks_cuts, goes_on)
        self._trajectories, self.lanes = self._new_trajectories(), Lanes(warn, marks_cuts)
        self._collected = 0
        self._readings: dict[bool, tuple[Trajectories, list[float]]] = {}  # of the first batch, by whether it had a gap
        self._counts = collector is not None and not self._settings.get("trajs_per_batch")

    def _is_whole_batch(self, frames: int) -> bool:
        return self._counts and frames == self._settings.get("requested_frames_per_batch")

    def has_stopped(self, frames: int) -> bool:
        """True once, for the first batch that it has not just collected."""
        stands_still = self._counts and self._settings.get("_frames") == self._collected
        if has_stopped := stands_still and (self._is_whole_batch(frames) or bool(self._settings.get("closed"))):
            self._counts = False
        return has_stopped

    def count(self, frames: int, step: int) -> Count:
        before, self._collected = self._collected, (collected := self._settings.get("_frames", 0))
        if not (self._is_whole_batch(frames) and collected > before + frames):
            return Count(False, collected > before)
        is_over = collected >= self._settings.get("total_frames", math.inf)
        # A step that counts the frames or the batches so far shows that a warm-up was passed over.
        own_counts = {collected, collected - frames, collected // frames, collected // frames - 1} - {1, frames}
        return Count(True, True, not before and (is_over or step not in own_counts), is_over)

    def returns(self, ids: np.ndarray, frames: Frames, count: Count, period: int) -> list[float]:
        """A first batch that may follow a warm-up is read both ways. The next shows which holds: has it moved on?"""
        earlier: list[float] = []
        if self._readings:
            (self._trajectories, earlier), self._readings = self._readings[count.has_moved], {}
        may_be_first = count.may_be_first and ids.min() == 0
        if may_be_first and not count.is_over:
            both = {has_gap: self._new_trajectories() for has_gap in (False, True)}
            self._readings = {gap: (each, each.returns(ids, frames, gap, period)) for gap, each in both.items()}
            return []
        return earlier + self._trajectories.returns(ids, frames, count.is_ahead and not may_be_first, period)

    def period(self, shape: tuple[int, ...]) -> int:
        """A number of steps that each env's part of a batch is a multiple of, even if that has been flattened."""
        collector, steps = self.collector, shape[-1] if shape else 1
        if isinstance(collector, Collector):
            return collector.frames_per_batch if steps % collector.frames_per_batch == 0 else 1
        if collector is None or len(shape) < 2:
            return 1
        is_joined = isinstance(collector, MultiSyncCollector) and steps % collector.num_workers == 0
        return steps // collector.num_workers if is_joined else steps

    def own_ids(self, ids: np.ndarray) -> np.ndarray:
        """With split_trajs, each worker's are shifted past those of the one before, by another amount in each batch."""
        is_shifted = isinstance(collector := self.collector, MultiSyncCollector) and collector.split_trajs
        if not is_shifted or len(ids) % collector.num_workers:
            return ids
        by_worker = ids.reshape(collector.num_workers, -1)
        return (by_worker - np.concatenate([[0], by_worker.max(axis=1)[:-1] + 1])[:, None]).ravel()
