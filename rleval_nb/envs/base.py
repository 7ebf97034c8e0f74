"""The seam for envs."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import gymnasium as gym
import numpy as np
import torch
from tensordict import unravel_key
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec
from torchrl.envs import EnvBase

from rleval_nb.adapters.spaces import Leaves
from rleval_nb.adapters.stacks import batch_rows
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.batch import Batch, Infos, Step
from rleval_nb.envs.guards import first_action
from rleval_nb.envs.instances import Instances
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label

T = TypeVar("T")

# Entries that transforms add, and that are not the task's observations.
BOOKKEEPING = {"step_count", "episode_reward", "is_init"}
# Entries that an agent may ask for: the env's action_masks(), and whether a new life has just begun.
MASKS, EPISODE_START = "action_masks", "episode_start"


class Unsupported(Exception):
    """Why a kind cannot run an env that it accepts. The next kind gets to try."""


@dataclass(frozen=True, eq=False)
class ActionSpec:
    """What an env takes for one row."""

    key: Key
    shape: tuple[int, ...]
    choices: int | None = None  # for a single discrete choice
    one_hot: bool = False
    start: np.ndarray | int = 0  # the first choice
    bounds: tuple[np.ndarray, np.ndarray] | None = None  # of what ``decode`` gives, if any is finite
    is_discrete: bool = False  # whether only whole numbers will do, unless it is one-hot

    @classmethod
    def of(cls, key: Key, spec: TensorSpec, dims: int, start: np.ndarray | int) -> Self:
        """``dims`` are those of the env's own batch."""
        shape, one_hot = tuple(spec.shape[dims:]), type(spec) is OneHot
        is_whole = not (getattr(spec.dtype, "is_floating_point", True) or isinstance(spec, OneHot))
        if type(spec) in (OneHot, Categorical):
            bounds = np.array(start, float), np.array(start + spec.n - 1, float)
            return cls(key, shape, int(spec.n), one_hot, start, None if one_hot else bounds, not one_hot)
        found: list[Any] = []
        if isinstance(spec, Bounded):
            found = [as_array(each)[(0,) * dims] for each in (spec.low, spec.high)]
        elif isinstance(spec, MultiCategorical):
            found = [start, start + as_array(spec.nvec).reshape(-1, shape[-1] if shape else 1)[0] - 1]
        elif isinstance(spec, Binary):
            found = [0, 1]
        low, high = (np.asarray(each, float) for each in found or (-np.inf, np.inf))
        is_bounded = np.isfinite(low).any() or np.isfinite(high).any()
        return cls(key, shape, bounds=(low, high) if is_bounded else None, is_discrete=is_whole)

    @classmethod
    def of_space(cls, key: Key, space: Any) -> Self:
        """For a Box, a Discrete, a MultiDiscrete or a MultiBinary."""
        choices, start = (int(space.n), int(space.start)) if isinstance(space, gym.spaces.Discrete) else (None, 0)
        if isinstance(space, gym.spaces.Box):
            found = space.low, space.high
        elif isinstance(space, gym.spaces.MultiBinary):
            found = np.zeros(space.shape), np.ones(space.shape)
        else:
            found = space.start, space.start + (choices or space.nvec) - 1
        low, high = (np.asarray(each, float) for each in found)
        bounds = (low, high) if np.isfinite(low).any() or np.isfinite(high).any() else None
        return cls(key, space.shape, choices, start=start, bounds=bounds, is_discrete=space.dtype.kind != "f")

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """The numbers that the simulator gets."""
        return actions.argmax(-1) + self.start if self.one_hot else actions

    def convert(self, actions: np.ndarray) -> np.ndarray:
        """Turns actions of another shape into the env's: an index into a one-hot vector, or scores into an index."""
        choices, given, lead = self.choices, actions.shape[1:], self.shape[:-1]
        if choices and self.one_hot and actions.dtype.kind != "f" and given in (lead, (*lead, 1)):
            indices = actions.reshape(-1, *lead).astype(np.int64) - self.start
            if indices.min() < 0 or indices.max() >= choices:
                span = f"{np.min(self.start)} to {np.max(self.start) + choices - 1}"
                raise EvaluationError(f"The policy's '{key_label(self.key)}' is outside the action space, {span}.")
            return np.eye(choices, dtype=np.int64)[indices]
        if choices and not self.one_hot and given == (*self.shape, choices):
            return actions.argmax(-1) + self.start
        if math.prod(given) == math.prod(self.shape):
            return actions.reshape(-1, *self.shape)
        raise EvaluationError(
            f"The policy's '{key_label(self.key)}' has shape {given} for each env, where the env takes "
            f"{self.shape}. The policy must map a batch of observations to a batch of actions."
        )


class Spaces(NamedTuple):
    observations: Leaves
    actions: Leaves


@dataclass(frozen=True, kw_only=True)
class Specs:
    """The entries of an env."""

    observations: Mapping[Key, bool]  # each with whether it holds floats
    actions: Sequence[ActionSpec]
    rewards: Sequence[Key] = ("reward",)
    dones: Sequence[Key] = ("done", "terminated", "truncated")
    reward_dtype: torch.dtype | None = torch.float32  # as TorchRL would collect "reward"
    spaces: Spaces | None = None  # if its batches are SpaceBatches

    @classmethod
    def of(cls, env: EnvBase) -> Self:
        leaves = env.observation_spec.items(True, True)
        observations = {unravel_key(key): getattr(spec.dtype, "is_floating_point", False) for key, spec in leaves}
        start = first_action(env) if len(env.action_keys) == 1 else 0
        actions = [ActionSpec.of(key, env.full_action_spec[key], env.ndim, start) for key in env.action_keys]
        dtype = getattr(env.full_reward_spec.get("reward", None), "dtype", None)
        return cls(
            observations=observations, actions=actions, rewards=env.reward_keys, dones=env.done_keys, reward_dtype=dtype
        )


class EnvBatch(Protocol):
    """Steps one kind of env, which has a ``close()``. Arrays have the shape (row, ...), with a row for each episode::

    class Corridors(EnvBatch):
        specs = Specs(observations={"observation": True}, actions=[ActionSpec("action", (1,))])
        accepts = staticmethod(lambda env: isinstance(env, Corridor))
        def look(self, **more): return ArrayBatch(observation=..., done=..., terminated=..., truncated=..., **more)
        def reset(self, seeds, live):
            self.envs = [env.restart(seed) for env, seed in zip(self.instances.take(len(seeds)), seeds)]
            return self.look()
        def step(self, batch, live):
            reward = np.array([[env.move(action)] for env, action in zip(self.envs, batch.array("action"))])
            return Step(self.look(reward=reward), self.look())
        def infos(self): return [env.info for env in self.envs]
    """

    instances: Instances
    specs: Specs
    hides_last_observation: bool = False  # whether an episode's last step shows something else, perhaps NaN
    skips_finished_rows: bool = False  # then their actions do not matter
    joins_batches: bool = False  # whether it can play several envs side by side that are each a batch of one

    def __init__(self, instances: Instances) -> None:
        """May raise Unsupported."""
        self.instances = instances

    @staticmethod
    @abstractmethod
    def accepts(env: object) -> bool: ...

    @classmethod
    def suits(cls, instances: Instances) -> bool:
        """For a kind that goes by more than the env."""
        return cls.accepts(instances.first)

    @property
    def path_reason(self) -> str | None:
        """Why it is not as fast as its kind can be."""
        return None

    def provide(self, extras: Collection[str]) -> None:
        """Hears which of MASKS and EPISODE_START the agent wants among the entries."""
        return None

    @abstractmethod
    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        """Starts the live rows. There is a seed for each row, live or not."""

    @abstractmethod
    def step(self, batch: Batch, live: np.ndarray) -> Step:
        """``batch`` is the last observation, with the agent's actions in it."""

    @abstractmethod
    def infos(self) -> Infos:
        """Gymnasium's ``info`` for each row, from the last reset or step. It may be slow to fetch."""

    def holder(self, row: int) -> tuple[object, int]:
        """The env that plays a live row of this round, and the row's place in it."""
        return self.instances.first, row

    def by_row(self, rows: Sequence[int], read: Callable[[object], Sequence[T]]) -> dict[int, T]:
        """Calls ``read`` once for each env that holds any of the rows. It gives an item for each row, or none."""
        places = {row: self.holder(row) for row in rows}
        found = {key: read(env) for key, env in {id(env): env for env, _ in places.values()}.items()}
        return {row: found[id(env)][place] for row, (env, place) in places.items() if found[id(env)]}

    def shortcut_trial(self, live: np.ndarray) -> Callable[[], str | None] | None:
        """A function that does the last step's transforms again with the real ones, and names one that differs."""
        return None

    def batch_size(self, wanted: int) -> tuple[int, bool]:
        """The number of rows, and whether each has an env to itself."""
        rows = batch_rows(self.instances.first)
        if rows is None or (rows == 1 and self.joins_batches):
            return wanted if wanted > 1 and self.instances.can_grow() else 1, True
        return rows, False
