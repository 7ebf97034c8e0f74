"""Keeps an env factory from writing to a log that training has open, such as a Monitor's."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rleval_nb.adapters.patches import patched

SUFFIX = ".eval"  # after the extension, so that tools which gather training's logs pass it by
_PROCESSES = Path("/proc")


def _is_in_use(path: str) -> bool:
    """Where the system does not list open files, any Monitor's file counts."""
    if not os.path.isfile(path):
        return False
    if not (_PROCESSES / "self/fd").is_dir():
        return path.endswith("monitor.csv")
    for process in filter(str.isdigit, os.listdir(_PROCESSES)):
        with suppress(OSError):  # it has ended, or is another user's
            for link in os.scandir(_PROCESSES / process / "fd"):
                with suppress(OSError):
                    if os.readlink(link) == path and link.stat(follow_symlinks=False).st_mode & 0o200:
                        return True
    return False


class Logs:
    """``diverted`` has the files whose writes went to a neighbour with SUFFIX."""

    def __init__(self) -> None:
        self.diverted: set[str] = set()
        self._own: set[str] = set()

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: object, **kwargs: object) -> Any:
        if isinstance(file, str | os.PathLike) and isinstance(mode, str) and ("w" in mode or "a" in mode):
            path = os.fsdecode(os.path.realpath(file))
            if path in self.diverted or (path not in self._own and _is_in_use(path)):
                self.diverted.add(path)
                file = path + SUFFIX
            else:
                self._own.add(path)
        return original(file, mode, *args, **kwargs)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        with patched(builtins, "open", self._open), patched(io, "open", self._open):
            yield
