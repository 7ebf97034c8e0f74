"""Layers that keep a record of episodes: dumping them, and hiding from them the episodes that checks play."""

import copy
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchrl.envs import Transform
from torchrl.record import VideoRecorder

from rleval_nb.adapters import stacks

_HIDDEN = "_rleval_hidden"


def _is_named(target: object, *names: str) -> bool:
    """By name, so that no other library need be imported."""
    return not isinstance(target, Transform) and any(cls.__name__ in names for cls in type(target).__mro__)


def sums_returns(target: object) -> bool:
    return _is_named(target, "Monitor", "RecordEpisodeStatistics")


def is_recording_wrapper(target: object) -> bool:
    return sums_returns(target) or _is_named(target, "RecordVideo")


def has_dump(target: object) -> bool:
    return isinstance(target, Transform) and ("dump" in vars(target) or type(target).dump is not Transform.dump)


def install(stack: stacks.Stack) -> None:
    """Gives each recording wrapper a bypass. It has to lie under every other override."""

    def bypass(wrapper: Any, name: str, switch: dict[str, bool]) -> None:
        own = getattr(wrapper, name)
        stacks.override(wrapper, name, lambda *a, **k: (getattr(wrapper.env, name) if switch else own)(*a, **k))

    for wrapper in (layer.target for layer in stack.layers if is_recording_wrapper(layer.target)):
        switch, new = stacks.attached(wrapper, _HIDDEN)
        for name in ("step", "reset") if new else ():
            bypass(wrapper, name, switch)


def _hide(env: object, hides: bool, wrappers: bool) -> None:
    stack = stacks.unwrap(env)
    for target in (layer.target for layer in stack.layers):
        state = vars(target)
        if _HIDDEN in state and wrappers:
            state[_HIDDEN].update(on=True) if hides else state[_HIDDEN].clear()
        elif has_dump(target) and hides:  # it may change observations too, so it runs, and forgets afterwards
            own = {name: value for name, value in state.items() if not name.startswith(("_rleval", "_modules"))}
            state.update({name: copy.copy(v) for name, v in own.items() if type(v) in (list, dict, set, deque)})
            state.setdefault("_rleval_before", []).append(own)
        elif has_dump(target):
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
