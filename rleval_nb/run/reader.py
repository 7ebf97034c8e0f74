"""Follows a run's folder, and changes nothing in it."""

import threading
from pathlib import Path

from rleval_nb.errors import StoreError
from rleval_nb.records import Evaluation, Finding, Notice, StoredEvent
from rleval_nb.run import format_1
from rleval_nb.run.files import DATABASE
from rleval_nb.run.journal import Journal
from rleval_nb.run.store import OtherRun, Store


class ReadOnly(Journal):
    is_reader = True

    def __init__(self, store: Store | None) -> None:
        super().__init__(store)
        self._lock = threading.RLock()

    def add(self, *events: StoredEvent) -> None:
        """In memory alone, so a baseline lasts as long as this reader."""
        for event in events:
            with self._lock:
                self.history.add(event)
            self.publish(event)

    def pin(self, evaluation: Evaluation) -> None:
        raise StoreError("A run from load_run is read-only. Pin through an Evaluator with this run_dir.")


class Reader(ReadOnly):
    """It stays with the run that it opened, whatever becomes of the folder."""

    def __init__(self, folder: Path) -> None:
        self._store = Store(folder.parent if folder.name == DATABASE else folder)
        if not self._store.exists:
            cure = "Pass a folder that was given as run_dir, or has an evaluations.npz. Study reads a folder of runs."
            raise FileNotFoundError(f"There is no run in {folder}. {cure}")
        super().__init__(self._store)
        self._stored: list[StoredEvent] = []
        self.refresh()

    def _read(self) -> list[StoredEvent]:
        try:
            events, self.problem = self._store.read(self._stored), None
            return events
        except StoreError as error:
            if isinstance(error, OtherRun):
                text = f"{error}. This Run keeps the results that it had. Call load_run again for the new one."
            elif self._stored and not self._store.exists:
                text = f"{self.folder} has been removed or moved. This Run keeps the results that it had."
            else:
                raise
        self.problem = Notice(Finding("run-replaced", text))
        return []

    def refresh(self) -> None:
        with self._lock:
            history, known = self.history, len(self._stored)
            while events := self._read():
                self._stored += map(history.add, events)
                if not self._store.has_more:
                    break
            if (news := self._stored[known:]) and format_1.applies_to(history):
                history.files = {each.result_id: each for each in format_1.snapshot_files(self._store, history)}
            for event in news:
                self.publish(event)
