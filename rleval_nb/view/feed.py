"""Reads a run by cursor, and says what a page does not know yet."""

import base64

from rleval_nb.records import Baseline, Evaluation, Failure, Recording, StoredEvent
from rleval_nb.run.history import History
from rleval_nb.view import summary
from rleval_nb.view.figures import PALETTE, Catalogue
from rleval_nb.view.rows import Row, RowBuilder

_MAX_FAILURES = 20
_MAX_DROPPED = 3
_MAX_REPLAYS = 8
_MAX_TRACEBACK = 6_000


def _failure_entry(failure: Failure) -> Row:
    return {"step": failure.step, "message": failure.message[:2_000], "traceback": failure.traceback[-_MAX_TRACEBACK:]}


def replay_entry(recording: Recording) -> Row:
    return {
        "result": recording.result_id,
        "episode": recording.episode,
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
        self._figures_sent: object = None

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
            },
        }
        self._catalogue.notice([each for each in events if isinstance(each, Evaluation)])
        state = (self._catalogue.version, summary.axis_name(history), history.baseline is not None)
        if state != self._figures_sent:
            self._figures_sent = state
            update["figures"] = self._catalogue.figures(*state[1:])
            update["normalizers"], update["palette"] = self._catalogue.normalizers(), PALETTE
        return update

    def everything(self, up_to: int | None = None) -> Row:
        """Starts the feed again."""
        history = self._history
        self._version, events = history.curve.version, history.events[:up_to]
        self._cursor, self._rows, self._figures_sent = len(events), RowBuilder(history.curve), None
        evaluations = [each for each in events if isinstance(each, Evaluation)]
        return {"reset": True, **self._about(events, self._rows.build_all(evaluations, history.baseline, history.best))}

    def so_far(self) -> Row:
        """All that the feed has given, for a page that joins late."""
        return Feed(self._history).everything(self._cursor)

    def news(self) -> Row:
        events = self._history.events[self._cursor :]
        if self._version != self._history.curve.version or any(isinstance(each, Baseline) for each in events):
            return self.everything()
        self._cursor += len(events)
        rows = [self._rows.build(each, self._history.baseline) for each in events if isinstance(each, Evaluation)]
        return self._about(events, rows) if events or self._kept != self._history.kept_ids else {}
