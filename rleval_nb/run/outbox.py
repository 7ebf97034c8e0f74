"""What the training thread has for the run. It never waits: another thread shows and stores it."""

import struct
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rleval_nb import threads
from rleval_nb.records import Preview, Rewind, Stop, StopRule, StoredEvent, Training
from rleval_nb.run.journal import Journal
from rleval_nb.throttle import Throttle

_SHOW_SECONDS = 0.25
# Points are stored after a hundredth of the evaluator's age, within these bounds. Each event slows opening the run.
STORE_SECONDS = (2.0, 60.0)
_MAX_UNSTORED = 2**20  # bytes
_PATIENCE_SECONDS = 30.0
_BACKLOG, _YIELD_PERIOD = 2_000, 64  # ticks

_POINT = np.dtype([("step", "<i8"), ("value", "<f8")])
_pack = struct.Struct("<qd").pack  # in one piece, so that an interrupt cannot part a step from its value

_Points = defaultdict[str, bytearray]


class Outbox:
    def __init__(self, journal: Journal) -> None:
        self._journal = weakref.ref(journal)
        self._holding: Journal | None = None  # while anything is on its way, the run has to last
        self.details: dict[str, Mapping[str, Any]] = {}  # by the curve's name
        self.before_flush: Callable[[], Callable[[], object] | None] = lambda: None  # a weak method
        self._open, self._unstored = _Points(bytearray), _Points(bytearray)
        self._closed: deque[_Points | StoredEvent] = deque()
        self._lock, self._moving = threading.RLock(), threading.RLock()
        self._adds = 0  # since the points were last taken
        self._born = self._stored_at = time.monotonic()
        self._throttle = Throttle(self._work, _SHOW_SECONDS, "rleval-outbox")

    def add(self, step: int, points: Iterable[tuple[str, float]]) -> None:
        with self._lock:
            buffers = self._open
            for name, value in points:
                buffers[name] += _pack(step, value)
            self._holding, self._adds = self._journal(), self._adds + 1
        self._throttle.wake()
        if self._adds % _YIELD_PERIOD == 0 and self._adds > _BACKLOG:
            time.sleep(0)  # or the other thread would wait 5 ms for the GIL after each of its calls, and fall behind

    def add_many(self, step: int, name: str, values: Sequence[float]) -> None:
        points = np.empty(len(values), _POINT)
        points["step"], points["value"] = step, values
        with self._lock:
            self._open[name] += points.tobytes()
        self.add(step, ())

    def post(self, event: StoredEvent) -> None:
        """It is stored soon, after the points that came before it."""
        with self._lock:
            self._close()
            self._closed.append(event)
            self._holding = self._journal()
        self._throttle.wake()

    def _close(self) -> None:
        with self._lock:
            if self._open:
                closed, self._open, self._adds = self._open, _Points(bytearray), 0
                self._closed.append(closed)

    def _stretches(self, points: _Points) -> list[Training]:
        arrays = {name: np.frombuffer(content, _POINT) for name, content in points.items() if content}
        return [Training(name, a["step"], a["value"], self.details.get(name, {})) for name, a in arrays.items()]

    def _store(self, journal: Journal, *events: StoredEvent) -> None:
        unstored, self._unstored, self._stored_at = self._unstored, _Points(bytearray), time.monotonic()
        if unstored or events:
            journal.add(*self._stretches(unstored), *events)

    def _is_due(self) -> bool:
        now, (least, most) = time.monotonic(), STORE_SECONDS
        is_old = now - self._stored_at >= min(max(least, (now - self._born) / 100), most)
        return is_old or sum(map(len, self._unstored.values())) > _MAX_UNSTORED

    def _work(self, stores_all: bool = False) -> bool:
        if (journal := self._holding) is None:
            return False
        with self._moving, journal.reporting("Storing the training curves"):
            self._close()
            items = [self._closed.popleft() for _ in range(len(self._closed))]
            # A loop may give another target at each call. The last rule and the last stop say all that holds now.
            outdated = set([place for place, each in enumerate(items) if isinstance(each, Stop | StopRule)][:-2])
            for item in (each for place, each in enumerate(items) if place not in outdated):
                if isinstance(item, dict):
                    for stretch in self._stretches(item):
                        journal.history.training_curve(stretch.name).preview(stretch)
                        self._unstored[stretch.name] += item[stretch.name]
                    journal.publish(Preview())
                elif not isinstance(item, Rewind) or journal.history.has_training_from(item.step):
                    self._store(journal, item)
            if stores_all or self._is_due():
                self._store(journal)
            with self._lock:
                self._holding = journal if self._open or self._closed or self._unstored else None
        return self._holding is not None

    def flush(self) -> None:
        """Waits until the run has it all, and leaves no thread behind."""
        if (collect := self.before_flush()) is not None:
            collect()
        if self._holding is None or threads.run_whole(lambda: self._work(stores_all=True), _PATIENCE_SECONDS):
            self._throttle.drain()
