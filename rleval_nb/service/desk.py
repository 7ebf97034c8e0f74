"""What happens on the caller's thread: taking snapshots, numbering steps and handing in requests."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from rleval_nb.errors import EvaluationError, message_of, require_extra
from rleval_nb.records import Evaluation
from rleval_nb.scheduling.backlog import MAX_WAITING, Admission, Origin, Request
from rleval_nb.scheduling.scheduler import Scheduler
from rleval_nb.service import tasks
from rleval_nb.service.pipeline import Pipeline
from rleval_nb.service.tasks import Plan, Task
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.snapshot import Snapshot

_PROGRESS_DELAY_SECONDS = 1.0


class Desk:
    def __init__(self, sources: Sources, plan: Plan, pipeline: Pipeline, scheduler: Scheduler) -> None:
        self.sources, self.plan, self.pipeline, self.scheduler = sources, plan, pipeline, scheduler
        self.journal = pipeline.journal
        self.step: int | None = None  # the last one given
        latest = self.journal.history.latest
        self.requests = latest.step + 1 if latest and latest.counted else 0
        self.for_clicks: Given | Task = Given()  # what the latest trigger_eval or tick evaluated

    def capture(self, given: Given, step: int | None) -> Task:
        """Never raises: a snapshot that cannot be taken makes a task that fails."""
        if step is None:
            own = given.policy.step if isinstance(given.policy, Snapshot) else None
            step = self.step if own is None else own
        snapshot: Snapshot | Exception
        try:
            snapshot = self.sources.capture(given, step)
        except Exception as error:
            snapshot = error
        return Task(snapshot, self.requests if step is None else step, step is None, self.plan)

    def submit(self, origin: Origin, task: Task) -> tuple[Admission, Request]:
        request = Request(origin, task)
        admission = self.scheduler.submit(request)
        if admission == "accept" and task.counted and task.activity == "evaluating" and task.is_recorded:
            self.requests = max(self.requests, task.step + 1)
        return admission, request

    def request(self, origin: Origin, given: Given, step: int | None) -> Admission:
        """For trigger_eval and tick. Copies nothing if the request is going to be refused."""
        if given.is_live:
            self.for_clicks = given
        if (admission := self.scheduler.admission(origin)) == "accept":
            task = self.capture(given, step)
            if not given.is_live:
                self.for_clicks = task
            admission, _ = self.submit(origin, task)
        if admission == "full":
            self.pipeline.alerts.append(
                f"The queue is full, so this request was refused: {MAX_WAITING} are waiting, each with a copy of "
                "the weights. Evaluate less often, or use busy_policy='latest'."
            )
        return admission

    def capture_for_click(self) -> Task:
        source = self.for_clicks
        if isinstance(source, Given):
            return self.capture(source, None)
        return replace(source, step=self.requests) if source.counted else source

    def confirmation(self, chosen: Evaluation | None, episodes: int) -> Task:
        plan = replace(self.plan, num_trajectories=episodes)
        return tasks.confirmation(self.journal.history, chosen, self.journal.snapshot, plan)

    def replay(self, evaluation: Evaluation, episode: int) -> Task:
        require_extra("av", "video", "A replay")
        return tasks.replay(evaluation, episode, self.journal.snapshot(evaluation))

    def call(self, task: Task, meanwhile: Callable[[], None]) -> Any:
        """Runs a task and waits for it. An interrupt cancels it."""
        if self.scheduler.on_own_thread:
            raise RuntimeError("A callback cannot wait for an evaluation: they share a thread. Use trigger_eval.")
        bar: Any = None

        def while_waiting() -> None:
            nonlocal bar
            meanwhile()
            if (progress := self.pipeline.activity.progress) and getattr(sys.stderr, "isatty", bool)():
                if bar is None:
                    bar = _Bar(
                        total=progress.total,
                        desc="Evaluating",
                        unit="episode",
                        leave=False,
                        delay=_PROGRESS_DELAY_SECONDS,
                        miniters=0,
                    )
                bar.update(len(progress.episodes) - bar.n)

        _, request = self.submit("call", task)
        try:
            self.scheduler.wait_until(lambda: request.ending is not None, None, while_waiting)
        except BaseException:
            self.scheduler.cancel(request)
            raise
        finally:
            if bar is not None:
                bar.close()
        if request.ending == "cancelled":
            raise EvaluationError("The evaluation was cancelled.")
        if isinstance(request.error, EvaluationError):
            raise request.error
        if request.error is not None:
            raise EvaluationError(
                f"The evaluation at step {task.step:,} failed: {message_of(request.error)}"
            ) from request.error
        return request.value

    def warn(self) -> None:
        """Tells the caller, once, what went wrong in the background."""
        alerts = self.pipeline.alerts
        while alerts and not self.scheduler.on_own_thread:
            try:
                text = alerts.popleft()
            except IndexError:
                return
            warnings.warn(text, RuntimeWarning, stacklevel=3)


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind
