"""What happens on the background thread, from a request to its published result."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict

from rleval_nb.errors import Cancelled, message_of, traceback_of
from rleval_nb.records import Evaluation, Failure, Finding, Recording
from rleval_nb.result import Result
from rleval_nb.rollout.job import Outcome
from rleval_nb.run.journal import Journal
from rleval_nb.scheduling.backlog import Request
from rleval_nb.scheduling.quiet import collected_warnings
from rleval_nb.service.scoring import Scorer, as_evaluated
from rleval_nb.service.tasks import Task
from rleval_nb.snapshot.capture import Sources
from rleval_nb.snapshot.snapshot import Snapshot
from rleval_nb.view.activity import Activity, Progress
from rleval_nb.workers.base import Worker

_MAX_ALERTS = 20


class Pipeline:
    """Holds no reference to the evaluator, so that a busy thread does not keep it alive."""

    def __init__(
        self,
        journal: Journal,
        sources: Sources,
        scorer: Scorer,
        make_worker: Callable[[], Worker],
        activity: Activity,
        logger: Any,
        on_result: Callable[[Any], None] | None,
    ) -> None:
        self.journal = journal
        self.activity = activity
        self.unread: deque[Evaluation] = deque()
        self.alerts: deque[str] = deque(maxlen=_MAX_ALERTS)  # to be raised as warnings on the caller's thread
        self.make_worker = make_worker
        self._sources, self._scorer, self._logger, self._on_result = sources, scorer, logger, on_result
        self._reported_problem: str | None = None

    def open_session(self) -> "_Session":
        return _Session(self)

    def check_store(self) -> None:
        problem = self.journal.problem
        if problem is not None and problem != self._reported_problem:
            self.alerts.append(problem)
        self._reported_problem = problem

    def _fail(self, request: Request, step: int, error: BaseException) -> None:
        request.error = error
        self.journal.add(Failure(step, message_of(error), traceback_of(error), time.time()))
        if request.origin != "call":
            self.alerts.append(f"The evaluation at step {step:,} failed: {message_of(error)}")

    def _log(self, result: Result) -> None:
        for name, value in result.items():
            self._logger.log_scalar(name, value, step=result.step)

    def _call_back(self, result: Result) -> None:
        assert self._on_result is not None
        self._on_result(TensorDict({name: torch.as_tensor(value) for name, value in result.items()}, []))

    def _announce(self, evaluation: Evaluation) -> None:
        # A confirmation would show up as a second point at an old step of a logger's curve.
        listeners = [("The logger", self._logger, self._log), ("on_result", self._on_result, self._call_back)]
        for name, given, tell in listeners if evaluation.confirms is None else ():
            if given is not None:
                try:
                    tell(Result(evaluation))
                except (Exception, SystemExit) as error:
                    text = f"{name} raised {message_of(error)}. The result at step {evaluation.step:,} is kept."
                    self.alerts.append(text)
                    self.activity.report(text, traceback_of(error))

    def _play(self, request: Request, task: Task, worker: Worker) -> Outcome:
        progress = Progress(task.activity, task.step, 1 if task.replays else task.plan.num_trajectories)

        def on_episode(_index: int, total: float, length: int) -> None:
            progress.episodes.append((total, length))
            self.activity.changed()

        with self.activity.running(progress):
            job = task.job(keeps_steps=self._scorer.metrics_fn is not None)
            return worker.run(job, on_episode, lambda: request.ending is not None)

    def _product(self, request: Request, task: Task, worker: Worker) -> tuple[Any, Outcome]:
        start = time.perf_counter()
        with collected_warnings() as caught:
            outcome = self._play(request, task, worker)
            if not task.is_recorded:
                return outcome, outcome
            if task.replays is not None:
                (evaluation, episode), video = task.replays, outcome.video
                assert video is not None
                recorded = float(evaluation.returns[episode])
                rates = video.frames_per_second, video.steps_per_frame
                return Recording(evaluation.id, episode, video.data, video.rewards, recorded, *rates), outcome
            notes = [Finding(f"Python warning: {text}", quiet=True) for text in caught]
            seconds = time.perf_counter() - start
            outcome.provenance["request"] = request.origin
            return self._scorer.score(task, outcome, notes, seconds, self.journal.history.latest), outcome

    def serve(self, request: Request, commit: Callable[[], bool], worker: Worker) -> None:
        task: Task | None = request.task
        if task is None:  # cancelled just now
            raise Cancelled
        if task.confirms is not None:
            task = replace(task, plan=task.plan.on_fresh_seeds(self.journal.history))
        try:
            product, outcome = self._product(request, task, worker)
        except Cancelled:
            raise
        except BaseException as error:
            if commit():
                self._fail(request, task.step, error)
                self.check_store()
            return
        if not commit():
            return
        if isinstance(product, Recording):
            self.journal.add(product)
        elif isinstance(product, Evaluation):
            assert isinstance(task.snapshot, Snapshot)
            kept = None
            if task.confirms is None:
                kept = as_evaluated(task.snapshot, outcome, task.step)
                self._sources.remember(task.snapshot)
            product = self.journal.add_evaluation(product, kept)
            self._announce(product)
            if request.origin == "trigger":
                self.unread.append(product)
        request.value = product
        self.check_store()


class _Session:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._worker = pipeline.make_worker()

    def warm_up(self) -> None:
        with suppress(Exception), collected_warnings():  # the first job tries again, and reports
            self._worker.start()

    def serve(self, request: Request, commit: Callable[[], bool]) -> None:
        self._pipeline.serve(request, commit, self._worker)

    def close(self) -> None:
        with suppress(Exception), collected_warnings():
            self._worker.close()
