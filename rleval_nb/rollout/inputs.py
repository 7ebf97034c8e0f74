"""Measures what the policy is fed, in memory that does not grow with the episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rleval_nb.envs.batch import Batch
from rleval_nb.envs.layout import Layout, follow
from rleval_nb.normalizers.statistics import Statistics
from rleval_nb.records import Key, is_reward
from rleval_nb.rollout.episodes import Observer

_CHUNK = 64  # steps that are reduced together
_MAX_FEATURES = 4096


class Moments:
    """The mean, spread and extremes of each feature."""

    def __init__(self, features: int) -> None:
        self._features = features
        self._pending: list[np.ndarray] = []
        self._count = 0
        self._sums = np.zeros((2, features))
        self._low, self._high = np.full(features, np.inf), np.full(features, -np.inf)

    def add(self, values: np.ndarray) -> None:
        """Takes an array that nothing will write to."""
        self._pending.append(values)
        if len(self._pending) >= _CHUNK:
            self._reduce()

    def _reduce(self) -> None:
        if not self._pending:
            return
        # Features first, because reducing along a contiguous axis is several times faster.
        values = np.concatenate(self._pending).reshape(-1, self._features).T.astype(float, order="C")
        self._pending.clear()
        self._count += values.shape[1]
        self._sums += values.sum(axis=1), (values * values).sum(axis=1)
        self._low = np.minimum(self._low, values.min(axis=1))
        self._high = np.maximum(self._high, values.max(axis=1))

    def absorb(self, other: "Moments") -> None:
        other._reduce()
        self._count += other._count
        self._sums += other._sums
        self._low, self._high = np.minimum(self._low, other._low), np.maximum(self._high, other._high)

    def summary(self) -> np.ndarray | None:
        self._reduce()
        if not self._count:
            return None
        mean, square = self._sums / self._count
        spread = np.where(self._low == self._high, 0, np.sqrt(np.maximum(square - mean * mean, 0)))
        return np.stack([mean, spread, self._low, self._high]).astype(np.float32)


@dataclass(frozen=True)
class Probe(Observer):
    """Measures a normaliser's output, where it is among the policy's inputs."""

    key: Key
    offset: int | None  # in the last dimension, after a concatenation
    shape: tuple[int, ...]
    moments: Moments

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        if (values := batch.array(self.key)) is None or not (rows := live.tobytes().count(1)):
            return
        if self.offset is not None:
            values = values[..., self.offset : self.offset + self.shape[-1]]
        if values.shape[values.ndim - len(self.shape) :] == self.shape:
            self.moments.add(values.copy() if rows == len(live) else values[live])


def probes(layout: Layout, statistics: Sequence[Statistics]) -> dict[tuple[str, Key], Probe]:
    found = {}
    for each in statistics:
        loc, place = each.affine.loc, follow(layout, each.model_id, each.out_key)
        if place and (place[1] is None or loc.shape) and not is_reward(each.key) and loc.size <= _MAX_FEATURES:
            found[each.model_id, each.key] = Probe(*place, loc.shape, Moments(loc.size))
    return found
