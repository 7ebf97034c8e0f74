"""The only owner of a request's state: the backlog, the lock around it, and the thread that serves it."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rleval_nb.engine import subscribers
from rleval_nb.engine.backlog import MAX_WAITING, Admission, Backlog, Origin, Ticket
from rleval_nb.engine.python_warnings import warnings_as_notes
from rleval_nb.engine.requests import Replay, Request, Score, T
from rleval_nb.engine.scoring import Scorer
from rleval_nb.errors import Cancelled, EvaluationError, message_of, traceback_of
from rleval_nb.records import Evaluation, Failure, Finding, Notice, Status
from rleval_nb.run.journal import Journal
from rleval_nb.workers.backends import Worker

_SLICE_SECONDS = 0.05
_QUEUE_FULL = Finding(
    "queue-full",
    f"The queue is full, so this request was refused: {MAX_WAITING} are waiting, each with a copy of the weights. "
    "Evaluate less often, or use busy_policy='latest'.",
)

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter exits aborts the process.
    for engine in list(_engines):
        engine.shutdown(timeout=5)
    subscribers.warn_of_everything()


class Refused(EvaluationError):
    def __init__(self, admission: Admission) -> None:
        super().__init__(str(_QUEUE_FULL) if admission == "full" else "An evaluation is pending.")
        self.admission = admission


class Engine:
    """Serves requests one at a time. Its thread starts on demand, and ends after ``idle_seconds``.

    It holds no reference to the evaluator, so that a busy thread does not keep that alive.
    """

    def __init__(
        self, journal: Journal, scorer: Scorer, *, worker: Callable[[], Worker], busy_policy: str, idle_seconds: float
    ) -> None:
        self._journal, self._scorer, self._make_worker, self._idle_seconds = journal, scorer, worker, idle_seconds
        self._backlog = Backlog(busy_policy)
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None  # the one that may take requests
        self._threads: list[threading.Thread] = []
        self._resting = False
        self.unread: deque[Evaluation] = deque()  # the results of trigger_eval
        latest = journal.history.latest
        self.count = latest.step + 1 if latest and latest.counted else 0  # the step of the next counted request
        for earlier in list(_engines):  # a re-run cell leaves its old evaluator alive in ``Out``
            earlier.rest()
        _engines.add(self)

    @property
    def pending(self) -> bool:
        with self._changed:
            return self._backlog.pending

    @property
    def on_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def admit(self, origin: Origin) -> None:
        """Raises Refused if the busy policy turns a request away. Ask before copying weights for one."""
        with self._changed:
            if (admission := self._backlog.admission(origin)) == "full":
                self._journal.report(_QUEUE_FULL)
        if admission != "accept":
            raise Refused(admission)

    def submit(self, request: Request[T], origin: Origin) -> Future[T]:
        """The future gets the request's value or an EvaluationError, or is cancelled. Raises Refused."""
        with self._changed:
            self.admit(origin)
            ticket = Ticket(origin, request)
            if isinstance(request, Score) and request.counted:
                ticket.request, self.count = replace(request, step=self.count), self.count + 1
            self._backlog.add(ticket)
            ticket.future.add_done_callback(partial(self._end, weakref.ref(ticket)))
            self.start()
            self._notify()
            return ticket.future

    def call(self, request: Request[T], meanwhile: Callable[[], object]) -> T:
        """Submits a request and waits for its value. An interrupt cancels it."""
        if self.on_own_thread:
            raise RuntimeError("A callback cannot wait for an evaluation: they share a thread. Use trigger_eval.")
        future = self.submit(request, "call")
        try:
            self.wait_until(future.done, None, meanwhile)
        finally:
            future.cancel()
        if future.cancelled():
            raise EvaluationError("The evaluation was cancelled.")
        return future.result()

    def wait_until(self, ready: Callable[[], bool], timeout: float | None, meanwhile: Callable[[], object]) -> None:
        """Blocks until ``ready()``, and calls ``meanwhile`` about twenty times a second."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while not self.on_own_thread:  # a callback that waits would wait for itself
            with self._changed:
                remaining = deadline - time.monotonic()
                if remaining <= 0 or self._changed.wait_for(ready, min(remaining, _SLICE_SECONDS)):
                    return
            meanwhile()

    def start(self) -> None:
        with self._changed:
            self._resting = False
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="rleval-worker", daemon=True)
                thread.start()
                self._thread, self._threads = thread, [*(each for each in self._threads if each.is_alive()), thread]

    def cancel(self) -> None:
        with self._changed:
            self._backlog.cancel()
            self._notify()

    def rest(self) -> None:
        """Lets the thread end as soon as it has nothing to do."""
        with self._changed:
            self._resting = True
            self._changed.notify_all()

    def shutdown(self, timeout: float | None) -> bool:
        """Cancels everything. False if a thread is stuck: it is left behind, and can publish nothing."""
        with self._changed:
            self._thread = None
            self.cancel()
            others = [thread for thread in self._threads if thread is not threading.current_thread()]
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in others:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in others)

    def _notify(self) -> None:
        self._changed.notify_all()
        self._publish_status()

    def _publish_status(self) -> None:
        with self._changed:
            status, ticket = Status(), self._backlog.running
            if ticket is not None and (request := ticket.request) is not None:
                total = 1 if isinstance(request, Replay) else request.settings.num_trajectories
                status = Status(request.activity, request.step, total, ticket.episodes, len(self._backlog.waiting))
            self._journal.publish(status)

    def _end(self, reference: "weakref.ref[Ticket]", future: Future[object]) -> None:
        """Follows each future, so that cancelling one takes its request out of the backlog."""
        with self._changed:
            if (ticket := reference()) is not None and ticket.ending is None:
                self._backlog.finish(ticket, "cancelled" if future.cancelled() else "served")
                if self._backlog.pending and self._thread is None:
                    self.start()
                self._notify()

    def _next(self) -> Ticket | None:
        me = threading.current_thread()

        def available() -> Ticket | None:
            ticket = self._backlog.running
            return None if self._thread is not me or ticket is None or ticket.future.running() else ticket

        def may_end() -> bool:
            return self._thread is not me or (self._resting and not self._backlog.pending)

        with self._changed:
            self._changed.wait_for(lambda: available() or may_end(), self._idle_seconds)
            if self._thread is me and available() is None:
                self._thread = None
            return available()

    def _work(self) -> None:
        worker = self._make_worker()
        with suppress(Exception), warnings_as_notes():  # the first job tries again, and fails with the cause
            worker.start()
        try:
            while (ticket := self._next()) is not None:
                self._serve(ticket, worker)
                del ticket
        finally:
            with self._journal.reporting("Closing the evaluation's envs"), warnings_as_notes():
                worker.close()

    def _conclude(self, ticket: Ticket, request: Request[object], worker: Worker) -> object:
        def on_episode(_index: int, total: float, length: int) -> None:
            ticket.episodes.append((total, length))
            self._publish_status()

        start = time.perf_counter()
        with warnings_as_notes() as notes:
            job = request.job(self._journal.history)
            outcome = worker.run(job, on_episode, lambda: ticket.ending is not None)
        outcome.findings += notes
        outcome.seconds, outcome.provenance["request"] = time.perf_counter() - start, ticket.origin
        return request.conclude(job, outcome, self._scorer, self._journal)

    def _commit(self, ticket: Ticket) -> bool:
        """Whether the request was not cancelled. From now on it cannot be."""
        future = ticket.future
        with self._changed:
            if future.running() or (not future.cancelled() and future.set_running_or_notify_cancel()):
                return True
            self._end(weakref.ref(ticket), future)  # an interrupt may have cut its cancellation short
            return False

    def _serve(self, ticket: Ticket, worker: Worker) -> None:
        if (request := ticket.request) is None:  # cancelled just now
            return
        try:
            conclusion = self._conclude(ticket, request, worker)
            if not self._commit(ticket):
                return
            value = request.publish(conclusion, self._journal)
            if ticket.origin == "trigger" and isinstance(value, Evaluation):
                self.unread.append(value)
            settle = partial(ticket.future.set_result, value)
        except BaseException as error:
            if (isinstance(error, Cancelled) and ticket.ending) or not self._commit(ticket):
                return
            settle = partial(ticket.future.set_exception, self._fail(ticket, request, error))
        with self._changed:  # so that whoever sees it done also sees that it is no longer pending
            settle()

    def _fail(self, ticket: Ticket, request: Request[object], error: BaseException) -> EvaluationError:
        """Records a failure, and gives the error for its future. A replay has no number to lose."""
        is_replay = isinstance(request, Replay)
        text = f"The {'replay' if is_replay else 'evaluation'} at step {request.step:,} failed: {message_of(error)}"
        with self._journal.reporting("Recording a failure"):  # whatever happens, the future gets its error
            if not is_replay:
                self._journal.add(Failure(request.step, message_of(error), traceback_of(error), time.time()))
            if not is_replay and ticket.origin != "call":
                self._journal.publish(Notice(Finding("evaluation-failed", f"{text} (see run.failures)")))
        if isinstance(error, EvaluationError):
            return error
        explained = EvaluationError(text)
        explained.__cause__ = error
        return explained
