"""The names in a run's folder, and how any file is written so that none comes to harm."""

import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DATABASE = "run.sqlite"
ROLLBACK_JOURNAL = f"{DATABASE}-journal"
LOCK = "writer.lock"
SNAPSHOTS = "snapshots"
APPLICATION_ID = b"RLEV"
_CLOCK_SECONDS = 2  # the coarsest tick of a file system's clock

# A snapshot's file or its draft, with the token of the evaluator that wrote it.
SNAPSHOT_NAME = re.compile(r"\d+-(?P<token>[0-9a-f]{12})\.safetensors(?P<draft>\.[0-9a-f]{12}\.tmp)?")


def new_token() -> str:
    return secrets.token_hex(6)


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def stamp_of(*paths: Path) -> object:
    """Equal for as long as the files are. None while they are so new that a further change might leave it as it is."""
    try:
        stats = [path.stat() for path in paths]
    except OSError as error:
        return str(error)
    if any(abs(time.time() - each.st_mtime) < _CLOCK_SECONDS for each in stats):
        return None
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in stats]


def _sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows opens no folder, and syncs only what is open for writing
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Gives a path to write to, which then becomes ``target``, durably and all at once.

    The draft has a new folder to itself, since SQLite and safetensors make files of their own beside it.
    """
    folder = target.with_name(f"{target.name[:100]}.{new_token()}.tmp")
    try:
        folder.mkdir()
        (draft := folder / "draft").touch()
        mode = draft.stat().st_mode
        yield draft
        if draft.stat().st_mode != mode:  # safetensors would hide it from the user's group
            draft.chmod(mode)
        _sync(draft)
        draft.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    _sync(target.parent)
