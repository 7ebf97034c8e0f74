"""Format 1 has no record of its snapshot files, nor of keep_best. Both are told from what is in its folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import safetensors

from rleval_nb.errors import StoreError
from rleval_nb.records import Opening, SnapshotFile, Snapshots
from rleval_nb.run import files
from rleval_nb.run.history import History
from rleval_nb.run.store import Store


def applies_to(history: History) -> bool:
    return bool(history.openings) and history.opening.token is None


def snapshot_files(store: Store, history: History) -> Iterator[SnapshotFile]:
    """Those that are named after a result."""
    for path in (store.folder / files.SNAPSHOTS).glob("*.safetensors"):
        if path.stem.isdecimal() and path.stem == str(number := int(path.stem)) and number in history.by_id:
            with suppress(OSError):
                yield SnapshotFile(number, path.name, path.lstat().st_size, None)


def adopted_snapshots(store: Store, history: History) -> Snapshots:
    """The record of the files that the run is certain to have written. Any others stay the user's."""
    saved = []
    for each in snapshot_files(store, history):
        with suppress(OSError, StoreError, safetensors.SafetensorError):
            with safetensors.safe_open(path := store.inside(files.SNAPSHOTS, each.name), "np") as file:
                is_own = list(file.metadata() or ()) == ["rleval_nb"]
            if is_own:
                saved.append(replace(each, checksum=files.checksum_of(path)))
    return Snapshots(tuple(sorted(saved, key=lambda each: each.result_id)))


def last_opening(store: Store, history: History, adopted: Snapshots) -> Opening:
    """As format 2 would have recorded it."""
    kept, opening = {each.result_id for each in adopted.saved}, history.opening
    bests = (len(list(takewhile(kept.__contains__, ranking))) for ranking in history.rankings())
    return replace(opening, keep_best=max([opening.keep_best, *bests]), is_named=opening.name != store.folder.name)
