"""Private parts of TorchRL's weight sync schemes, and of how multiprocessing hands queues to a child."""

import copy
import io
import weakref
from multiprocessing import connection, context
from typing import Any

import cloudpickle
from torchrl.weight_update import WeightSyncScheme

_unused_copies: "weakref.WeakKeyDictionary[WeightSyncScheme, WeightSyncScheme]" = weakref.WeakKeyDictionary()


def usable(scheme: WeightSyncScheme) -> WeightSyncScheme:
    """The scheme itself the first time, and later a copy of it as it was then: it connects only once."""
    if scheme in _unused_copies:
        return copy.deepcopy(_unused_copies[scheme])
    if scheme.initialized_on_sender:
        raise ValueError(f"This {type(scheme).__name__} is in use elsewhere. Give the evaluator a new one.")
    scheme.sync = True  # an evaluation must not start before its weights have arrived
    _unused_copies[scheme] = copy.deepcopy(scheme)
    return scheme


def excuse(scheme: WeightSyncScheme, worker: int) -> None:
    """Answers for a dead worker, whom ``send`` would otherwise await for ever."""
    scheme._ack_queues[worker].put("updated")


class _Spawn:
    """Takes the place of multiprocessing's launcher while queues are pickled. A handle keeps its number."""

    def __init__(self) -> None:
        self.handles: list[int] = []

    def duplicate_for_child(self, handle: int) -> int:
        self.handles.append(handle)
        return handle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, connection._ConnectionBase):  # a pipe has a class of its own on Windows
            return super().reducer_override(value)
        handle = context.get_spawning_popen().duplicate_for_child(value.fileno())  # type: ignore[union-attr]
        return type(value), (handle, value.readable, value.writable)


def pickle_for_child(value: object) -> tuple[bytes, list[int]]:
    """The pickle, and the handles that the child must inherit to load it."""
    spawn, file = _Spawn(), io.BytesIO()
    context.set_spawning_popen(spawn)  # type: ignore[arg-type]  # for this thread only
    try:
        _Pickler(file).dump(value)
    finally:
        context.set_spawning_popen(None)
    return file.getvalue(), spawn.handles
