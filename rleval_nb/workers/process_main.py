"""The program of a worker process. Its arguments are its end of the pipe, and the parent's pid."""

import contextlib
import ctypes
import faulthandler
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_PR_SET_PDEATHSIG = 1


def _end_group() -> None:
    """With the workers of any ParallelEnv."""
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    try:
        for child in multiprocessing.active_children():
            child.kill()
    finally:
        os._exit(0)


def _watch_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _end_group()


def _follow(parent: int) -> None:
    """The parent's death closes the pipe, unless a process that it forked holds that open."""
    if hasattr(os, "fork"):
        if sys.platform == "linux":  # this works even if an env hangs while it holds the GIL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=_watch_parent, args=(parent,), daemon=True).start()


def main(handle: int, parent: int) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (sys.stdout, sys.stderr):  # a file has the locale's encoding, in which an env's print may fail
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    _follow(parent)
    getattr(os, "set_handle_inheritable", os.set_inheritable)(handle, False)
    connection = getattr(multiprocessing.connection, "PipeConnection", multiprocessing.connection.Connection)(handle)
    sys.path[:], multiprocessing.current_process().authkey, index, startup, schemes = connection.recv()

    from rleval_nb.workers import orders
    from rleval_nb.workers.remote import Remote, connect_plainly

    remote = Remote(pickle.loads(startup), connection.send)

    def take_orders() -> None:
        try:
            for name, *arguments in iter(lambda: orders.receive(connection), ("stop",)):
                getattr(remote, name)(*arguments)
                del arguments  # with its weights
        except (EOFError, OSError):  # the parent has gone, and an env may be stuck
            _end_group()
        remote.stop()

    def connect() -> Callable[[Any], object]:
        if schemes is None:
            return connect_plainly()
        from rleval_nb.workers.schemes import receiver

        return receiver(schemes, index)

    threading.Thread(target=take_orders, daemon=True).start()
    with contextlib.suppress(OSError):  # the parent has gone
        remote.serve(connect)
    _end_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
