"""A run as its followers see it: its history, its snapshots, and one subscription for all that happens."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress

from rleval_nb.errors import message_of, traceback_of
from rleval_nb.records import Evaluation, Event, Finding, Notice, Status, Stop, StoredEvent
from rleval_nb.run.history import History
from rleval_nb.run.snapshots import KeptSnapshots
from rleval_nb.run.spares import Spares
from rleval_nb.run.store import Store


class Journal:
    """A ``Writer`` or a ``Reader``. Views, loggers and callbacks all follow it in one way::

    journal.subscribe(lambda event: isinstance(event, Evaluation) and print(event.mean), "The printer")
    """

    is_reader = False

    def __init__(self, store: Store | None, spares: Spares | None = None, mute: Set[str] = frozenset()) -> None:
        self.history = History()
        self.snapshots = KeptSnapshots(self.history, store, spares)
        self.folder = store.folder if store else None
        self.mute = mute
        self.status = Status()
        self.problem: Notice | None = None  # with the folder, for as long as it lasts
        self.training_fault: str | None = None  # why the training curves could not be read
        self._reported: deque[Notice] = deque(maxlen=5)
        self._subscribers: dict[Callable[[Event], object], str] = {}

    def refresh(self) -> None:
        """Reads what another has stored since."""

    def gather(self) -> None:
        """Waits until the history has all that training has handed over."""

    @property
    def stop(self) -> Stop | None:
        return self.history.stop

    def add(self, *events: StoredEvent) -> None:
        raise NotImplementedError

    def pin(self, evaluation: Evaluation) -> None:
        raise NotImplementedError

    @property
    def notices(self) -> list[Notice]:
        """The trouble to keep in view: the latest reports, and any that still lasts."""
        found = (*self._reported.copy(), self.problem, self.status.hang)
        return [each for each in found if each and each.finding.code not in self.mute]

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

    def withdraw(self, finding: Finding) -> bool:
        """Takes a report out of view, once its cause has gone. False if there was none."""
        found = [each for each in self._reported.copy() if each.finding == finding]
        for each in found:
            with suppress(ValueError):  # newer ones have pushed it out
                self._reported.remove(each)
        return bool(found)

    @contextmanager
    def reporting(self, work: str) -> Iterator[None]:
        """Reports what the block raises, which would otherwise end a thread or land in somebody's cell."""
        try:
            yield
        except Exception as error:
            finding = Finding("background-error", f"{work} raised {message_of(error)}.")
            self.report(finding, traceback_of(error), once=True)
