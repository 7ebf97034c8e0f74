"""Reads a run by cursor, and says what a page does not know yet."""

import base64
import json
import math
from collections.abc import Callable, Sequence

from rleval_nb.records import Baseline, Evaluation, Failure, Notice, Recording, StoredEvent
from rleval_nb.run.history import History
from rleval_nb.view import summary
from rleval_nb.view.answers import MAX_DROPPED, answers
from rleval_nb.view.catalogue import Catalogue, Scene
from rleval_nb.view.figures import PALETTE, Figure
from rleval_nb.view.rows import Row, RowBuilder
from rleval_nb.view.static_summary import thinned
from rleval_nb.view.task_table import task_table
from rleval_nb.view.training import TrainingFeed

_MAX_FAILURES = 20
_MAX_DETAIL = 200
_MAX_HEADLINE = 400
_MAX_REPLAYS = 8
_MAX_TRACEBACK = 6_000
_NEW_SCALARS = 3
_UPDATE_BYTES = 6_000  # without the status


def _failure_entry(failure: Failure) -> Row:
    return {"step": failure.step, "message": failure.message[:2_000], "traceback": failure.traceback[-_MAX_TRACEBACK:]}


def _failure_headline(failure: Failure) -> Row:
    return {"step": failure.step, "message": failure.message[:_MAX_HEADLINE], "isAside": failure.aside}


def replay_entry(recording: Recording) -> Row:
    return {
        "result": recording.result_id,
        "episode": recording.episode,
        "task": recording.task,
        "video": base64.b64encode(recording.video).decode(),
        "type": recording.media_type,
        "rewards": [float(f"{reward:.5g}") for reward in recording.rewards.tolist()],
        "stepsPerSecond": recording.frames_per_second * recording.steps_per_frame,
        "mismatch": recording.mismatch and str(recording.mismatch),
    }


class Feed:
    def __init__(self, history: History, notices: Callable[[], Sequence[Notice]] = list) -> None:
        self._history, self._notices = history, notices
        self._run: Row = {}  # as the page has it
        self._noticed: Sequence[Notice] = []
        self._cursor = 0
        self._rows, self._version = RowBuilder(history.curve), history.curve.version
        self._kept: frozenset[int] = frozenset()
        self._catalogue = Catalogue()
        self._figures_for: object = None
        self._figures: dict[str, Figure] = {}  # as the page has them
        self._training = TrainingFeed(history)

    def _run_news(self) -> Row:
        """Those facts about the whole run that have changed."""
        history, best, final = self._history, self._history.best, self._history.curve.final
        self._kept, self._noticed = history.kept_ids, self._notices()
        tasks = [name for name in history.tasks if final and name != final.task]
        failure, cards = history.standing_failure, [answers(history, task, self._noticed) for task in (None, *tasks)]
        run = {
            "name": history.name,
            "tags": summary.tags(history),
            "kept": sorted(self._kept),
            "dropped": [str(each.finding) for each in history.dropped[-MAX_DROPPED:]],
            # By question and then by task, since the last question's answers seldom change.
            **dict(zip(("level", "trend", "trust"), zip(*cards, strict=True), strict=True)),
            "cost": summary.cost(history),
            "best": best and best.id,
            "isConfirmed": best is not None and best.id in history.confirmations,
            "baseline": history.baseline and history.baseline.id,
            "axis": summary.axis_name(history),
            "findings": summary.findings(history),
            "advice": summary.advice(history),
            "failures": len(history.failures),
            "failure": failure and _failure_headline(failure),
            "stop": summary.stop_text(history),
            "headline": final and final.task,
            "tasks": tasks,
            "taskTable": task_table(history),
        }
        before, self._run = self._run, run
        return {name: value for name, value in run.items() if name not in before or before[name] != value}

    def _about(self, events: list[StoredEvent], rows: list[Row]) -> Row:
        history = self._history
        update: Row = {
            "rows": rows,
            "failures": [_failure_entry(each) for each in events if isinstance(each, Failure)][-_MAX_FAILURES:],
            "replays": [replay_entry(each) for each in [e for e in events if isinstance(e, Recording)][-_MAX_REPLAYS:]],
            "run": self._run_news(),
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
        self._run, self._figures, self._training = {}, {}, TrainingFeed(history)
        evaluations = [each for each in events if isinstance(each, Evaluation)]
        rows = self._rows.build_all(evaluations, history.baseline, history.best)
        return {"reset": True, "training": self._training.news(math.inf), **self._about(events, rows)}

    def so_far(self) -> Row:
        """All that the feed has given, for a page that joins late."""
        return Feed(self._history, self._notices).everything(self._cursor)

    def detail(self, first: float, last: float) -> list[Row]:
        """Rows between two steps, for a page that has let go of some."""
        history, rows = self._history, RowBuilder(self._history.curve)
        given = [each for each in history.events[: self._cursor] if isinstance(each, Evaluation)]
        starts = {rows.line(each): each for each in reversed(given)}.values()  # drift counts from those
        wanted = {*starts, *thinned([each for each in given if first <= each.step <= last], _MAX_DETAIL)}
        return rows.build_all(sorted(wanted, key=lambda each: each.id), history.baseline, history.best)

    def news(self) -> Row:
        events = self._history.events[self._cursor :]
        if self._version != self._history.curve.version or any(isinstance(each, Baseline) for each in events):
            return self.everything()
        self._cursor += len(events)
        rows = [self._rows.build(each, self._history.baseline) for each in events if isinstance(each, Evaluation)]
        has_figures = self._figures_for == (self._catalogue.version, Scene.of(self._history))
        is_current = has_figures and self._kept == self._history.kept_ids and self._noticed == self._notices()
        update = self._about(events, rows) if events or not is_current else {}
        if self._training.is_behind:  # its points get what room is left
            update["training"] = self._training.news(_UPDATE_BYTES - len(json.dumps(update)))
        return update

    @property
    def is_behind(self) -> bool:
        return self._training.is_behind or self._figures_for is None
