"""A second way to each snapshot file, which outlives the run's folder and takes no memory."""

import os
import shutil
import sqlite3
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# There can be only a few files above this size. Holding 200 small ones open would use up the descriptors.
_COPIED_BYTES = 32 * 2**20


def _close(process: int, connection: sqlite3.Connection, held: dict[int, BinaryIO]) -> None:
    if os.getpid() == process:
        connection.close()
        for file in held.values():
            file.close()


class Spares:
    """Small files are copied into a nameless temporary database. Large ones are held open, to survive deletion."""

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self._lock = threading.Lock()
        self._held: dict[int, BinaryIO] = {}
        self._copies = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._copies.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -256; CREATE TABLE copies (id INTEGER PRIMARY KEY, content)"
        )
        weakref.finalize(self, _close, os.getpid(), self._copies, self._held).atexit = False

    def add(self, result_id: int, path: Path) -> None:
        """Without room for it there is no spare, which matters only if the folder is lost too."""
        with self._lock, suppress(OSError, sqlite3.Error):
            if path.stat().st_size <= _COPIED_BYTES:
                self._copies.execute("REPLACE INTO copies VALUES (?, ?)", (result_id, path.read_bytes()))
                self.ids.add(result_id)
            elif os.name == "posix":  # elsewhere, an open file could not be deleted or moved
                self._held[result_id], earlier = path.open("rb"), self._held.get(result_id)
                self.ids.add(result_id)
                if earlier is not None:
                    earlier.close()

    def discard(self, result_id: int) -> None:
        with self._lock, suppress(sqlite3.Error):
            self.ids.discard(result_id)
            if (file := self._held.pop(result_id, None)) is not None:
                file.close()
            self._copies.execute("DELETE FROM copies WHERE id = ?", (result_id,))

    def copy(self, result_id: int, target: Path) -> None:
        """Raises KeyError if there is none."""
        with self._lock, target.open("wb") as output:
            if (file := self._held.get(result_id)) is not None:
                file.seek(0)
                return shutil.copyfileobj(file, output)
            with suppress(sqlite3.Error):
                for (content,) in self._copies.execute(
                    "SELECT content FROM copies WHERE id = ?", (result_id,)
                ).fetchall():
                    output.write(content)
                    return
        raise KeyError(result_id)
