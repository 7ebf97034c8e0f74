"""A run as a DataFrame."""

import numpy as np
import pandas as pd

from rleval_nb.records import EPISODE, SUCCESS_FIELDS
from rleval_nb.run.history import History


def episode_frame(history: History) -> pd.DataFrame:
    evaluations = list(history.evaluations)
    sizes = [len(each.episodes) for each in evaluations]
    episodes = np.concatenate([each.episodes for each in evaluations] or [np.zeros(0, EPISODE)])

    def repeated(values: list[int], dtype: type = int) -> np.ndarray:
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
    start = 0
    for each in evaluations:
        for group, returns in each.agent_returns.items():
            for agent, values in enumerate(returns.T):
                column = columns.setdefault(f"return/{group}/{agent}", np.full(len(episodes), np.nan))
                column[start : start + len(values)] = values
        start += len(each.episodes)
    return pd.DataFrame(columns)
