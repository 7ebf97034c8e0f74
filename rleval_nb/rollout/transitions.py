"""Keeps the steps of episodes as TorchRL would collect them, for metrics_fn."""

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase

from rleval_nb.envs.batch import Batch, Step
from rleval_nb.rollout.episodes import Observer


class Transitions(Observer):
    """A round's steps are stacked for all rows at once, since indexing each one is slow."""

    def __init__(self) -> None:
        self._recent: list[TensorDictBase] = []
        self._stretches: list[TensorDictBase] = []

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        if not np.count_nonzero(live):
            self._stretches = []

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        self._recent.append(batch.to_tensordict())

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        self._recent[-1].set("next", step.outcome.to_tensordict())

    def of_row(self, row: int, capped: bool) -> TensorDictBase:
        if self._recent:
            self._stretches.append(torch.stack(self._recent, 1))
            self._recent = []
        steps: TensorDictBase = torch.cat([stretch[row] for stretch in self._stretches])
        for flag in ("done", "truncated"):  # in every episode, or they could not be stacked
            flags = steps.get(("next", flag), torch.zeros(len(steps), 1, dtype=torch.bool)).clone()
            flags[-1] |= capped
            steps.set(("next", flag), flags)
        return steps.cpu()


def padded(episodes: Sequence[TensorDictBase]) -> TensorDictBase:
    """One batch named (episode, time), with TorchRL's mask of the real steps."""
    longest = max(map(len, episodes))
    rows = []
    for index, steps in enumerate(episodes):
        length = len(steps)
        # Repeating the last step works for every kind of entry. Tensors are then zeroed.
        row = steps[torch.arange(longest).clamp_max(length - 1)].clone()
        for value in row.values(True, True):
            if isinstance(value, torch.Tensor):
                value[length:] = 0
        row.set(("collector", "mask"), torch.arange(longest) < length)
        row.set(("collector", "traj_ids"), torch.full((longest,), index))
        rows.append(row)
    batch: TensorDictBase = torch.stack(rows)
    batch.names = ["episode", "time"]
    return batch
