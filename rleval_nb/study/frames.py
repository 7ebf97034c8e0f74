"""A DataFrame of scores, as the runs of a study."""

import re
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy import special

from rleval_nb.errors import listed
from rleval_nb.records import Finding
from rleval_nb.run.sb3_logs import UNKNOWN_ENV
from rleval_nb.study.discovery import Found
from rleval_nb.study.traces import Series, Trace

_LINK_LEVEL = 0.005
_KEYS = ["group", "task", "run", "step"]
_STEP_LIKE = re.compile(r"step$|(time|env|total|global|train)_?steps|frames|epoch|iteration", re.IGNORECASE)
_OF_EPISODES = re.compile(
    r"episode|^ep$|^ep_|seed|succe|terminated|truncated|cost|^unnamed|^(index|l|t|len|length|steps)$", re.IGNORECASE
)

_Runs = dict[str, dict[str | None, Series]]  # by run, and then by task


def _columns(frame: pd.DataFrame) -> tuple[list[pd.Series], list[pd.Series]]:
    """Its own, and the levels of its index."""
    levels = [pd.Series(frame.index.get_level_values(place), frame.index) for place in range(frame.index.nlevels)]
    return [frame.iloc[:, place] for place in range(frame.shape[1])], levels


def _column(frame: pd.DataFrame, name: str) -> pd.Series | None:
    """In any letter case."""
    for candidates in _columns(frame):
        found = [each for each in candidates if str(each.name).strip().casefold() == name.casefold()]
        if len(found) > 1:
            raise ValueError(f"The DataFrame has {len(found)} columns for '{name}'. Keep one of them.")
        if found:
            return found[0]
    return None


def _refuse(column: pd.Series, is_bad: np.ndarray, reason: str) -> None:
    if is_bad.any():
        place, others = int(is_bad.argmax()), int(is_bad.sum()) - 1
        value, row = column.iloc[place : place + 1].tolist()[0], column.index[place : place + 1].tolist()[0]
        more = f" So have {others:,} more." * bool(others)
        raise ValueError(f"In the column '{column.name}', row {row!r} has {value!r}, {reason}.{more}")


def _numbers(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "mMc":
        return np.full(len(column), np.nan)
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _tidy(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    needed = ("group" if by == "name" else by, "run", "return")
    if lacking := [name for name in needed if _column(frame, name) is None]:
        has = ", ".join(repr(str(each)) for each in frame.columns[:20]) or "none"
        raise ValueError(f"The DataFrame has no column {listed(lacking)}. It has: {has}. Rename columns, or add them.")
    columns: dict[str, object] = {"task": UNKNOWN_ENV, "step": 0}
    for name, given in (("group", needed[0]), ("run", "run"), ("task", "task")):
        if (column := _column(frame, given)) is not None:
            _refuse(column, column.isna().to_numpy(), f"and each score needs its {name}. Fill it in")
            columns[name] = column.astype(str).str.strip().to_numpy()
    scores = _column(frame, "return")
    assert scores is not None
    columns["return"] = returns = _numbers(scores)
    cure = "Correct it, or remove the row, so that a run which ends there counts as short"
    _refuse(scores, ~np.isfinite(returns), f"which is not a finite number. {cure}")
    if (column := _column(frame, "step")) is not None:
        steps = _numbers(column)
        _refuse(column, ~((steps >= 0) & (steps < 2.0**63) & (steps == steps.round())), "which is not a whole step")
        columns["step"] = steps.astype(np.int64)
    if frame.empty:
        raise ValueError(f"The DataFrame has no rows. Give it one for each score, with {listed(list(columns))}.")
    return pd.DataFrame(columns)


def _averaged(frame: pd.DataFrame, tidy: pd.DataFrame, by: str) -> Finding | None:
    """Rows that are averaged should be episodes. A column that varies among them may be a step, a task or a setting."""
    if (cells := tidy.groupby(_KEYS, sort=False).ngroup().to_numpy()).max() + 1 == len(tidy):
        return None
    suspects, read = [], (*_KEYS, "return", by.casefold())
    for column in (each.reset_index(drop=True) for part in _columns(frame) for each in part if each.name is not None):
        name = str(column.name).strip()
        is_measured = column.dtype.kind == "f" and column.nunique() > len(column) / 2
        if name.casefold() in read or (not _STEP_LIKE.search(name) and (is_measured or _OF_EPISODES.search(name))):
            continue
        if column.astype(str).groupby(cells).nunique().max() > 1:
            suspects.append(name)
    text = f"Rows that differ in {listed(suspects)} were averaged into one score, as a run's episodes are. If that is "
    text += "the step, the task or the group, rename it so. If not, leave the column out."
    return Finding("averaged-rows", text) if suspects else None


def _are_linked(groups: dict[str, _Runs]) -> bool:
    """Whether rows with one label rise and fall together over the tasks, by a two-way analysis of variance.

    The label "3" may be one policy on all tasks, or the seed of a separate run on each. Only the scores can tell.
    """
    between = within = between_degrees = within_degrees = 0.0
    for runs in groups.values():
        last = {run: {task: each.returns[-1] for task, each in tasks.items()} for run, tasks in runs.items()}
        table = pd.DataFrame.from_dict(last, orient="index").dropna().to_numpy()
        if len(table) > 1 and (table := table[:, np.ptp(table, axis=0) > 0]).shape[1] > 1:
            table = (table - table.mean(axis=0)) / table.std(axis=0)
            own = table.mean(axis=1, keepdims=True)
            between, within = between + table.shape[1] * (own**2).sum(), within + ((table - own) ** 2).sum()
            between_degrees += len(table) - 1
            within_degrees += (len(table) - 1) * (table.shape[1] - 1)
    if not within_degrees:
        return False
    limit = special.fdtri(between_degrees, within_degrees, 1 - _LINK_LEVEL)
    return bool(between * within_degrees > limit * within * between_degrees)


def runs_of(frame: pd.DataFrame, by: str) -> list[Found]:
    """Each is named after its group.

    Raises:
        ValueError: A column is missing, or a cell does not hold what it should.
    """
    tidy = _tidy(frame := frame.dropna(how="all"), by)
    means, doubt = tidy.groupby(_KEYS, sort=False)["return"].mean().reset_index(), _averaged(frame, tidy, by)
    steps, returns = means["step"].to_numpy(), means["return"].to_numpy()
    groups: dict[str, _Runs] = defaultdict(lambda: defaultdict(dict))
    places = means.groupby(["group", "task", "run"], sort=False).indices
    for (group, task, run), rows in sorted(places.items(), key=lambda item: item[1][0]):
        rows = rows[np.argsort(steps[rows])]
        groups[group][run][task] = Series(steps[rows], returns[rows])
    is_linked = _are_linked(groups)
    return [
        Found(run, Trace(part, group, doubt=doubt))
        for group, runs in groups.items()
        for run, tasks in runs.items()
        for part in ([tasks] if is_linked else [{task: series} for task, series in tasks.items()])
    ]
