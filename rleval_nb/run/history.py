"""The events of a run, and what follows from them."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

from rleval_nb.findings import topic
from rleval_nb.records import Baseline, Evaluation, Failure, Opening, Pin, Recording, StoredEvent


@dataclass(frozen=True)
class Span:
    """The evaluations that share one finding. ``text`` is from the newest."""

    text: str
    is_note: bool
    newest: Evaluation
    first_step: int
    last_step: int
    count: int


class History:
    """Only ever appended to, so a reader on another thread can follow ``events`` with a cursor."""

    def __init__(self) -> None:
        self.events: list[StoredEvent] = []
        self.evaluations: list[Evaluation] = []
        self.by_id: dict[int, Evaluation] = {}
        self.failures: list[Failure] = []
        self.openings: list[Opening] = []
        self.recordings: dict[tuple[int, int], Recording] = {}
        self.confirmations: dict[int, Evaluation] = {}  # the newest, by the id that it confirms
        self.findings: dict[tuple[str, bool], Span] = {}  # by topic, and whether it is a note
        self.pinned: set[int] = set()
        self.baseline: Evaluation | None = None
        self.latest: Evaluation | None = None
        # For each set of settings, the last used first: the best evaluations first, and the earliest on ties.
        self._rankings: list[tuple[Mapping[str, object], list[tuple[float, int]]]] = []

    @property
    def name(self) -> str:
        return self.openings[-1].name if self.openings else "run"

    @property
    def next_id(self) -> int:
        return self.evaluations[-1].id + 1 if self.evaluations else 1

    def add(self, event: StoredEvent) -> None:
        match event:
            case Evaluation():
                self.by_id[event.id] = event
                if event.confirms is None:
                    self._rank(event)
                    self.latest = event
                else:
                    self.confirmations[event.confirms] = event
                self._extend_spans(event)
                self.evaluations.append(event)
            case Failure():
                self.failures.append(event)
            case Opening():
                self.openings.append(event)
            case Recording():
                self.recordings[event.result_id, event.episode] = event
            case Pin():
                self.pinned.add(event.result_id)
            case Baseline():
                self.baseline = None if event.result_id is None else self.by_id.get(event.result_id)
        self.events.append(event)

    def _extend_spans(self, evaluation: Evaluation) -> None:
        step = evaluation.step
        for is_note, texts in ((False, evaluation.warnings), (True, evaluation.notes)):
            for key, text in {(topic(text), is_note): text for text in texts}.items():
                old = self.findings.get(key) or Span(text, is_note, evaluation, step, step, 0)
                first, last = min(old.first_step, step), max(old.last_step, step)
                self.findings[key] = Span(text, is_note, evaluation, first, last, old.count + 1)

    def _rank(self, evaluation: Evaluation) -> None:
        order = next((order for settings, order in self._rankings if settings == evaluation.settings), [])
        bisect.insort(order, (-evaluation.mean, evaluation.id))
        self._rankings = [(evaluation.settings, order), *(each for each in self._rankings if each[1] is not order)]

    @property
    def curve(self) -> list[Evaluation]:
        return [each for each in list(self.evaluations) if each.confirms is None]

    @property
    def best(self) -> Evaluation | None:
        """Under the current settings: those of the last opening, in the env that was evaluated last."""
        declared = (self.openings[-1].settings if self.openings else {}).items()
        current = (order for settings, order in self._rankings if all(settings.get(k) == v for k, v in declared))
        return next((self.by_id[order[0][1]] for order in current), None)

    @property
    def last_settled(self) -> Evaluation | None:
        """The latest, but for clicks at its step: a click bears the last step given, and may be ahead of that."""
        if (latest := self.latest) is None:
            return None
        curve = (e for e in reversed(self.evaluations) if e.confirms is None and e.segment == latest.segment)
        return next((e for e in curve if e.step < latest.step or e.provenance.get("request") != "click"), None)

    def segment_for(self, step: int, settings: Mapping[str, object]) -> int:
        """A curve breaks where the steps start over or the settings change."""
        if (latest := self.latest) is None:
            return 0
        return latest.segment + (step < latest.step or settings != latest.settings)

    def kept_ids(self, keep_best: int) -> set[int]:
        """Earlier settings keep their best too, so that changing a setting loses nothing."""
        best = {result_id for _, order in self._rankings for _, result_id in order[:keep_best]}
        return best | self.pinned | ({self.latest.id} if self.latest else set())
