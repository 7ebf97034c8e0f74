"""A run folder: one SQLite table of events, and a safetensors file for each kept snapshot."""

import os
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import filelock

from rleval_nb.errors import StoreError
from rleval_nb.records import StoredEvent
from rleval_nb.run import codec

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"RLEV")
DATABASE = "run.sqlite"

_BUSY_SECONDS = 20
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE events (
    position INTEGER PRIMARY KEY, kind TEXT NOT NULL, body TEXT NOT NULL, arrays BLOB NOT NULL,
    checksum INTEGER NOT NULL
);
"""


def _checksum(kind: str, body: str, arrays: bytes) -> int:
    return zlib.crc32(arrays, zlib.crc32((kind + body).encode()))


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Store:
    """Opens the database for each operation, so it holds nothing but the writer's lock.

    It uses SQLite's rollback journal, because WAL fails on network file systems and read-only folders.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self._position = 0  # of the last event read or written
        self._lock: filelock.BaseFileLock | None = None

    def _inside(self, *parts: str) -> Path:
        path = self.folder.joinpath(*parts)
        if path.resolve() != path:
            raise StoreError(f"{path} is a link, which could lead outside the run's folder. Replace it with a copy.")
        return path

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.folder / DATABASE)

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    def _connect(self) -> sqlite3.Connection:
        self._inside(f"{DATABASE}-journal")
        # Readers ask for write access too: they may have to roll back what a killed writer began.
        connection = sqlite3.connect(f"{self._inside(DATABASE).as_uri()}?mode=rw", _BUSY_SECONDS, uri=True)
        connection.execute("PRAGMA trusted_schema = OFF")
        return connection

    def _check_format(self, connection: sqlite3.Connection) -> None:
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if connection.execute("PRAGMA page_count").fetchone() == (0,):
            raise self._damaged("the database is empty")
        if application != APPLICATION_ID:
            raise self._foreign("it is another program's database")
        if version > FORMAT_VERSION:
            newer = f"the newer format {version}, and this version reads up to {FORMAT_VERSION}"
            raise StoreError(f"{self.folder} has {newer}. Upgrade rleval_nb.")
        if connection.execute("SELECT type, name FROM sqlite_master").fetchall() != [("table", "events")]:
            raise self._damaged("its tables are not the expected ones")

    def _foreign(self, reason: str) -> StoreError:
        return StoreError(f"{self.folder / DATABASE} is foreign, not an rleval_nb run: {reason}. Use another folder.")

    def _damaged(self, reason: object) -> StoreError:
        cure = "Restore it from a backup, or use another folder."
        return StoreError(f"The run in {self.folder} is damaged: {reason}. {cure}")

    def read_new(self) -> list[StoredEvent]:
        """The events that were stored since the last call."""
        try:
            with closing(self._connect()) as connection:
                self._check_format(connection)
                query = "SELECT position, kind, body, arrays, checksum FROM events WHERE position > ? ORDER BY position"
                rows = connection.execute(query, (self._position,)).fetchall()
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR")):
                raise StoreError(f"The run in {self.folder} cannot be read just now: {error}.") from error
            if name == "SQLITE_NOTADB":
                raise self._foreign("it is not an SQLite database, or its header is damaged") from error
            raise self._damaged(error) from error
        events = []
        for expected, (position, kind, body, arrays, checksum) in enumerate(rows, self._position + 1):
            try:
                if position != expected or checksum != _checksum(kind, body, arrays):
                    raise ValueError("it is missing, or its checksum is wrong")
                events.append(codec.decode(kind, body, arrays))
            except (ValueError, TypeError, KeyError, AttributeError, IndexError, StopIteration, RuntimeError) as error:
                raise self._damaged(f"event {expected} is unreadable ({error})") from error
        self._position += len(events)
        return events

    def lock(self) -> None:
        """Makes this the only writer, and creates the run if there is none."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._inside("writer.lock"), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise StoreError(
                f"Another process is writing to {self.folder}. Shut its evaluator down, or choose another run_dir. "
                "To follow it from here, use load_run."
            ) from None
        self._lock = lock
        if not self.exists:
            draft = self.folder / f"{DATABASE}.new"
            for leftover in (draft, draft.with_name(f"{draft.name}-journal")):
                leftover.unlink(missing_ok=True)
            with closing(sqlite3.connect(draft)) as connection:
                connection.executescript(_SCHEMA)
            draft.replace(self.folder / DATABASE)
            _sync_folder(self.folder)

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def append(self, events: Sequence[StoredEvent]) -> None:
        """Stores all of the events durably, or none."""
        rows = [(p, *row, _checksum(*row)) for p, row in enumerate(map(codec.encode, events), self._position + 1)]
        with closing(self._connect()) as connection, connection:
            connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
        self._position += len(rows)

    def snapshot_path(self, result_id: int) -> Path:
        return self._inside("snapshots", f"{int(result_id)}.safetensors")

    def snapshot_ids(self) -> set[int]:
        return {int(path.stem) for path in self._inside("snapshots").glob("*.safetensors") if path.stem.isdecimal()}

    def write_snapshot(self, result_id: int, content: bytes) -> None:
        path = self.snapshot_path(result_id)
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name("draft.tmp")
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(path.parent)
