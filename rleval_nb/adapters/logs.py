"""Keeps an env factory from writing to a log of training's: a Monitor's file, or any that is open."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from rleval_nb.adapters.patches import patched

SUFFIX = ".eval"  # after the extension, so that tools which gather training's logs pass it by
_PROCESSES = Path("/proc")


_written: set[str] = set()  # by evaluations in this process


def _is_open(path: str) -> bool:
    """For writing, in any process, as far as the system lists open files."""
    for process in filter(str.isdigit, os.listdir(_PROCESSES) if _PROCESSES.is_dir() else ()):
        with suppress(OSError):  # it has ended, or is another user's
            for link in os.scandir(_PROCESSES / process / "fd"):
                with suppress(OSError):
                    if os.readlink(link) == path and link.stat(follow_symlinks=False).st_mode & 0o200:
                        return True
    return False


def _is_trainings(path: str) -> bool:
    return os.path.isfile(path) and ((path.endswith("monitor.csv") and path not in _written) or _is_open(path))


class Logs:
    """``diverted`` has the files whose writes went to a neighbour with SUFFIX."""

    def __init__(self) -> None:
        self.diverted: set[str] = set()
        self._own: set[str] = set()

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: object, **kwargs: object) -> Any:
        if isinstance(file, str | os.PathLike) and isinstance(mode, str) and ("w" in mode or "a" in mode):
            path = os.fsdecode(os.path.realpath(file))
            if path in self.diverted or (path not in self._own and _is_trainings(path)):
                self.diverted.add(path)
                file = path + SUFFIX
            else:
                self._own.add(path)
                _written.add(path)
        return original(file, mode, *args, **kwargs)

    def _in_child(self, target: Callable[..., object], *args: object, **kwargs: object) -> None:
        with self.guarding():
            target(*args, **kwargs)

    def _start(self, original: Callable[..., None], process: Any) -> None:
        """The workers of a batched env call the factory too."""
        if vars(process).get("_target") is not None:
            process._target = partial(self._in_child, process._target)
        original(process)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        starts = patched(BaseProcess, "start", self._start)
        with patched(builtins, "open", self._open), patched(io, "open", self._open), starts:
            yield
