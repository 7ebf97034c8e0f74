"""The kept snapshots of a run, in memory and in its folder. What is inside one is not looked at here."""

import math

from rleval_nb.run.store import Store


class KeptSnapshots:
    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._in_memory: dict[int, object] = {}
        self._unsaved: dict[int, bytes] = {}
        self.foreign_from = math.inf  # files from this id on belong to a later writer

    def put(self, result_id: int, snapshot: object, content: bytes | None) -> None:
        self._in_memory[result_id] = snapshot
        if content is not None:
            self._unsaved[result_id] = content

    def save(self) -> None:
        assert self._store is not None
        for result_id in list(self._unsaved):
            self._store.write_snapshot(result_id, self._unsaved[result_id])
            del self._unsaved[result_id]

    def keep_only(self, kept: set[int], on_disk: bool) -> None:
        self._in_memory = {key: value for key, value in self._in_memory.items() if key in kept}
        self._unsaved = {key: value for key, value in self._unsaved.items() if key in kept}
        if self._store is not None and on_disk:
            for result_id in self._store.snapshot_ids() - kept:
                self._store.snapshot_path(result_id).unlink(missing_ok=True)

    def get(self, result_id: int) -> object:
        """The snapshot, or else the path of its file, or else None."""
        if (snapshot := self._in_memory.get(result_id)) is not None:
            return snapshot
        path = self._store.snapshot_path(result_id) if self._store and result_id < self.foreign_from else None
        return path if path and path.is_file() else None
