"""Reads a run by cursor, and says what a page does not know yet."""

import base64
import json
import math

from rleval_nb.records import Baseline, Evaluation, Failure, Recording, StoredEvent
from rleval_nb.run.history import History
from rleval_nb.view import summary
from rleval_nb.view.catalogue import Catalogue, Scene
from rleval_nb.view.figures import PALETTE, Figure
from rleval_nb.view.rows import Row, RowBuilder
from rleval_nb.view.task_table import task_table
from rleval_nb.view.training import TrainingFeed

_MAX_FAILURES = 20
_MAX_DROPPED = 3
_MAX_REPLAYS = 8
_MAX_TRACEBACK = 6_000
_NEW_SCALARS = 3
_UPDATE_BYTES = 6_000  # without the status


def _failure_entry(failure: Failure) -> Row:
    return {"step": failure.step, "message": failure.message[:2_000], "traceback": failure.traceback[-_MAX_TRACEBACK:]}


def replay_entry(recording: Recording) -> Row:
    return {
        "result": recording.result_id,
        "episode": recording.episode,
        "task": recording.task,
        "video": base64.b64encode(recording.video).decode(),
        "rewards": [float(f"{reward:.5g}") for reward in recording.rewards.tolist()],
        "stepsPerSecond": recording.frames_per_second * recording.steps_per_frame,
        "mismatch": recording.mismatch and str(recording.mismatch),
    }


class Feed:
    def __init__(self, history: History) -> None:
        self._history = history
        self._cursor = 0
        self._rows, self._version = RowBuilder(history.curve), history.curve.version
        self._kept: frozenset[int] = frozenset()
        self._catalogue = Catalogue()
        self._figures_for: object = None
        self._figures: dict[str, Figure] = {}  # as the page has them
        self._training = TrainingFeed(history)

    def _about(self, events: list[StoredEvent], rows: list[Row]) -> Row:
        history, best = self._history, self._history.best
        self._kept = history.kept_ids
        update: Row = {
            "rows": rows,
            "failures": [_failure_entry(each) for each in events if isinstance(each, Failure)][-_MAX_FAILURES:],
            "replays": [replay_entry(each) for each in [e for e in events if isinstance(e, Recording)][-_MAX_REPLAYS:]],
            "run": {
                "name": history.name,
                "tags": summary.tags(history),
                "kept": sorted(self._kept),
                "dropped": [str(each.finding) for each in history.dropped[-_MAX_DROPPED:]],
                "tiles": summary.tiles(history),
                "best": best and best.id,
                "baseline": history.baseline and history.baseline.id,
                "axis": summary.axis_name(history),
                "findings": summary.findings(history),
                "advice": summary.advice(history),
                "failures": len(history.failures),
                "stop": summary.stop_text(history),
                "headline": (final := history.curve.final) and final.task,
                "tasks": [
                    [name, summary.tiles(history, task=name)] for name in history.tasks if final and name != final.task
                ],
                "taskTable": task_table(history),
            },
        }
        self._catalogue.notice([each for each in events if isinstance(each, Evaluation)])
        if (state := (self._catalogue.version, Scene.of(history))) != self._figures_for:
            figures = self._catalogue.figures(state[1])
            changed = [name for name, each in figures.items() if each != self._figures.get(name)]
            # Any number of scalars can appear at once, so their figures come a few at a time.
            scalars = [name for name in changed if name not in self._figures and figures[name]["section"] == "training"]
            later = set(scalars[_NEW_SCALARS * (len(scalars) == len(changed)) :]) if self._figures else set()
            self._figures = {name: each for name, each in figures.items() if name not in later}
            self._figures_for = None if later else state
            update["figures"] = {name: figures[name] for name in changed if name not in later}
            update["order"] = list(self._figures)
            update["normalizers"], update["palette"] = self._catalogue.normalizers(), PALETTE
        return update

    def everything(self, up_to: int | None = None) -> Row:
        """Starts the feed again."""
        history = self._history
        self._version, events = history.curve.version, history.events[:up_to]
        self._cursor, self._rows, self._figures_for = len(events), RowBuilder(history.curve), None
        self._figures, self._training = {}, TrainingFeed(history)
        evaluations = [each for each in events if isinstance(each, Evaluation)]
        rows = self._rows.build_all(evaluations, history.baseline, history.best)
        return {"reset": True, "training": self._training.news(math.inf), **self._about(events, rows)}

    def so_far(self) -> Row:
        """All that the feed has given, for a page that joins late."""
        return Feed(self._history).everything(self._cursor)

    def news(self) -> Row:
        events = self._history.events[self._cursor :]
        if self._version != self._history.curve.version or any(isinstance(each, Baseline) for each in events):
            return self.everything()
        self._cursor += len(events)
        rows = [self._rows.build(each, self._history.baseline) for each in events if isinstance(each, Evaluation)]
        has_figures = self._figures_for == (self._catalogue.version, Scene.of(self._history))
        update = self._about(events, rows) if events or self._kept != self._history.kept_ids or not has_figures else {}
        if self._training.is_behind:  # its points get what room is left
            update["training"] = self._training.news(_UPDATE_BYTES - len(json.dumps(update)))
        return update

    @property
    def is_behind(self) -> bool:
        return self._training.is_behind or self._figures_for is None
