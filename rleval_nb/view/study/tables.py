"""The table of groups by tasks, whatever its format."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rleval_nb.run.sb3_logs import UNKNOWN_ENV
from rleval_nb.study.analysis import Analysis, Figures, figures_of
from rleval_nb.study.samples import Sample, sample_of
from rleval_nb.study.scores import Scores
from rleval_nb.view.study import basis

_WIDE = 5  # columns of figures that fit a page


class Cell(NamedTuple):
    figures: Figures
    sample: Sample | None
    runs: str
    short: int  # scores
    obstacle: str | None  # why it has no figures
    estimate: str
    interval: tuple[str, ...]  # its ends, or nothing
    remark: str  # its runs, where the cells differ in that


class Column(NamedTuple):
    title: str
    task: str | None  # None for the aggregate
    statistic: str
    cells: list[Cell]  # one for each group


class Grid(NamedTuple):
    corner: str
    heads: list[str]
    rows: list[tuple[str, Sequence[Cell]]]


def _texts(column: Sequence[Figures]) -> list[list[str]]:
    """With the same decimals throughout, and no separator that could be taken for the comma of an interval."""
    size = statistics.median([abs(each[0]) for each in column if each[0] and math.isfinite(each[0])] or [1])
    decimals = 0 if size >= 1e4 else 1 if size >= 10 else 2 if size >= 1 else 3

    def text(value: float) -> str:
        return f"{value:.3g}" if size < 0.01 or abs(value) >= 1e9 else f"{value:z.{decimals}f}"

    return [[text(value) for value in each if not math.isnan(value)] for each in column]


@dataclass(frozen=True)
class Table:
    analysis: Analysis
    columns: list[Column]
    caption: str

    @property
    def grid(self) -> Grid:
        """A row for each group. Many tasks go down the page instead."""
        groups, titles = self.analysis.scores.groups, [each.title for each in self.columns]
        if len(titles) > max(_WIDE, len(groups)):
            return Grid("Task", groups, [(each.title, each.cells) for each in self.columns])
        return Grid("Group", titles, [(g, [each.cells[i] for each in self.columns]) for i, g in enumerate(groups)])

    @property
    def warnings(self) -> list[str]:
        return [str(each) for each in self.analysis.findings if not each.is_note]


def _column(
    scores: Scores, title: str, task: str | None, samples: list[Sample | None], statistic: str, shows_runs: bool
) -> Column:
    tasks, cells = scores.shared_tasks if task is None else [task], []
    figures = [figures_of(each, statistic) for each in samples]
    for group, sample, own, texts in zip(scores.groups, samples, figures, _texts(figures), strict=True):
        runs = basis.span(len(scores.counted(group, each)) for each in tasks)
        short = sum(each.is_short for t in (*tasks, None) for each in scores.cells.get((group, t), ()))
        estimate = texts[0] if texts else "short" if short else "–"
        remark = f"n = {runs}" * (shows_runs and bool(texts))
        cells.append(Cell(own, sample, runs, short, scores.obstacle(group, tasks), estimate, tuple(texts[1:]), remark))
    return Column(title, task, statistic, cells)


def _caption(scores: Scores, statistic: str | None) -> str:
    """``statistic`` is that of the aggregate, if there is one."""
    parts = ["Mean return over runs, with its 95% t interval, widened on the side of any skew."]
    parts += ["IQM is the interquartile mean."] * (statistic == "iqm")
    text = basis.statement(scores, scores.tasks, None)
    if statistic and scores.is_scaled_for(statistic):
        scaling = basis.scaling(scores, scores.shared_tasks)
        text = f"{text.removesuffix('.')}, but for the {basis.IN_SENTENCES[statistic]} they are {scaling}."
    is_short = any(each.is_short for each in scores.all)
    return " ".join([*parts, text, *["A short run has no result near that step."] * is_short])


def table_of(analysis: Analysis, statistic: str = "iqm") -> Table:
    scores, shared, columns = analysis.scores, analysis.scores.shared_tasks, []
    shows_runs = len({len(scores.counted(group, task)) for group, task in scores.cells if task is not None}) > 1
    steps = {task: basis.step_on(scores, task) for task in scores.tasks}
    for task in scores.tasks:
        title = (
            "Return" if scores.tasks == [UNKNOWN_ENV] else task + f", at {steps[task]}" * (len(set(steps.values())) > 1)
        )
        samples = [sample_of(scores, group, [task], is_scaled=False) for group in scores.groups]
        columns.append(_column(scores, title, task, samples, "mean", shows_runs))
    if has_aggregate := bool(shared) and (scores.is_scaled or statistic != "mean"):
        scope = f" over {len(shared):,} tasks" if len(shared) > 1 else f" on {shared[0]}" * (len(steps) > 1)
        samples = [analysis.sample(group) for group in scores.groups]
        columns.append(_column(scores, basis.NAMES[statistic] + scope, None, samples, statistic, False))
    caveat = basis.caveat((column.statistic, cell.sample) for column in columns for cell in column.cells)
    return Table(analysis, columns, f"{_caption(scores, statistic if has_aggregate else None)} {caveat}".strip())
