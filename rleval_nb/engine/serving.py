"""Takes one request from its job to its value or its failure."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rleval_nb import threads
from rleval_nb.engine.backlog import Ticket
from rleval_nb.engine.python_warnings import warnings_as_notes
from rleval_nb.engine.requests import Replay, Request
from rleval_nb.engine.scoring import Scorer
from rleval_nb.errors import Cancelled, EvaluationError, message_of, traceback_of
from rleval_nb.records import Evaluation, Failure, Finding, Notice
from rleval_nb.run.writer import Writer
from rleval_nb.workers.backends import Worker


@dataclass(frozen=True)
class Server:
    worker: Worker
    journal: Writer
    scorer: Scorer
    lock: threads.Condition  # the engine's
    unread: deque[Evaluation]
    on_progress: Callable[[], None]

    def _conclude(self, ticket: Ticket, request: Request[object]) -> object:
        places: dict[int, int] = {}  # a job that is played again repeats its episodes

        def on_episode(index: int, total: float, length: int) -> None:
            place = places.setdefault(index, len(places))
            ticket.episodes[place : place + 1] = [(total, length)]
            self.on_progress()

        start = time.perf_counter()
        with warnings_as_notes() as notes:
            job = request.job(self.journal.history)
            outcome = self.worker.run(job, on_episode, lambda: ticket.request is None)
        outcome.findings += notes
        outcome.seconds, outcome.provenance["request"] = time.perf_counter() - start, ticket.origin
        return request.conclude(job, outcome, self.scorer, self.journal)

    def _commit(self, ticket: Ticket) -> bool:
        """Whether the request was not cancelled. From now on it cannot be."""
        with self.lock:
            future = ticket.future
            return future.running() or (not future.done() and future.set_running_or_notify_cancel())

    def serve(self, ticket: Ticket) -> None:
        if (request := ticket.request) is None:  # cancelled just now
            return
        try:
            conclusion = self._conclude(ticket, request)
            if self._commit(ticket):
                self._resolve(ticket, Future.set_result, request.publish(conclusion, self.journal))
        except BaseException as error:
            if not (isinstance(error, Cancelled) and ticket.request is None) and self._commit(ticket):
                self._resolve(ticket, Future.set_exception, self._fail(ticket, request, error))

    def _resolve(self, ticket: Ticket, set_on: Callable[[Future[Any], Any], None], value: object) -> None:
        with self.lock:  # so that whoever sees it done also sees that it is no longer pending
            if not ticket.future.done():
                if ticket.origin == "trigger" and isinstance(value, Evaluation):
                    self.unread.append(value.summary())
                set_on(ticket.future, value)

    def _fail(self, ticket: Ticket, request: Request[object], error: BaseException) -> EvaluationError:
        """Records a failure, and gives the error for its future. A replay has no number to lose."""
        is_replay = isinstance(request, Replay)
        text = f"The {request.noun} at step {request.step:,} failed: {message_of(error)}"
        with self.journal.reporting("Recording a failure"):  # whatever happens, the future gets its error
            request.failed(error)
            if not is_replay:
                self.journal.add(Failure(request.step, message_of(error), traceback_of(error), time.time()))
            if not is_replay and ticket.origin != "call":
                self.journal.publish(Notice(Finding("evaluation-failed", f"{text} (see run.failures)")))
        if isinstance(error, EvaluationError):
            return error
        explained = EvaluationError(text)
        explained.__cause__ = error
        return explained
