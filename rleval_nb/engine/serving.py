"""Takes one request from its job to its value or its failure."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rleval_nb import threads
from rleval_nb.engine import watchdog
from rleval_nb.engine.backlog import Ticket
from rleval_nb.engine.python_warnings import warnings_as_notes
from rleval_nb.engine.requests import Lost, Replay, Request, Trouble
from rleval_nb.engine.scoring import Scorer
from rleval_nb.errors import Cancelled, EvaluationError, message_of
from rleval_nb.records import Evaluation, Failure, Finding, Notice
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.run.writer import Writer
from rleval_nb.workers.backends import Worker


class _Over(BaseException):
    """This thread has nothing more to do with the request."""


@dataclass(frozen=True)
class Server:
    worker: Worker
    journal: Writer
    scorer: Scorer
    lock: threads.Condition  # the engine's
    unread: deque[Evaluation]
    on_progress: Callable[[], None]

    def _run(self, ticket: Ticket, job: Job, is_over: Callable[[], bool]) -> Outcome:
        places: dict[int, int] = {}  # a job that is played again repeats its episodes
        episodes, deadline = ticket.episodes, math.inf

        def on_episode(index: int, total: float, length: int) -> None:
            place = places.setdefault(index, len(places))
            episodes[place : place + 1] = [(total, length)]
            self.on_progress()

        def is_late() -> bool:
            return ticket.request is None or time.monotonic() > deadline

        start = time.perf_counter()
        with warnings_as_notes() as notes:
            if (timeout := job.settings.timeout) is None:
                outcome = self.worker.run(job, on_episode, lambda: ticket.request is None)
            else:
                self.worker.await_ready(job, is_over)
                ticket.deadline = deadline = time.monotonic() + timeout
                try:
                    outcome = self.worker.run(job, on_episode, is_late)
                    if is_late():
                        raise Cancelled
                except Cancelled:
                    raise EvaluationError(watchdog.timed_out(timeout, len(episodes))) from None
        outcome.findings += notes
        outcome.seconds, outcome.provenance["request"] = time.perf_counter() - start, ticket.origin
        return outcome

    def _play(self, ticket: Ticket, job: Job) -> None:
        """Adds to ``ticket.played``. Raises _Over if it was cancelled, or if the watchdog has handed it on."""
        index = len(ticket.played)

        def is_over() -> bool:
            return ticket.request is None or len(ticket.played) != index

        def note(played: Outcome | Trouble) -> None:
            with self.lock:
                if is_over():
                    raise _Over
                ticket.deadline = None
                ticket.played.append(played)

        if index:
            ticket.episodes = []
            self.on_progress()
        try:
            outcome = self._run(ticket, job, is_over)
        except BaseException as error:
            note(Trouble.of(error))
            if not index:
                raise
        else:
            note(outcome)

    def _conclude(self, ticket: Ticket, request: Request[object]) -> tuple[object, Lost]:
        with warnings_as_notes():
            jobs = request.jobs(self.journal)
        played = ticket.played
        while len(played) < len(jobs) and not (played and isinstance(played[0], Trouble)):
            self._play(ticket, jobs[len(played)])
        lost: Lost = {}
        return request.conclude(list(zip(jobs, played, strict=False)), self.scorer, self.journal, lost), lost

    def _commit(self, ticket: Ticket) -> bool:
        """Whether the request was not cancelled. From now on it cannot be."""
        with self.lock:
            future = ticket.future
            return future.running() or (not future.done() and future.set_running_or_notify_cancel())

    def serve(self, ticket: Ticket) -> None:
        if (request := ticket.request) is None:  # cancelled just now
            return
        try:
            conclusion, lost = self._conclude(ticket, request)
            if self._commit(ticket):
                for task, trouble in lost.items():
                    self._fail_task(request, task, trouble)
                self._resolve(ticket, Future.set_result, request.publish(conclusion, self.journal))
        except _Over:
            pass
        except BaseException as error:
            if self._commit(ticket):
                self._resolve(ticket, Future.set_exception, self._fail(ticket, request, error))

    def _resolve(self, ticket: Ticket, set_on: Callable[[Future[Any], Any], None], value: object) -> None:
        with self.lock:  # so that whoever sees it done also sees that it is no longer pending
            if not ticket.future.done():
                if ticket.origin == "trigger" and isinstance(value, Evaluation):
                    self.unread.append(value.summary())
                set_on(ticket.future, value)

    def _record(self, request: Request[object], task: str | None, trouble: Trouble) -> None:
        message = request.naming(task) + trouble.message
        aside = request.is_aside(self.journal)
        self.journal.add(Failure(request.step, message, trouble.traceback, time.time(), task, aside))

    def _fail_task(self, request: Request[object], task: str | None, trouble: Trouble) -> None:
        with self.journal.reporting("Recording a failure"):
            self._record(request, task, trouble)
            text = f"The task '{task}' failed at step {request.step:,}, and the others stand: {trouble.message}"
            self.journal.publish(Notice(Finding("task-failed", f"{text} (see run.failures)")))

    def _fail(self, ticket: Ticket, request: Request[object], error: BaseException) -> EvaluationError:
        """Records a failure, and gives the error for its future. A replay has no number to lose."""
        is_replay = isinstance(request, Replay)
        task = None if isinstance(request.snapshot, Exception) else request.tasks[0].task
        where = "" if request.checkpoint else f" at step {request.step:,}"
        text = f"The {request.noun}{where} failed: {request.naming(task)}{message_of(error)}"
        with self.journal.reporting("Recording a failure"):  # whatever happens, the future gets its error
            request.failed(error)
            if not is_replay:
                self._record(request, task, Trouble.of(error))
            if not is_replay and (ticket.origin != "call" or request.checkpoint):
                self.journal.publish(Notice(Finding("evaluation-failed", f"{text} (see run.failures)")))
        if isinstance(error, EvaluationError) and not request.naming(task):
            return error
        explained = EvaluationError(text)
        explained.__cause__ = error
        return explained
