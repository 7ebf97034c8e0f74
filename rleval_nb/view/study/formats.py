"""A study's table as text, Markdown and CSV. Users' names stay text in each."""

import csv
import io
import math
import re
from collections.abc import Callable

from rleval_nb.view.study import basis
from rleval_nb.view.study.latex import as_latex
from rleval_nb.view.study.tables import Cell, Table
from rleval_nb.view.words import aligned, one_line


def _plain(cell: Cell) -> str:
    interval = f" [{', '.join(cell.interval)}]" * bool(cell.interval)
    return cell.estimate + interval + f" ({cell.remark})" * bool(cell.remark)


def _lines(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    corner, heads, rows = table.grid
    return aligned([[corner, *map(escape, heads)], *([escape(name), *map(_plain, cells)] for name, cells in rows)])


def as_text(table: Table) -> list[str]:
    return ["  ".join(row) for row in _lines(table, str)]


def _markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_markdown(table: Table) -> str:
    head, *body = _lines(table, _markdown)
    rule = [f":{'-' * (len(head[0]) - 1)}", *(f"{'-' * (len(each) - 1)}:" for each in head[1:])]
    below = [table.caption, *(f"Warning: {text}" for text in table.warnings)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
    return "\n\n".join([lines, *map(_markdown, below)]) + "\n"


def _cell_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def as_csv(table: Table) -> str:
    """A row for each cell, with all its digits."""
    scores, writer = table.analysis.scores, csv.writer(file := io.StringIO())
    writer.writerow(["group", "task", "statistic", "estimate", "low", "high", "runs", "step", "scaling", "remark"])
    for column in table.columns:
        tasks, statistic = scores.shared_tasks if column.task is None else [column.task], column.statistic
        is_scaled = column.task is None and scores.is_scaled_for(statistic)
        steps = " ".join(dict.fromkeys(basis.step_on(scores, task).replace(",", "") for task in tasks))
        for group, cell in zip(scores.groups, column.cells, strict=True):
            short, sample = cell.short, cell.sample
            remarks = [cell.obstacle and f"It {cell.obstacle}.", basis.caveat([(statistic, sample)])]
            remarks.insert(0, f"Short: {short}, under short={scores.rules.short}." * bool(short and sample))
            figures = ["" if math.isnan(value) else value for value in cell.figures]
            names = map(_cell_text, [group, column.task or "all shared tasks"])
            scaling = basis.scaling(scores, tasks) if is_scaled else "none"
            own = [cell.runs, steps * basis.has_steps(scores), scaling, " ".join(filter(None, remarks))]
            writer.writerow([*names, statistic, *figures, *own])
    return file.getvalue()


FORMATS: dict[str, Callable[[Table], str]] = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
