"""The live view of a study. It follows the runs, and holds the dashboard of the one that is open."""

import gzip
import json
import time
from collections import deque
from typing import Any

import traitlets

from rleval_nb.errors import message_of
from rleval_nb.study.analysis import Analysis
from rleval_nb.study.follower import Follower
from rleval_nb.throttle import Throttle
from rleval_nb.view import assets
from rleval_nb.view.dashboard import Dashboard
from rleval_nb.view.display import Presenter
from rleval_nb.view.report import render_study
from rleval_nb.view.saved import Bundle
from rleval_nb.view.study import page
from rleval_nb.view.widgets import LiveWidget

_ANSWER_SECONDS = 0.1
_FOLLOW_SECONDS = 1.0
_REST = 20  # times as long as it has worked, since training may share the interpreter


class StudyWidget(LiveWidget):
    _esm = assets.script("study_widget.js")
    _css = assets.style("study.css")
    _content = traitlets.Unicode().tag(sync=True)
    _opened = traitlets.Dict().tag(sync=True)  # a run's label, and its dashboard's model
    _trouble = traitlets.Unicode().tag(sync=True)

    def __init__(self, follower: Follower) -> None:
        self._follower, self._shown = follower, follower.now()
        self._chores: deque[dict[str, Any]] = deque()
        self._dashboard: Dashboard | None = None
        self._next_refresh = time.monotonic() + _FOLLOW_SECONDS
        self._throttle = Throttle(self._work, _ANSWER_SECONDS, "rleval-study")
        super().__init__(hears_early=True, _content=self._content_of(self._shown))
        self._throttle.wake()

    def _content_of(self, analysis: Analysis) -> str:
        openable = {number for number, run in enumerate(analysis.scores.runs) if run.can_open}
        return json.dumps({"title": self._follower.title, **page.content(analysis, openable)}, separators=(",", ":"))

    def _saved_version(self) -> object:
        return self._content

    def _saved_bundle(self) -> Bundle:
        caption = "This is the saved summary. Run its cell again for the live view."
        return page.static_bundle(self._shown, self._follower.title, caption)

    def _on_command(self, command: dict[str, Any]) -> None:
        self._chores.append(command)
        self._throttle.wake()

    def _open(self, label: str | None) -> None:
        run = next((each for each in self._shown.scores.runs if each.label == label), None)
        journal = run.journal() if run else None
        before, self._dashboard = self._dashboard, Presenter(journal, lambda: None).dashboard() if journal else None
        self._opened = {"label": label, "model": self._dashboard and self._dashboard.model_id}
        if before is not None:
            before.close()

    def _obey(self, command: dict[str, Any]) -> None:
        name, reply = command["rleval_command"], {"reply": command.get("id")}
        try:
            buffers = [gzip.compress(render_study(self._follower).encode(), 1)] if name == "export" else []
            if name == "open":
                self._open(command.get("label"))
            elif name == "resync":
                self.send_state()
        except Exception as error:
            reply, buffers = {**reply, "error": message_of(error)}, []
        self.send(reply, buffers)

    def _refresh(self) -> None:
        start = time.monotonic()
        try:
            if (analysis := self._follower.now()) is not self._shown:
                self._content, self._shown = self._content_of(analysis), analysis
            self.saved.refresh()
            self._trouble = ""
        except Exception as error:  # the next look may work, and there is no cell to raise it in
            self._trouble = f"This view could not be brought up to date: {message_of(error)}"
        self._next_refresh = (now := time.monotonic()) + max(_FOLLOW_SECONDS, _REST * (now - start))

    def _work(self) -> bool:
        if self.comm is None:
            return False
        while self._chores:
            self._obey(self._chores.popleft())
        if time.monotonic() >= self._next_refresh:
            self._refresh()
        return True

    def settle(self) -> None:
        self._throttle.drain()

    def close(self) -> None:
        if self.comm is not None:
            self.settle()
            if self._dashboard is not None:
                self._dashboard.close()
        super().close()
