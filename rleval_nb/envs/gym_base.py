"""What the kinds share that step raw Gymnasium envs, beneath whatever transforms: the fast path."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from torchrl.data import Categorical, OneHot, TensorSpec
from torchrl.envs import GymEnv, GymWrapper

from rleval_nb.adapters import stacks
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.torch_internals import as_array, numpy_dtype
from rleval_nb.envs import info_readers
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import CPU, ArrayBatch
from rleval_nb.envs.guards import first_action
from rleval_nb.envs.gym_rows import RawStep
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.pipeline_base import PipelineBatch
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


def _columns(base: GymWrapper, space: gym.Space[Any]) -> list[_Column]:
    read = info_readers.groups(base)
    specs = {key: spec for key, spec in base.observation_spec.items() if key not in read}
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
        dtype, one_hot = numpy_dtype(spec.dtype), spec.n if isinstance(spec, OneHot) else 0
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


class _Source(NamedTuple):
    """What a GymWrapper does around its env's step."""

    columns: list[_Column]
    decode: Callable[[np.ndarray], Actions]
    frames: int
    reads_infos: bool
    blank_infos: info_readers.Blanks


def _is_plain_wrapper(cls: type) -> bool:
    """A subclass may build its env as it likes, and add methods."""
    if cls in (GymEnv, GymWrapper, SingleGymWrapper):
        return True
    own = {
        name
        for name, member in vars(cls).items()
        if name not in ("__init__", "_build_env") and hasattr(member, "__get__")
    }
    adds_only = not is_library(cls) and not any(hasattr(GymEnv, name) for name in own)
    return adds_only and len(cls.__bases__) == 1 and _is_plain_wrapper(cls.__bases__[0])


def _source(env: object, start: np.ndarray | int) -> _Source:
    stack = stacks.unwrap(env)
    base, is_vector = stack.base, isinstance(stack.core, gym.vector.VectorEnv)
    if not _is_plain_wrapper(type(base)) or not (is_vector or isinstance(stack.core, gym.Env)):
        raise Unsupported(f"{type(base).__name__} is not a plain wrapper of Gymnasium envs")
    if not base._convert_actions_to_numpy or base.device not in (None, CPU):
        raise Unsupported("the GymEnv keeps its data off the CPU")
    readers = info_readers.of(base)
    if is_vector and (readers or base.wrapper_frame_skip != 1):
        raise Unsupported("the wrapper of the vector env skips frames, or has an info_dict_reader")
    single = "single_" if is_vector else ""
    if not isinstance(getattr(stack.gym_env, f"{single}action_space"), SIMPLE_SPACES):
        raise Unsupported("the actions are not a Box or a Discrete")
    columns = _columns(base, getattr(stack.gym_env, f"{single}observation_space"))
    decode = _decoder(base.action_spec, start)
    return _Source(columns, decode, base.wrapper_frame_skip, bool(readers), info_readers.vector_blanks(base))


class GymBatch(PipelineBatch):
    widens_rewards = True

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        self._source = self._plan.on_first(_source, first_action(instances.view))

    @abstractmethod
    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        """The observations with rows first, inside the names of a Dict space if there is one."""

    @abstractmethod
    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        """The observations, and each row's reward, terminated and truncated."""

    def _batch(self, observations: Any, terminated: Sequence[bool], truncated: Sequence[bool]) -> ArrayBatch:
        batch = ArrayBatch()
        for key, name, shape, dtype, one_hot in self._source.columns:
            values = observations if name is None else observations[name]
            array = np.eye(one_hot, dtype=dtype)[np.array(values)] if one_hot else np.array(values, dtype)
            batch[key] = array if array.shape[1:] == shape else array.reshape(-1, *shape)
        if self._source.blank_infos:
            info_readers.copy(self._source.blank_infos, self._raw_infos() or (), batch)
        if self._resets_really or any(terminated) or any(truncated):  # a real transform may write to one of them
            batch["terminated"], batch["truncated"] = column(terminated, bool), column(truncated, bool)
            batch["done"] = batch["terminated"] | batch["truncated"]
        else:
            batch["terminated"] = batch["truncated"] = batch["done"] = np.zeros((len(terminated), 1), bool)
        return batch

    def _reset_raw(self, seeds: Sequence[int], live: np.ndarray) -> ArrayBatch:
        return self._batch(self._reset(seeds, live), [False] * len(live), [False] * len(live))

    def _simulate(self, acted: ArrayBatch, live: np.ndarray) -> ArrayBatch:
        actions = self._source.decode(as_array(acted["action"]))
        observations, rewards, terminated, truncated = self._step(actions, live)
        outcome = self._batch(observations, terminated, truncated)
        outcome["reward"] = column(rewards, float)
        return outcome
