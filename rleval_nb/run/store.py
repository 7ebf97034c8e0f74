"""A run's database, which is one SQLite table of events, and the lock of its one writer."""

import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from urllib.parse import quote
from zlib import crc32

import filelock

from rleval_nb.errors import StoreError
from rleval_nb.records import StoredEvent
from rleval_nb.run import codec, files
from rleval_nb.run.files import DATABASE

FORMAT_VERSION = 2

_APPLICATION_ID = int.from_bytes(files.APPLICATION_ID)
_READING_SECONDS = 20
_READ_BYTES = 16 * 2**20
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE events (
    position INTEGER PRIMARY KEY, kind TEXT NOT NULL, body TEXT NOT NULL, arrays BLOB NOT NULL,
    checksum INTEGER NOT NULL
);
"""
_SELECT = "SELECT position, kind, body, arrays, checksum FROM events"
_Row = tuple[int, str, str, bytes, int]
_UNSCORED = ("replay", "training", "snapshots")
_LAST_TIMED = """
SELECT position, body FROM events WHERE position <= ? AND kind IN ('opening', 'evaluation', 'failure')
ORDER BY position DESC LIMIT 1
"""


class OtherRun(StoreError):
    """The folder holds other events than the ones that are known."""


def _checksum(kind: str, body: str, arrays: bytes) -> int:
    return crc32(arrays, crc32((kind + body).encode()))


def _insert(connection: sqlite3.Connection, events: Sequence[StoredEvent], stored: int) -> None:
    rows = ((p, *row, _checksum(*row)) for p, row in enumerate(map(codec.encode, events[stored:]), stored + 1))
    connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
    connection.commit()


def uri_of(path: PurePath) -> str:
    """SQLite refuses a host, so the server of a Windows share stays part of the path."""
    name = path.as_posix()
    return f"file://{'' if name.startswith('/') else '/'}{quote(os.fsencode(name), safe='/:')}"


def is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


class Store:
    """Holds nothing but the writer's lock. Each operation looks afresh at what is in the folder.

    It uses SQLite's rollback journal, because WAL fails on network file systems and read-only folders.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.has_more = False
        self._lock: filelock.BaseFileLock | None = None
        self._locked_file: os.stat_result | None = None

    def inside(self, *parts: str) -> Path:
        path = self.folder.joinpath(*parts)
        if path.resolve() != path or not path.is_relative_to(self.folder):
            raise StoreError(f"{path} is a link, which could lead outside the run's folder. Replace it with a copy.")
        return path

    @property
    def exists(self) -> bool:
        return os.path.lexists(self.folder / DATABASE)

    def _connect(self, patience: float) -> sqlite3.Connection:
        self.inside(files.ROLLBACK_JOURNAL)
        # Readers ask for write access too: they may have to roll back what a killed writer began.
        connection = sqlite3.connect(f"{uri_of(self.inside(DATABASE))}?mode=rw", timeout=patience, uri=True)
        connection.execute("PRAGMA trusted_schema = OFF")
        return connection

    def _check_format(self, connection: sqlite3.Connection) -> int:
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if connection.execute("PRAGMA page_count").fetchone() == (0,):
            raise self._damaged("the database is empty")
        if application != _APPLICATION_ID:
            raise self._foreign("it is another program's database")
        if version > FORMAT_VERSION:
            newer = f"the newer format {version}, and this version reads up to {FORMAT_VERSION}"
            raise StoreError(f"{self.folder} has {newer}. Upgrade rleval_nb.")
        if connection.execute("SELECT type, name FROM sqlite_master").fetchall() != [("table", "events")]:
            raise self._damaged("its tables are not the expected ones")
        return version

    def _check_lineage(self, connection: sqlite3.Connection, events: Sequence[StoredEvent]) -> None:
        """Its events and these have to agree as far as both go. The time of one is as good as a fingerprint."""
        for position, body in connection.execute(_LAST_TIMED, (len(events),)).fetchall():
            try:
                time = json.loads(body)["time"]
            except (ValueError, TypeError, KeyError) as error:
                raise self._damaged(f"event {position} is unreadable") from error
            if time != getattr(events[position - 1], "time", None):
                raise OtherRun(f"{self.folder} now holds another run")

    def _foreign(self, reason: str) -> StoreError:
        return StoreError(f"{self.folder / DATABASE} is foreign, not an rleval_nb run: {reason}. Use another folder.")

    def _damaged(self, reason: object) -> StoreError:
        cure = "Restore it from a backup, or use another folder."
        return StoreError(f"The run in {self.folder} is damaged: {reason}. {cure}")

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(self._connect(_READING_SECONDS)) as connection:
                connection.execute("BEGIN")
                self._check_format(connection)
                yield connection
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR")):
                raise StoreError(f"The run in {self.folder} cannot be read just now: {error}.") from error
            if name == "SQLITE_NOTADB":
                raise self._foreign("it is not an SQLite database, or its header is damaged") from error
            raise self._damaged(error) from error

    def _decoded(self, expected: int, row: _Row, decode: Callable[[str, str, bytes], StoredEvent]) -> StoredEvent:
        position, kind, body, arrays, checksum = row
        try:
            if position != expected or checksum != _checksum(kind, body, arrays):
                raise ValueError("it is missing, or its checksum is wrong")
            return decode(kind, body, arrays)
        except (ValueError, TypeError, KeyError, AttributeError, IndexError, StopIteration, RuntimeError) as error:
            raise self._damaged(f"event {expected} is unreadable ({error})") from error

    def read(self, known: Sequence[StoredEvent]) -> list[StoredEvent]:
        """The events that follow the ``known`` ones. Of a large run only the next, and then it ``has_more``."""
        with self._reading() as connection:
            self._check_lineage(connection, known)
            rows, size = [], 0
            with closing(
                connection.execute(f"{_SELECT} WHERE position > ? ORDER BY position", (len(known),))
            ) as cursor:
                while size < _READ_BYTES and (row := cursor.fetchone()):
                    rows.append(row)
                    size += sys.getsizeof(row[3])
            self.has_more = size >= _READ_BYTES
        return [self._decoded(expected, row, codec.decode) for expected, row in enumerate(rows, len(known) + 1)]

    def read_scores(self) -> list[StoredEvent]:
        """What a study needs of a run: all but its videos, training curves and snapshots."""
        with self._reading() as connection:
            rows = connection.execute(f"{_SELECT} WHERE kind NOT IN {_UNSCORED} ORDER BY position").fetchall()
            if connection.execute("SELECT count(*) < max(position) FROM events").fetchone() == (1,):
                raise self._damaged("an event is missing")
        return [self._decoded(row[0], row, codec.decode_scores) for row in rows]

    def write(self, events: Sequence[StoredEvent], patience: float) -> None:
        """Adds durably those of the run's ``events`` that it lacks: all of them, or none.

        An earlier format becomes the current one in the same transaction. Its events need no change.
        """
        if not self.exists:
            return self.write_anew(events)
        with closing(self._connect(patience)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            if self._check_format(connection) < FORMAT_VERSION:
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._check_lineage(connection, events)
            (stored,) = connection.execute("SELECT coalesce(max(position), 0) FROM events").fetchone()
            if stored > len(events):
                raise OtherRun(f"another evaluator has written to {self.folder}")
            _insert(connection, events, stored)

    def write_anew(self, events: Sequence[StoredEvent]) -> None:
        """Puts a new database into place. A reader that holds the old one open goes on reading that."""
        if os.path.lexists(journal := self.folder / files.ROLLBACK_JOURNAL):  # SQLite would apply it to the new one
            raise StoreError(f"{journal} belongs to another database, or to a program that is writing. Remove it.")
        with files.drafting(self.inside(DATABASE)) as draft, closing(sqlite3.connect(draft)) as connection:
            connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")
            _insert(connection, events, 0)

    @property
    def is_locked(self) -> bool:
        """Whether it holds a lock, wherever that is by now."""
        return self._lock is not None

    def locks(self, folder: Path) -> bool:
        try:
            return self._locked_file is not None and os.path.samestat(self._locked_file, (folder / files.LOCK).stat())
        except OSError:
            return False

    def lock(self) -> None:
        """Makes this the only writer of the folder that is at its path now."""
        self.unlock()
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path := self.inside(files.LOCK), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise StoreError(
                f"Another process is writing to {self.folder}. Shut its evaluator down, or choose another run_dir. "
                "To follow it from here, use load_run."
            ) from None
        self._lock, self._locked_file = lock, path.stat()

    def unlock(self) -> None:
        lock, self._lock, self._locked_file = self._lock, None, None
        if lock is not None:
            lock.release()
