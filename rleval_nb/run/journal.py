"""Writes a run: to its folder first, if it has one, and then to the history that readers see."""

from __future__ import annotations

import sqlite3
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rleval_nb.errors import EvaluationError, StoreError
from rleval_nb.records import Evaluation, Event, Opening, Pin
from rleval_nb.run.history import History
from rleval_nb.run.shelf import Shelf
from rleval_nb.run.store import DATABASE, Store

if TYPE_CHECKING:
    from rleval_nb.snapshot.snapshot import Snapshot

_writers: weakref.WeakValueDictionary[Path, Journal] = weakref.WeakValueDictionary()


class Journal:
    """A failing folder never stops it: events wait in memory, and each later one tries again."""

    def __init__(self, store: Store | None, keep_best: int | None) -> None:
        self.history = History()
        self.folder = store and store.folder
        self.problem: str | None = None  # why events are in memory only
        self.listeners: list[Callable[[], None]] = []
        self.on_handover: Callable[[], None] = lambda: None
        self._store = store
        self._keep_best = keep_best  # None for a reader
        self._shelf = Shelf(store)
        self._unsaved: list[Event] = []
        self._opening: Opening | None = None
        self._lock = threading.RLock()

    @classmethod
    def for_reading(cls, folder: Path) -> Journal:
        store = Store(folder.parent if folder.name == DATABASE else folder)
        if not store.exists:
            raise FileNotFoundError(f"There is no run in {folder}. Pass a folder that was given as run_dir.")
        journal = cls(store, None)
        journal.refresh()
        return journal

    @classmethod
    def for_writing(cls, folder: Path | None, keep_best: int, opening: Callable[[str | None], Opening]) -> Journal:
        store = None if folder is None else Store(folder)
        journal = cls(store, keep_best)
        if store is not None:
            if store.folder.is_file():
                raise StoreError(f"run_dir must be a folder, and {folder} is a file.")
            if (earlier := _writers.get(store.folder)) is not None:
                earlier._hand_over()
            if store.exists:  # before the lock file, so that a store that we refuse stays untouched
                journal._catch_up()
            journal._try(journal._become_writer, may_refuse=True)
            _writers[store.folder] = journal
            weakref.finalize(journal, store.unlock)
        journal.add(own := opening(journal.history.name if journal.history.openings else None))
        journal._opening = own
        return journal

    @property
    def is_reader(self) -> bool:
        return self._keep_best is None

    def _hand_over(self) -> None:
        self.on_handover()
        self._detach(f"a newer evaluator has taken over {self.folder}")

    def _detach(self, reason: str) -> None:
        with self._lock:
            if self._store is not None:
                self._store.unlock()
            unsaved = [event.id for event in self._unsaved if isinstance(event, Evaluation)]
            self._shelf.foreign_from = min(unsaved, default=self.history.next_id)
            self._store, self._unsaved = None, []
            self.problem = f"New results are kept in memory only: {reason}."

    def _catch_up(self) -> bool:
        assert self._store is not None
        events = self._store.read_new()
        if events and self._unsaved:
            self._detach(f"another evaluator has written to {self.folder} meanwhile")
            return False
        for event in events:
            self.history.add(event)
        return bool(events)

    def _become_writer(self) -> None:
        if self._store is not None and not self._store.is_locked:
            self._store.lock()
            if self._catch_up() and (own := self._opening) is not None:
                self._record(own)  # its settings are the current ones again

    def _try(self, action: Callable[[], None], may_refuse: bool = False) -> None:
        try:
            action()
        except (OSError, sqlite3.Error, StoreError) as error:
            if may_refuse and isinstance(error, StoreError):
                raise
            if self._store is not None and not self._store.exists:
                self._store.unlock()  # so that the next attempt creates it
            self.problem = (
                f"Could not write to {self.folder} ({error}). Results are kept in memory, and are stored as soon "
                "as that works again."
            )

    def _save(self) -> None:
        if self._store is not None and self._store.is_locked:
            # Snapshots first, so that a result is never stored without its weights. If they do not
            # fit, the far smaller results still may.
            try:
                self._shelf.save()
            finally:
                self._store.append(self._unsaved)
                self._unsaved = []
            self.problem = None

    def _record(self, event: Event) -> None:
        if self._store is not None:
            self._unsaved.append(event)
            self._try(self._save)
        self.history.add(event)

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()

    def refresh(self) -> None:
        """Reads what the writer has stored since."""
        with self._lock:
            if self.is_reader and self._catch_up():
                self._notify()

    def add(self, event: Event) -> None:
        with self._lock:
            if self.is_reader:
                self.history.add(event)  # a baseline, which lasts as long as this reader
            else:
                self._try(self._become_writer)
                self._record(event)
        self._notify()

    def add_evaluation(self, draft: Evaluation, snapshot: Snapshot | None) -> Evaluation:
        """Gives the evaluation its id and segment."""
        assert self._keep_best is not None
        with self._lock:
            self._try(self._become_writer)
            history, warnings = self.history, draft.warnings
            segment = history.segment_for(draft.step, draft.settings)
            if draft.confirms is not None:
                segment = history.by_id[draft.confirms].segment
            if snapshot is not None and (left_out := self._shelf.put(history.next_id, snapshot, bool(self._store))):
                warnings += (
                    f"The extra state of {', '.join(left_out)} is neither tensors nor JSON, so it stays in memory "
                    "and the stored snapshot lacks it.",
                )
            evaluation = replace(draft, id=history.next_id, segment=segment, warnings=warnings)
            self._record(evaluation)
            self._shelf.keep_only(history.kept_ids(self._keep_best), on_disk=self.problem is None)
        self._notify()
        return evaluation

    def has_snapshot(self, evaluation: Evaluation) -> bool:
        return self._shelf.has(evaluation.confirms or evaluation.id)

    def snapshot(self, evaluation: Evaluation) -> Snapshot:
        if (snapshot := self._shelf.get(evaluation.confirms or evaluation.id)) is None:
            raise self._not_kept(evaluation)
        return snapshot

    @staticmethod
    def _not_kept(evaluation: Evaluation) -> EvaluationError:
        return EvaluationError(
            f"The snapshot of result {evaluation.id} (step {evaluation.step:,}) was not kept. Only the best, the "
            "latest and pinned ones are: raise keep_best, or call run.pin(result) in time."
        )

    def pin(self, evaluation: Evaluation) -> None:
        if self.is_reader:
            raise StoreError("A run from load_run is read-only. Pin through an Evaluator with this run_dir.")
        with self._lock:
            if not self.has_snapshot(evaluation):
                raise self._not_kept(evaluation)
            self.add(Pin(evaluation.confirms or evaluation.id))

    def release(self) -> None:
        """Lets another process write. The next event takes the lock again."""
        with self._lock:
            if self._store is not None:
                if self.problem:
                    self._try(self._become_writer)
                    self._try(self._save)
                self._store.unlock()
