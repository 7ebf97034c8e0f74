"""Whether one result, or one group of runs, is better than another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rleval_nb import stats
from rleval_nb.records import NO_SEED, Evaluation, Finding

FEW_RUNS = 5
_UNEVEN_ENDS = 0.25  # of the furthest step


@dataclass(frozen=True)
class Comparison:
    """Says whether ``a`` scored higher than ``b``. ``compare`` and ``Study.compare`` return one.

    Attributes:
        difference: This is the mean score of ``a`` minus that of ``b``.
        interval: This is the 95% interval of the difference, or None if a side has only one episode or run.
        paired: This is true if the episodes were compared seed by seed.
        warnings: These strings give the reasons why the comparison may mislead. Each ends with its ``[code]``.
    """

    difference: float
    interval: stats.Interval | None
    paired: bool
    warnings: tuple[str, ...] = ()

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        """This is ``"better"`` or ``"worse"`` if the interval excludes zero, and otherwise ``"inconclusive"``."""
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "inconclusive"
        return "better" if self.difference > 0 else "worse"

    def __repr__(self) -> str:
        interval = self.interval and tuple(float(f"{bound:.4g}") for bound in self.interval)
        figures = f"difference={self.difference:.4g}, interval={interval}"
        return f"Comparison(verdict={self.verdict!r}, {figures}, paired={self.paired})"


def differing_settings(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """The settings that change what a return measures, among those that differ."""
    names = {name for each in settings for name in each} - {"seed", "num_trajectories"}
    return sorted(name for name in names if any(each.get(name) != settings[0].get(name) for each in settings))


def _differing(evaluations: Sequence[Evaluation]) -> list[str]:
    found = differing_settings([each.settings for each in evaluations])
    # Two tasks may differ in what no setting shows, such as a mass.
    return found + ["task"] * (len({each.task for each in evaluations} - {None}) > 1)


def _settings_warnings(evaluations: Sequence[Evaluation]) -> tuple[str, ...]:
    names = [name for name in _differing(evaluations) if name != "seeding"]
    if not names:
        return ()
    text = f"The evaluation settings differ ({', '.join(names)}), so the scores may measure different things."
    return (str(Finding("settings-differ", text)),)


def have_same_seeds(a: Evaluation, b: Evaluation) -> bool:
    return np.array_equal(a.episodes["seed"], b.episodes["seed"]) and a.episodes["seed"][0] != NO_SEED


def compare_evaluations(a: Evaluation, b: Evaluation, paired: bool | None = None) -> Comparison:
    if paired and not have_same_seeds(a, b):
        raise ValueError("paired=True needs results with equal seeds. Give both the same seed and num_trajectories.")
    if paired or (paired is None and have_same_seeds(a, b) and not _differing([a, b])):
        differences = a.returns - b.returns
        return Comparison(stats.mean(differences), stats.t_interval(differences), paired=True)
    return Comparison(a.mean - b.mean, stats.welch_interval(a.returns, b.returns), False, _settings_warnings([a, b]))


def compare_finals(a: Sequence[Evaluation], b: Sequence[Evaluation]) -> Comparison:
    """Compares two groups of runs, given each run's final evaluation."""
    warnings = _settings_warnings([*a, *b])
    if min(len(a), len(b)) < FEW_RUNS:
        text = f"Only {len(a)} and {len(b)} runs are compared. With so few runs the interval is fragile: "
        text += f"train at least {FEW_RUNS} seeds on each side before you rely on it."
        warnings += (str(Finding("few-runs", text)),)
    first, last = (pick(each.step for each in (*a, *b)) for pick in (min, max))
    if last - first > _UNEVEN_ENDS * last:
        text = f"The runs' last results lie from step {first:,} to {last:,}, so one that diverged or stopped early may "
        warnings += (str(Finding("early-step", text + "look better than it is. Study compares them at one step.")),)
    scores_a, scores_b = (np.array([final.mean for final in side]) for side in (a, b))
    difference = stats.mean(scores_a) - stats.mean(scores_b)
    return Comparison(difference, stats.welch_interval(scores_a, scores_b), False, warnings)
