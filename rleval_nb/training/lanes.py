"""Gives ids to frames that have none. Each row of a batch goes on from that row of the batch before."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rleval_nb.training.trajectories import Frames

Observed = Sequence[tuple[np.ndarray, np.ndarray]]  # entries before and after each step, by row and time

_NOT_IN_TIME = (
    "The frames of tick's batch do not follow each other in time, so the training return may be wrong. Pass a batch "
    "with time last. For single steps of a batched env, pass that env as train_env."
)


def _same(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Any:
    return np.logical_and.reduce([(a == b).all(axis=-1) for a, b in pairs])


def _padding(done: np.ndarray, observed: Observed) -> np.ndarray:
    """With break_when_all_done, a rollout repeats a finished row's last frame."""
    is_padding = np.zeros(done.shape, bool)
    if observed and (done[:, -2:].all(axis=1) & (done.shape[1] > 1)).any() and not done.all():
        repeats = done[:, 1:] & done[:, :-1] & _same([(after[:, 1:], after[:, :-1]) for _, after in observed])
        stands = _same([(before[:, 1:], after[:, 1:]) for before, after in observed])
        repeats &= stands | _same([(before[:, 1:], before[:, :-1]) for before, _ in observed])
        is_padding[:, 1:] = np.logical_and.accumulate(repeats[:, ::-1], axis=1)[:, ::-1]
    return is_padding


class Lanes:
    def __init__(self, warn: Callable[[str], None], marks_cuts: bool) -> None:
        self._warn, self._marks_cuts = warn, marks_cuts
        self._ids: Any = np.zeros(0, int)  # of the episodes that may go on, or -1
        self._seen: dict[int, np.ndarray] = {}
        self._next = 0

    def _telling(self, done: np.ndarray, observed: Observed) -> list[int]:
        """The entries that carry over from one step to the next."""
        if done.shape[1] < 2 or done[:, 0].all():
            return list(range(len(observed)))
        going = ~done[:, 0]
        found = [i for i, (before, after) in enumerate(observed) if np.array_equal(before[going, 1], after[going, 0])]
        if observed and not found:
            self._warn(_NOT_IN_TIME)
        return found

    def ids(self, frames: Frames, steps: int, observed: Observed) -> np.ndarray:
        """Padding gets -1. A row starts afresh if its first observation is not the last one of the batch before."""
        done = frames.done.reshape(-1, steps)
        begins, telling = np.ones(done.shape, bool), self._telling(done, observed)
        begins[:, 1:] = done[:, :-1]
        if len(self._ids) == len(done):
            pairs = [(observed[i][0][:, 0], self._seen[i]) for i in telling if i in self._seen]
            begins[:, 0] = (self._ids < 0) | ~_same(pairs)
        ids = self._next + np.cumsum(begins.ravel()).reshape(done.shape)
        if not begins[:, 0].all():
            ids = np.where(begins.cumsum(axis=1) == 0, self._ids[:, None], ids)
        self._next += int(begins.sum())
        has_ended = done[:, -1]
        if self._marks_cuts and frames.terminated is not None:
            has_ended = frames.terminated[steps - 1 :: steps]
        self._ids, self._seen = np.where(has_ended, -1, ids[:, -1]), {i: observed[i][1][:, -1].copy() for i in telling}
        return np.where(_padding(done, observed), -1, ids).ravel()
