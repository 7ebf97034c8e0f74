"""Evaluations as the JSON rows that figures are bound to."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rleval_nb import stats
from rleval_nb.comparison import compare_evaluations
from rleval_nb.records import Evaluation, Normalizer, key_label
from rleval_nb.result import SUCCESS_RATES, agent_metrics
from rleval_nb.view import summary

Row = dict[str, Any]

MAX_FEATURES = 512
FEATURE_GROUPS = 64
# In a long history, normaliser statistics are shown for this many features times evaluations.
_CELLS = 60_000
_RECENT = 20


def normalizer_id(normalizer: Normalizer) -> str:
    return f"{key_label(normalizer.key)} ({normalizer.model_id})"


def _groups(size: int) -> np.ndarray:
    return np.linspace(0, size, FEATURE_GROUPS, endpoint=False).astype(int)


def feature_labels(normalizer: Normalizer) -> list[str]:
    size = normalizer.loc.size
    if size <= MAX_FEATURES:
        return [normalizer.feature(index) for index in range(size)]
    starts = _groups(size).tolist()
    return [f"{start}–{end - 1}" for start, end in zip(starts, [*starts[1:], size], strict=True)]


def _shown(values: np.ndarray, reduce: np.ufunc | None = None) -> np.ndarray:
    """Pixel-sized statistics are summarised over runs of neighbouring features."""
    values = values.ravel()
    if values.size <= MAX_FEATURES:
        return values
    starts = _groups(values.size)
    if reduce is not None:
        return reduce.reduceat(values, starts)
    return np.add.reduceat(values.astype(float), starts) / np.diff([*starts, values.size])


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class RowBuilder:
    """Give it evaluations in order: drift counts from the start of each segment."""

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact
        self._origins: dict[str, tuple[int, np.ndarray]] = {}
        self._about: object = None

    def _listed(self, values: np.ndarray, digits: int = 6) -> list[float | None]:
        return [finite(value if self._exact else float(f"{value:.{digits}g}")) for value in values.tolist()]

    def _normalizer(self, normalizer: Normalizer, segment: int) -> tuple[str, Row]:
        name = normalizer_id(normalizer)
        origin = self._origins.get(name)
        if origin is None or origin[0] != segment or origin[1].shape != normalizer.loc.shape:
            origin = self._origins[name] = segment, normalizer.loc
        row = {
            "count": normalizer.count,
            "loc": self._listed(_shown(normalizer.loc)),
            "scale": self._listed(_shown(normalizer.scale), 4),
            "drift": self._listed(_shown((normalizer.loc - origin[1]) / normalizer.scale), 3),
        }
        if normalizer.inputs is not None:
            reducers = {"mean": None, "std": None, "min": np.minimum, "max": np.maximum}
            for (field, reduce), values in zip(reducers.items(), normalizer.inputs, strict=True):
                row[field] = self._listed(_shown(values, reduce), 3)
        return name, row

    def build(self, evaluation: Evaluation, baseline: Evaluation | None, with_normalizers: bool = True) -> Row:
        episodes = evaluation.episodes
        seeds = episodes["seed"].tolist()
        row: Row = {
            "id": evaluation.id,
            "step": evaluation.step,
            "segment": evaluation.segment,
            "confirms": evaluation.confirms,
            "return": _estimate(evaluation.mean, evaluation.interval),
            "length": _estimate(stats.mean(episodes["length"]), stats.t_interval(episodes["length"])),
            "returns": self._listed(episodes["return"], 17),
            "lengths": episodes["length"].tolist(),
            "seeds": seeds[0] if seeds == list(range(seeds[0], seeds[0] + len(seeds))) else seeds,
            # One digit for each episode: 1 is terminated, 2 is truncated, 3 is both.
            "ends": _digits(episodes["terminated"], episodes["truncated"]),
            "metrics": {name: finite(float(value)) for name, value in evaluation.metrics.items()},
            "agents": agent_metrics(evaluation),
        }
        if evaluation.measures_success:
            row["successes"] = _digits(episodes["succeeded"], episodes["succeeded_at_end"])
            for name, column in SUCCESS_RATES.items():
                row[name] = _estimate(stats.mean(episodes[column]), stats.wilson_interval(episodes[column]))
        if evaluation.confirms is None and with_normalizers:
            row["normalizers"] = dict(self._normalizer(each, evaluation.segment) for each in evaluation.normalizers)
        if baseline is not None and evaluation.confirms is None and evaluation.id >= baseline.id:
            comparison = compare_evaluations(evaluation, baseline)
            row["difference"] = _estimate(comparison.difference, comparison.interval)
        about = (evaluation.warnings, evaluation.notes, evaluation.settings, evaluation.provenance)
        if about != self._about:  # otherwise the reader takes it from the row before
            self._about = about
            details = summary.describe({**evaluation.settings, **evaluation.provenance})
            row["about"] = {"warnings": evaluation.warnings, "notes": evaluation.notes, "details": details}
        return row

    def build_all(
        self, evaluations: Sequence[Evaluation], baseline: Evaluation | None, best: Evaluation | None
    ) -> list[Row]:
        cells = sum(min(n.loc.size, MAX_FEATURES) + 3 for each in evaluations for n in each.normalizers)
        stride = 1 if self._exact else max(1, math.ceil(cells / _CELLS))
        rows, segment = [], None
        for position, evaluation in enumerate(evaluations):
            starts_segment = evaluation.confirms is None and evaluation.segment != segment
            segment = evaluation.segment if evaluation.confirms is None else segment
            shown = position % stride == 0 or position >= len(evaluations) - _RECENT or evaluation is best
            rows.append(self.build(evaluation, baseline, shown or starts_segment))
        return rows


def _estimate(mean: float, interval: stats.Interval | None) -> list[float | None]:
    return [finite(value) for value in (mean, *(interval or (mean, mean)))]


def _digits(ones: np.ndarray, twos: np.ndarray) -> str:
    return (ones.view(np.uint8) + 2 * twos.view(np.uint8) + ord("0")).astype(np.uint8).tobytes().decode()
