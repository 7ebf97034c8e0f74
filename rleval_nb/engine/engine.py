"""The only owner of a request's state: the backlog, the lock around it, and the thread that serves it."""

import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rleval_nb import threads
from rleval_nb.engine import watchdog
from rleval_nb.engine.backlog import MAX_WAITING, Admission, Backlog, Origin, Ticket
from rleval_nb.engine.python_warnings import warnings_as_notes
from rleval_nb.engine.requests import Replay, Request, Score, T, Trouble
from rleval_nb.engine.scoring import Scorer
from rleval_nb.engine.serving import Server
from rleval_nb.errors import EvaluationError, count_of
from rleval_nb.records import Evaluation, Finding, Status
from rleval_nb.run.writer import Writer
from rleval_nb.workers.backends import Worker
from rleval_nb.workers.progress import place_of

_RETRY_SECONDS = (0.25, 30.0)  # the first and the longest pause, between tries to write to a folder that fails
_SLICE_SECONDS = 0.05
_QUEUE_FULL = Finding(
    "queue-full",
    f"The queue is full, so this request was refused: {MAX_WAITING} are waiting, each with a copy of the weights. "
    "Evaluate less often, or use busy_policy='latest'.",
)

_NO_THREAD = Finding(
    "background-error", "No thread could be started, so nothing was evaluated. Raise the limit on threads."
)

engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _after_fork() -> None:
    for engine in engines:
        engine.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Refused(EvaluationError):
    def __init__(self, admission: Admission) -> None:
        super().__init__(str(_QUEUE_FULL) if admission == "full" else "An evaluation is pending.")
        self.admission = admission


class WasCancelled(EvaluationError):
    def __init__(self, message: str = "The evaluation was cancelled.") -> None:
        super().__init__(message)


@dataclass
class _Shift:
    """One thread's turn at serving."""

    thread: threading.Thread
    worker: Worker
    ticket: Ticket | None = None


class Engine:
    """Serves requests one at a time. Its thread starts on demand, and ends after ``idle_seconds``.

    It holds no reference to the evaluator, so that a busy thread does not keep that alive.
    """

    def __init__(
        self, journal: Writer, scorer: Scorer, *, worker: Callable[[], Worker], busy_policy: str, idle_seconds: float
    ) -> None:
        self.journal, self._scorer, self._make_worker = journal, scorer, worker
        self._busy_policy, self._idle_seconds = busy_policy, idle_seconds
        self.start_afresh()
        self.submitted = 0
        self.unread: deque[Evaluation] = deque()  # the results of trigger_eval
        final = journal.history.curve.final
        self.count = final.step + 1 if final and final.counted else 0  # the step of the next counted request
        for earlier in list(engines):  # a re-run cell leaves its old evaluator alive in ``Out``
            earlier.rest()
        engines.add(self)

    def start_afresh(self) -> None:
        """Also for a forked child, which has neither the parent's threads nor its requests."""
        self._backlog = Backlog(self._busy_policy)
        self._changed = threads.Condition()
        self._waiters: set[queue.SimpleQueue[None]] = set()
        self._thread: threading.Thread | None = None  # the one that may take requests
        self._threads: list[threading.Thread] = []
        self._serving: set[threading.Thread] = set()
        self._resting = False
        self._cancelled: str | None = None

    def _settle(self, has_changed: bool = False) -> None:
        """Does all that follows from the backlog. Each call begins with it, to mend what an interrupt cut short."""
        with self._changed:
            has_changed |= self._backlog.prune()
            if self._backlog.tickets and not (self._thread and self._thread.is_alive()):
                self.start()
            if has_changed or self._backlog.tickets:
                self._changed.notify_all()
            if has_changed:
                for waiter in self._waiters.copy():
                    waiter.put(None)
                self.publish_status()

    @property
    def pending(self) -> bool:
        with self._changed:
            self._settle()
            return bool(self._backlog.tickets)

    @property
    def has_asked(self) -> bool:
        """Whether anything is pending that the user has asked for."""
        return self.pending and bool(self._backlog.asked)

    def has_served(self, count: int) -> bool:
        """Whether the first ``count`` requests are over."""
        with self._changed:
            return all(ticket.serial >= count for ticket in self._backlog.tickets)

    @property
    def is_hanging(self) -> bool:
        return (ticket := self._backlog.running) is not None and ticket.hang is not None

    @property
    def running(self) -> Ticket | None:
        return self._backlog.running

    @property
    def on_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _miss(self, how: str) -> None:
        self.journal.count_missed(how)
        self.publish_status()

    def admit(self, origin: Origin) -> None:
        """Applies the busy policy, or raises Refused. Ask before copying weights, so that a replaced copy goes."""
        with self._changed:
            self._settle()
            if (admission := self._backlog.admission(origin)) == "accept":
                for ticket in self._backlog.replaced_by(origin):
                    ticket.future.cancel()
                    self._miss("replaced")
                return
            if admission == "full":
                self.journal.report(_QUEUE_FULL)
            if admission != "busy" or origin != "trigger":  # that one's caller gets an error
                self._miss("skipped")
        raise Refused(admission)

    def submit(self, request: Request[T], origin: Origin) -> Future[T]:
        """The future gets the request's value or an EvaluationError, or is cancelled. Raises Refused."""
        with self._changed:
            self.admit(origin)
            ticket = Ticket(origin, request, serial=self.submitted)
            if isinstance(request, Score) and request.counted:
                ticket.request, self.count = replace(request, step=self.count), self.count + 1
            (future := ticket.future).add_done_callback(partial(_settle_if_alive, weakref.ref(self)))
            self._resting, self.submitted = False, self.submitted + 1
            self._cancelled = None if origin in ("click", "call") else self._cancelled
            self._backlog.add(ticket)
            self._settle(has_changed=True)
            return future

    def call(self, request: Request[T], meanwhile: Callable[[], object]) -> T:
        """Submits a request and waits for its value. An interrupt cancels it."""
        if self.on_own_thread:
            raise RuntimeError("A callback cannot wait for an evaluation: they share a thread. Use trigger_eval.")
        future = self.submit(request, "call")
        try:
            self.wait_until(future.done, None, meanwhile)
            if future.cancelled():
                raise WasCancelled
            return future.result()
        finally:
            if not future.done() and future.cancel():
                self._note_cancelled([request.name])
            del future  # or its error would be in a cycle with this frame, and keep the weights

    def wait_until(self, ready: Callable[[], bool], timeout: float | None, meanwhile: Callable[[], object]) -> None:
        """Blocks until ``ready()``, and calls ``meanwhile`` about twenty times a second."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self._waiters.add(waiter := queue.SimpleQueue[None]())
        try:
            while not self.on_own_thread:  # a callback that waits would wait for itself
                with self._changed:
                    self._settle()
                    if (remaining := deadline - time.monotonic()) <= 0 or ready():
                        return
                with suppress(queue.Empty):
                    waiter.get(timeout=min(remaining, _SLICE_SECONDS))
                meanwhile()
        finally:
            self._waiters.discard(waiter)

    def start(self) -> None:
        with self._changed:
            thread = threading.Thread(target=self._work, name="rleval-worker", daemon=True)
            self._thread, self._threads = thread, [*(each for each in self._threads if each.is_alive()), thread]
            if not threads.start(thread):
                tickets, self._backlog.tickets, self._thread = self._backlog.tickets, [], None
                for ticket in tickets:
                    ticket.future.set_exception(EvaluationError(str(_NO_THREAD)))
                self.journal.report(_NO_THREAD)

    def cancel(self) -> tuple[int, ...]:
        """Gives the steps of the evaluations that will have no result."""
        with self._changed:
            self._settle()
            steps, names = [], []
            for ticket in reversed(self._backlog.tickets):
                request, future = ticket.request, ticket.future
                if future.cancel():
                    names += [request.name] if request is not None else []
                    is_missed = not isinstance(request, Replay) and ticket.origin != "target"
                    steps += [request.step] if request is not None and is_missed else []
                elif ticket.hang is not None and not future.done():  # in a callback, or on the disk
                    future.set_exception(WasCancelled())
            if names:
                self._note_cancelled(names[::-1])
            return tuple(reversed(steps))

    def _note_cancelled(self, names: list[str]) -> None:
        first, *waiting = names
        self._cancelled = first + f" and {count_of(len(waiting), 'waiting request')}" * bool(waiting)
        self.publish_status()

    def cancel_with(self, clicks: int) -> None:
        """As ``cancel``. So many clicks were given up before they became requests."""
        with self._changed:
            if clicks and not self.pending:
                self._note_cancelled(["the evaluation that was waiting for the cell"] * clicks)
            self.cancel()

    def rest(self) -> None:
        """Lets the thread end as soon as it has nothing to do."""
        with self._changed:
            self._resting = True
            self._changed.notify_all()

    def stop(self) -> tuple[int, ...]:
        """As ``cancel``, and lets the thread end."""
        with self._changed:
            steps = self.cancel()
            self.rest()
            if not self._backlog.tickets:
                self._thread = None
            return steps

    def join(self, timeout: float | None) -> bool:
        """False if a thread is stuck: it is left behind, and can publish nothing."""
        others = [each for each in self._threads if each.is_alive() and each is not threading.current_thread()]
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in others:
            thread.join(watchdog.CANCEL_SECONDS if timeout is None else min(timeout, watchdog.CANCEL_SECONDS))
            if thread not in self._serving:  # closing the envs may take longer than coming out of a step
                thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in others)

    def publish_status(self) -> None:
        with self._changed:
            status, ticket = Status(), self._backlog.running
            if ticket is not None and (request := ticket.request) is not None:
                task = request.tasks[index := min(len(ticket.played), len(request.tasks) - 1)]
                status = Status(
                    request.activity,
                    request.step,
                    total=1 if isinstance(request, Replay) else task.num_trajectories,
                    episodes=ticket.episodes,
                    waiting=len(self._backlog.tickets) - 1,
                    hang=ticket.hang,
                    task=task.task,
                    task_of=(index, len(request.tasks)),
                    checkpoint_of=request.checkpoint and request.checkpoint.place,
                )
            self.journal.publish(replace(status, cancelled=self._cancelled))

    def _look(self, shift: _Shift, still_seconds: float) -> bool:
        """The watchdog's turn. False once the shift's thread may take no more requests."""
        with self._changed:
            self._settle()
            if self._thread is not shift.thread:
                return False
            if (ticket := self._backlog.running) is None or (request := ticket.request) is None:
                return True
            remote = shift.worker.progress().place  # a remote worker is killed when it is cancelled
            if shift.ticket not in (None, ticket) and remote is None and still_seconds >= watchdog.CANCEL_SECONDS:
                self._thread = None
                self.journal.report(watchdog.LEFT_BEHIND, place_of(shift.thread.ident or 0).stack)
                self._settle(has_changed=True)
            elif remote is None and ticket.deadline and time.monotonic() > ticket.deadline + watchdog.OVERTIME_SECONDS:
                task, place = request.tasks[len(ticket.played)], place_of(shift.thread.ident or 0)
                ticket.played.append(
                    Trouble(watchdog.timed_out(task.timeout, len(ticket.episodes), place), place.stack)
                )
                ticket.deadline = ticket.hang = self._thread = None  # another thread goes on with the next task
                self._settle(has_changed=True)
            elif still_seconds < watchdog.HANG_SECONDS:
                had_hung, ticket.hang = ticket.hang is not None, None
                self._settle(had_hung)
            elif ticket.hang is None and shift.ticket in (None, ticket):
                ticket.hang = watchdog.hang_notice(
                    request.noun, request.step, remote or place_of(shift.thread.ident or 0)
                )
                self.journal.publish(ticket.hang)
                self._settle(has_changed=True)
            return True

    def _next(self) -> Ticket | None:
        """While it waits for one, it tries to store what the folder lacks."""
        me, journal = threading.current_thread(), self.journal
        deadline, pause = time.monotonic() + self._idle_seconds, _RETRY_SECONDS[0]

        def available() -> Ticket | None:
            ticket = self._backlog.running
            return None if self._thread is not me or ticket is None or ticket.future.running() else ticket

        def is_decided() -> bool:
            return bool(available()) or self._thread is not me or (self._resting and not self._backlog.tickets)

        while True:
            with self._changed:
                remaining = deadline - time.monotonic()
                retries = journal.is_behind and pause < remaining
                if self._changed.wait_for(is_decided, pause if retries else remaining) or not retries:
                    if self._thread is me and available() is None:
                        self._thread = None
                    return available()
            with journal.reporting("Storing the run"):
                journal.save()
            pause = min(2 * pause, _RETRY_SECONDS[1])

    def _work(self) -> None:
        shift = _Shift(threading.current_thread(), worker := self._make_worker())
        server = Server(worker, self.journal, self._scorer, self._changed, self.unread, self.publish_status)
        with suppress(Exception), warnings_as_notes():  # the first job tries again, and fails with the cause
            worker.start()

        def progress() -> object:
            return (
                (ticket := shift.ticket or self._backlog.running),
                ticket and len(ticket.episodes),
                worker.progress().beats,
            )

        try:
            with watchdog.watching(progress, partial(self._look, shift)):
                for shift.ticket in iter(self._next, None):
                    self._serving.add(shift.thread)
                    server.serve(shift.ticket)
                    self._serving.discard(shift.thread)
                    shift.ticket = None
                    self._settle()
        finally:
            with self.journal.reporting("Closing the evaluation's envs"), warnings_as_notes():
                worker.close()
            is_another_stuck = bool(self._serving - {shift.thread, self._thread})
            if not is_another_stuck and self.journal.withdraw(watchdog.LEFT_BEHIND):
                self.publish_status()


def _settle_if_alive(reference: "weakref.ref[Engine]", future: Future[Any]) -> None:
    """Follows each future, so that cancelling one takes its request out of the backlog."""
    if (engine := reference()) is not None:
        if not future.cancelled():
            engine._cancelled = None
        engine._settle()
