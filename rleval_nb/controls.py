"""What the dashboard's buttons do, above all getting a click a whole snapshot while a cell trains."""

import threading
import time
import weakref
from collections import deque
from typing import Any

from rleval_nb.scheduling.backlog import MAX_WAITING
from rleval_nb.service.desk import Desk
from rleval_nb.service.tasks import Task
from rleval_nb.snapshot.capture import Given
from rleval_nb.snapshot.safe_points import SafePoints
from rleval_nb.view import kernel

CONFIRMATION_EPISODES = 100
# How long the training thread gets to reach a safe point, before another thread tries to read.
_PATIENCE_SECONDS = 0.15


class Controls:
    """The evaluator owns this. Widgets and hooks hold it weakly."""

    def __init__(self, desk: Desk, backend: str, kernel_hook: bool) -> None:
        self._desk = desk
        self.backend = backend
        self.kernel_hook = kernel_hook
        self.clicks: deque[float] = deque()  # when each waiting click arrived
        self.is_attached = False
        self._serving = threading.Lock()
        after_step = weakref.WeakMethod(self._after_optimiser_step)
        self._safe_points = SafePoints(lambda: (method := after_step()) and method())
        self._kernel: kernel.Connection | None = None

    def attach(self) -> None:
        """Starts to watch cells and optimisers. Call it on the kernel's main thread."""
        if not self.is_attached:
            self.is_attached = True
            self._kernel = kernel.connect(self._safe_points.stop, weakref.WeakMethod(self._new_cell))
            if self._kernel is not None and self.kernel_hook:
                self._safe_points.start()
                self._new_cell()

    def detach(self) -> None:
        self.is_attached = False
        if self._kernel is not None:
            self._kernel.close()
            self._kernel = None

    def _live_module(self) -> Any:
        source = self._desk.for_clicks
        return self._desk.sources.live_module(source) if isinstance(source, Given) else None

    def _new_cell(self) -> None:
        self.serve_clicks()
        if self.kernel_hook:
            self._safe_points.new_cell(self._live_module())

    def _after_optimiser_step(self) -> None:
        if self.clicks and threading.current_thread() is threading.main_thread():
            self.serve_clicks()

    def note_request(self) -> None:
        """Called on the training thread, after what a click would evaluate may have changed."""
        if self.is_attached:
            self._safe_points.follow(self._live_module())

    def _submit_click(self, task: Task) -> None:
        try:
            self.clicks.popleft()
        except IndexError:  # cancelled meanwhile
            return
        self.submit(task)

    def submit(self, task: Task) -> None:
        if self._desk.submit("click", task)[0] == "full":
            self._desk.pipeline.activity.report(f"The click was refused: {MAX_WAITING} requests are waiting.")

    def serve_clicks(self) -> bool:
        """Call this where the weights are whole. Returns whether it evaluated the live weights."""
        if self._kernel is not None:
            self._kernel.look_for_commands()
        if not self.clicks or self._desk.scheduler.on_own_thread:
            return False
        with self._serving:
            served = bool(self.clicks) and isinstance(self._desk.for_clicks, Given)
            while self.clicks:
                self._submit_click(self._desk.capture_for_click())
        return served

    def serve_clicks_aside(self) -> None:
        """Tries to serve a click from a thread that is not training."""
        desk = self._desk
        if not self.kernel_hook or not self._serving.acquire(blocking=False):
            return
        try:
            oldest = next(iter(self.clicks.copy()), None)
            if oldest is None or time.monotonic() - oldest < _PATIENCE_SECONDS:
                return
            training = desk.sources.training
            if isinstance(desk.for_clicks, Given) and training is not None and training.needs_training_thread:
                return
            if task := self._safe_points.read_aside(self._live_module(), desk.capture_for_click):
                self._submit_click(task)
        except RuntimeError:  # the training thread changed a module while we looked
            pass
        finally:
            self._serving.release()

    def click(self) -> None:
        self.clicks.append(time.monotonic())
        if self._kernel is None:
            self.serve_clicks()
        else:
            self._kernel.when_idle(weakref.WeakMethod(self.serve_clicks))

    def cancel(self) -> None:
        self.clicks.clear()
        self._desk.scheduler.cancel()

    def confirm(self) -> None:
        self.submit(self._desk.confirmation(None, CONFIRMATION_EPISODES))

    def replay(self, result_id: int, episode: int) -> None:
        self.submit(self._desk.replay(self._desk.journal.history.by_id[result_id], episode))

    @property
    def pending(self) -> bool:
        return self._desk.scheduler.pending

    @property
    def waiting(self) -> int:
        return self._desk.scheduler.waiting
