"""Writes a run: to its folder first, if it has one, then to its history, and then to its subscribers."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import replace

from rleval_nb import threads
from rleval_nb.errors import StoreError
from rleval_nb.records import Evaluation, Finding, Missed, Notice, Opening, Pin, Snapshots, Stop, StopRule, StoredEvent
from rleval_nb.run import format_1
from rleval_nb.run.journal import Journal
from rleval_nb.run.outbox import Outbox
from rleval_nb.run.snapshots import Keepable
from rleval_nb.run.spares import Spares
from rleval_nb.run.store import OtherRun, Store, is_busy

_PATIENCE_SECONDS = 2.0  # with another program that is reading the database
_RELEASE_SECONDS = 30.0  # with a disk that does not answer


class Writer(Journal):
    """A failing folder never stops it. The history has every event, and each save adds what the folder lacks.

    Only calls that write take its lock, and the main thread leaves them to another, where no interrupt strikes.
    """

    def __init__(self, store: Store | None, mute: Set[str] = frozenset()) -> None:
        super().__init__(store, None if store is None else Spares(), mute)
        self.store = store  # None once it may not write
        self._lock = threading.RLock()
        self._own_opening: Opening | None = None
        self._has_written = False
        self._stored_counts: dict[str, int] = {}
        self._failing: str | None = None  # what the problem is with
        self._news: list[Notice] = []
        self._stop: Stop | None = None
        self.outbox = Outbox(self)

    def open(self) -> Opening | None:
        """Reads the folder and takes its lock, or refuses it. Gives the last opening of a run that continues."""
        if (store := self.store) is None:
            return None
        if store.folder.is_file():
            raise StoreError(f"run_dir must be a folder, and {store.folder} is a file.")
        self._catch_up(store)  # before the lock file, so that a store that we refuse stays untouched
        with suppress(OSError):  # the first save says why
            self._take(store)
        if not format_1.applies_to(self.history):
            return self.history.opening if self.history.openings else None
        self.history.add(adopted := format_1.adopted_snapshots(store, self.history))
        self.snapshots.take_spares(adopted.saved)
        return format_1.last_opening(store, self.history, adopted)

    def begin(self, opening: Opening) -> None:
        self.add(opening)
        self._own_opening = opening

    def _catch_up(self, store: Store) -> bool:
        before, known = self.history.files, len(self.history.events)
        while store.exists:
            for event in store.read(self.history.events):
                self.history.add(event)
            if not store.has_more:
                break
        has_news = len(self.history.events) > known
        self.snapshots.take_spares(each for i, each in self.history.files.items() if i not in before)
        self._stored_counts = dict(self.history.missed) if has_news else self._stored_counts
        return has_news

    def _take(self, store: Store) -> None:
        if not store.locks(store.folder):
            store.lock()
            try:
                if self._catch_up(store) and self._own_opening is not None:  # its settings are the current ones again
                    self.history.add(replace(self._own_opening, time=time.time()))
            except BaseException:
                store.unlock()
                raise

    def _fail(self, subject: str, text: str) -> None:
        if subject != self._failing:
            self._failing, self.problem = subject, Notice(Finding("store-failed", text))
            self._news.append(self.problem)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except OtherRun as error:
            self.detach(str(error))
        except (OSError, sqlite3.Error, StoreError) as error:
            cause = "another program holds its database open" if is_busy(error) else error
            cure = "Results are kept in memory, and are stored as soon as that works again."
            self._fail("results", f"Could not write to {self.folder} ({cause}). {cure}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Brings the history up to date before the block decides on anything, such as an id."""
        with self._lock:
            if self.store is not None:
                with self._trying():
                    self._take(self.store)
            yield

    def _write(self, store: Store, events: list[StoredEvent], trouble: Exception | None, is_last: bool) -> None:
        was_lost = self._has_written and not store.exists
        try:
            store.write(events, 0.05 if self._failing == "results" and not is_last else _PATIENCE_SECONDS)
        except sqlite3.Error as error:
            if not (is_last and is_busy(error)):
                raise
            store.write_anew(events)
        self._has_written = True
        if was_lost:
            text = f"{self.folder} was removed or moved during the run, and has been written again."
            self._news.append(
                Notice(Finding("store-rewritten", f"{text} To start afresh, remove it and make a new evaluator."))
            )
        if trouble is None:
            self._failing = self.problem = None
        else:
            cure = "It is kept in memory, and is stored as soon as that works again. Results are stored as before."
            self._fail("snapshots", f"Could not write a snapshot to {self.folder} ({trouble}). {cure}")

    def _save_snapshots(self) -> tuple[Snapshots, Exception | None]:
        known = self.history.missing
        files, trouble = self.snapshots.save()
        if (missing := self.history.missing) - known:
            text = f"The files of {len(missing)} kept snapshot(s) are missing from {self.folder}. "
            notice = Notice(Finding("missing-snapshots", f"{text}Put them back to replay or confirm those."))
            self._news.append(notice)
            self._reported.append(notice)  # at an opening, nobody has subscribed yet
        return files, trouble

    def _record(self, *new: StoredEvent, is_last: bool = False) -> None:
        """Snapshots go first, so that a result is never stored ahead of its weights."""
        events, store, is_stored = list(new), self.store, False
        if (counts := dict(self.history.missed)) != self._stored_counts:
            events.append(Missed(counts))
            self._stored_counts = counts
        if store is not None and store.is_locked:
            with self._trying():
                files, trouble = self._save_snapshots()
                events += [files] * bool(files.saved)
                self._write(store, self.history.events + events, trouble, is_last)
                is_stored = True
        for event in events:
            self.history.add(event)
        self.snapshots.release_saved()
        if is_stored and not isinstance(self.history.events[-1], Opening):
            self.snapshots.sweep()

    def _announce(self, *events: StoredEvent) -> None:
        for event in events:
            self.publish(event)
        with suppress(IndexError):
            while True:
                self.publish(self._news.pop(0))

    def add(self, *events: StoredEvent) -> None:
        def add() -> None:
            with self._writing():
                self._record(*events)
            self._announce(*events)

        threads.run_whole(add, _RELEASE_SECONDS)

    def gather(self) -> None:
        self.outbox.flush()

    @property
    def stop(self) -> Stop | None:
        return self._stop

    def post_stop(self, event: Stop | StopRule) -> None:
        """For the training thread. It shows in ``stop`` at once, and in the history soon."""
        self._stop = event if isinstance(event, Stop) else None
        self.outbox.post(event)

    def add_evaluation(self, draft: Evaluation, keepable: Keepable | None = None) -> Evaluation:
        """Gives the evaluation its id and segment. The run holds its summary."""
        history = self.history
        with self._writing():
            evaluation = draft.numbered(history.next_id, history.segment_for(draft))
            if keepable is not None:
                self.snapshots.put(evaluation.id, keepable)
            self._record(summary := evaluation.summary())
            if (thinned := self.snapshots.thin()).discarded:
                self._record(thinned)
        self._announce(summary)
        return evaluation

    def pin(self, evaluation: Evaluation) -> None:
        def pin() -> None:
            with self._writing():
                if (event := Pin(evaluation.confirms or evaluation.id)).result_id not in self.history.kept_ids:
                    raise self.snapshots.not_kept(evaluation)
                self._record(event)
            self._announce(event)

        threads.run_whole(pin)

    def count_missed(self, how: str) -> None:
        """For the training thread, so it neither waits nor writes."""
        self.history.missed[how] += 1

    @property
    def is_behind(self) -> bool:
        """Whether the folder lacks something that another save could give it."""
        return self.store is not None and (self.problem is not None or self.history.missed != self._stored_counts)

    def save(self) -> None:
        with self._writing():
            self._record()
        self._announce()
        self.publish(self.status)  # so that a view sees a problem end

    def release(self, restores: bool = True) -> None:
        """Saves once more, and lets another process write. The next event takes the lock again.

        Without ``restores``, a folder that has gone stays gone, unless there is something new to put into it.
        """

        def release() -> None:
            with self._lock:
                if (store := self.store) is not None and (self.is_behind or (restores and store.is_locked)):
                    with self._writing():
                        self._record(is_last=True)
                if store is not None:
                    store.unlock()
                if self.is_behind:
                    text = f"{self.folder} still lacks some {self._failing}, which will be lost with this process. "
                    text += (
                        "Make it writable and call shutdown() again, or keep them with run.to_html and Snapshot.save."
                    )
                    self._news.append(Notice(Finding("store-failed", text)))
            self._announce()

        if restores or self.store is None or self.store.exists:
            self.gather()
        if self.store is not None and not threads.run_whole(release, _RELEASE_SECONDS):
            text = f"{self.folder} has not answered for {_RELEASE_SECONDS:.0f} s, and may lack the last results."
            self.report(Finding("store-failed", f"{text} Check its disk, and call shutdown() again."))

    def detach(self, reason: str) -> None:
        """Never writes to the folder again."""
        with self._lock:
            if self.store is not None:
                self.store.unlock()
                self.store = None
                self._fail("detached", f"New results are kept in memory only: {reason}.")

    def attach(self, store: Store) -> None:
        """Undoes ``detach``."""
        with self._lock:
            self._news = [each for each in self._news if each is not self.problem]
            self.store, self._failing, self.problem = store, None, None

    def leave_to_parent(self) -> None:
        """In a forked child, where a thread that is gone may hold any lock. filelock has closed the folder's."""
        self._lock, self._news, self.snapshots.spares = threading.RLock(), [], None
        self.outbox = Outbox(self)
        if self.store is not None:
            self.store = None
            self._fail("detached", f"New results are kept in memory only: {self.folder} belongs to the parent process.")
