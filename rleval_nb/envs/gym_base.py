"""What the kinds share that step raw Gymnasium envs, with their transforms in NumPy: the fast path."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torchrl.data import Categorical, OneHot, TensorSpec
from torchrl.envs import GymEnv, GymWrapper, SerialEnv

from rleval_nb.adapters import stacks
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import transforms
from rleval_nb.envs.base import EnvBatch, Specs, Unsupported
from rleval_nb.envs.batch import CPU, ArrayBatch, Batch, Step
from rleval_nb.envs.gym_rows import RawStep
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.layout import describe
from rleval_nb.envs.parity import untrue_layer
from rleval_nb.envs.torchrl_views import SIMPLE_SPACES, SingleGymWrapper
from rleval_nb.records import Key

Actions = np.ndarray | list[int]


class _Column(NamedTuple):
    """One observation entry, as TorchRL would present it."""

    key: Key
    name: str | None  # in a Dict observation
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    one_hot: int


def _check_base(stack: stacks.Stack) -> None:
    base = stack.base
    if type(base) not in (GymEnv, GymWrapper, SingleGymWrapper) or not isinstance(
        stack.core, gym.Env | gym.vector.VectorEnv
    ):
        raise Unsupported(f"{type(base).__name__} is not a plain wrapper of Gymnasium envs in this process")
    if base.wrapper_frame_skip != 1 or not base._convert_actions_to_numpy or base.device not in (None, CPU):
        raise Unsupported("the GymEnv skips frames, or keeps its data off the CPU")
    readers = [reader for reader in base.info_dict_reader or () if type(reader).__name__ != "terminal_obs_reader"]
    if readers:
        raise Unsupported("the GymEnv has an info_dict_reader")


def _columns(base: GymWrapper, space: gym.Space[Any]) -> list[_Column]:
    specs = {key: spec for key, spec in base.observation_spec.items() if key != "final"}
    spaces: dict[Any, object] = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {None: space}
    keys = {name: name if name in specs else "observation" for name in spaces}
    if len(specs) == 1:
        keys = dict.fromkeys(spaces, next(iter(specs)))
    if sorted(keys.values()) != sorted(specs) or not all(isinstance(s, SIMPLE_SPACES) for s in spaces.values()):
        raise Unsupported("the observations are not a Box, a Discrete or a flat Dict of those")
    if base.reward_spec.shape[base.ndim :] != (1,):
        raise Unsupported("the reward is not a single number")
    columns = []
    for name, key in keys.items():
        spec = specs[key]
        dtype, one_hot = as_array(torch.empty(0, dtype=spec.dtype)).dtype, spec.n if isinstance(spec, OneHot) else 0
        columns.append(_Column(key, name, tuple(spec.shape[base.ndim :]), dtype, one_hot))
    return columns


def column(values: Sequence[float], dtype: type) -> np.ndarray:
    try:
        return np.array(values, dtype).reshape(len(values), 1)
    except ValueError:  # some envs give arrays of one element
        return np.array([[np.asarray(value).item()] for value in values], dtype)


def _decoder(spec: TensorSpec, start: np.ndarray | int) -> Callable[[np.ndarray], Actions]:
    """From TorchRL's form of the actions to Gymnasium's."""
    if isinstance(spec, OneHot):
        return lambda actions: (actions.argmax(-1) + start).tolist()
    if isinstance(spec, Categorical):
        return lambda actions: actions.astype(np.int64).reshape(-1).tolist()
    return np.array  # a copy, because an env may write to its action


class GymBatch(EnvBatch):
    """The first env's transforms stand for those of all rows."""

    def __init__(self, instances: Instances) -> None:
        if not instances.may_take_shortcuts:
            raise Unsupported("a shortcut gave other values than its real transform")
        self.instances, self.specs = instances, Specs.of(instances.view)
        stack, self._layers = stacks.unwrap(instances.view), transforms.known_layers(instances.view)
        if type(stack.core) is SerialEnv:
            workers = stacks.local_workers(stack)
            if workers[0].ndim or len({describe(worker).description for worker in workers}) > 1:
                raise Unsupported("the envs in the SerialEnv are batched, or differ from each other")
            self._layers[:0] = transforms.known_layers(workers[0], stack.worker_path)
            stack = stacks.unwrap(workers[0])
        _check_base(stack)
        single = "single_" if isinstance(stack.core, gym.vector.VectorEnv) else ""
        if not isinstance(getattr(stack.gym_env, f"{single}action_space"), SIMPLE_SPACES):
            raise Unsupported("the actions are not a Box or a Discrete")
        self._columns = _columns(stack.base, getattr(stack.gym_env, f"{single}observation_space"))
        self._decode = _decoder(stack.base.action_spec, self.specs.actions[0].start)
        self._rewards = [key for key in self.specs.rewards if key not in instances.view.state_keys]  # not a RewardSum's

    @abstractmethod
    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        """The observations with rows first, inside the names of a Dict space if there is one."""

    @abstractmethod
    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        """The observations, and each row's reward, terminated and truncated."""

    def _batch(self, observations: Any, terminated: Sequence[bool], truncated: Sequence[bool]) -> ArrayBatch:
        batch = ArrayBatch()
        for key, name, shape, dtype, one_hot in self._columns:
            values = observations if name is None else observations[name]
            array = np.eye(one_hot, dtype=dtype)[np.array(values)] if one_hot else np.array(values, dtype)
            batch[key] = array if array.shape[1:] == shape else array.reshape(-1, *shape)
        if any(terminated) or any(truncated):
            batch["terminated"], batch["truncated"] = column(terminated, bool), column(truncated, bool)
            batch["done"] = batch["terminated"] | batch["truncated"]
        else:
            batch["terminated"] = batch["truncated"] = batch["done"] = np.zeros((len(terminated), 1), bool)
        return batch

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        self._transform = transforms.Transforms(self._layers, self.instances.frozen)
        batch = self._batch(self._reset(seeds, live), [False] * len(live), [False] * len(live))
        self._transform.forward(None, batch)
        return batch

    def step(self, batch: Batch, live: np.ndarray) -> Step:
        assert isinstance(batch, ArrayBatch)
        actions = self._decode(self._transform.inverse(batch)["action"])
        observations, rewards, terminated, truncated = self._step(actions, live)
        outcome = self._batch(observations, terminated, truncated)
        outcome["reward"] = column(rewards, float)
        for key in list(batch):
            if type(key) is tuple and key[0] == "next":
                outcome.setdefault(key[1] if len(key) == 2 else key[1:], as_array(batch.pop(key)))
        self._last_step = dict(batch), dict(outcome)
        self._transform.forward(batch, outcome)
        batch.update(outcome)
        for key in self._rewards:
            batch.pop(key, None)
        return Step(outcome, batch, self._transform.tapped)

    def shortcut_trial(self, live: np.ndarray) -> Callable[[], str | None] | None:
        if not self._layers:
            return None
        acted, raw = map(ArrayBatch, self._last_step)
        return partial(untrue_layer, self._layers, self.instances.frozen, acted, raw, live.copy())
