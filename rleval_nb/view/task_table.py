"""The tasks side by side, at the curve's final result."""

from collections.abc import Sequence
from typing import NamedTuple

from rleval_nb.comparison import compare_evaluations, have_same_seeds
from rleval_nb.records import Evaluation
from rleval_nb.result import interval_of
from rleval_nb.run.history import History
from rleval_nb.view.words import interval_text, metric_text, number, where

_RECENT_FAILURES = 256
_MAX_CAUSE = 120  # characters

Cell = tuple[str, str]  # a figure, and its interval or a remark


class TaskRow(NamedTuple):
    name: str
    cells: list[Cell]  # none, if it has no result
    bar: list[float] | None  # the interval's ends and the mean, as shares of the range of all tasks
    failure: str = "No result at this step"
    warnings: int = 0


class TaskTable(NamedTuple):
    caption: str
    headings: list[str]
    rows: list[TaskRow]


def _cell(evaluation: Evaluation, key: str) -> Cell:
    value = metric_text(evaluation, key)
    return value, "" if value == "–" else interval_text(interval_of(evaluation, key), key)


def _info_cell(evaluation: Evaluation, key: str, parts: Sequence[Evaluation]) -> Cell:
    """It names its reduction if another task has another, since they share a column."""
    reductions = {each.task: each.provenance.get("info_metrics", {}).get(key) for each in parts}
    value, remark = _cell(evaluation, key)
    is_mixed = len(set(reductions.values()) - {None}) > 1
    return value, ", ".join(filter(None, [remark, reductions[evaluation.task] if is_mixed else None]))


def _gap(evaluation: Evaluation, headline: Evaluation) -> Cell:
    if evaluation is headline:
        return "–", "headline"
    comparison = compare_evaluations(evaluation, headline, have_same_seeds(evaluation, headline))
    return number(comparison.difference, "+"), interval_text(comparison.interval) + ", unpaired" * (
        not comparison.paired
    )


def task_table(history: History) -> TaskTable | None:
    if (final := history.curve.final) is None or final.task is None:
        return None
    keys = ["success_rate"] * any(each.measures_success for each in final.parts)
    keys += dict.fromkeys(name for each in final.parts for name in each.info)
    ends = {each.task: each.interval or (each.mean, each.mean) for each in final.parts}
    low, high = min(each[0] for each in ends.values()), max(each[1] for each in ends.values())
    rows = {name: TaskRow(name, [], None) for name in (final.task, *history.tasks)}
    for failure in history.failures[-_RECENT_FAILURES:]:
        if failure.task is not None and failure.step == final.step:
            cause = failure.message.partition(f"task '{failure.task}': ")[2].partition("\n")[0]
            rows[failure.task] = TaskRow(
                failure.task, [], None, f"Failed: {cause[:_MAX_CAUSE]}" + "…" * (len(cause) > _MAX_CAUSE)
            )
    for each in final.parts:
        bar = [round((value - low) / (high - low), 3) if high > low else 0.5 for value in (*ends[each.task], each.mean)]
        cells = [_cell(each, "reward"), _gap(each, final), *(_info_cell(each, key, final.parts) for key in keys)]
        rows[str(each.task)] = TaskRow(str(each.task), cells, bar, "", len(each.warnings))
    headings = ["Task", "Return", "Gap to the headline", *("Success" if key == "success_rate" else key for key in keys)]
    return TaskTable(f"Tasks at {where(final)}, with 95% intervals", headings, list(rows.values()))


def as_lines(history: History) -> list[str]:
    if (table := task_table(history)) is None:
        return []

    def text(row: TaskRow) -> str:
        pairs = zip(table.headings[1:], row.cells, strict=False)
        found = [f"{heading[0].lower()}{heading[1:]} {a} ({b})" for heading, (a, b) in pairs if a != "–"]
        return ", ".join(found) or row.failure

    return [f"{table.caption}:", *(f"  {row.name}: {text(row)}" for row in table.rows)]
