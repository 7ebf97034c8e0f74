"""Describes what each layer of an env does to observations and actions, so that two envs can be compared."""

import inspect
import math
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl import envs as rl

from rleval_nb.adapters import pipes, sb3, source, stacks, weights
from rleval_nb.adapters.fingerprints import GENERATORS, fingerprint, fingerprints
from rleval_nb.adapters.outside import attributes_by_method
from rleval_nb.adapters.references import is_library, used_by
from rleval_nb.adapters.source import ANY_KEY
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import recorders, vec_wrappers
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Key, key_parts

# They count, record or change a container's type. What a policy lacks of those, the evaluator adds or names.
_NEUTRAL = frozenset(
    """
    ArrayConversion AutoResetTransform Autoreset DTypeCastTransform DeviceCastTransform DictInfoToList DoubleToFloat
    DtypeObservation HumanRendering InitTracker JaxToNumpy JaxToTorch NumpyToTorch OrderEnforcing PassiveEnvChecker
    RenderCollection RewardSum StepCounter TensorDictPrimer TimeLimit TrajCounter VecGymEnvTransform
    """.split()  # noqa: SIM905
)
_NO_INPUTS = {"reward", "done", "terminated", "truncated"}
# Arguments that are meant to differ between two copies of an env.
_INCIDENTAL = re.compile(
    r"(^|[._])(train|eval|test|upd|froz|freez|learn|seed|rank|idx|device|verbose|render|time($|_|stamp))|keys?$|_inv$"
)
_TIMESTAMP = 1e9  # a larger float is taken for a time of day
_BASE_ATTRIBUTES = {*vars(rl.Transform()), *vars(gym.Wrapper(gym.Env())), "_saved_kwargs", "num_envs"}


@dataclass(frozen=True)
class Traits:
    name: str
    model_id: str
    reads: frozenset[Key] = frozenset()
    writes: frozenset[Key] = frozenset()  # observations, or ANY_KEY
    changes_actions: bool = False
    is_opaque: bool = False  # what its code changes cannot be read from the source
    is_normalizer: bool = False
    is_own: bool = False  # the user's code, whose attributes may be state
    has_tensors: bool = False
    settings: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # a fingerprint, and the value in words
    state: Mapping[str, int] = field(default_factory=dict)


@lru_cache(maxsize=256)
def _parameters(cls: type) -> frozenset[str]:
    return frozenset(inspect.signature(cls.__init__).parameters)  # type: ignore[misc]


def _setting(value: Any) -> tuple[int, str] | None:
    if isinstance(value, torch.Tensor | np.ndarray | np.number | int | float) and fingerprint(value) is not None:
        array = np.asarray(as_array(value), np.float32)
        value = array.flat[0].item() if array.size and (array == array.flat[0]).all() else array
    shown = f"{value:g}" if isinstance(value, float) else repr(value) if isinstance(value, str | tuple | list) else ""
    return None if value is None or (found := fingerprint(value)) is None else (found, shown[:40])


def _attributes(target: object) -> dict[str, object]:
    own = {k: v for k, v in list(vars(target).items()) if k not in _BASE_ATTRIBUTES and not k.startswith("_rleval")}
    for name, helper in [(name, value) for name, value in own.items() if weights.is_helper(value)]:
        own |= {f"{name}.{inner}": value for inner, value in list(vars(helper).items())}
    return own | (weights.tensors_of(target) if isinstance(target, torch.nn.Module) else {})


def _behaviour(wrapper: Any) -> np.ndarray | None:
    """What a TransformObservation makes of some made-up observations, so that two spellings of one formula agree."""
    function, space = wrapper.func, wrapper.env.observation_space
    if not (isinstance(function, FunctionType) and isinstance(space, gym.spaces.Box)):
        return None
    used = list(used_by(function))
    is_formula = all(each is np or isinstance(each, int | float | np.ufunc) or is_library(each) for each in used)
    if not is_formula or "random" in function.__code__.co_names:
        return None  # training's own function must not be run if it may have state, or draw
    shape = space.shape[1:] if (is_vector := isinstance(wrapper, gym.vector.VectorWrapper)) else space.shape
    pattern = np.sin(np.arange(1, 1 + math.prod(shape))).reshape(shape)
    with suppress(Exception), np.errstate(all="ignore"):
        probes = (np.broadcast_to(pattern * size, space.shape).astype(np.float32) for size in (0.3, -7, 2e3, -2e3))
        return np.arcsinh([function(each)[0] if is_vector else function(each) for each in probes]).astype(np.float16)
    return None


def _values(target: Any) -> dict[str, Any]:
    """The arguments that it keeps and, for the user's own layer, everything else."""
    cls: Any = type(target)
    attributes = {name: value for name, value in _attributes(target).items() if not _INCIDENTAL.search(name)}
    given = {name: value for name, value in attributes.items() if name.lstrip("_") in _parameters(cls)}
    if is_library(type(target)):
        given = {**given, **vars(target).get("_saved_kwargs", {})}
        given |= {"in_keys": [str(key) for key in target.in_keys or ()]} if isinstance(target, rl.CatTensors) else {}
    if cls.__name__ == "TransformObservation" and "func" in given and (behaviour := _behaviour(target)) is not None:
        given["func"] = behaviour.tobytes()
    settings = {name.lstrip("_"): found for name, value in given.items() if (found := _setting(value))}
    if is_library(type(target)):
        return {"settings": settings}
    state = {k: v for k, v in attributes.items() if k not in given and not (callable(v) or isinstance(v, GENERATORS))}
    written = attributes_by_method(target)  # what the reset sets belongs to one episode
    at_reset, anywhere = {*written.get("reset", ()), *written.get("_reset", ())}, set[str]().union(*written.values())
    has_tensors = isinstance(target, torch.nn.Module) and bool(weights.tensors_of(target))
    passing = {name for name, value in state.items() if name in anywhere and isinstance(value, int | str | None)}
    passing |= {name for name, value in state.items() if isinstance(value, float) and value > _TIMESTAMP}
    state = {name: value for name, value in state.items() if name not in passing and name.split(".")[0] not in at_reset}
    return {"settings": settings, "state": fingerprints(state), "is_own": True, "has_tensors": has_tensors}


def _own_methods(target: object, *names: str) -> list[Any]:
    return [method for name in names if not is_library(method := getattr(type(target), name))]


def _of_transform(transform: rl.Transform) -> dict[str, Any]:
    written = set(stacks.keys_of(transform.out_keys))
    found = [source.keys_written(each) for each in _own_methods(transform, "_step", "_call")]
    for key in (key for keys in found if keys for key in keys):
        written |= set() if key == ANY_KEY and transform.out_keys else {key}
    inverts = bool(transform.in_keys_inv or _own_methods(transform, "_inv_call"))
    return {
        "reads": frozenset(stacks.keys_of(transform.in_keys)),
        "writes": frozenset(key for key in written if key_parts(key)[-1] not in _NO_INPUTS),
        "changes_actions": inverts or isinstance(transform, rl.FrameSkipTransform),
        "is_opaque": None in found,
    }


def _of_wrapper(wrapper: Any) -> dict[str, Any]:
    sees = isinstance(wrapper, gym.ObservationWrapper | gym.vector.VectorObservationWrapper)
    acts = isinstance(wrapper, gym.ActionWrapper | gym.vector.VectorActionWrapper)
    found = source.step_changes(wrapper.__class__)
    if isinstance(wrapper, gym.wrappers.FlattenObservation | gym.wrappers.vector.FlattenObservation):
        sees, found = wrapper.observation_space.shape != wrapper.env.observation_space.shape, (False, False)
    elif wrapper.observation_space.shape != wrapper.env.observation_space.shape:
        sees = True
    if isinstance(wrapper, gym.wrappers.AddRenderObservation) and isinstance(
        wrapper.observation_space, gym.spaces.Dict
    ):
        return {"writes": frozenset(["pixels"])}
    sees, acts = sees or bool(found and found[0]), acts or bool(found and found[1])
    return {"writes": frozenset([ANY_KEY] if sees else []), "changes_actions": acts, "is_opaque": found is None}


def _of_vec_wrapper(layer: stacks.Layer) -> Traits | None:
    if not vec_wrappers.moves_of(layer.target):
        return None
    ((name, arguments),) = vec_wrappers.recipe_of([layer.target])
    settings = {key: found for key, value in arguments.items() if (found := _setting(value))}
    return Traits(name, layer.model_id, writes=frozenset([ANY_KEY]), settings=settings)


def _of_layer(layer: stacks.Layer) -> Traits | None:
    target, name = layer.target, type(layer.target).__name__
    if (kind := kind_of(target)) and (pairs := kind.keys(target)):
        reads, writes = (frozenset(pair[side] for pair in pairs) - _NO_INPUTS for side in (0, 1))
        return Traits("a normaliser", layer.model_id, reads, writes, is_normalizer=True)
    if isinstance(target, sb3.VecEnvWrapper):
        return _of_vec_wrapper(layer)
    if (
        is_library(type(target)) and (name in _NEUTRAL or recorders.has_dump(target))
    ) or recorders.is_recording_wrapper(target):
        return None
    if isinstance(target, rl.Transform):
        return Traits(name, layer.model_id, **_of_transform(target), **_values(target))
    single = vars(target).get("wrapper") if is_library(type(target)) else None  # which a vector wrapper applies by row
    like = single if isinstance(single, gym.Wrapper) else target
    return Traits(type(like).__name__, layer.model_id, **_of_wrapper(target), **_values(like))


def _own_layers(stack: stacks.Stack) -> Iterator[Traits | None]:
    frames = getattr(stack.base, "frame_skip", 1) if stack.gym_env is not None else 1
    if frames != 1:
        yield Traits("frame_skip", stack.path, changes_actions=True, settings={"frame_skip": (frames, str(frames))})
    yield from map(_of_layer, stack.layers)


def read_traits(env: object, path: str = "env") -> tuple[Traits, ...] | None:
    """Innermost first, with the first worker's for all. None if the workers cannot be asked."""
    stack = stacks.unwrap(env, path)
    inner: tuple[Traits, ...] | None = ()
    if stack.is_container and (stack.is_closed or (stack.is_remote and pipes.obstacle(stack.core))):
        return None
    if workers := stacks.local_workers(stack):
        inner = read_traits(workers[0], stack.worker_path)
    elif stack.is_container:
        inner = stacks.map_workers(stack, read_traits, stack.worker_path)[0]
    return None if inner is None else (*inner, *filter(None, _own_layers(stack)))


def has_state(traits: tuple[Traits, ...]) -> bool:
    """Whether reading them again may give other values."""
    return any(each.is_own and (each.state or each.settings) for each in traits)


class TrainingLayers:
    """The traits of ``train_env``, which are read again only if they may have changed."""

    def __init__(self, env: object) -> None:
        self._env, self._thread = env, threading.get_ident()
        self._traits: tuple[Traits, ...] | None = None
        self._layers: list[int] = []

    def read(self, can_ask_workers: bool) -> tuple[Traits, ...] | None:
        layers = [id(layer.target) for layer in stacks.unwrap(self._env).layers]
        if self._traits is None or has_state(self._traits) or layers != self._layers:
            is_remote = any(stack.is_remote for stack in stacks.local_stacks(self._env))
            if not is_remote or (can_ask_workers and threading.get_ident() == self._thread):
                found = read_traits(self._env)
                self._traits, self._layers = self._traits if found is None else found, layers
        return self._traits
