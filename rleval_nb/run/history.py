"""The events of a run, and what follows from them."""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from rleval_nb import records
from rleval_nb.findings import topic
from rleval_nb.records import Evaluation, Failure, Opening, Recording, SnapshotFile, StoredEvent
from rleval_nb.result import named_findings, rank
from rleval_nb.run.curve import Curve
from rleval_nb.run.outlines import TrainingCurve
from rleval_nb.run.spool import Spool

_UNOPENED = Opening("run", {}, {})

# For each set of settings, the last used first: its newest evaluation, and all from the best down.
_Rankings = list[tuple[Evaluation, list[tuple[float, float, int]]]]


def _ranked(rankings: _Rankings, evaluation: Evaluation, key: str) -> _Rankings:
    order = next((order for newest, order in rankings if newest.measures_as(evaluation)), [])
    value, mean = rank(evaluation, key)
    bisect.insort(order, (-value, -mean, evaluation.id))
    return [(evaluation, order), *(each for each in rankings if each[1] is not order)]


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
        self.curve = Curve()
        self.failures: list[Failure] = []
        self.standing_failure: Failure | None = None  # the last, until a later evaluation has worked
        self.has_partial_result = False  # whether that one cost only a later task its number
        self.dropped: list[records.Dropped] = []
        self.missed: Counter[str] = Counter()  # a writer counts here at once, and stores the totals later
        self.openings: list[Opening] = []
        self.recordings: dict[records.Address, Recording] = {}
        self.confirmations: dict[int, Evaluation] = {}  # the newest, by the id that it confirms
        self.findings: dict[tuple[str, bool], Span] = {}  # by topic, and whether it is a note
        self.pinned: set[int] = set()
        self.files: dict[int, SnapshotFile] = {}  # swapped, never changed
        self.discarded: dict[str, SnapshotFile] = {}  # by name
        self.in_memory: frozenset[int] = frozenset()  # the results whose snapshots a writer holds
        self.missing: frozenset[int] = frozenset()  # those whose files a writer has found gone
        self.baseline: Evaluation | None = None
        self.latest: Evaluation | None = None
        self.tasks: dict[str, None] = {}  # the names that any result has
        self.training: dict[str, TrainingCurve] = {}  # swapped, never changed
        self.rule = records.StopRule()
        self.stop: records.Stop | None = None  # until training goes on, or another evaluator begins
        self._spool = Spool()
        self._rankings: dict[str, _Rankings] = {"reward": []}  # for each best_by that the run has had

    @property
    def opening(self) -> Opening:
        return self.openings[-1] if self.openings else _UNOPENED

    @property
    def name(self) -> str:
        return self.opening.name

    @property
    def next_id(self) -> int:
        return self.evaluations[-1].id + 1 if self.evaluations else 1

    def training_curve(self, name: str) -> TrainingCurve:
        if name not in self.training:
            self.training = {**self.training, name: TrainingCurve()}
        return self.training[name]

    def has_training_from(self, step: int) -> bool:
        return any(curve.last_step >= step for curve in self.training.values())

    def add(self, event: StoredEvent) -> StoredEvent:
        """Gives the event as it is kept."""
        match event:
            case Evaluation():
                self.by_id[event.id] = event
                if event.confirms is None:
                    self._rankings = {key: _ranked(each, event, key) for key, each in self._rankings.items()}
                    if event.task is not None:
                        self.tasks = self.tasks | {each.task: None for each in event.parts if each.task}
                    self.curve.add(event)
                    self.latest = event
                else:
                    self.confirmations[event.confirms] = event
                self._extend_spans(event)
                self._outlast_failure(event)
                self.evaluations.append(event)
            case Failure():
                self.failures.append(event)
                self.standing_failure, self.has_partial_result = event, False
            case Opening():
                self._rank_by(event.best_by)
                self.openings.append(event)
                self.stop = None
                self.curve.is_reopened = True
            case Recording():
                self.recordings[event.address] = event
            case records.Pin():
                self.pinned.add(event.result_id)
            case records.Baseline():
                self.baseline = None if event.result_id is None else self.by_id.get(event.result_id)
                if self.baseline is not None:
                    self.pinned.add(self.baseline.confirms or self.baseline.id)
            case records.Snapshots():
                files = self.files | {each.result_id: each for each in event.saved}
                gone = [files.pop(result_id) for result_id in event.discarded if result_id in files]
                self.discarded.update({each.name: each for each in gone})
                self.files = files
            case records.Missed():
                self.missed |= Counter(event.counts)
            case records.Dropped():
                self.dropped.append(event)
            case records.Training():
                self.training_curve(event.name).add(event)
                event = self._spool.lighten(event)
            case records.Rewind():
                for curve in self.training.values():
                    curve.rewind(event.step)
            case records.StopRule():
                self.rule, self.stop = event, None
            case records.Stop():
                self.stop = event
        self.events.append(event)
        return event

    def _outlast_failure(self, evaluation: Evaluation) -> None:
        """Old weights that work say nothing of training's. A later task's failure comes just ahead of its result."""
        is_old = evaluation.aside or evaluation.confirms is not None
        if (failure := self.standing_failure) is not None and (failure.aside or not is_old):
            is_its_own = not self.has_partial_result and failure.step == evaluation.step and evaluation.task is not None
            self.has_partial_result = is_its_own and evaluation.on_task(failure.task) is None
            self.standing_failure = failure if self.has_partial_result else None

    def _extend_spans(self, evaluation: Evaluation) -> None:
        step = evaluation.step
        for is_note in (False, True):
            for key, text in {(topic(text), is_note): text for text in named_findings(evaluation, is_note)}.items():
                old = self.findings.get(key) or Span(text, is_note, evaluation, step, step, 0)
                first, last = min(old.first_step, step), max(old.last_step, step)
                self.findings[key] = Span(text, is_note, evaluation, first, last, old.count + 1)

    def _rank_by(self, key: str) -> None:
        if key != self.opening.best_by:
            self.rule = records.StopRule()  # its target was in other units
        if key not in self._rankings:
            rankings: _Rankings = []
            for evaluation in self.scored:
                rankings = _ranked(rankings, evaluation, key)
            # Only an earlier evaluator's choice has a claim to its snapshots.
            self._rankings = {**(self._rankings if self.openings else {}), key: rankings}

    def rankings(self) -> Iterator[Iterator[int]]:
        """For each best_by and each set of settings, the ids of the results from the best down."""
        return ((entry[-1] for entry in order) for each in self._rankings.values() for _, order in each)

    @property
    def scored(self) -> list[Evaluation]:
        return [each for each in list(self.evaluations) if each.confirms is None]

    @property
    def best(self) -> Evaluation | None:
        """Under the current settings: those of the last opening, in the env that was evaluated last."""
        declared, rankings = self.opening.settings.items(), self._rankings.get(self.opening.best_by, ())
        current = (order for e, order in rankings if all(e.settings.get(k) == v for k, v in declared))
        return next((self.by_id[order[0][-1]] for order in current), None)

    @property
    def last_settled(self) -> Evaluation | None:
        """The final result, but for clicks at its step: a click bears the last step given, and may be ahead of that."""
        curve = self.curve.results
        return next(
            (e for e in reversed(curve) if e.step < curve[-1].step or e.provenance.get("request") != "click"), None
        )

    def segment_for(self, draft: Evaluation) -> int:
        if draft.confirms is not None:
            return self.by_id[draft.confirms].segment
        return self.latest.segment + self.curve.is_broken_by(draft) if self.latest else 0

    def protected_ids(self) -> set[int]:
        """Those whose snapshots are never thinned. Earlier settings keep their best too."""
        best = {result_id for ranking in self.rankings() for result_id in islice(ranking, self.opening.keep_best)}
        return best | self.pinned | {each.id for each in (self.latest, self.curve.final) if each}

    @property
    def kept_ids(self) -> frozenset[int]:
        return self.in_memory | (self.files.keys() - self.missing)

    def nearest_kept(self, wanted: Evaluation) -> Evaluation | None:
        """By step, among the results that belong with ``wanted`` if any of those is kept."""
        place = self.curve.place
        kept = (self.by_id[each] for each in self.kept_ids if each in self.by_id)
        return min(kept, key=lambda e: (place(e) != place(wanted), abs(e.step - wanted.step), e.id), default=None)
