"""A run as DataFrames."""

import math
from typing import Any

import numpy as np
import pandas as pd

from rleval_nb.records import EPISODE, SUCCESS_FIELDS, Rewind, Training
from rleval_nb.run.history import History


def episode_frame(history: History) -> pd.DataFrame:
    evaluations = [part for each in list(history.evaluations) for part in each.parts]
    sizes = [len(each.episodes) for each in evaluations]
    episodes = np.concatenate([each.episodes for each in evaluations] or [np.zeros(0, EPISODE)])

    def repeated(values: list[Any], dtype: type = int) -> np.ndarray:
        return np.repeat(np.array(values, dtype), sizes)

    columns = {
        **{name: repeated([getattr(each, name) for each in evaluations]) for name in ("id", "step", "segment")},
        "confirmation": repeated([each.confirms is not None for each in evaluations], bool),
        "episode": np.concatenate([np.arange(size) for size in sizes or [0]]),
        **{name: episodes[name] for name in ("seed", "return", "length", "terminated", "truncated")},
    }
    for name in SUCCESS_FIELDS:
        measured = np.concatenate([each.is_measured(name) for each in evaluations] or [np.zeros(0, bool)])
        columns[name] = pd.arrays.BooleanArray(episodes[name].copy(), ~measured)
    columns["on_curve"] = repeated([history.curve.place(each) == "curve" for each in evaluations], bool)
    if any(each.task is not None for each in evaluations):
        columns["task"] = repeated([each.task for each in evaluations], object)
    start = 0
    for each in evaluations:
        by_agent = {f"return/{g}/{a}": own for g, found in each.agent_returns.items() for a, own in enumerate(found.T)}
        for name, values in {**by_agent, **each.info}.items():
            if name not in columns:
                columns[name] = np.full(len(episodes), np.nan)
            columns[name][start : start + len(values)] = values
        start += len(each.episodes)
    return pd.DataFrame(columns)


def training_frame(history: History, earlier: bool) -> pd.DataFrame:
    """In the order of the steps. Earlier attempts come first, each in that order."""
    codes = {name: code for code, name in enumerate(history.training)}
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0, int), np.zeros(0, bool))]
    cut, attempt = math.inf, 0
    for event in reversed(history.events[:]):
        if isinstance(event, Rewind):
            cut, attempt = min(cut, event.step), attempt - 1
        elif isinstance(event, Training):
            whole = event.whole()
            size, code = len(whole.steps), codes.setdefault(event.name, len(codes))
            parts.append((whole.steps, np.full(size, code), whole.values, np.full(size, attempt), whole.steps < cut))
    steps, names, values, attempts, on_curve = (np.concatenate(each[::-1]) for each in zip(*parts, strict=True))
    order = np.lexsort((names, steps, attempts))
    order = order if earlier else order[on_curve[order]]
    columns = {"step": steps[order], "name": np.array(list(codes), object)[names[order]], "value": values[order]}
    return pd.DataFrame(columns | ({"on_curve": on_curve[order]} if earlier else {}))
