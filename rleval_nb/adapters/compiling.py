"""Notices torch.compile at work on another thread, which changes what TorchRL does on every thread."""

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_POLL_SECONDS = 0.02
_MAX_UNSEEN = 3  # overlaps that only the count shows, which may be compilations by the work itself


class Overlapped(BaseException):
    """Unwinds work that a compilation has overlapped. Not an Exception, so that user code cannot swallow it."""


def _dynamo() -> Any:
    return sys.modules.get("torch._dynamo.convert_frame")


def count() -> int:
    """Changes whenever a compilation begins, so that one too short to be seen at work still shows."""
    return sum(list(getattr(_dynamo(), "FRAME_COMPILE_COUNTER", {}).values()))


def _holds_lock() -> bool:
    """A compilation takes the lock before it counts, and before it sets its flag."""
    if (lock := getattr(_dynamo(), "compile_lock", None)) is None:
        return False
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free


def wait(meanwhile: Callable[[], object]) -> int:
    """Blocks while another thread compiles, and returns the ``count`` from before any later compilation."""
    while True:
        seen = count()
        if not (torch.compiler.is_compiling() or _holds_lock()):
            return seen
        meanwhile()
        time.sleep(_POLL_SECONDS)


def check() -> None:
    """For work under ``apart`` to call often."""
    if torch.compiler.is_compiling():
        raise Overlapped


def apart(work: Callable[[], T], meanwhile: Callable[[], object], discard: Callable[[], object]) -> tuple[T, bool]:
    """Does ``work`` until no compilation overlaps it, and says whether one did."""
    attempts = unseen = 0
    while True:
        attempts, before = attempts + 1, wait(meanwhile)
        try:
            value = work()
            if count() == before or unseen >= _MAX_UNSEEN:
                return value, attempts > 1
            unseen += 1
        except Overlapped:
            pass
        except Exception:
            if count() == before or unseen >= _MAX_UNSEEN:
                raise
            unseen += 1
        discard()
