"""Worker processes.

They are started as plain programs and not through multiprocessing, which would import the user's
script again in each. They talk through multiprocessing's pipes, which every system has.
"""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from rleval_nb.rollout.job import Job
from rleval_nb.workers import launching, orders, parcels
from rleval_nb.workers.remote import Message, Startup
from rleval_nb.workers.schemes import Sender

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 2.0
_LOG_TAIL = 4_000
_WAITED_AT_ONCE = 60  # Windows takes no more than 63


class ProcessLink:
    def __init__(self, startup: Startup, index: int, schemes: bytes | None, handles: Sequence[int]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (its output must not land in the notebook)
        program = Path(__file__).with_name("process_main.py")
        with theirs:
            arguments = ["-P", str(program), str(theirs.fileno()), str(os.getpid())]
            self._program = launching.launch(arguments, {theirs.fileno(), *handles}, self._log)
        self._process = self._program.process
        authkey = bytes(multiprocessing.current_process().authkey)
        path = [*sys.path, str(Path(__file__).parents[2])]
        with contextlib.suppress(OSError):  # it needs the path before it can import ``orders``
            self.connection.send((path, authkey, index, pickle.dumps(startup), schemes))

    def send(self, *message: object) -> None:
        with contextlib.suppress(OSError):  # reading reports its death
            orders.send(self.connection, message)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def read(self) -> Message:
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        cause = launching.cause_of_death(self._process.returncode)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        output = self._log.read().decode(errors="replace")
        return ("died", f"The worker process died: it {cause}. The next request starts a new one.", output)

    def close(self, at_once: bool) -> list[Message]:
        if not at_once:
            self.send("stop")
        # On Windows, poll() raises once the other end has closed.
        last_words = [self.read()] if not at_once and wait([self.connection], _EXIT_SECONDS) else []
        self._program.end()
        self.connection.close()
        self._log.close()
        return last_words


class ProcessTransport:
    retries = 0  # a crash is worth knowing about, and would most likely happen again

    def __init__(self, startup: Startup, schemes: Mapping[str, object] | None) -> None:
        self._startup, self._schemes = startup, schemes
        self._sender: Sender | None = None

    def open(self, links: list[Any], job: Job | None) -> None:
        lost = [index for index, link in enumerate(links) if link is None or not link.is_alive]
        if self._schemes:
            if job is None:
                return  # a scheme needs the shapes of the weights before its workers start
            if lost or self._sender is None or not self._sender.fits(job):
                lost = list(range(len(links)))  # a scheme cannot take in a new worker
                self.close()
                self._sender = Sender(self._schemes, job, len(links))
        for index in lost:
            if links[index] is not None:
                links[index].close(at_once=True)
                links[index] = None
            schemes, handles = self._sender.for_worker() if self._sender else (None, [])
            links[index] = ProcessLink(self._startup, index, schemes, handles)
        if lost and self._sender is not None:
            self._sender.connect()

    def pack(self, job: Job, links: list[ProcessLink]) -> object:
        if self._sender is None:
            return parcels.pack(job)
        return self._sender.send(job, lambda index: links[index].is_alive)

    def receive(self, links: Sequence[ProcessLink]) -> list[tuple[ProcessLink, Message]]:
        readable: list[object] = []
        for start in range(0, len(links), _WAITED_AT_ONCE):
            connections = [link.connection for link in links[start : start + _WAITED_AT_ONCE]]
            readable += wait(connections, _POLL_SECONDS if start == 0 else 0)
        return [(link, link.read()) for link in links if link.connection in readable or not link.is_alive]

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()
