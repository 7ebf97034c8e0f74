"""The seam for envs."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from tensordict import unravel_key
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase

from rleval_nb.adapters.stacks import batch_rows
from rleval_nb.envs.batch import Batch, Infos, Step
from rleval_nb.envs.instances import Instances
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label

# Entries that transforms add, and that are not the task's observations.
BOOKKEEPING = {"step_count", "episode_reward", "is_init"}


class Unsupported(Exception):
    """Why a kind cannot run an env that it accepts. The next kind gets to try."""


@dataclass(frozen=True)
class ActionSpec:
    """What an env takes for one row."""

    key: Key
    shape: tuple[int, ...]
    choices: int | None = None  # for a single discrete choice
    one_hot: bool = False

    def convert(self, actions: np.ndarray) -> np.ndarray:
        """Turns actions of another shape into the env's: an index into a one-hot vector, or scores into an index."""
        choices, given, lead = self.choices, actions.shape[1:], self.shape[:-1]
        if choices and self.one_hot and actions.dtype.kind != "f" and given in (lead, (*lead, 1)):
            return np.eye(choices, dtype=np.int64)[actions.reshape(-1, *lead)]
        if choices and not self.one_hot and given == (*self.shape, choices):
            return actions.argmax(-1)
        if math.prod(given) == math.prod(self.shape):
            return actions.reshape(-1, *self.shape)
        raise EvaluationError(
            f"The policy's '{key_label(self.key)}' has shape {given} for each env, where the env takes "
            f"{self.shape}. The policy must map a batch of observations to a batch of actions."
        )


@dataclass(frozen=True, kw_only=True)
class Specs:
    """The entries of an env."""

    observations: Mapping[Key, bool]  # each with whether it holds floats
    actions: Sequence[ActionSpec]
    rewards: Sequence[Key] = ("reward",)
    dones: Sequence[Key] = ("done", "terminated", "truncated")

    @classmethod
    def of(cls, env: EnvBase) -> Self:
        leaves = env.observation_spec.items(True, True)
        observations = {unravel_key(key): getattr(spec.dtype, "is_floating_point", False) for key, spec in leaves}
        actions = []
        for key in env.action_keys:
            spec = env.full_action_spec[key]
            choices = int(spec.n) if type(spec) in (OneHot, Categorical) else None
            actions.append(ActionSpec(key, tuple(spec.shape[env.ndim :]), choices, type(spec) is OneHot))
        return cls(observations=observations, actions=actions, rewards=env.reward_keys, dones=env.done_keys)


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

    def __init__(self, instances: Instances) -> None:
        """May raise Unsupported."""
        self.instances = instances

    @staticmethod
    @abstractmethod
    def accepts(env: object) -> bool: ...

    @abstractmethod
    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        """Starts the live rows. There is a seed for each row, live or not."""

    @abstractmethod
    def step(self, batch: Batch, live: np.ndarray) -> Step:
        """``batch`` is the last observation, with the agent's actions in it."""

    @abstractmethod
    def infos(self) -> Infos:
        """Gymnasium's ``info`` for each row, from the last reset or step. It may be slow to fetch."""

    def batch_size(self, wanted: int) -> tuple[int, bool]:
        """The number of rows, and whether each has an env to itself."""
        rows = batch_rows(self.instances.first)
        return (wanted if wanted > 1 and self.instances.can_grow() else 1, True) if rows is None else (rows, False)
