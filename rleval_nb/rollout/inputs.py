"""Measures what the policy is fed, in memory that does not grow with the episodes."""

import numpy as np

_CHUNK = 64  # steps that are reduced together
MAX_FEATURES = 4096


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
