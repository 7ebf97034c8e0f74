"""The kept snapshots of a run, in memory and in its folder. What is inside one is not looked at here."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rleval_nb.errors import EvaluationError, StoreError
from rleval_nb.records import Evaluation, SnapshotFile, Snapshots
from rleval_nb.run import files
from rleval_nb.run.history import History
from rleval_nb.run.spares import Spares
from rleval_nb.run.store import Store
from rleval_nb.run.thinning import surplus


@dataclass(frozen=True)
class Keepable:
    snapshot: object
    size: int  # in bytes
    write: Callable[[Path], None] | None = None  # None if no file can hold it
    is_whole: bool = True  # whether its file holds all of it


class KeptSnapshots:
    """A snapshot stays in memory only until a file holds it. Any thread may open one, and the writer does the rest."""

    def __init__(self, history: History, store: Store | None, spares: Spares | None) -> None:
        self._history, self._store, self.spares = history, store, spares
        self._in_memory: dict[int, Keepable] = {}
        self._changed: set[str] = set()  # files of ours that somebody has written to

    def _path(self, name: str) -> Path:
        assert self._store is not None
        return self._store.inside(files.SNAPSHOTS, name)

    def not_kept(self, evaluation: Evaluation) -> EvaluationError:
        if "source" in evaluation.provenance:
            return EvaluationError(f"That result is from {evaluation.provenance['source']}, which holds no weights.")
        nearest = self._history.nearest_kept(evaluation)
        offer = f" The nearest that is kept is that of result {nearest.id} (step {nearest.step:,})." if nearest else ""
        return EvaluationError(
            f"The snapshot of result {evaluation.id} (step {evaluation.step:,}) was not kept.{offer} "
            "To keep more, raise keep_mb or keep_best, or call run.pin(result) in time."
        )

    @contextmanager
    def opened(self, evaluation: Evaluation) -> Iterator[object]:
        """Gives the snapshot behind an evaluation, or the path of a file that has passed its checksum."""
        result_id = evaluation.confirms or evaluation.id
        if (held := self._in_memory.get(result_id)) is not None:
            yield held.snapshot
            return
        if (record := self._history.files.get(result_id)) is None:
            raise self.not_kept(evaluation)
        path = self._path(record.name)
        try:
            if record.checksum in (None, files.checksum_of(path)):
                yield path
                return
            error: Exception = StoreError(
                f"The snapshot {path} is damaged: its checksum is wrong. Restore it from a backup."
            )
        except FileNotFoundError:
            error = EvaluationError(f"The snapshot {path} was not kept: it has been thinned out, moved or deleted.")
        with tempfile.TemporaryDirectory() as folder:
            if not self._copy_spare(record, spare := Path(folder, record.name)):
                raise error
            yield spare

    def _copy_spare(self, record: SnapshotFile, target: Path) -> bool:
        with suppress(KeyError):
            if (spares := self.spares) is not None:
                spares.copy(record.result_id, target)
                return files.checksum_of(target) == record.checksum
        return False

    def _hold(self, in_memory: dict[int, Keepable]) -> None:
        self._in_memory, self._history.in_memory = in_memory, frozenset(in_memory)

    def put(self, result_id: int, keepable: Keepable) -> None:
        self._hold({**self._in_memory, result_id: keepable})

    def take_spares(self, records: Iterable[SnapshotFile]) -> None:
        for record in records:
            with suppress(StoreError):
                self._take_spare(record.result_id, self._path(record.name))

    def _take_spare(self, result_id: int, path: Path) -> None:
        if (spares := self.spares) is not None:
            spares.add(result_id, path)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._path(""))
        except (OSError, StoreError):  # writing says why
            return []

    def _restore(self, record: SnapshotFile) -> bool:
        with suppress(LookupError), files.drafting(self._path(record.name)) as draft:
            if not self._copy_spare(record, draft):
                raise LookupError
            self._take_spare(record.result_id, draft)  # which lets go of a deleted file
            return True
        return False

    def _write(self, result_id: int, write: Callable[[Path], None]) -> SnapshotFile:
        path = self._path(f"{result_id}-{self._history.opening.token}.safetensors")
        with files.drafting(path) as draft:
            write(draft)
            self._take_spare(result_id, draft)  # now, since the folder may go at any moment
            return SnapshotFile(result_id, path.name, draft.stat().st_size, files.checksum_of(draft))

    def save(self) -> tuple[Snapshots, Exception | None]:
        """Writes the files that the folder lacks. Gives what to record, and why any could not be written.

        One that has no spare is only noted as missing: the user may put it back.
        """
        recorded, present = self._history.files, set(self._names())
        new = {i: each.write for i, each in self._in_memory.items() if each.write and i not in recorded}
        absent = {i for i, each in recorded.items() if each.name not in present}
        missing = absent - (self.spares.ids if self.spares else set())
        put_back = self._history.missing - absent
        self.take_spares(recorded[i] for i in put_back if i in recorded)
        saved, trouble = list[SnapshotFile](), None
        for result_id in [*sorted(new, reverse=True), *(absent - missing)]:
            try:
                self._path("").mkdir(exist_ok=True)
                if result_id in new:
                    saved.append(self._write(result_id, new[result_id]))
                elif not self._restore(recorded[result_id]):
                    missing.add(result_id)
            except Exception as error:
                trouble = error.with_traceback(None)
        self._history.missing = frozenset(missing)
        return Snapshots(tuple(saved)), trouble

    def release_saved(self) -> None:
        recorded = self._history.files
        self._hold({i: each for i, each in self._in_memory.items() if i not in recorded or not each.is_whole})

    def thin(self) -> Snapshots:
        """Gives up the surplus. Its files stay until the event that this gives is stored."""
        recorded = self._history.files
        sizes = {i: each.size for i, each in self._in_memory.items()} | {i: each.size for i, each in recorded.items()}
        given_up = surplus(self._history, {i: size for i, size in sizes.items() if i not in self._history.missing})
        self._hold({i: each for i, each in self._in_memory.items() if i not in given_up})
        if (spares := self.spares) is not None:
            for result_id in given_up:
                spares.discard(result_id)
        return Snapshots(discarded=tuple(sorted(given_up & recorded.keys())))

    def _is_rubbish(self, name: str, tokens: Set[str | None]) -> bool:
        if (record := self._history.discarded.get(name)) is None:  # but a writer may have died in a draft
            return bool((found := files.SNAPSHOT_NAME.fullmatch(name)) and found["draft"] and found["token"] in tokens)
        if files.checksum_of(self._path(name)) != record.checksum:
            self._changed.add(name)
        return name not in self._changed

    def sweep(self) -> None:
        """Deletes what the run's records say that it wrote, and no longer keeps."""
        kept = {each.name for each in self._history.files.values()} | self._changed
        tokens = {each.token for each in self._history.openings}
        for name in (name for name in self._names() if name not in kept):
            with suppress(OSError, StoreError):  # the next sweep tries again
                if self._is_rubbish(name, tokens):
                    path = self._path(name)
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
