"""The table of groups by tasks, and its text in each format. Users' names stay text in all of them."""

import csv
import io
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rleval_nb.study import concerns
from rleval_nb.study.analysis import Analysis, Figures
from rleval_nb.study.samples import sample_of
from rleval_nb.view.study import basis

_WIDE = 4  # columns of figures that fit a page
_LONG = 40  # rows that do


class Cell(NamedTuple):
    figures: Figures
    runs: str
    obstacle: str | None  # why it has no figures
    estimate: str
    interval: tuple[str, ...]  # its ends, or nothing
    remark: str  # its runs, where the cells differ in that


class Column(NamedTuple):
    title: str
    task: str | None  # None for the aggregate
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
    statistic: str
    columns: list[Column]
    caption: str
    caveat: str

    @property
    def grid(self) -> Grid:
        """A row for each group. Many tasks go down the page instead."""
        groups, titles = self.analysis.scores.groups, [each.title for each in self.columns]
        if len(titles) > max(_WIDE + 1, len(groups)):
            return Grid("Task", groups, [(each.title, each.cells) for each in self.columns])
        return Grid("Group", titles, [(g, [each.cells[i] for each in self.columns]) for i, g in enumerate(groups)])

    @property
    def warnings(self) -> list[str]:
        return [str(each) for each in concerns.findings(self.analysis.scores) if not each.is_note]


def table_of(analysis: Analysis, statistic: str = "iqm") -> Table:
    scores, shared = analysis.scores, analysis.scores.shared_tasks
    sizes = {len(scores.counted(group, task)) for group, task in scores.cells if task is not None}
    steps = {task: basis.step_on(scores, task) for task in scores.tasks}

    def column(title: str, task: str | None, figures: list[Figures]) -> Column:
        cells, tasks = [], shared if task is None else [task]
        for group, own, texts in zip(scores.groups, figures, _texts(figures), strict=True):
            runs = basis.span(len(scores.counted(group, each)) for each in tasks)
            is_short = any(each.is_short for t in (*tasks, None) for each in scores.cells.get((group, t), ()))
            remark = f"n = {runs}" if texts and task is not None and len(sizes) > 1 else ""
            estimate = texts[0] if texts else "short" if is_short else "–"
            cells.append(Cell(own, runs, scores.obstacle(group, tasks), estimate, tuple(texts[1:]), remark))
        return Column(title, task, cells)

    columns, uses = [], []
    for task in scores.tasks:
        title = task + f", at {steps[task]}" * (len(set(steps.values())) > 1)
        samples = [sample_of(scores, group, [task], is_scaled=False) for group in scores.groups]
        columns.append(column(title, task, [analysis.figures(each, "mean") for each in samples]))
        uses += [("mean", each) for each in samples]
    is_scaled, name = scores.is_scaled or statistic == "optimality_gap", basis.NAMES[statistic]
    caption = "Mean return over runs, with its 95% interval. "
    if shared and (is_scaled or statistic != "mean"):
        title = (
            name
            + f" over {len(shared):,} tasks" * (len(shared) > 1)
            + f" on {shared[0]}" * (len(shared) == 1 < len(steps))
        )
        columns.append(column(title, None, [analysis.aggregate(group, statistic) for group in scores.groups]))
        uses += [(statistic, analysis.sample(group)) for group in scores.groups]
        caption += "IQM is the interquartile mean. " * (statistic == "iqm")
    caption += basis.statement(scores, scores.tasks, None).removesuffix(" Returns are not scaled.")
    subject = name if statistic == "iqm" else name.lower()
    caption += " Returns are not scaled" + f", but for the {subject} they are {basis.scaling(scores, shared)}" * (
        is_scaled and bool(shared)
    )
    return Table(analysis, statistic, columns, f"{caption}.", basis.caveat(uses))


def one_line(text: str) -> str:
    """A stored name must not be able to end a row, or to send escape sequences to a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in re.sub(r"\s", " ", text))


def _plain(cell: Cell) -> str:
    interval = f" [{', '.join(cell.interval)}]" * bool(cell.interval)
    return cell.estimate + interval + f" ({cell.remark})" * bool(cell.remark)


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[list[str]]:
    """Padded to the widest of each column. The first ``left`` are text, and the rest figures."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [[(cell.ljust if i < left else cell.rjust)(widths[i]) for i, cell in enumerate(row)] for row in rows]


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
    below = [f"{table.caption} {table.caveat}".strip(), *(f"Warning: {text}" for text in table.warnings)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
    return "\n\n".join([lines, *map(_markdown, below)]) + "\n"


_TEX = {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*`"}  # which \\ would read
_TEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_TEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "–": "--"}
_SYMBOLS = {"×": "times", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "→": "to", "∞": "infty", "ς": "varsigma"}
_GREEK = zip(
    "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
    """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi
    omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega""".split(),  # noqa: SIM905
    strict=True,
)
_TEX |= {char: f"$\\{name}$" for char, name in (*_SYMBOLS.items(), *_GREEK)} | {"−": "$-$"}


def _latex(text: str) -> str:
    letters = unicodedata.normalize("NFC", re.sub(r"-(?=-)", "-\0", one_line(text)))
    return "".join(_TEX.get(char, char) for char in letters).replace("\0", "{}")


def _latex_cell(cell: Cell) -> str:
    if math.isnan(cell.figures[0]):
        return _latex(cell.estimate)
    estimate, *ends = (re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot10^{\1\2}", each) for each in (cell.estimate, *cell.interval))
    small = " ".join([f"$[{', '.join(ends)}]$"] * bool(ends) + [f"({cell.remark})"] * bool(cell.remark))
    return f"${estimate}$" + f" {{\\scriptsize {small}}}" * bool(small)


def _even_parts(count: int, most: int) -> list[slice]:
    size = math.ceil(count / math.ceil(count / most)) if count else 1
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def as_latex(table: Table) -> str:
    """It needs no package, and has booktabs' rules where that is loaded. What overfills a page gets more tables."""
    (corner, heads, rows), caption = table.grid, _latex(f"{table.caption} {table.caveat}".strip())
    lines = [f"% Warning: {_latex(text)}" for text in table.warnings]
    for columns in _even_parts(len(heads), _WIDE - 1):
        for part in _even_parts(len(rows), _LONG):
            body = [[_latex(name), *map(_latex_cell, cells[columns])] for name, cells in rows[part]]
            head, *others = (" & ".join(row) + r" \\" for row in ([corner, *map(_latex, heads[columns])], *body))
            rules = "".join(rf"\providecommand{{\{name}rule}}{{\hline}}" for name in ("top", "mid", "bottom"))
            lines += [r"\begin{table}[htbp]", r"\centering\small", rules, rf"\caption{{{caption}}}"]
            lines += [rf"\begin{{tabular}}{{l{'r' * len(heads[columns])}}}", r"\toprule", head, r"\midrule", *others]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
            caption = "Continued."
    return "\n".join(lines) + "\n"


def _cell_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def as_csv(table: Table) -> str:
    """A row for each cell, with all its digits."""
    scores, writer = table.analysis.scores, csv.writer(file := io.StringIO())
    writer.writerow(["group", "task", "statistic", "estimate", "low", "high", "runs", "step", "scaling", "remark"])
    for column in table.columns:
        tasks, statistic = (scores.shared_tasks, table.statistic) if column.task is None else ([column.task], "mean")
        is_scaled = column.task is None and (scores.is_scaled or statistic == "optimality_gap")
        steps = " ".join(dict.fromkeys(basis.step_on(scores, task).replace(",", "") for task in tasks))
        for group, cell in zip(scores.groups, column.cells, strict=True):
            short = sum(each.is_short for task in (*tasks, None) for each in scores.cells.get((group, task), ()))
            sample = sample_of(scores, group, tasks, is_scaled)
            remarks = [cell.obstacle and f"It {cell.obstacle}.", basis.caveat([(statistic, sample)])]
            remarks.insert(0, f"Short: {short}, under short={scores.rules.short}." * bool(short and sample))
            figures = ["" if math.isnan(value) else value for value in cell.figures]
            names = map(_cell_text, [group, column.task or "all shared tasks"])
            scaling = basis.scaling(scores, tasks) if is_scaled else "none"
            own = [cell.runs, steps * basis.has_steps(scores), scaling, " ".join(filter(None, remarks))]
            writer.writerow([*names, statistic, *figures, *own])
    return file.getvalue()


FORMATS: dict[str, Callable[[Table], str]] = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
