"""Numbers and settings as they are shown."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rleval_nb import stats
from rleval_nb.errors import count_of as count_of
from rleval_nb.records import Evaluation
from rleval_nb.result import SUCCESS_RATES, all_metrics


def number(value: float, sign: str = "") -> str:
    if value != 0 and not 1e-3 <= abs(value) < 1e9:
        return f"{value:{sign}.3g}"
    decimals = 0 if abs(value) >= 1e4 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 or not value else 3
    return f"{value:{sign},.{decimals}f}"


def value_text(key: str, value: float) -> str:
    return f"{value:.0%}" if key.rpartition("/")[2] in SUCCESS_RATES else number(value)


def metric_text(evaluation: Evaluation, key: str) -> str:
    return "–" if (value := all_metrics(evaluation).get(key)) is None else value_text(key, value)


def interval_text(interval: stats.Interval | None, key: str = "reward") -> str:
    return "no interval" if interval is None else f"{value_text(key, interval[0])} to {value_text(key, interval[1])}"


def where(evaluation: Evaluation) -> str:
    return f"{'evaluation' if evaluation.counted else 'step'} {evaluation.step:,}"


def describe(mapping: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Settings or provenance as label and text."""
    if reductions := mapping.get("info_metrics"):
        mapping = {**mapping, "info_metrics": [f"{how} of {key}" for key, how in reductions.items()]}
    texts = {name: ", ".join(map(str, value)) if isinstance(value, list) else value for name, value in mapping.items()}
    return [
        (name.replace("_", " "), str(text)) for name, text in texts.items() if text is not None and name != "checks"
    ]


def checks(evaluation: Evaluation) -> list[tuple[str, str, str]]:
    """Each check's title and verdict, and the verdict's first word. Results of the first release have none."""
    verdicts = evaluation.provenance.get("checks", {})
    return [(title, verdict, verdict.partition(" ")[0].rstrip(":")) for title, verdict in verdicts.items()]


def one_line(text: str) -> str:
    """A stored name must not be able to end a row, or to send escape sequences to a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in re.sub(r"\s", " ", text))


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[list[str]]:
    """Padded to the widest of each column. The first ``left`` are text, and the rest figures."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [[(cell.ljust if i < left else cell.rjust)(widths[i]) for i, cell in enumerate(row)] for row in rows]
