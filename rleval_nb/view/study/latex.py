"""A study's table in LaTeX. It needs no package, and has booktabs' rules where that is loaded."""

import math
import re
import unicodedata
from collections.abc import Sequence

from rleval_nb.view.study.tables import Cell, Table
from rleval_nb.view.words import one_line

_PAGE_POINTS = 345  # the text's width in the article class, which is the narrowest in use
_LETTER_POINTS, _DIGIT_POINTS, _GAP_POINTS = 4.8, 3.9, 8
_MAX_ROWS = 20
_RULES = "".join(rf"\providecommand{{\{name}rule}}{{\hline}}" for name in ("top", "mid", "bottom"))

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


def _math(number: str) -> str:
    return re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot10^{\1\2}", number)


def _estimate(cell: Cell) -> str:
    return _latex(cell.estimate) if math.isnan(cell.figures[0]) else f"${_math(cell.estimate)}$"


def _below(cell: Cell) -> str:
    parts = [f"$[{', '.join(map(_math, cell.interval))}]$"] * bool(cell.interval) + [cell.remark] * bool(cell.remark)
    return rf"{{\scriptsize {', '.join(parts)}}}" * bool(parts)


def _width(head: str, cells: Sequence[Cell] = ()) -> float:
    below = max((len(f"[{', '.join(cell.interval)}]{cell.remark}") for cell in cells), default=0)
    return _GAP_POINTS + max(_LETTER_POINTS * len(head), _DIGIT_POINTS * below)


def _even_parts(count: int, parts: int) -> list[slice]:
    size = max(1, math.ceil(count / max(parts, 1)))
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def as_latex(table: Table) -> str:
    """An interval stands below its estimate. What overfills a page gets further tables."""
    (corner, heads, rows), caption = table.grid, _latex(table.caption)
    room = _PAGE_POINTS - max((_width(name) for name, _ in rows), default=0)
    widths = [_width(head, [cells[place] for _, cells in rows]) for place, head in enumerate(heads)]
    splits = [_even_parts(len(heads), parts) for parts in range(1, len(heads) + 2)]
    fitting = next((split for split in splits if all(sum(widths[part]) <= room for part in split)), splits[-1])
    total = len(rows) - 1 if corner == "Task" and table.columns[-1].task is None else None
    lines = [f"% Warning: {_latex(text)}" for text in table.warnings]
    for columns in fitting:
        for part in _even_parts(len(rows), math.ceil(len(rows) / _MAX_ROWS)):
            lines += [r"\begin{table}[htbp]", r"\centering\small\setlength{\tabcolsep}{4pt}", _RULES]
            lines += [rf"\caption{{{caption}}}\medskip", rf"\begin{{tabular}}{{l{'c' * len(heads[columns])}}}"]
            lines += [r"\toprule", " & ".join([corner, *map(_latex, heads[columns])]) + r" \\", r"\midrule"]
            for place, (name, cells) in list(enumerate(rows))[part]:
                lines += [r"\midrule"] * (place == total)
                lines.append(" & ".join([_latex(name), *map(_estimate, cells[columns])]) + r" \\")
                if any(below := [_below(cell) for cell in cells[columns]]):
                    lines[-1] += "[-2pt]"
                    lines.append(" & ".join(["", *below]) + r" \\[2pt]")
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
            caption = "Continued."
    return "\n".join(lines) + "\n"
