"""The live widget: it sends numbered updates, and takes a few commands."""

import gzip
import json
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import traitlets

from rleval_nb.errors import EvaluationError, StoreError, message_of, traceback_of
from rleval_nb.records import Baseline, Evaluation, Event, Finding, Notice, Recording, address_of
from rleval_nb.run.journal import Journal
from rleval_nb.throttle import Throttle
from rleval_nb.view import assets, static_summary, summary
from rleval_nb.view.explanations import explanations
from rleval_nb.view.feed import Feed, replay_entry
from rleval_nb.view.report import render
from rleval_nb.view.rows import Row
from rleval_nb.view.saved import Bundle
from rleval_nb.view.widgets import LiveWidget

_UPDATE_SECONDS = 0.1  # Jupyter drops output that comes too fast
_FOLLOW_SECONDS = 1.0
_WAITING_SECONDS = 0.5
_LIVE_EPISODES = 200
_LAST_UPDATES = 200


class Commands(Protocol):
    """What a dashboard may ask of an evaluator."""

    kernel_hook: bool
    clicks: deque[float]  # when each arrived, of those that still wait for a snapshot
    rebound: Finding | None

    def attach(self) -> None: ...
    def detach(self) -> None: ...
    def click(self) -> None: ...
    def serve_clicks_aside(self) -> None: ...
    def cancel(self) -> None: ...
    def confirm(self) -> None: ...
    def replay(self, result: Evaluation, episode: int) -> Future[Recording]: ...
    def stop_training(self) -> None: ...

    @property
    def stopping(self) -> str | None:
        """It is "possible", "asked" or "done". None until the loop has called should_stop."""


def _as_json(update: Row) -> str:
    return json.dumps(update, separators=(",", ":"))


class Dashboard(LiveWidget):
    """Shows a run live. It has the evaluation buttons for as long as its evaluator exists."""

    _esm = assets.script("widget.js")
    _css = assets.style()
    _explanations = traitlets.Dict().tag(sync=True)
    _history = traitlets.Unicode().tag(sync=True)  # filled in by get_state
    _update = traitlets.Unicode().tag(sync=True)

    def __init__(self, journal: Journal, commands: Callable[[], Commands | None], show: Callable[[], None]) -> None:
        self._journal, self._commands = journal, commands
        self._show = weakref.WeakMethod(show)
        self._feed = Feed(journal.history, self._notices)
        self._lock = threading.RLock()
        self._number = 0
        self._status: dict[str, object] = {}
        self._chores: deque[tuple[Row, BaseException | None]] = deque()  # commands to obey, or to say have failed
        pause = _FOLLOW_SECONDS / 4 if journal.is_reader else _UPDATE_SECONDS
        self._throttle = Throttle(self._work, pause, "rleval-dashboard")
        self._next_refresh = 0.0
        self.is_shown = False  # whether a page has drawn it
        super().__init__(hears_early=(live := commands()) is None or live.kernel_hook, _explanations=explanations())
        journal.subscribe(self._on_event, "The dashboard")
        self._throttle.wake()

    def _on_event(self, _event: Event) -> None:
        self._throttle.wake()

    def get_state(self, key: str | None = None, drop_defaults: bool = False) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(key, drop_defaults)
        if key is None:  # a new or reloaded page, which needs the whole history
            with self._lock:
                whole = self._feed.so_far() if self.pages > 1 else self._feed.everything()
                state["_history"] = _as_json({**whole, "number": self._number, "status": self._current_status()})
        return state

    def _ipython_display_(self) -> None:
        if show := self._show():
            show()

    def _saved_version(self) -> object:
        return len(self._journal.history.events)

    def _saved_bundle(self) -> Bundle:
        caption = "This is the saved summary. Run its cell again for the live dashboard."
        return static_summary.bundle(self._journal.history, caption)

    def _notices(self) -> list[Notice]:
        rebound = commands.rebound if (commands := self._commands()) else None
        own = [Notice(rebound)] if rebound and rebound.code not in self._journal.mute else []
        return own + self._journal.notices

    def _current_status(self) -> dict[str, object]:
        commands, journal, now = self._commands(), self._journal, self._journal.status
        oldest_click = next(iter(commands.clicks.copy()), None) if commands else None
        activity = "hanging" if now.hang else now.activity
        status: dict[str, object] = {
            "state": "following" if journal.is_reader else "ended" if commands is None else activity,
            "canEvaluate": commands is not None,
            "stopping": commands and commands.stopping,
            "queued": now.waiting,
            "missed": summary.missed(journal.history),
            "clickWaits": oldest_click is not None and time.monotonic() - oldest_click > _WAITING_SECONDS,
            "notices": [{"message": str(each.finding), "traceback": each.traceback} for each in self._notices()],
            "cancelled": now.cancelled,
            "folder": journal.folder and str(journal.folder),
            "received": list(self._seen)[-8:],
        }
        if now.total and commands is not None:
            episodes = now.episodes[-_LIVE_EPISODES:] if now.activity == "evaluating" else []
            status["progress"] = {
                "step": now.step,
                "done": len(now.episodes),
                "total": now.total,
                "task": now.task,
                "taskOf": now.task_of,
                "checkpointOf": now.checkpoint_of,
                "returns": [float(f"{total:.6g}") for total, _ in episodes],
                "lengths": [length for _, length in episodes],
            }
        return status

    def _send_update(self, whole: bool = False) -> None:
        with self._lock:
            status = self._current_status()
            update = self._feed.everything() if whole else self._feed.news()
            if update or status != self._status:
                self._number += 1
                self._status = status
                self._update = _as_json({**update, "number": self._number, "status": status})

    def _on_command(self, command: Row) -> None:
        commands, name = self._commands(), command["rleval_command"]
        self.is_shown |= name != "resync"  # which a page also sends for a widget that it never draws
        with self._journal.reporting("A click"):
            if commands is not None and name == "evaluate":
                commands.click()
            elif commands is not None and name == "cancel":
                commands.cancel()
            elif commands is not None and name == "stop":
                commands.stop_training()
            else:
                self._chores.append((command, None))
        self._throttle.wake()

    def _obey(self, command: Row) -> None:
        name, commands, history = command["rleval_command"], self._commands(), self._journal.history
        if name == "resync":
            self._send_update(whole=True)
        elif name == "export":
            page = gzip.compress(render(self._journal).encode(), 1)
            self.send({"reply": command["id"], "kind": "report"}, buffers=[page])
        elif name == "detail":
            with self._lock:
                rows = self._feed.detail(*map(float, command["steps"]))
                self.send({"reply": command["id"], "kind": "detail", "rows": rows})
        elif name == "baseline":
            self._journal.add(Baseline(None if command["result"] is None else history.by_id[command["result"]].id))
        elif name == "confirm" and commands is not None:
            commands.confirm()
        elif name == "replay":
            result_id, episode, task = int(command["result"]), int(command["episode"]), command.get("task")
            if (recording := history.recordings.get(address_of(result_id, episode, task))) is not None:
                self.send({"reply": command["id"], "kind": "replay", "replay": replay_entry(recording)})
            elif commands is None:
                raise EvaluationError("This episode has no stored replay. Making one needs a live evaluator.")
            else:
                result = history.by_id[result_id].on_task(task)
                assert result is not None
                commands.replay(result, episode).add_done_callback(partial(self._after_replay, command))

    def _after_replay(self, command: Row, future: Future[Recording]) -> None:
        """One that worked arrives with the run's events."""
        error = EvaluationError("It was cancelled.") if future.cancelled() else future.exception()
        if error is not None:
            self._chores.append((command, error))
            self._throttle.wake()

    def _answer(self, command: Row, error: BaseException | None) -> None:
        if error is None:
            try:
                return self._obey(command)
            except Exception as raised:
                error = raised
        expected = isinstance(error, EvaluationError | StoreError | ImportError)
        message, trace = (str(error), "") if expected else (message_of(error), traceback_of(error))
        self.send({"reply": command.get("id"), "kind": "error", "message": message, "traceback": trace})

    def _work(self) -> bool:
        if self.comm is None:
            return False
        commands = self._commands()
        with self._journal.reporting("The dashboard"):
            while self._chores:
                self._answer(*self._chores.popleft())
            if commands is not None and commands.clicks:
                commands.serve_clicks_aside()
            if self._journal.is_reader and time.monotonic() >= self._next_refresh:
                self._next_refresh = time.monotonic() + _FOLLOW_SECONDS
                self._journal.refresh()
        is_unsaved = False
        with self._journal.reporting("Updating the saved summary"):  # first, so that what is seen can be saved
            is_unsaved = self.saved.refresh()
        with self._journal.reporting("Updating the dashboard"):
            self._send_update()
        is_asked = bool(self._chores or (commands and commands.clicks))
        return self._journal.is_reader or self._feed.is_behind or is_unsaved or is_asked

    def settle(self) -> None:
        """Sends what is due, and leaves no thread behind."""
        self._throttle.drain()
        self.saved.refresh(at_once=True)
        for _ in range(_LAST_UPDATES):
            if self._feed.is_behind:
                self._send_update()

    def close(self) -> None:
        if self.comm is not None:
            self._journal.unsubscribe(self._on_event)
            self._throttle.drain()
        super().close()
