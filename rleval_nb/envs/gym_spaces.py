"""Gymnasium envs and VecEnvs with any spaces, stepped without TorchRL."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.adapters.spaces import Leaf, Leaves, objects
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import accounts, infos, vec_wrappers
from rleval_nb.envs.base import EPISODE_START, MASKS, ActionSpec, EnvBatch, Spaces, Specs
from rleval_nb.envs.batch import Batch, Infos, SpaceBatch, Step
from rleval_nb.envs.gym_base import column
from rleval_nb.envs.gym_rows import LocalRows, RemoteRows, Rows, VectorRows
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.vec_envs import single_spaces
from rleval_nb.errors import EvaluationError
from rleval_nb.records import key_label, key_parts

_PLAIN_CONTAINERS = (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)


def _rows_for(instances: Instances, stack: stacks.Stack) -> Rows:
    if isinstance(stack.core, gym.vector.VectorEnv) and type(stack.gym_env) not in _PLAIN_CONTAINERS:
        return VectorRows(instances)
    return RemoteRows(instances) if stack.is_remote else LocalRows(instances)


def _rewards(rewards: Sequence[Any]) -> np.ndarray:
    """By row and component."""
    try:
        return np.array(rewards, float).reshape(len(rewards), -1)
    except ValueError:  # a finished row has a plain 0 beside the others' arrays
        return np.array(np.broadcast_arrays(*(np.ravel(as_array(each)) for each in rewards)), float)


def _picked(leaf: Leaf, observations: Sequence[Any]) -> Sequence[Any]:
    return [leaf.pick(each) for each in observations] if leaf.path else observations


def _action_rows(leaf: Leaf, batch: SpaceBatch) -> Any:
    if (values := batch.get(leaf.key)) is None:
        raise EvaluationError(f"The policy wrote no '{key_label(leaf.key)}', which the env needs. Check its out_keys.")
    if not leaf.is_array:
        return values
    # A copy, because an env may write to its action.
    values = np.array(values, None if values.dtype.kind == leaf.space.dtype.kind == "f" else leaf.space.dtype)
    if isinstance(leaf.space, gym.spaces.Discrete):
        return values.tolist()
    return values if leaf.space.shape else [np.asarray(each) for each in values]


class GymSpaces(EnvBatch):
    """The first env's VecEnv wrappers stand for those of all rows."""

    @staticmethod
    def accepts(env: object) -> bool:
        return isinstance(env, stacks.ENV_TYPES) and stacks.unwrap(env).base is None

    @classmethod
    def suits(cls, instances: Instances) -> bool:
        return instances.is_native

    def __init__(self, instances: Instances) -> None:
        self.instances, stack = instances, stacks.unwrap(instances.first)
        self._rows, self._wrappers = _rows_for(instances, stack), vec_wrappers.wrappers_of(instances.first)
        self.skips_finished_rows = not isinstance(self._rows, VectorRows)
        self.joins_batches = isinstance(self._rows, LocalRows)
        observation_space, action_space = single_spaces(instances.first)
        self._observations = Leaves(observation_space, "observation")
        self._actions = Leaves(action_space, "action", {key_parts(leaf.key)[0] for leaf in self._observations})
        beneath = self._wrappers[0].venv if self._wrappers else instances.first
        self._beneath = Leaves(single_spaces(beneath)[0], "observation")
        self._wanted: Collection[str] = ()
        self._follows_lives = any(type(each).__name__ == "VecFrameStack" for each in self._wrappers)
        self.specs = Specs(
            observations={leaf.key: leaf.is_array and leaf.space.dtype.kind == "f" for leaf in self._observations},
            actions=[ActionSpec.of_space(leaf.key, leaf.space) for leaf in self._actions if leaf.is_array],
            spaces=Spaces(self._observations, self._actions),
        )

    def provide(self, extras: Collection[str]) -> None:
        self._wanted, self._follows_lives = extras, self._follows_lives or EPISODE_START in extras

    def _dtype(self, leaf: Leaf) -> Any:
        if self.instances.wants_gymnasium:  # as the env gives them, whatever its space says
            return np.int64 if isinstance(leaf.space, gym.spaces.Discrete) else None
        return np.float32 if leaf.space.dtype == np.float64 else leaf.space.dtype  # as TorchRL's policies get them

    def _wrapped(self, observations: Sequence[Any], restarted: np.ndarray | None) -> SpaceBatch:
        values = self._beneath.nest(lambda leaf: np.array(_picked(leaf, observations), leaf.space.dtype))
        for step in self._steps:
            values = step(values, restarted)
        return SpaceBatch({leaf.key: np.asarray(leaf.pick(values), self._dtype(leaf)) for leaf in self._observations})

    def _plain(self, observations: Sequence[Any]) -> SpaceBatch:
        batch = SpaceBatch()
        for leaf in self._observations:
            with suppress(LookupError, TypeError, ValueError):  # it does not keep to its space, which act may not mind
                values = _picked(leaf, observations)
                batch[leaf.key] = np.array(values, self._dtype(leaf)) if leaf.is_array else objects(values)
        batch.observations = list(observations)
        return batch

    def _masks(self, live: np.ndarray) -> np.ndarray:
        found: dict[int, Any] = self.by_row(np.flatnonzero(live).tolist(), infos.action_masks)
        anything = np.ones(np.size(next(iter(found.values()))), bool)
        return np.array([np.ravel(found.get(row, anything)) for row in range(len(live))], bool)

    def _restarted(self, live: np.ndarray) -> np.ndarray | None:
        if not self._follows_lives or self.instances.metered is None:
            return None
        found = self.by_row(np.flatnonzero(live).tolist(), accounts.began_life)
        return np.array([found.get(row, False) for row in range(len(live))]) if any(found.values()) else None

    def _batch(self, observations: Sequence[Any], flags: Sequence[Sequence[bool]], live: np.ndarray) -> SpaceBatch:
        restarted = self._restarted(live)
        batch = self._wrapped(observations, restarted) if self._wrappers else self._plain(observations)
        terminated, truncated = batch["terminated"], batch["truncated"] = [column(each, bool) for each in flags]
        batch["done"] = terminated | truncated
        if EPISODE_START in self._wanted:
            batch[EPISODE_START] = np.zeros(len(live), bool) if restarted is None else restarted
        if MASKS in self._wanted and (going := live & ~batch["done"][:, 0]).any():
            batch[MASKS] = self._masks(going)
        return batch

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        self._steps = vec_wrappers.steps_of(self._wrappers)
        return self._batch(self._rows.reset(seeds, live), [[False] * len(live)] * 2, live)

    def _actions_in(self, batch: SpaceBatch, rows: int) -> Any:
        if batch.actions is not None:
            return batch.actions
        columns = {leaf: _action_rows(leaf, batch) for leaf in self._actions}
        if not self._actions.is_nested:
            return next(iter(columns.values()))
        return [self._actions.nest(lambda leaf: columns[leaf][row]) for row in range(rows)]  # noqa: B023

    def step(self, batch: Batch, live: np.ndarray) -> Step:
        assert isinstance(batch, SpaceBatch)
        observations, rewards, *flags = self._rows.step(self._actions_in(batch, len(live)), live)
        following = self._batch(observations, flags, live)
        outcome = following.copy()
        outcome["reward"] = _rewards(rewards)
        return Step(outcome, following)

    def holder(self, row: int) -> tuple[object, int]:
        return self._rows.holder(row)

    def infos(self) -> Infos:
        return self._rows.infos
