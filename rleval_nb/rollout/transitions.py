"""Keeps the steps of episodes as TorchRL would collect them, for metrics_fn. Their data is never held thrice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.envs.batch import Batch, Step
from rleval_nb.rollout.episodes import Episode, Observer

_STRETCH_BYTES = 2**21  # of steps that are joined at once, since doing anything to a single one is slow


@dataclass
class Steps:
    """One episode's, in pieces that are views of its round's."""

    pieces: list[TensorDictBase]
    is_capped: bool

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        return Steps, ([torch.cat(self.pieces)], self.is_capped)  # a view would be pickled with all the other rows


class Transitions(Observer):
    """Of one round at a time."""

    def __init__(self, reward_dtype: torch.dtype | None) -> None:
        self._reward_dtype, self._rows, self._bytes, self._step_bytes = reward_dtype, 0, 0, 0
        self._acted: list[Batch] = []
        self._outcomes: list[Batch] = []
        self._stretches: list[TensorDictBase] = []  # each has all rows of one step, then those of the next, and so on

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        self._acted.append(batch.clone())

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        self._outcomes.append(step.outcome.clone())
        self._step_bytes = self._step_bytes or 2 * step.outcome.to_tensordict().bytes()
        self._rows, self._bytes = len(live), self._bytes + self._step_bytes
        if self._bytes >= _STRETCH_BYTES:
            self._join()

    def _join(self) -> None:
        if self._outcomes:
            stretch, outcomes = (type(each[0]).joined(each).cpu() for each in (self._acted, self._outcomes))
            if self._reward_dtype is not None and "reward" in outcomes:
                outcomes.set("reward", outcomes.get("reward").to(self._reward_dtype))
            self._stretches.append(stretch.set("next", outcomes))
        self._acted, self._outcomes, self._bytes = [], [], 0

    def _of_row(self, row: int, length: int) -> Iterator[TensorDictBase]:
        for stretch in self._stretches:
            if length > 0:
                yield stretch[row : length * self._rows : self._rows]
            length -= len(stretch) // self._rows

    def hand_over(self, episodes: Sequence[Episode], first: int, cap: int | None) -> None:
        """Ends a round whose row 0 was episode ``first``."""
        self._join()
        for each in episodes:
            each.steps = Steps(list(self._of_row(each.index - first, each.length)), each.length == cap)
        self._stretches = []


def _is_plain(data: Any) -> bool:
    return type(data) is TensorDict and all(type(each) is torch.Tensor or _is_plain(each) for each in data.values())


def _zeros_like(piece: TensorDictBase, shape: tuple[int, int]) -> TensorDictBase:
    entries = {
        name: each.new_zeros(*shape, *each.shape[1:]) if isinstance(each, torch.Tensor) else _zeros_like(each, shape)
        for name, each in piece.items()
    }
    return TensorDict(entries, (*shape, *piece.shape[1:]), piece.device)


def _filled(episodes: Sequence[Steps], longest: int) -> TensorDictBase:
    batch = _zeros_like(episodes[0].pieces[0], (len(episodes), longest))
    columns, lacking = dict(batch.items(True, True)), set()
    for index, steps in enumerate(episodes):
        start = 0
        for piece in steps.pieces:
            entries, end = dict(piece.items(True, True)), start + len(piece)
            lacking |= columns.keys() - entries.keys()
            for key in columns.keys() & entries.keys():
                columns[key][index, start:end] = entries[key]
            start = end
    return batch.exclude(*lacking)


def _stacked(episodes: Sequence[Steps], longest: int) -> TensorDictBase:
    """Repeating the last step works for every kind of entry. Tensors are then zeroed."""
    rows: list[TensorDictBase] = [
        torch.cat(steps.pieces)[torch.arange(longest).clamp_max(len(steps) - 1)].clone() for steps in episodes
    ]
    for row, steps in zip(rows, episodes, strict=True):
        for value in row.values(True, True):
            if isinstance(value, torch.Tensor):
                value[len(steps) :] = 0
    return torch.stack(rows)


def padded(episodes: Sequence[Steps]) -> TensorDictBase:
    """One batch named (episode, time), with TorchRL's mask of the real steps. The episodes are left empty."""
    lengths = torch.tensor([len(steps) for steps in episodes])
    longest, numbers = int(lengths.max()), torch.arange(len(episodes))
    batch = (_filled if _is_plain(episodes[0].pieces[0]) else _stacked)(episodes, longest)
    for steps in episodes:
        steps.pieces = []
    capped = numbers[[steps.is_capped for steps in episodes]]
    for flag in ("done", "truncated"):
        flags = batch.get(("next", flag), torch.zeros(*batch.shape, 1, dtype=torch.bool))
        flags[capped, lengths[capped] - 1] = True
        batch.set(("next", flag), flags)
    batch.set(("collector", "mask"), torch.arange(longest) < lengths[:, None])
    batch.set(("collector", "traj_ids"), numbers[:, None].repeat(1, longest))
    batch.names = ["episode", "time"]
    return batch
