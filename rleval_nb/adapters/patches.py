"""Replaces a library's function for one thread and a short while. Other threads go on calling the original."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodDescriptorType
from typing import Any

_lock = threading.Lock()


class _Switch:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.by_thread: dict[int, Callable[..., Any]] = {}

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.by_thread.get(threading.get_ident(), self.__wrapped__)(*args, **kwargs)

    def __get__(self, instance: object, _owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, FunctionType | MethodDescriptorType)
        return partial(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


@contextmanager
def patched(module: object, name: str, replacement: Callable[..., Any], thread: int | None = None) -> Iterator[None]:
    """``replacement`` gets the original function, and then the arguments. The thread is this one by default."""
    thread = thread or threading.get_ident()
    with _lock:
        if not isinstance(switch := getattr(module, name), _Switch):
            setattr(module, name, switch := _Switch(switch))
        is_nested = thread in switch.by_thread
        switch.by_thread.setdefault(thread, lambda *args, **kwargs: replacement(switch.__wrapped__, *args, **kwargs))
    try:
        yield
    finally:
        with _lock:
            if not is_nested:
                del switch.by_thread[thread]
            if not switch.by_thread and getattr(module, name) is switch:
                setattr(module, name, switch.__wrapped__)
