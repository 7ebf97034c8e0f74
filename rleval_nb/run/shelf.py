"""The kept snapshots of a run, in memory and in its folder."""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING

from rleval_nb.errors import StoreError
from rleval_nb.run.store import Store

if TYPE_CHECKING:
    from rleval_nb.snapshot.snapshot import Snapshot


class Shelf:
    def __init__(self, store: Store | None) -> None:
        self.store = store
        self._in_memory: dict[int, Snapshot] = {}
        self._unsaved: dict[int, bytes] = {}
        self.foreign_from = math.inf  # files from this id on belong to a later writer

    def put(self, result_id: int, snapshot: Snapshot, saving: bool) -> list[str]:
        """Returns the extra state that its file will lack."""
        self._in_memory[result_id] = snapshot
        if not saving:
            return []
        self._unsaved[result_id], left_out = snapshot._to_bytes()
        return left_out

    def save(self) -> None:
        assert self.store is not None
        for result_id in list(self._unsaved):
            self.store.write_snapshot(result_id, self._unsaved[result_id])
            del self._unsaved[result_id]

    def keep_only(self, kept: set[int], on_disk: bool) -> None:
        self._in_memory = {key: value for key, value in self._in_memory.items() if key in kept}
        self._unsaved = {key: value for key, value in self._unsaved.items() if key in kept}
        if self.store is not None and on_disk:
            with suppress(OSError, StoreError):
                for result_id in self.store.snapshot_ids() - kept:
                    self.store.snapshot_path(result_id).unlink()

    def has(self, result_id: int) -> bool:
        if result_id in self._in_memory:
            return True
        return bool(self.store and result_id < self.foreign_from and self.store.snapshot_path(result_id).is_file())

    def get(self, result_id: int) -> Snapshot | None:
        if (snapshot := self._in_memory.get(result_id)) is not None:
            return snapshot
        if self.store is None or not self.has(result_id):
            return None
        from rleval_nb.snapshot.files import read

        try:
            snapshot, left_out = read(self.store.snapshot_path(result_id))
        except FileNotFoundError:
            return None
        if left_out:
            warnings.warn(f"This stored snapshot lacks the extra state of {', '.join(left_out)}.", stacklevel=4)
        return snapshot
