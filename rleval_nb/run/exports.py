"""Writes a file that the user asked for, such as a report, anywhere but over a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rleval_nb.errors import StoreError
from rleval_nb.run import files
from rleval_nb.run.reader import Reader

_OWN_NAMES = (files.DATABASE, files.ROLLBACK_JOURNAL, files.LOCK, files.SNAPSHOTS)


def _is_database(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(72)[68:] == files.APPLICATION_ID  # where SQLite's header has it


def _belongs_to_a_run(path: Path) -> bool:
    name, folder = path.name.lower(), path.parent
    if _is_database(path) or (name in _OWN_NAMES and (folder / files.DATABASE).exists()):
        return True
    if folder.name.lower() != files.SNAPSHOTS or not (folder.parent / files.DATABASE).exists():
        return False
    if files.SNAPSHOT_NAME.fullmatch(name):
        return True
    try:  # format 1 has plain numbers as names, which the user's own files may have too
        return path.exists() and any(name == each.name for each in Reader(folder.parent).history.files.values())
    except StoreError:
        return path.stem.isdecimal()


@contextmanager
def exporting(target: Path, example: str) -> Iterator[Path]:
    """Gives a draft, which then replaces ``target``."""
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give a file name, such as {example}.")
    if _belongs_to_a_run(target.resolve()):
        raise FileExistsError(
            f"{target} is part of a stored run, and is left alone. Choose another name, such as {example}."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.drafting(target) as draft:
        yield draft
