"""Keeps the points of long training curves out of memory, in a nameless temporary file."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np

from rleval_nb.records import Training

_IN_MEMORY = 100_000  # points, before any are put aside
_NO_STEPS, _NO_VALUES = np.zeros(0, np.int64), np.zeros(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Aside(Training):
    read: Callable[[], tuple[np.ndarray, np.ndarray]]

    def whole(self) -> Training:
        return Training(self.name, *self.read(), self.details)


class Spool:
    """It does not rely on the run's folder, which may be absent, full or gone."""

    def __init__(self) -> None:
        self._points = 0
        self._file: IO[bytes] | None = None
        self._lock, self._process = threading.Lock(), os.getpid()

    def _read(self, offset: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            content = self._file.read(16 * count)
        return np.frombuffer(content, np.int64, count), np.frombuffer(content, float, count, 8 * count)

    def _write(self, content: bytes) -> int:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close).atexit = False
            offset = self._file.seek(0, os.SEEK_END)
            if self._file.write(content) != len(content):
                raise OSError("the disk is full")
        return offset

    def lighten(self, event: Training) -> Training:
        """An event to keep in its place. Without room on the disk, or in a forked child, that is itself."""
        self._points += len(event.steps)
        if self._points <= _IN_MEMORY or os.getpid() != self._process:
            return event
        try:
            offset = self._write(event.steps.astype(np.int64).tobytes() + event.values.astype(float).tobytes())
        except OSError:
            return event
        read = partial(self._read, offset, len(event.steps))
        return _Aside(event.name, _NO_STEPS, _NO_VALUES, event.details, read=read)
