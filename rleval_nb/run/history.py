"""The events of a run, and what follows from them."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from rleval_nb import records
from rleval_nb.findings import topic
from rleval_nb.records import Evaluation, Failure, Opening, Recording, SnapshotFile, StoredEvent
from rleval_nb.run.curve import Curve

_UNOPENED = Opening("run", {}, {})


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
        self.dropped: list[records.Dropped] = []
        self.missed: Counter[str] = Counter()  # a writer counts here at once, and stores the totals later
        self.openings: list[Opening] = []
        self.recordings: dict[tuple[int, int], Recording] = {}
        self.confirmations: dict[int, Evaluation] = {}  # the newest, by the id that it confirms
        self.findings: dict[tuple[str, bool], Span] = {}  # by topic, and whether it is a note
        self.pinned: set[int] = set()
        self.files: dict[int, SnapshotFile] = {}  # swapped, never changed
        self.discarded: dict[str, SnapshotFile] = {}  # by name
        self.in_memory: frozenset[int] = frozenset()  # the results whose snapshots a writer holds
        self.missing: frozenset[int] = frozenset()  # those whose files a writer has found gone
        self.baseline: Evaluation | None = None
        self.latest: Evaluation | None = None
        # For each set of settings, the last used first: the best evaluations first, and the earliest on ties.
        self._rankings: list[tuple[Mapping[str, object], list[tuple[float, int]]]] = []

    @property
    def opening(self) -> Opening:
        return self.openings[-1] if self.openings else _UNOPENED

    @property
    def name(self) -> str:
        return self.opening.name

    @property
    def next_id(self) -> int:
        return self.evaluations[-1].id + 1 if self.evaluations else 1

    def add(self, event: StoredEvent) -> None:
        match event:
            case Evaluation():
                self.by_id[event.id] = event
                if event.confirms is None:
                    self._rank(event)
                    self.curve.add(event)
                    self.latest = event
                else:
                    self.confirmations[event.confirms] = event
                self._extend_spans(event)
                self.evaluations.append(event)
            case Failure():
                self.failures.append(event)
            case Opening():
                self.openings.append(event)
                self.curve.is_reopened = True
            case Recording():
                self.recordings[event.result_id, event.episode] = event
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

    def rankings(self) -> Iterator[Iterator[int]]:
        """For each set of settings, the ids of its results from the best down."""
        return ((result_id for _, result_id in order) for _, order in self._rankings)

    @property
    def scored(self) -> list[Evaluation]:
        return [each for each in list(self.evaluations) if each.confirms is None]

    @property
    def best(self) -> Evaluation | None:
        """Under the current settings: those of the last opening, in the env that was evaluated last."""
        declared = self.opening.settings.items()
        current = (order for settings, order in self._rankings if all(settings.get(k) == v for k, v in declared))
        return next((self.by_id[order[0][1]] for order in current), None)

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
