"""The program of a worker process. Its arguments are its end of the socket, and the parent's pid."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


def _end_group() -> None:
    os.killpg(0, signal.SIGKILL)  # with the workers of any ParallelEnv


def _watch_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _end_group()


def _read(connection: Connection, inbox: "queue.SimpleQueue[Any]", cancelled: threading.Event) -> None:
    with contextlib.suppress(EOFError, OSError):
        while (message := pickle.loads(connection.recv_bytes())) != ("stop",):
            kind, *content = message
            if kind == "cancel":
                cancelled.set()
            else:
                cancelled.clear()
                inbox.put(content)
    cancelled.set()
    inbox.put(None)


def main(descriptor: int, parent: int) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # this works even if an env hangs while it holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_watch_parent, args=(parent,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    sys.path[:], authkey, index, startup, schemes = pickle.loads(connection.recv_bytes())
    multiprocessing.current_process().authkey = authkey

    from rleval_nb.workers.remote import Remote

    remote = Remote(pickle.loads(startup), lambda message: connection.send_bytes(pickle.dumps(message)))
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(connection, inbox, remote.cancelled), daemon=True).start()
    loaders: list[Any] = [pickle.loads]

    def connect_schemes() -> None:
        if schemes is not None:
            from rleval_nb.workers.schemes import Receiver

            loaders[0] = Receiver(schemes, index).load_job

    with contextlib.suppress(OSError):
        connection.send_bytes(pickle.dumps(remote.start(connect_schemes)))
        while (content := inbox.get()) is not None:
            remote.run(partial(loaders[0], content[0]), content[1])
    remote.close()
    _end_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
