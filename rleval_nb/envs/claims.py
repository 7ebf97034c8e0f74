"""Lets one thread at a time step an env. A hung evaluation may still be inside one that the user handed in."""

import os
import threading
import weakref

from rleval_nb.errors import EvaluationError

_PATIENCE_SECONDS = 5.0

_locks: "weakref.WeakValueDictionary[int, threading.Semaphore]" = weakref.WeakValueDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def claim(env: object) -> threading.Semaphore:
    """Gives what to release afterwards."""
    lock = _locks.setdefault(id(env), threading.Semaphore())
    if not lock.acquire(timeout=_PATIENCE_SECONDS):
        raise EvaluationError(
            "The env is still in use by another evaluation, perhaps one that hangs. "
            "Pass a function that builds a new env each time."
        )
    return lock
