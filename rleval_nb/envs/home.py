"""Plays a ParallelEnv's envs in this process, where a message to a worker would cost more than their step."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, EnvCreator, ParallelEnv, SerialEnv, Transform

from rleval_nb.adapters import references, stacks
from rleval_nb.adapters.containment import is_contained
from rleval_nb.adapters.fingerprints import GENERATORS
from rleval_nb.adapters.references import is_library
from rleval_nb.envs import recorders
from rleval_nb.envs.batch import CPU

# A simulator with larger observations is slow enough to gain from the workers' cores. Timing it instead would make the
# route, and so the rounding, differ from run to run.
_MAX_FEATURES = 64
_MUTABLE = (list, dict, set, deque, np.ndarray, torch.Tensor, torch.nn.Module, *GENERATORS)


def _is_small_and_stock(worker: EnvBase) -> bool:
    """The user's own simulator may need a process to itself."""
    stack = stacks.unwrap(worker)
    if not (isinstance(stack.core, gym.Env) and is_library(type(stack.core)) and is_library(type(stack.base))):
        return False
    shape = stack.gym_env.observation_space.shape
    has_recorder = any(recorders.has_dump(layer.target) for layer in stack.layers)
    return shape is not None and math.prod(shape) <= _MAX_FEATURES and not has_recorder


def _reached(worker: EnvBase) -> list[object]:
    """By the user's code among its layers."""
    found: list[object] = []
    for target in (layer.target for layer in stacks.unwrap(worker).layers):
        parts = [each for each in vars(target).values() if callable(each)] if is_library(type(target)) else [target]
        for part in parts:
            found += references.reachable(part, references.ENTRY_POINTS, stop=lambda each: isinstance(each, EnvBase))
    return found


def _share_nothing(first: EnvBase, second: EnvBase) -> bool:
    state = {id(each) for each in _reached(first) if isinstance(each, _MUTABLE) or not is_library(type(each))}
    return state.isdisjoint(map(id, _reached(second))) and stacks.identities(first).isdisjoint(
        stacks.identities(second)
    )


def _reads_input(transform: Transform) -> bool:
    """Whether the user's code may look at the previous step."""
    if is_library(type(transform)):
        return False
    if not all(is_library(getattr(type(transform), name)) for name in ("inv", "_inv_call")):
        return True
    return not is_library(step := type(transform)._step) and references.may_use_first_argument(step)


def _is_fit(worker: EnvBase, is_transformed: bool) -> bool:
    """A worker process sees its own previous step, where a SerialEnv's sees what outer transforms have made of that."""
    transforms = (layer.target for layer in stacks.unwrap(worker).layers if isinstance(layer.target, Transform))
    if is_transformed and any(map(_reads_input, transforms)):
        return False
    return _is_small_and_stock(worker) and is_contained(_reached(worker))


def _draws_globally(factory: object) -> bool:
    return any(map(references.global_generator, references.reachable(_code_of(factory))))


def _code_of(factory: Any) -> object:
    if isinstance(factory, EnvCreator | CloudpickleWrapper):
        return _code_of(factory.create_env_fn if isinstance(factory, EnvCreator) else factory.fn)
    return factory


def _built(parallel: ParallelEnv, is_transformed: bool, is_users: Callable[[object], bool]) -> list[EnvBase] | None:
    """The workers' envs, if each is the same here as in a process of its own. One more shows what they would share."""
    recipes = list(zip(parallel.create_env_fn, parallel.create_env_kwargs, strict=True))
    if any(map(_draws_globally, set(parallel.create_env_fn))):
        return None
    workers: list[EnvBase] = []
    with ExitStack() as closing:
        for factory, options in recipes + recipes[: len(recipes) == 1]:
            worker = factory(**options)
            if is_users(worker) or not all(_share_nothing(worker, other) for other in workers[-1:]):
                closing.pop_all()  # what is shared is not ours to close
                return None
            closing.callback(stacks.close, worker)
            workers.append(worker)
            if not _is_fit(worker, is_transformed):
                return None
        closing.pop_all()
    for spare in workers[len(recipes) :]:
        stacks.close(spare)
    return workers[: len(recipes)]


def workers_at_home(env: Any, is_users: Callable[[object], bool]) -> Any:
    """The env, perhaps with a SerialEnv in place of a ParallelEnv. One that has started may have been changed there.

    ``is_users`` tells an env that the factory has not built just now, and which has to stay as it is.
    """
    parallel = stacks.unwrap(env).core
    if type(parallel) is not ParallelEnv or not parallel.is_closed or parallel.device not in (None, CPU):
        return env
    if is_users(env) or (workers := _built(parallel, bool(stacks.unwrap(env).layers), is_users)) is None:
        return env
    options = {"create_env_kwargs": parallel.create_env_kwargs, "use_buffers": parallel._use_buffers}
    serial = SerialEnv(len(workers), parallel.create_env_fn, device=parallel.device, **options)
    serial.create_env_fn = [lambda worker=worker, **_: worker for worker in workers]
    if env is parallel:
        return serial
    innermost, _ = stacks.levels(env)[0]
    innermost._set_env(serial, innermost.device)
    stacks.forget_parents(stacks.unwrap(env))
    return env
