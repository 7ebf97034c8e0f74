"""When training should stop: at a confirmed target, after too many evaluations without a new best, or on a click."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rleval_nb import stats
from rleval_nb.engine.engine import Engine
from rleval_nb.engine.requests import CONFIRMATION_EPISODES, Confirm, Tasks
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Evaluation, Event, Finding, Stop, StopRule
from rleval_nb.result import SUCCESS_RATES, interval_of, rank
from rleval_nb.run.curve import Curve

_HIGHEST_RATE = stats.wilson_interval(np.ones(CONFIRMATION_EPISODES))[0]  # that a confirmation can show
_WORST = (-math.inf, -math.inf)

Cell = tuple[str, str] | None  # which cell of a notebook, and which execution of it


class _Streak:
    """How many results at the end of the curve brought no new best. Clicks and ids up to ``floor`` add nothing."""

    def __init__(self, key: str, floor: int) -> None:
        self._key, self._floor = key, floor
        self.warm_up = -1  # the last step before learning starts
        self._version, self._seen, self._best, self._length = -1, 0, _WORST, 0

    def forgive(self, floor: int) -> None:
        self._floor, self._length = floor, 0

    def of(self, curve: Curve) -> int:
        if curve.version != self._version:
            self._version, self._seen, self._best, self._length = curve.version, 0, _WORST, 0
        for each in curve.results[self._seen :]:
            self._seen += 1
            if (ranked := rank(each, self._key)) > self._best:
                self._best, self._length = ranked, 0
            elif each.id > self._floor and each.step > self.warm_up and each.provenance.get("request") != "click":
                self._length += self._best[0] > -math.inf  # there is no best to beat while the key has no number
        return self._length


class Stopper:
    """Follows the results on the engine's thread, and answers on the training thread. Neither waits for the disk.

    Only results of this attempt at training count: those of this evaluator, since its steps last went back.
    """

    def __init__(self, engine: Engine, tasks: Tasks, key: str) -> None:
        self._engine, self._journal, self._key = weakref.ref(engine), engine.journal, key
        self._tasks = tasks if any(key.startswith(f"{each.task}/") for each in tasks[1:]) else tasks[:1]
        stops = (each for each in self._journal.history.events if isinstance(each, Stop))
        self._streak = _Streak(key, max((each.details.get("last_result", 0) for each in stops), default=0))
        self._lock = threading.RLock()
        self._rule = StopRule()  # the target and the patience that were given last
        self._posted: StopRule | None = None
        self.is_pressed = self.is_resting = self._has_paused = False
        self._cell: Cell = None
        self._stopped_in: Cell = None
        self.restart()

    @property
    def is_asked(self) -> bool:
        return self._posted is not None

    def restart(self) -> None:
        """Training's steps have gone back."""
        with self._lock:
            self._first_serial = engine.submitted if (engine := self._engine()) else 0
            self._own: set[int] = set()
            self._untried: dict[int, tuple[float, float]] = {}  # the ranks of results, by id
            self._highest = -math.inf  # at least as high as any of those, which spares most calls a look at them
            self._bound, self._confirmed = -math.inf, 0  # the highest that was confirmed, and for which result
            self._stale = self._longest = 0  # the streak, and the longest that has stopped training
            self._stopped_at: int | None = None
            self.pause()

    def pause(self) -> None:
        """The loop has ended, as far as a new cell or a new ``learn`` shows. Another one brings its own rule."""
        self._has_paused = True

    def _note_cell(self, cell: Cell) -> None:
        """Running the stopped cell again is a new loop even at the same step, which a ``while`` asks at."""
        if cell is not None and cell != self._cell:
            self._cell, self._has_paused = cell, True
            if self._stopped_in is not None and cell[0] == self._stopped_in[0]:
                self._stopped_at = None

    def begin(self, warm_up: int) -> None:
        """A ``learn`` begins, which no earlier press was meant for, and which updates nothing up to ``warm_up``."""
        self.pause()
        self.is_pressed, self._streak.warm_up = False, warm_up

    def rest(self) -> None:
        """Starts no more confirmations, until it is asked again."""
        self._rule, self.is_resting = StopRule(), True

    def press(self) -> None:
        self.is_pressed = True

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Evaluation) or (engine := self._engine()) is None:
            return
        history, ticket = self._journal.history, engine.running
        if event.confirms is not None:
            return self._note_confirmation(event, event.confirms)
        if event.aside or event.is_checkpoint or history.curve.place(event) != "curve":
            return
        with self._lock:
            if ticket is not None and ticket.serial >= self._first_serial:
                kept = history.kept_ids
                self._untried = {i: each for i, each in self._untried.items() if i in kept}
                self._untried[event.id], self._stale = rank(event, self._key), self._streak.of(history.curve)
                self._own.add(event.id)
                self._highest = max(self._highest, self._untried[event.id][0])
                if self._journal.stop is None:
                    self._confirm_next(engine)

    def _note_confirmation(self, confirmation: Evaluation, result_id: int) -> None:
        if result_id not in self._own or len(confirmation.episodes) < CONFIRMATION_EPISODES:
            return
        interval, value = interval_of(confirmation, self._key), rank(confirmation, self._key)[0]
        bound, target = value if interval is None else interval[0], self._rule.target
        if interval is None and target is not None and math.isfinite(value):
            text = f"best_by='{self._key}' has no figure for each episode, and so no interval. The target counts as "
            text += f"confirmed if its value on {CONFIRMATION_EPISODES} fresh seeds reaches it, which luck can do. "
            self._journal.report(Finding("unconfirmable-target", f"{text}Use success_key or info_metrics."), once=True)
        if target is not None and bound >= target:
            with suppress(EvaluationError):  # a later result has thinned it out already
                self._journal.pin(confirmation)
        with self._lock:
            self._untried.pop(result_id, None)
            if bound > self._bound and result_id in self._own:
                self._bound, self._confirmed = bound, result_id

    def _is_beyond_reach(self, target: float | None) -> bool:
        return target is not None and self._key.rpartition("/")[2] in SUCCESS_RATES and target > _HIGHEST_RATE

    def _confirm_next(self, engine: Engine) -> None:
        """The best that reaches the target. One at a time, so that confirmations cannot crowd out the curve."""
        target, history = self._rule.target, self._journal.history
        if target is None or self._bound >= target or self._is_beyond_reach(target):
            return
        if reaching := [(ranked, i) for i, ranked in self._untried.items() if ranked[0] >= target]:
            del self._untried[chosen := max(reaching)[1]]
            if chosen in history.kept_ids:
                engine.submit(Confirm.unopened(history.by_id[chosen], CONFIRMATION_EPISODES, self._tasks), "target")

    def _reasons(self, target: float | None, patience: int | None) -> list[str]:
        reasons = ["target"] if target is not None and self._bound >= target else []
        reasons += ["patience"] if patience is not None and max(self._stale, self._longest) >= patience else []
        return reasons + ["user"] * self.is_pressed

    def _post_rule(self) -> None:
        if self._is_beyond_reach(self._rule.target):
            text = f"target={self._rule.target:g} cannot be confirmed, and will not stop training. Even with "
            text += f"{CONFIRMATION_EPISODES} successes in a row, the rate's interval begins at {_HIGHEST_RATE:.3f}. "
            text += "Choose a target up to that."
            self._journal.report(Finding("unconfirmable-target", text), once=True)
        self._posted = self._rule
        self._journal.post_stop(self._rule)

    def _post_stop(self, reason: str, step: int, cell: Cell) -> None:
        details: dict[str, float] = {"last_result": self._journal.history.next_id - 1}
        details |= {"result": self._confirmed, "low": self._bound} if reason == "target" else {}
        self._stopped_at, self._stopped_in, self._cell = step, cell, cell
        self._longest = self._stale if reason == "patience" else self._longest
        self._journal.post_stop(Stop(reason, step, details, time.time()))

    def should_stop(self, target: float | None, patience: int | None, step: int, cell: Callable[[], Cell]) -> bool:
        """A stop stays on record until training has gone on, and its reason holds no longer."""
        with self._lock:
            stop, rule, self.is_resting = self._journal.stop, self._rule, False
            if stop is not None:  # looking the cell up costs more than all the rest
                self._note_cell(cell())
            goes_on = stop is None or step != self._stopped_at
            if self._has_paused and goes_on:
                self._has_paused, rule = False, StopRule()
                if stop is not None:  # the user has chosen to go on
                    self.is_pressed, self._stale, self._longest = False, 0, 0
                    self._streak.forgive(self._journal.history.next_id - 1)
            given = rule.target if target is None else target, rule.patience if patience is None else patience
            self._rule = rule = rule if given == (rule.target, rule.patience) else StopRule(*given)
            reasons = self._reasons(target, patience)
            if stop is None or (goes_on and stop.reason not in self._reasons(*given)):
                if stop is not None or (rule is not self._posted and rule != self._posted):
                    self._post_rule()
                if reasons:
                    self._post_stop(reasons[0], step, cell())
            if not reasons and target is not None and self._highest >= target:
                self._catch_up()
            return bool(reasons)

    def _catch_up(self) -> None:
        """For results from before the target was known. A busy engine gets to them after its own result."""
        if (engine := self._engine()) is not None and engine.running is None:
            self._confirm_next(engine)
            self._highest = max((value for value, _ in self._untried.values()), default=-math.inf)
