"""Follows the folder of a Stable-Baselines3 run, as ``Reader`` does one of ours."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rleval_nb.errors import StoreError
from rleval_nb.records import TRAINING_RETURN, Evaluation, Failure, Finding, Notice, Rewind, Training
from rleval_nb.run import files, sb3_logs
from rleval_nb.run.journal import Journal
from rleval_nb.run.reader import Reader, ReadOnly


def _content(event: Evaluation | Failure) -> tuple[int, bytes]:
    return event.step, event.returns.tobytes() if isinstance(event, Evaluation) else b""


class Sb3Reader(ReadOnly):
    """A file that starts over gives a new attempt, and the results so far become an earlier one."""

    def __init__(self, folder: Path) -> None:
        super().__init__(None)
        self.folder = self._folder = folder
        self._stamps: dict[str, object] = {}
        self._read: list[tuple[int, bytes]] = []
        self._episodes = np.zeros((2, 0))
        self._doubts: dict[str, Finding] = {}
        self._read_evaluations()
        self.refresh()

    def _is_news(self, part: str, paths: list[Path]) -> bool:
        before, self._stamps[part] = self._stamps.get(part), files.stamp_of(*paths)
        return before is None or before != self._stamps[part]

    def _read_evaluations(self) -> None:
        if not self._is_news("evaluations", [self._folder / sb3_logs.EVALUATIONS]):
            return
        self._doubts.pop("evaluations", None)
        opening, events = sb3_logs.read_events(self._folder)
        known, self._read = self._read, list(map(_content, events))
        if not self.history.openings or self._read[: len(known)] != known:
            known = []
            self.add(opening)
        for event in events[len(known) :]:
            if isinstance(event, Evaluation):
                event = replace(event, id=self.history.next_id, segment=self.history.segment_for(event))
            self.add(event)

    def _read_monitors(self) -> None:
        if not (paths := sb3_logs.monitors_of(self._folder)) or not self._is_news("monitors", paths):
            return
        from rleval_nb.run.monitors import training_returns

        self._doubts.pop("monitors", None)
        self.training_fault = None
        steps, returns, doubt = training_returns(paths)
        if doubt is not None:
            self._doubts["monitors"] = Finding("unread-log", doubt)
        known, self._episodes = self._episodes, np.array([steps, returns])
        start = known.shape[1]
        if not np.array_equal(self._episodes[:, :start], known, equal_nan=True):
            start = 0
            self.add(Rewind(0))
        if start < len(steps):
            self.add(Training(TRAINING_RETURN, steps[start:], returns[start:], {"rewards": "own"}))

    def refresh(self) -> None:
        with self._lock:
            try:
                self._read_evaluations()
            except StoreError as error:
                if self._stamps["evaluations"] is not None:  # or else EvalCallback is writing it just now
                    self._doubts["evaluations"] = Finding("unread-log", f"{error} This Run keeps what it had.")
            try:
                self._read_monitors()
            except (StoreError, OSError) as error:
                self._doubts["monitors"], self.training_fault = Finding("unread-log", str(error)), str(error)
            self.problem = next(map(Notice, self._doubts.values()), None)


def file_of(folder: Path) -> Path | None:
    """What holds the results of the run in ``folder``. Ours goes first."""
    logs = (place / sb3_logs.EVALUATIONS for place in (folder, *(folder / name for name in sb3_logs.LOG_FOLDERS)))
    return next((path for path in (folder / files.DATABASE, *logs) if path.is_file()), None)


def open_reader(path: Path) -> Journal:
    """For a run's folder, or the file of its results."""
    path = path.expanduser()
    file = path if path.is_file() else file_of(path)
    return Sb3Reader(file.absolute().parent) if file and file.name == sb3_logs.EVALUATIONS else Reader(path)
