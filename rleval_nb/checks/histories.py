"""Whether the weights and the statistics of one result fit those of the results before it."""

from collections.abc import Iterator

from rleval_nb.checks.base import Check
from rleval_nb.checks.samples import running
from rleval_nb.checks.state import TITLE
from rleval_nb.records import Evaluation, Finding

_PAUSES = 3  # a standstill is one that lasts this many results, and this many times as long as any before
_WARM_UP = 5  # results, before weights that have hardly ever moved are mentioned
_REMEMBERED = 1_000


def _follows_training(evaluation: Evaluation) -> bool:
    is_old = evaluation.aside or evaluation.is_checkpoint or evaluation.confirms is not None
    return not is_old and evaluation.weights_checksum is not None


class Standstill(Check):
    codes, title = ("static-weights",), TITLE

    def __init__(self) -> None:
        self._checksum: int | None = None
        self._step = self._since = self._results = self._longest_pause = 0
        self._moves, self._has_restarted = 0, False

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        if evaluation.counted or not _follows_training(evaluation):
            return
        step, is_first = evaluation.step, self._checksum is None
        if (moved := evaluation.weights_checksum != self._checksum) or step < self._step:
            self._moves += moved and not is_first
            self._has_restarted = self._moves > 0 and step < self._step
            self._longest_pause = 0 if is_first else max(self._longest_pause, step - self._since)
            self._since, self._results = step, 0
        else:
            self._results += step > self._step
        self._checksum, self._step = evaluation.weights_checksum, step
        text = f"The weights have stood still since step {self._since:,}, while the steps went on."
        # Only from the second move on is there a whole pause to go by.
        is_long = self._results >= _PAUSES and step - self._since > _PAUSES * self._longest_pause
        if (self._has_restarted and self._results) or (self._moves > 1 and is_long):
            cure = "If the policy was built again, this evaluator still has the old one: create it again too."
            yield Finding("static-weights", f"{text} {cure}")
        elif self._moves <= 1 and self._results >= _WARM_UP:
            text += " That is usual in a warm-up. Otherwise training updates another object than `policy`."
            yield Finding("static-weights", text, is_note=True)


class OldWeights(Check):
    codes, title = ("newer-statistics",), TITLE

    def __init__(self) -> None:
        self._counts: dict[int | None, float] = {}  # by the weights, the count of samples that they last came with
        self._checksum: int | None = None
        self._step, self._count = 0, 0.0  # of the last result whose weights were current

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        count = sum(each.count or 0 for each, _ in running(evaluation) if each.source == "train_env")
        if not count or not _follows_training(evaluation):
            return
        checksum, is_given = evaluation.weights_checksum, evaluation.provenance["weights"] != "policy"
        is_known = checksum != self._checksum and self._counts.get(checksum, count) < count
        is_earlier = is_given and not evaluation.counted and evaluation.step < self._step and count >= self._count
        # Training that has started over goes on collecting, and each of its results has more samples.
        if is_earlier and self._counts.get(None, count) != count:
            is_earlier = False
        if is_known or is_earlier:
            self._counts[None] = count
            text = "These weights are from an earlier step, and the normaliser statistics are train_env's of now. "
            text += "Score a Snapshot, which holds both, or pass the statistics of that time in weights_dict."
            yield Finding("newer-statistics", text)
            return
        self._counts.pop(None, None)
        self._counts[checksum], self._checksum, self._step, self._count = count, checksum, evaluation.step, count
        if len(self._counts) > _REMEMBERED:
            del self._counts[next(iter(self._counts))]
