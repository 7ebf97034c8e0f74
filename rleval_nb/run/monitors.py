"""Stable-Baselines3's Monitor files, as one curve of training's episodes."""

import io
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from rleval_nb.errors import StoreError

_COLUMNS = ("r", "l", "t")
_SEPARATORS = ",;\t|"
_PADDING = ' \t"\xa0'
_HEADER_LINES = 50  # among which it has to be
# Not parsed as JSON, because a spreadsheet cuts the comment into cells and doubles its quotes.
_START = re.compile(r't_start"*:\s*(\d+(?:\.\d+)?)')
_DECIMAL_COMMA = r",(?:\d{1,2}|\d{4,})(?!\d)"
_MIN_SESSION = 5  # episodes, on average. More frequent returns of t mean that the rows were sorted


def _fault(path: Path, reason: str) -> StoreError:
    return StoreError(f"The Monitor file {path} gives no training curve: {reason}.")


def _header(path: Path, lines: Sequence[str]) -> tuple[int, str]:
    """Its place, and its separator."""
    for (place, line), separator in product(enumerate(lines[:_HEADER_LINES]), _SEPARATORS):
        if {cell.strip(_PADDING).lower() for cell in line.split(separator)} >= set(_COLUMNS):
            return place, separator
    raise _fault(path, "no line names the columns r, l and t. Save it as CSV in UTF-8, with that header")


def _cells(path: Path, lines: Sequence[str], header: int, separator: str) -> pd.DataFrame:
    """As text, by line number."""
    text = io.StringIO("\n" * header + "\n".join(lines[header:]))  # so that pandas counts the lines as the file does
    try:
        table = pd.read_csv(
            text, sep=separator, skiprows=header, header=None, dtype=str, na_filter=False, skip_blank_lines=False
        )
    except pd.errors.ParserError as error:
        raise _fault(path, f"{str(error).strip().rpartition('error: ')[2]}. Mend or remove that row") from error
    names = [name.strip(_PADDING).lower() for name in table.iloc[0]]
    if not set(names) >= set(_COLUMNS):
        raise _fault(path, f"line {header + 1} lacks one of the columns r, l and t. Restore its header")
    cells = pd.DataFrame({name: table[names.index(name)].str.strip(_PADDING) for name in _COLUMNS})
    cells = cells.set_axis(cells.index + header + 1).iloc[1:]
    return cells[(cells != "").any(axis=1)]


def _numbers(path: Path, cells: pd.DataFrame) -> pd.DataFrame:
    # Beside a point, or always before three digits, a comma could as well part the thousands.
    has_points = any(cells[name].str.contains(".", regex=False).any() for name in _COLUMNS)
    marks_decimals = not has_points and any(cells[name].str.contains(_DECIMAL_COMMA).any() for name in _COLUMNS)
    written = cells.replace(",", ".", regex=True) if marks_decimals else cells
    numbers = written.apply(pd.to_numeric, errors="coerce").astype(float)
    is_bad = {
        "r": numbers["r"].isna() & (cells["r"].str.lower() != "nan"),  # as Monitor writes a diverged episode
        "l": ~cells["l"].str.fullmatch(r"0*[1-9]\d{0,11}([.,](0|00|0{4,}))?"),
        "t": ~np.isfinite(numbers["t"]),
    }
    for name, bad in is_bad.items():
        if (bad := bad | (numbers[name].isna() & (name == "l"))).any():
            line, kind = bad.idxmax(), "a whole number of steps" if name == "l" else "a plain number"
            cure = "Write it without thousands separators, or remove the row"
            raise _fault(path, f"{name} on line {line} is {cells[name][line][:40]!r}, which is not {kind}. {cure}")
    return numbers


def _episodes(path: Path, needs_start: bool) -> tuple[np.ndarray, str | None]:
    """Rows of return, length and the time of the end. With a doubt about their order, if there is one."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if not text.strip():  # as in the moment of its making
        return np.zeros((0, 3)), None
    header, separator = _header(path, lines := text.split("\n"))
    start = _START.search("\n".join(lines[:header]))
    if start is None and needs_start:
        raise _fault(path, "its first line with t_start is gone, which orders it among the others. Restore that line")
    numbers = _numbers(path, _cells(path, lines, header, separator))
    episodes, doubt = numbers.to_numpy(copy=True), None
    times = episodes[:, 2]
    if 0 < len(restarts := np.flatnonzero(np.diff(times) < 0)) <= max(1, len(times) / _MIN_SESSION):
        line = numbers.index[restarts[0] + 1]
        doubt = f"In {path}, t goes back on line {line}, as when training is resumed, so the rows keep their order."
        doubt += " If they were sorted or moved, sort them by t."
        times[1:] += np.cumsum(np.where(np.diff(times) < 0, times[:-1], 0))
    elif len(restarts):
        doubt = (
            f"The rows of {path} are not in the order of t, and are taken in that order, as if they had been sorted."
        )
    times += float(start[1]) if start else 0
    return episodes, doubt


def training_returns(paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray, str | None]:
    """The steps and the returns of all envs' episodes, in the order in which they ended, and any doubt about that."""
    parts, doubts = zip(*(_episodes(path, len(paths) > 1) for path in paths), strict=True)
    episodes = np.concatenate(parts)
    returns, lengths, _ = episodes[np.argsort(episodes[:, 2], kind="stable")].T
    return lengths.astype(np.int64).cumsum(), returns.copy(), next(filter(None, doubts), None)
