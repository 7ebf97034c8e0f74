"""Takes TorchRL, Gymnasium and Stable-Baselines3 envs apart into layers, and reaches into their workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import gymnasium as gym
import torch
from tensordict import unravel_key
from torchrl.collectors import MultiCollector
from torchrl.envs import Compose, EnvBase, GymWrapper, ParallelEnv, SerialEnv, Transform, TransformedEnv

from rleval_nb.adapters import pipes, sb3
from rleval_nb.records import Key

T = TypeVar("T")


class Holder:
    """Stands between VecEnv wrappers and the env that an evaluation steps."""

    held: Any


ENV_TYPES = (EnvBase, gym.Env, gym.vector.VectorEnv, Holder, sb3.VecEnv)

_LOCAL_CONTAINERS = (SerialEnv, gym.vector.SyncVectorEnv, sb3.DummyVecEnv)
_REMOTE_CONTAINERS = (ParallelEnv, gym.vector.AsyncVectorEnv, MultiCollector, sb3.SubprocVecEnv)
CONTAINER_TYPES = _LOCAL_CONTAINERS + _REMOTE_CONTAINERS


@dataclass(frozen=True)
class Layer:
    """A TorchRL transform, or a wrapper of Gymnasium or Stable-Baselines3."""

    model_id: str
    target: Any


@dataclass(frozen=True)
class Stack:
    """One env, down to the simulator or to a container of further envs."""

    layers: list[Layer]  # innermost first
    base: Any  # the TorchRL env under the transforms, if there is one
    gym_env: Any  # the outermost Gymnasium wrapper, if there is one
    core: Any
    path: str

    @property
    def is_container(self) -> bool:
        return isinstance(self.core, CONTAINER_TYPES)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.core, _REMOTE_CONTAINERS)

    @property
    def is_closed(self) -> bool:
        """Whether the container has no workers, before its start or after its end."""
        if isinstance(self.core, (gym.vector.SyncVectorEnv, sb3.DummyVecEnv)):
            return False  # it keeps its envs
        return bool(self.core.is_closed if isinstance(self.core, EnvBase) else self.core.closed)

    @property
    def worker_path(self) -> str:
        return self.path if isinstance(self.core, MultiCollector) else f"{self.path}.workers"


def keys_of(keys: Sequence[Key] | None) -> tuple[Key, ...]:
    """Those of a transform or a module, in one spelling."""
    return tuple(unravel_key(key) for key in keys or ())


def key_pairs(transform: Transform, inverse: bool = False) -> list[tuple[Key, Key]]:
    """Each key that it reads, with the one that it writes."""
    sides = (transform.out_keys_inv, transform.in_keys_inv) if inverse else (transform.in_keys, transform.out_keys)
    return list(zip(*map(keys_of, sides), strict=False))


def transform_layers(transform: Transform, path: str) -> Iterator[Layer]:
    for index, child in enumerate(transform if isinstance(transform, Compose) else [transform]):
        if isinstance(child, Compose):
            yield from transform_layers(child, f"{path}[{index}]")
        else:
            yield Layer(f"{path}[{index}]", child)


def label_of(transform: Transform) -> str:
    return f"the transform {type(transform).__name__}"


def levels(env: object, path: str = "env") -> list[tuple[TransformedEnv, str]]:
    """The nested TransformedEnvs, innermost first, each with its path."""
    return [*levels(env.base_env, f"{path}.base_env"), (env, path)] if isinstance(env, TransformedEnv) else []


def _without_vec_wrappers(env: Any) -> tuple[Any, list[Any]]:
    wrappers: list[Any] = []
    while isinstance(env, sb3.VecEnvWrapper):
        env, wrappers = env.venv, [env, *wrappers]
    return env.held if isinstance(env, Holder) else env, wrappers


def unwrap(env: Any, path: str = "env") -> Stack:
    env, vec_wrappers = _without_vec_wrappers(env)
    layers = [Layer(f"{path}.vec_wrappers[{i}]", wrapper) for i, wrapper in enumerate(vec_wrappers)]
    while isinstance(env, TransformedEnv):
        layers[:0] = transform_layers(env.transform, f"{path}.transform")
        env, path = env.base_env, f"{path}.base_env"
    base = env if isinstance(env, EnvBase) else None
    gym_env = None
    if isinstance(env, GymWrapper | gym.Env | gym.vector.VectorEnv):
        gym_env = env = env if base is None else base._env
        wrappers = []
        while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            wrappers.append(env)
            env = env.env
        layers[:0] = [Layer(f"{path}.wrappers[{i}]", wrapper) for i, wrapper in enumerate(wrappers[::-1])]
    return Stack(layers, base, gym_env, env, path)


def local_workers(stack: Stack) -> list[Any]:
    """The envs inside a container that lives in this process."""
    if not isinstance(stack.core, _LOCAL_CONTAINERS) or stack.is_closed:
        return []
    return list(stack.core._envs if isinstance(stack.core, SerialEnv) else stack.core.envs)


def local_stacks(env: object, path: str = "env") -> Iterator[Stack]:
    stack = unwrap(env, path)
    yield stack
    for worker in local_workers(stack):
        yield from local_stacks(worker, stack.worker_path)


def identities(env: object) -> set[int]:
    """The simulators and layers of an env, to tell whether two envs share any."""
    return {id(part) for stack in local_stacks(env) for part in (stack.core, *(each.target for each in stack.layers))}


def unshare_buffers(env: object) -> None:
    """``Transform.clone`` is shallow, so a cloned CatFrames would write to the original's frames."""
    for layer in (layer for stack in local_stacks(env) for layer in stack.layers):
        for store in (vars(layer.target), layer.target._buffers) if isinstance(layer.target, Transform) else ():
            for name, value in store.items():
                if isinstance(value, torch.nn.UninitializedBuffer):
                    store[name] = torch.nn.UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
                elif type(value) is torch.Tensor:
                    store[name] = value.detach().clone()


def batch_rows(env: object) -> int | None:
    """The size of the env's own batch, or None if it is a single env."""
    if isinstance(env := _without_vec_wrappers(env)[0], (gym.vector.VectorEnv, sb3.VecEnv)):
        return int(env.num_envs)
    return env.batch_size.numel() if isinstance(env, EnvBase) and env.ndim else None


def count_workers(stack: Stack) -> int:
    core = stack.core
    return int(core.num_envs if isinstance(core, (gym.vector.VectorEnv, sb3.VecEnv)) else core.num_workers)


def start_workers(stack: Stack) -> None:
    if isinstance(stack.core, SerialEnv | ParallelEnv) and stack.is_closed:
        stack.core.num_threads = torch.get_num_threads()  # or it would set them for the whole process
        stack.core.start()


def close(env: Any) -> None:
    threads = torch.get_num_threads()
    env.close(**({"raise_if_closed": False} if isinstance(env, EnvBase) else {}))
    if torch.get_num_threads() != threads:  # closing a batched env raises the count
        torch.set_num_threads(threads)


def map_workers(
    stack: Stack, function: Callable[..., T], *args: object, each: Sequence[object] | None = None
) -> list[T]:
    """Calls ``function(env, *args)`` where each env of a container lives. ``each`` adds a last argument.

    A remote container shares its pipes with whoever steps it, so only that thread may call this.
    """
    if not stack.is_container:
        return []
    arguments = [args] * count_workers(stack) if each is None else [(*args, own) for own in each]
    if not stack.is_remote:
        return [function(env, *own) for env, own in zip(local_workers(stack), arguments, strict=True)]
    return pipes.call_each(stack.core, function, arguments)


def override(target: object, name: str, replacement: object) -> None:
    """Replaces an attribute of this one object, until `restore`."""
    attributes = vars(target)
    attributes.setdefault("_rleval_originals", {}).setdefault(name, attributes.get(name))
    attributes[name] = replacement


def attached(target: object, name: str) -> tuple[dict[Any, Any], bool]:
    """A dict that lives on the object until `restore`, and whether it is new."""
    if new := name not in vars(target):
        override(target, name, {})
    return vars(target)[name], new


def original(target: object, name: str) -> Callable[..., Any]:
    """The method that `override` replaced."""
    found = vars(target).get("_rleval_originals", {}).get(name, vars(target).get(name))
    return found or getattr(type(target), name).__get__(target)


def _remove_overrides(target: object) -> None:
    for name, value in vars(target).pop("_rleval_originals", {}).items():
        del vars(target)[name]
        if value is not None:
            vars(target)[name] = value


def unchanged_twin(target: T) -> T:
    """A shallow copy without the overrides, whose attributes and buffers can be replaced."""
    vars(twin := object.__new__(type(target))).update(vars(target))
    vars(twin).update({name: dict(value) for name, value in vars(target).items() if name in ("_buffers", "_modules")})
    _remove_overrides(twin)
    return twin


def restore(env: object) -> None:
    """Removes every override from an env and its workers."""
    stack = unwrap(env)
    around = [part for level, _ in levels(env) for part in (level, level.transform)]
    for target in (*(layer.target for layer in stack.layers), *around, stack.base, stack.gym_env, stack.core):
        if target is not None:
            _remove_overrides(target)
    forget_parents(stack)
    if stack.is_container and not stack.is_closed:
        map_workers(stack, restore)


def forget_parents(stack: Stack) -> None:
    """Each transform caches clones of the ones before it, and some step through those clones."""
    for layer in stack.layers:
        if "_parent" in vars(layer.target):
            vars(layer.target)["_parent"] = None
