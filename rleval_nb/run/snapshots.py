"""The kept snapshots of a run, in memory and in its folder. What is inside one is not looked at here."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Set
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
            if self.spares is None or result_id not in self._history.files:
                raise error from None
        with tempfile.TemporaryDirectory() as folder:
            if not self._copy_spare(record, spare := Path(folder, record.name)):
                raise error
            yield spare

    def _copy_spare(self, record: SnapshotFile, target: Path) -> bool:
        with suppress(KeyError):
            if self.spares is not None:
                self.spares.copy(record.result_id, target)
                return files.checksum_of(target) == record.checksum
        return False

    def _hold(self, in_memory: dict[int, Keepable]) -> None:
        self._in_memory, self._history.in_memory = in_memory, frozenset(in_memory)

    def put(self, result_id: int, keepable: Keepable) -> None:
        self._hold({**self._in_memory, result_id: keepable})

    def take_spares(self, event: Snapshots) -> None:
        for record in event.saved if self.spares else ():
            with suppress(StoreError):
                self.spares.add(record.result_id, self._path(record.name))  # type: ignore[union-attr]

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._path(""))
        except (OSError, StoreError):  # writing says why
            return []

    def _restore(self, record: SnapshotFile) -> bool:
        with suppress(LookupError), files.drafting(self._path(record.name)) as draft:
            if not self._copy_spare(record, draft):
                raise LookupError
            return True
        return False

    def _write(self, result_id: int, write: Callable[[Path], None]) -> SnapshotFile:
        path = self._path(f"{result_id}-{self._history.opening.token}.safetensors")
        with files.drafting(path) as draft:
            write(draft)
            return SnapshotFile(result_id, path.name, draft.stat().st_size, files.checksum_of(draft))

    def save(self) -> tuple[Snapshots, Exception | None]:
        """Writes the files that the folder lacks. Gives what to record, and why any could not be written."""
        recorded, present = self._history.files, set(self._names())
        new = {i: each.write for i, each in self._in_memory.items() if each.write and i not in recorded}
        saved, lost, trouble = list[SnapshotFile](), list[int](), None
        for result_id in [*sorted(new, reverse=True), *(i for i, each in recorded.items() if each.name not in present)]:
            try:
                self._path("").mkdir(exist_ok=True)
                if result_id in new:
                    saved.append(self._write(result_id, new[result_id]))
                elif self._restore(recorded[result_id]):
                    self.take_spares(Snapshots((recorded[result_id],)))  # which lets go of a deleted file
                else:
                    lost.append(result_id)
            except Exception as error:
                trouble = error.with_traceback(None)
        self.take_spares(event := Snapshots(tuple(saved), tuple(lost)))
        return event, trouble

    def release_saved(self) -> None:
        recorded = self._history.files
        self._hold({i: each for i, each in self._in_memory.items() if i not in recorded or not each.is_whole})

    def thin(self) -> Snapshots:
        """Gives up the surplus. Its files stay until the event that this gives is stored."""
        recorded = self._history.files
        sizes = {i: each.size for i, each in self._in_memory.items()} | {i: each.size for i, each in recorded.items()}
        given_up = surplus(self._history, sizes)
        self._hold({i: each for i, each in self._in_memory.items() if i not in given_up})
        for result_id in given_up if self.spares else ():
            self.spares.discard(result_id)  # type: ignore[union-attr]
        return Snapshots(discarded=tuple(sorted(given_up & recorded.keys())))

    def _is_rubbish(self, name: str, tokens: Set[str | None]) -> bool:
        if (record := self._history.discarded.get(name)) is None:  # but a writer may have died before it could say so
            return bool((found := files.SNAPSHOT_NAME.fullmatch(name)) and found["token"] in tokens)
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
