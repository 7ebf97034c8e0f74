"""The program of a worker process. Its arguments are its end of the socket, and the parent's pid."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


def _end_group() -> None:
    os.killpg(0, signal.SIGKILL)  # with the workers of any ParallelEnv


def _watch_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _end_group()


def main(descriptor: int, parent: int) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # this works even if an env hangs while it holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_watch_parent, args=(parent,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    sys.path[:], multiprocessing.current_process().authkey, index, startup, schemes = connection.recv()

    from rleval_nb.workers import orders
    from rleval_nb.workers.remote import Remote, connect_plainly

    remote = Remote(pickle.loads(startup), connection.send)

    def take_orders() -> None:
        with contextlib.suppress(EOFError, OSError):
            for name, *arguments in iter(lambda: orders.receive(connection), ("stop",)):
                getattr(remote, name)(*arguments)
                del arguments  # with its weights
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
