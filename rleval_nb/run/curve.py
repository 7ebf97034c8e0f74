"""Which results tell the story of training, once it has been resumed or restarted."""

from bisect import bisect_left
from operator import attrgetter
from typing import Literal

from rleval_nb.records import Evaluation

Place = Literal["curve", "earlier", "aside"]
_STEP = attrgetter("step")


class Curve:
    """Give it each result in order, confirmations aside. ``results`` is by step, and is only appended to or swapped."""

    def __init__(self) -> None:
        self.results: list[Evaluation] = []
        self.version = 0  # changes whenever it does more than grow at its end
        self.is_reopened = False  # whether a new evaluator has begun since the last result of training
        self._ids: set[int] = set()
        self._left_aside: set[int] = set()
        self._stepless: list[Evaluation] = []  # only the next real step shows whether training resumed or restarted

    @property
    def final(self) -> Evaluation | None:
        return next(reversed(self.results), None)

    def place(self, evaluation: Evaluation) -> Place:
        if evaluation.id in self._ids:
            return "curve"
        is_aside = evaluation.aside or evaluation.confirms is not None or evaluation.id in self._left_aside
        return "aside" if is_aside else "earlier"

    def has_no_step_for(self, is_counted: bool) -> bool:
        """Whether it goes by training steps, among which a result that only counts requests has no place."""
        return is_counted and (final := self.final) is not None and not final.counted and final.step > 0

    def _before(self, new: Evaluation, results: list[Evaluation]) -> list[Evaluation]:
        """Those of ``results`` that lead up to ``new``. The same list, if all of them do."""
        if not results or results[-1].aside or not results[-1].measures_as(new):
            return []
        last = results[-1].step
        back = new.step if new.step < last or self.is_reopened or new.counted else last + 1
        back = back if new.back_to is None else min(back, new.back_to)
        return results[: bisect_left(results, back, key=_STEP)] if back <= last else results

    def is_broken_by(self, new: Evaluation) -> bool:
        """Whether ``new`` begins another attempt."""
        final = self.final
        if new.aside or final is None or final.aside or self.has_no_step_for(new.counted):
            return False
        return self._before(new, self.results) is not self.results

    def add(self, new: Evaluation) -> None:
        if new.aside:
            return self._add_aside(new)
        if self.has_no_step_for(new.counted):
            self._left_aside.add(new.id)
            self._stepless = [*self._before(new, self._stepless), new]
            return
        before, stepless, self._stepless = self._before(new, self.results), self._stepless, []
        if stepless and not any(each.step and not each.counted for each in before):  # a restart, which they began
            before = self._before(new, stepless) or before
            self._left_aside -= {each.id for each in before}
        self.is_reopened = False
        self._set(before, new)

    def _add_aside(self, new: Evaluation) -> None:
        """A run that scores nothing but snapshots has no other curve, so the first of each step stands in for one."""
        results = self.results
        if results and not results[-1].aside:
            return
        if not results or not results[-1].measures_as(new):
            self._set([], new)
        elif (index := bisect_left(results, new.step, key=_STEP)) == len(results):
            self._set(results, new)
        elif results[index].step != new.step:
            self._set([*results[:index], new, *results[index:-1]], results[-1])

    def _set(self, before: list[Evaluation], last: Evaluation) -> None:
        if before is self.results or not (before or self.results):
            self._ids.add(last.id)
            self.results.append(last)
        else:
            self._ids, self.results = {last.id, *(each.id for each in before)}, [*before, last]
            self.version += 1
