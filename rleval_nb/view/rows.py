"""Evaluations as the JSON rows that figures are bound to."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rleval_nb import stats
from rleval_nb.comparison import compare_evaluations
from rleval_nb.records import MAX_FEATURES, NO_SEED, Evaluation, Normalizer, group_edges, key_label
from rleval_nb.result import agent_metrics, info_figures, success_flags
from rleval_nb.run.curve import Curve
from rleval_nb.view import words

Row = dict[str, Any]

# In a long history, normaliser statistics are shown for this many features times evaluations.
_CELLS = 60_000
_RECENT = 20
_CURVE = -1  # in place of a segment: the curve is one line, however often training was resumed
_EXACT_IN_BROWSER = 2**53


def normalizer_id(normalizer: Normalizer) -> str:
    return f"{key_label(normalizer.key)} ({normalizer.model_id})"


def feature_labels(normalizer: Normalizer) -> list[str]:
    if normalizer.size <= MAX_FEATURES:
        return [normalizer.feature(index) for index in range(normalizer.size)]
    return [f"{start}–{end - 1}" for start, end in pairwise(group_edges(normalizer.size).tolist())]


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class RowBuilder:
    """Give it evaluations in order: drift counts from the start of each line. Rows hold for one curve version."""

    def __init__(self, curve: Curve, exact: bool = False) -> None:
        self._curve, self._exact = curve, exact
        self._origins: dict[tuple[str, int, int], np.ndarray] = {}
        self._about: dict[str | None, object] = {}  # by task

    def line(self, evaluation: Evaluation) -> int | None:
        return {"curve": _CURVE, "earlier": evaluation.segment, "aside": None}[self._curve.place(evaluation)]

    def _listed(self, values: np.ndarray, digits: int = 6) -> list[float | None]:
        return [finite(value if self._exact else float(f"{value:.{digits}g}")) for value in values.tolist()]

    def _normalizer(self, normalizer: Normalizer, line: int | None) -> tuple[str, Row]:
        name, shown = normalizer_id(normalizer), normalizer.summary()
        loc, scale = shown.loc.ravel(), shown.scale.ravel()
        origin = loc if line is None else self._origins.setdefault((name, line, shown.size), loc)
        row = {
            "count": shown.count,
            "loc": self._listed(loc),
            "scale": self._listed(scale, 4),
            "drift": self._listed((loc - origin) / scale, 3),
        }
        for field, values in zip(
            ("mean", "std", "min", "max"), () if shown.inputs is None else shown.inputs, strict=False
        ):
            row[field] = self._listed(values, 3)
        return name, row

    def build(
        self,
        evaluation: Evaluation,
        baseline: Evaluation | None,
        with_normalizers: bool = True,
        is_headline: bool = True,
    ) -> Row:
        episodes = evaluation.episodes
        row: Row = {
            "id": evaluation.id,
            "step": evaluation.step,
            "place": self._curve.place(evaluation),
            "segment": (line := self.line(evaluation)),
            "confirms": evaluation.confirms,
            "return": _estimate(evaluation.mean, evaluation.interval),
            "length": _estimate(stats.mean(episodes["length"]), stats.t_interval(episodes["length"])),
            "returns": self._listed(episodes["return"], 17),
            "lengths": episodes["length"].tolist(),
            "seeds": _seeds(episodes["seed"].tolist()),
            # One digit for each episode: 1 is terminated, 2 is truncated, 3 is both.
            "ends": _digits(episodes["terminated"], episodes["truncated"]),
            "metrics": {name: finite(float(value)) for name, value in evaluation.metrics.items()},
            "agents": agent_metrics(evaluation),
        }
        if evaluation.task is not None:
            row["task"] = evaluation.task
        if evaluation.other_tasks:
            row["others"] = [self.build(each, baseline, with_normalizers, False) for each in evaluation.other_tasks]
        if evaluation.info:
            row["figures"] = {name: self._listed(values, 17) for name, values in evaluation.info.items()}
            figures = info_figures(evaluation).items()
            row["info"] = {name: _estimate(stats.mean(values), stats.t_interval(values)) for name, values in figures}
        if evaluation.measures_success:
            row["successes"] = _successes(evaluation)
            for name, flags in success_flags(evaluation).items():
                row[name] = _estimate(stats.mean(flags), stats.wilson_interval(flags))
        if evaluation.confirms is None and with_normalizers:
            row["normalizers"] = dict(self._normalizer(each, line) for each in evaluation.normalizers)
        own = baseline and (baseline.on_task(evaluation.task) or (baseline if is_headline else None))
        if own is not None and evaluation.confirms is None and evaluation.id >= own.id:
            comparison = compare_evaluations(evaluation, own)
            row["difference"] = _estimate(comparison.difference, comparison.interval)
        about = (evaluation.warnings, evaluation.notes, evaluation.settings, evaluation.provenance)
        if about != self._about.get(evaluation.task):  # otherwise the reader takes it from this task's row before
            self._about[evaluation.task] = about
            details = words.describe({**evaluation.settings, **evaluation.provenance})
            row["about"] = {"warnings": evaluation.warnings, "notes": evaluation.notes, "details": details}
            row["about"]["checks"] = words.checks(evaluation)
        return row

    def build_all(
        self, evaluations: Sequence[Evaluation], baseline: Evaluation | None, best: Evaluation | None
    ) -> list[Row]:
        cells = sum(min(n.size, MAX_FEATURES) + 3 for each in evaluations for p in each.parts for n in p.normalizers)
        stride = 1 if self._exact else max(1, math.ceil(cells / _CELLS))
        rows, lines = [], set[int | None]({None})
        for position, evaluation in enumerate(evaluations):
            starts_line = (line := self.line(evaluation)) not in lines
            lines.add(line)
            shown = position % stride == 0 or position >= len(evaluations) - _RECENT or evaluation is best
            rows.append(self.build(evaluation, baseline, shown or starts_line or evaluation is self._curve.final))
        return rows


def _seeds(seeds: list[int]) -> int | list[int] | list[str]:
    """Only the first, if they count up from it."""
    if seeds[0] == NO_SEED:
        return ["unknown"] * len(seeds)
    if max(seeds) > _EXACT_IN_BROWSER:
        return list(map(str, seeds))
    return seeds[0] if seeds == list(range(seeds[0], seeds[0] + len(seeds))) else seeds


def _estimate(mean: float, interval: stats.Interval | None) -> list[float | None]:
    return [finite(value) for value in (mean, *(interval or (mean, mean)))]


def _successes(evaluation: Evaluation) -> str:
    """One digit for each episode: 1 is ever, 3 is at the end too, 4 is not measured, 5 is ever with the end open."""
    digits = list(_digits(evaluation.episodes["succeeded"], evaluation.episodes["succeeded_at_end"]))
    for index in evaluation.unmeasured.get("succeeded_at_end", ()):
        digits[index] = "5" if digits[index] == "1" else digits[index]
    for index in evaluation.unmeasured.get("succeeded", ()):
        digits[index] = "4"
    return "".join(digits)


def _digits(ones: np.ndarray, twos: np.ndarray) -> str:
    return (ones.view(np.uint8) + 2 * twos.view(np.uint8) + ord("0")).astype(np.uint8).tobytes().decode()
