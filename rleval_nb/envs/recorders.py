"""Layers that keep a record of episodes: dumping them, and hiding from them the episodes that checks play."""

import copy
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn
from torchrl.envs import Transform
from torchrl.record import VideoRecorder

from rleval_nb.adapters import stacks

_RECORDS = (list, dict, set, deque, np.ndarray)
_OUTPUTS = {"results_writer", "episode_trigger", "step_trigger"}  # of a Monitor and of RecordVideo
_INTERNAL = vars(nn.Module()).keys()
_METHODS = ("step", "reset")  # which are ours, and may be overridden meanwhile


def _is_named(target: object, *names: str) -> bool:
    """By name, so that no other library need be imported."""
    return not isinstance(target, Transform) and any(cls.__name__ in names for cls in type(target).__mro__)


def sums_returns(target: object) -> bool:
    return _is_named(target, "Monitor", "RecordEpisodeStatistics")


def is_recording_wrapper(target: object) -> bool:
    return sums_returns(target) or _is_named(target, "RecordVideo")


def has_dump(target: object) -> bool:
    return isinstance(target, Transform) and ("dump" in vars(target) or type(target).dump is not Transform.dump)


def _copy_records(value: Any, depth: int = 3) -> Any:
    """Copies containers, and shares what is in them. A list's items are taken for entries that stay as they are."""
    if not isinstance(value, _RECORDS) or not depth:
        return value
    duplicate: Any = copy.copy(value)
    if isinstance(value, dict):
        duplicate.update({key: _copy_records(item, depth - 1) for key, item in value.items()})
    elif isinstance(value, list) and value and isinstance(value[-1], list | dict):
        duplicate[-1] = _copy_records(value[-1], depth - 1)  # the episode that is being recorded
    return duplicate


def _hide(env: object, hides: bool, wrappers: bool) -> None:
    """A recorder may change observations too. So it runs, on copies of its records, and without its files."""
    stack = stacks.unwrap(env)
    for target in (layer.target for layer in stack.layers):
        if not (has_dump(target) or (wrappers and is_recording_wrapper(target))):
            continue
        state = vars(target)
        if hides:
            own = {name: value for name, value in state.items() if not name.startswith(("_rleval", "_modules"))}
            state.update({name: _copy_records(value) for name, value in own.items() if name not in _INTERNAL})
            state.update(dict.fromkeys(own.keys() & _OUTPUTS))
            state.setdefault("_rleval_before", []).append({k: v for k, v in own.items() if k not in _METHODS})
        else:
            state.update(state["_rleval_before"].pop())
    stacks.map_workers(stack, _hide, hides, wrappers)


@contextmanager
def hidden(env: object, has_any: bool, wrappers: bool = True) -> Iterator[None]:
    """What is played meanwhile leaves no trace in a transform with a dump, nor in the recording ``wrappers``."""
    if has_any:
        _hide(env, True, wrappers)
    try:
        yield
    finally:
        if has_any:
            _hide(env, False, wrappers)


def clear(env: object) -> None:
    """Drops the frames of an evaluation that did not finish."""
    stack = stacks.unwrap(env)
    for layer in stack.layers:
        if isinstance(layer.target, VideoRecorder):
            layer.target.obs = []
    stacks.map_workers(stack, clear)


def dump(env: object, step: int) -> None:
    stack = stacks.unwrap(env)
    stacks.map_workers(stack, dump, step)
    for method in (layer.target.dump for layer in stack.layers if has_dump(layer.target)):
        parameters = inspect.signature(method).parameters.values()
        takes_step = any(each.name == "step" or each.kind is each.VAR_KEYWORD for each in parameters)
        method(step=step) if takes_step else method()
