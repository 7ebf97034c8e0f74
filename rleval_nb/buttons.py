"""What the dashboard's buttons do, above all getting a click a whole snapshot while a cell trains."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from weakref import WeakMethod

from torch import nn

from rleval_nb import threads
from rleval_nb.engine.engine import Engine, Refused
from rleval_nb.engine.requests import CONFIRMATION_EPISODES, Confirm, Replay, Score, Tasks
from rleval_nb.engine.stopping import Stopper
from rleval_nb.records import Evaluation, Finding, Recording
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.safe_points import SafePoints
from rleval_nb.view import kernel

# How long the training thread gets to reach a safe point, before another thread tries to read.
_PATIENCE_SECONDS = 0.15


class Buttons:
    """A click waits here until a snapshot can be taken, and is a request from then on.

    The evaluator owns this. Widgets and hooks hold it weakly.
    """

    def __init__(self, engine: Engine, sources: Sources, stopper: Stopper, *, tasks: Tasks, kernel_hook: bool) -> None:
        self._engine, self._journal, self._sources, self._tasks = engine, engine.journal, sources, tasks
        self._stopper, self.kernel_hook = stopper, kernel_hook
        self.clicks: deque[float] = deque()
        self.is_attached = False
        self.cancels = 0
        self.rebound: Finding | None = None  # if a click would score a policy that the notebook has replaced
        self._subject: Given | Score = Given()
        self._serving = threading.Lock()
        self._trainer = threading.main_thread()  # the last to tick, to trigger or to step an optimiser
        after_step = WeakMethod(self._after_optimiser_step)
        self._safe_points = SafePoints(lambda: (method := after_step()) and method())
        self._kernel: kernel.Connection | None = None

    def attach(self) -> None:
        """Starts to watch cells and optimisers. Call it on the kernel's main thread."""
        if not self.is_attached:
            self.is_attached = True
            around_cells: list[kernel.Callback] = [WeakMethod(self._new_cell), WeakMethod(self._check_variables)]
            self._kernel = kernel.current() and kernel.Connection(self._safe_points.stop, *around_cells)
            if self._kernel is not None and self.kernel_hook:
                self._safe_points.start()
                self._new_cell()

    def detach(self) -> None:
        self.is_attached = False
        if self._kernel is not None:
            self._kernel.close()
            self._kernel = None

    def _live_module(self) -> nn.Module | None:
        return self._sources.live_module(self._subject) if isinstance(self._subject, Given) else None

    def _new_cell(self) -> None:
        self._stopper.pause()
        self.serve_clicks_at_rest()
        if self.kernel_hook and not self._is_training_elsewhere():
            with self._journal.reporting("Watching the policy for clicks"):
                self._safe_points.new_cell(self._live_module())

    def _check_variables(self) -> None:
        with self._journal.reporting("Looking at the notebook's variables"):
            found = self._sources.rebound(self._subject) if isinstance(self._subject, Given) else None
            if found != self.rebound:
                self.rebound = found
                self._engine.publish_status()

    def _note_trainer(self) -> None:
        if (thread := threading.current_thread()) is not self._trainer and not self._engine.on_own_thread:
            self._trainer = thread

    def _is_training_elsewhere(self) -> bool:
        is_other = self._trainer is not threading.current_thread() and threads.has_work(self._trainer)
        return is_other or self._safe_points.is_stepping_elsewhere

    def _after_optimiser_step(self) -> None:
        self._note_trainer()
        if self.clicks and threading.current_thread() is threading.main_thread():
            self.serve_clicks()

    def follow(self, subject: Given | Score) -> None:
        """Makes a click evaluate what a trigger_eval or a tick just did. Call it on the training thread."""
        self._subject = subject
        if self.rebound is not None:
            self._check_variables()
        if self.is_attached:
            self._safe_points.follow(self._live_module())

    def _capture(self) -> Score:
        subject = self._subject
        self._check_variables()
        if not isinstance(subject, Given):
            return subject
        return Score.of(self._sources, replace(subject, is_click=True), None, self._tasks)

    def _submit_click(self, request: Score) -> None:
        with suppress(IndexError, Refused):  # cancelled meanwhile, or the queue is full and the engine has said so
            self.clicks.popleft()
            self._engine.submit(request, "click")

    def look_for_commands(self) -> None:
        if self._kernel is not None:
            self._kernel.look_for_commands()

    def serve_clicks(self) -> bool:
        """Call this where training has left the weights whole. Returns whether it evaluated the live weights."""
        self._note_trainer()
        self.look_for_commands()
        if not self.clicks or self._engine.on_own_thread:
            return False
        with self._serving, self._journal.reporting("A click"):
            served = bool(self.clicks) and isinstance(self._subject, Given)
            while self.clicks:
                self._submit_click(self._capture())
        return served

    def serve_clicks_at_rest(self) -> None:
        """For a thread that waits, or an idle kernel. Another thread may be in the middle of an update."""
        if self._is_training_elsewhere():
            self.look_for_commands()
        else:
            self.serve_clicks()

    def serve_clicks_aside(self) -> None:
        """Tries to serve a click from a thread that is not training."""
        if not self.kernel_hook or not self._serving.acquire(blocking=False):
            return
        try:
            oldest = next(iter(self.clicks.copy()), None)
            if oldest is None or time.monotonic() - oldest < _PATIENCE_SECONDS:
                return
            if isinstance(self._subject, Given) and self._sources.needs_training_thread(self._subject):
                return
            if request := self._safe_points.read_aside(self._live_module(), self._capture):
                self._submit_click(request)
        except RuntimeError:  # the training thread changed a module while we looked, so the click waits
            pass
        finally:
            self._serving.release()

    def click(self) -> None:
        self.clicks.append(time.monotonic())
        if self._kernel is None:
            self.serve_clicks()
        else:
            self._kernel.when_idle(WeakMethod(self.serve_clicks_at_rest))

    def cancel(self) -> None:
        self.cancels += 1
        clicks = len(self.clicks)
        self.clicks.clear()
        self._engine.cancel_with(clicks)

    def confirm(self) -> None:
        with suppress(Refused):
            self._engine.submit(Confirm.of(self._journal, None, CONFIRMATION_EPISODES, self._tasks), "click")

    def replay(self, result: Evaluation, episode: int) -> Future[Recording]:
        return self._engine.submit(Replay.of(self._journal, result, episode, self._tasks), "click")

    def stop_training(self) -> None:
        self._stopper.press()

    @property
    def stopping(self) -> str | None:
        if not self._stopper.is_asked:
            return None
        if self._journal.stop or self._stopper.is_resting:
            return "done"
        return "asked" if self._stopper.is_pressed else "possible"
