"""The background thread that serves requests, and the lock that guards the backlog."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from rleval_nb.errors import Cancelled
from rleval_nb.scheduling.backlog import Admission, Backlog, Ending, Origin, Request

_SLICE_SECONDS = 0.05


class Session(Protocol):
    """What one background thread works with, from its start to its end."""

    def warm_up(self) -> None: ...

    def serve(self, request: Request, commit: Callable[[], bool]) -> None:
        """Sets the request's value or error. Publishes nothing unless ``commit()`` is true."""

    def close(self) -> None: ...


_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


def rest_all() -> None:
    """Winds down every idle thread now. A re-run cell leaves its old evaluator alive in ``Out``."""
    for scheduler in list(_schedulers):
        scheduler.rest()


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter exits aborts the process.
    for scheduler in list(_schedulers):
        scheduler.shutdown(timeout=5)


class Scheduler:
    """Runs requests one at a time. The thread starts on demand, and ends after ``idle_seconds``."""

    def __init__(
        self, policy: str, open_session: Callable[[], Session], idle_seconds: float, on_change: Callable[[], None]
    ) -> None:
        self._backlog = Backlog(policy)
        self._open_session = open_session
        self._idle_seconds = idle_seconds
        self._on_change = on_change
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None  # the one that may take requests
        self._threads: list[threading.Thread] = []
        self._resting = False
        _schedulers.add(self)

    @property
    def pending(self) -> bool:
        with self._changed:
            return self._backlog.pending

    @property
    def waiting(self) -> int:
        return len(self._backlog.waiting)

    @property
    def on_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def admission(self, origin: Origin) -> Admission:
        with self._changed:
            return self._backlog.admission(origin)

    def _notify(self) -> None:
        self._changed.notify_all()
        self._on_change()

    def start(self) -> None:
        with self._changed:
            self._resting = False
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="rleval-worker", daemon=True)
                self._threads = [*(each for each in self._threads if each.is_alive()), thread]
                self._thread = thread
                thread.start()

    def submit(self, request: Request) -> Admission:
        with self._changed:
            if (admission := self._backlog.add(request)) == "accept":
                self.start()
                self._notify()
            return admission

    def cancel(self, only: Request | None = None) -> None:
        with self._changed:
            self._backlog.cancel(only)
            self._notify()

    def wait_until(self, ready: Callable[[], bool], timeout: float | None, meanwhile: Callable[[], None]) -> None:
        """Blocks until ``ready()``, and calls ``meanwhile`` about twenty times a second."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while not self.on_own_thread:  # a callback that waits would wait for itself
            with self._changed:
                remaining = deadline - time.monotonic()
                if remaining <= 0 or self._changed.wait_for(ready, min(remaining, _SLICE_SECONDS)):
                    return
            meanwhile()

    def rest(self) -> None:
        """Lets the thread end as soon as it has nothing to do."""
        with self._changed:
            self._resting = True
            self._changed.notify_all()

    def shutdown(self, timeout: float | None) -> bool:
        """Cancels everything. False if a thread is stuck: it is left behind, and can publish nothing."""
        with self._changed:
            self._backlog.cancel()
            self._thread = None
            self._notify()
            others = [thread for thread in self._threads if thread is not threading.current_thread()]
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in others:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in others)

    def _next(self) -> Request | None:
        me = threading.current_thread()

        def available() -> Request | None:
            running = self._backlog.running
            return None if running is None or running.committed else running

        with self._changed:
            self._changed.wait_for(
                lambda: self._thread is not me or available() or (self._resting and not self._backlog.pending),
                self._idle_seconds,
            )
            if self._thread is not me:
                return None
            if available() is None:
                self._thread = None
            return available()

    def _serve(self, session: Session, request: Request) -> None:
        def commit() -> bool:
            with self._changed:
                request.committed = request.ending is None
                return request.committed

        ending: Ending = "cancelled"
        try:
            session.serve(request, commit)
            ending = "failed" if request.error else "done"
        except Cancelled:
            pass
        except BaseException as error:  # a fault of our own must not leave callers waiting
            request.error, ending = error, "failed"
        with self._changed:
            self._backlog.finish(request, ending)
            if self._backlog.pending and self._thread is None:
                self.start()
            self._notify()

    def _work(self) -> None:
        session = self._open_session()
        try:
            session.warm_up()
            while (request := self._next()) is not None:
                self._serve(session, request)
                del request
        finally:
            session.close()
