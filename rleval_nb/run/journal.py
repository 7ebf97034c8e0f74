"""Writes a run: to its folder first, if it has one, then to its history, and then to its subscribers."""

import os
import platform
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Self

from rleval_nb.errors import EvaluationError, StoreError, message_of, traceback_of
from rleval_nb.records import Evaluation, Event, Finding, Notice, Opening, Pin, Status, StoredEvent, Takeover
from rleval_nb.run.history import History
from rleval_nb.run.snapshots import KeptSnapshots
from rleval_nb.run.store import DATABASE, Store

_LIBRARIES = ("rleval-nb", "torch", "torchrl", "tensordict", "gymnasium", "numpy", "mujoco")
Folder = str | os.PathLike[str]

_writers: "weakref.WeakValueDictionary[Path, Journal]" = weakref.WeakValueDictionary()


@cache
def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {"python": platform.python_version(), **{name: d.version for name, d in found.items() if d}}


class Journal:
    """A failing folder never stops it: events wait in memory, and each later one tries again.

    Views, loggers and callbacks all follow it in one way::

        journal.subscribe(lambda event: isinstance(event, Evaluation) and print(event.mean), "The printer")
    """

    def __init__(self, store: Store | None, keep_best: int | None, mute: Set[str] = frozenset()) -> None:
        self.history = History()
        self.folder = store and store.folder
        self.mute = mute
        self.status = Status()
        self._reported: deque[Notice] = deque(maxlen=5)
        self._problem: Notice | None = None  # why events are in memory only
        self._told: Notice | None = None
        self._subscribers: dict[Callable[[Event], object], str] = {}
        self._store = store
        self._keep_best = keep_best  # None for a reader
        self._snapshots = KeptSnapshots(store)
        self._unsaved: list[StoredEvent] = []
        self._opening: Opening | None = None
        self._lock = threading.RLock()

    @classmethod
    def for_reading(cls, folder: Path) -> Self:
        store = Store(folder.parent if folder.name == DATABASE else folder)
        if not store.exists:
            raise FileNotFoundError(f"There is no run in {folder}. Pass a folder that was given as run_dir.")
        journal = cls(store, None)
        journal.refresh()
        return journal

    @classmethod
    def for_writing(
        cls, folder: Folder | None, name: object, settings: Mapping[str, object], *, keep_best: int, mute: Set[str]
    ) -> Self:
        store = None if folder is None else Store(Path(folder))
        journal = cls(store, keep_best, mute)
        if store is not None:
            if store.folder.is_file():
                raise StoreError(f"run_dir must be a folder, and {folder} is a file.")
            if (earlier := _writers.get(store.folder)) is not None:
                earlier.publish(Takeover())
                earlier._detach(f"a newer evaluator has taken over {store.folder}")
            if store.exists:  # before the lock file, so that a store that we refuse stays untouched
                journal._catch_up()
            journal._try(journal._become_writer, may_refuse=True)
            _writers[store.folder] = journal
            weakref.finalize(journal, store.unlock)
        if name is None:
            name = store.folder.name if store and not journal.history.openings else journal.history.name
        journal.add(own := Opening(str(name), settings, _versions(), time.time()))
        journal._opening = own
        return journal

    @property
    def is_reader(self) -> bool:
        return self._keep_best is None

    @property
    def notices(self) -> list[Notice]:
        """The trouble to keep in view: the latest reports, and any that the folder still has."""
        return [each for each in (*self._reported.copy(), self._problem) if each and each.finding.code not in self.mute]

    def subscribe(self, subscriber: Callable[[Event], object], name: str) -> None:
        """Gives ``subscriber`` the notices, and each later event on the thread that caused it. It may raise.

        The newest subscriber is told first, so the user's slow callback does not hold up a view.
        """
        self._subscribers = {subscriber: name, **self._subscribers}
        for notice in self.notices:
            subscriber(notice)

    def unsubscribe(self, subscriber: Callable[[Event], object]) -> None:
        self._subscribers.pop(subscriber, None)

    def publish(self, event: Event) -> None:
        """Tells the subscribers, and stores nothing."""
        if isinstance(event, Notice) and event.finding.code in self.mute:
            return
        if isinstance(event, Status):
            self.status = event
        for subscriber, name in self._subscribers.copy().items():
            try:
                subscriber(event)
            except BaseException as error:
                if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                    raise  # an interrupt
                kept = f" The result at step {event.step:,} is kept." if isinstance(event, Evaluation) else ""
                finding = Finding("callback-failed", f"{name} raised {message_of(error)}.{kept}")
                self.report(finding, traceback_of(error), once=not kept)

    def report(self, finding: Finding, traceback: str = "", once: bool = False) -> None:
        """Where trouble ends that no caller is waiting to catch. ``once`` keeps a broken view from breaking anew."""
        if is_new := all(each.finding != finding for each in self._reported.copy()):
            self._reported.append(Notice(finding, traceback))
        if is_new or not once:
            self.publish(Notice(finding, traceback))

    @contextmanager
    def reporting(self, work: str) -> Iterator[None]:
        """Reports what the block raises, which would otherwise end a thread or land in somebody's cell."""
        try:
            yield
        except Exception as error:
            finding = Finding("background-error", f"{work} raised {message_of(error)}.")
            self.report(finding, traceback_of(error), once=True)

    def _detach(self, reason: str) -> None:
        with self._lock:
            if self._store is not None:
                self._store.unlock()
            unsaved = [event.id for event in self._unsaved if isinstance(event, Evaluation)]
            self._snapshots.foreign_from = min(unsaved, default=self.history.next_id)
            self._store, self._unsaved = None, []
            self._problem = Notice(Finding("store-failed", f"New results are kept in memory only: {reason}."))

    def _catch_up(self) -> list[StoredEvent]:
        assert self._store is not None
        events = self._store.read_new()
        if events and self._unsaved:
            self._detach(f"another evaluator has written to {self.folder} meanwhile")
            return []
        for event in events:
            self.history.add(event)
        return events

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
            cure = "Results are kept in memory, and are stored as soon as that works again."
            self._problem = Notice(Finding("store-failed", f"Could not write to {self.folder} ({error}). {cure}"))

    def _save(self) -> None:
        if self._store is not None and self._store.is_locked:
            # Snapshots first, so that a result is never stored without its weights. If they do not
            # fit, the far smaller results still may.
            try:
                self._snapshots.save()
            finally:
                self._store.append(self._unsaved)
                self._unsaved = []
            self._problem = None

    def _record(self, event: StoredEvent) -> None:
        if self._store is not None:
            self._unsaved.append(event)
            self._try(self._save)
        self.history.add(event)

    def _announce(self, event: StoredEvent) -> None:
        self.publish(event)
        told, self._told = self._told, self._problem
        if self._told is not None and self._told != told:
            self.publish(self._told)

    def refresh(self) -> None:
        """Reads what the writer has stored since."""
        with self._lock:
            for event in self._catch_up() if self.is_reader else ():
                self.publish(event)

    def add(self, event: StoredEvent) -> None:
        with self._lock:
            if self.is_reader:
                self.history.add(event)  # a baseline, which lasts as long as this reader
            else:
                self._try(self._become_writer)
                self._record(event)
        self._announce(event)

    def add_evaluation(self, draft: Evaluation, snapshot: object = None, content: bytes | None = None) -> Evaluation:
        """Gives the evaluation its id and segment. ``content`` is the snapshot as a file."""
        assert self._keep_best is not None
        with self._lock:
            self._try(self._become_writer)
            history = self.history
            segment = history.segment_for(draft.step, draft.settings)
            if draft.confirms is not None:
                segment = history.by_id[draft.confirms].segment
            if snapshot is not None:
                self._snapshots.put(history.next_id, snapshot, content)
            evaluation = replace(draft, id=history.next_id, segment=segment)
            self._record(evaluation)
            with self.reporting("Deleting an old snapshot"):
                self._snapshots.keep_only(history.kept_ids(self._keep_best), on_disk=self._problem is None)
        self._announce(evaluation)
        return evaluation

    def snapshot(self, evaluation: Evaluation) -> object:
        """The snapshot behind an evaluation, or the path of its file."""
        if (snapshot := self._snapshots.get(evaluation.confirms or evaluation.id)) is None:
            raise EvaluationError(
                f"The snapshot of result {evaluation.id} (step {evaluation.step:,}) was not kept. Only the best, the "
                "latest and pinned ones are: raise keep_best, or call run.pin(result) in time."
            )
        return snapshot

    def pin(self, evaluation: Evaluation) -> None:
        if self.is_reader:
            raise StoreError("A run from load_run is read-only. Pin through an Evaluator with this run_dir.")
        with self._lock:
            self.snapshot(evaluation)
            self._try(self._become_writer)
            self._record(pin := Pin(evaluation.confirms or evaluation.id))
        self._announce(pin)

    def release(self) -> None:
        """Lets another process write. The next event takes the lock again."""
        with self._lock:
            if self._store is not None:
                if self._problem:
                    self._try(self._become_writer)
                    self._try(self._save)
                self._store.unlock()
