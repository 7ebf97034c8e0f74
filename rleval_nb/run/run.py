"""The user's view of a run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rleval_nb.records import EPISODE, Evaluation, Failure
from rleval_nb.result import Result
from rleval_nb.run.history import History
from rleval_nb.run.journal import Journal

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from rleval_nb.snapshot.snapshot import Snapshot


class Run:
    """The append-only history of an evaluator. Get one from ``evaluator.run`` or ``load_run``."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    @property
    def _history(self) -> History:
        self._journal.refresh()
        return self._journal.history

    def _find(self, result: Result) -> Evaluation:
        if not isinstance(result, Result):
            raise TypeError(f"Expected a Result, such as run.best, and got {type(result).__name__}.")
        theirs = result._evaluation
        own = self._history.by_id.get(theirs.id)
        if own is None or (own.time, own.step) != (theirs.time, theirs.step):
            raise ValueError(f"That result is not from the run {self.name!r}. Use one of its own results.")
        return own

    @property
    def name(self) -> str:
        return self._journal.history.name

    @property
    def results(self) -> list[Result]:
        """All results, oldest first. A confirmation has the id that it confirms in ``confirms``."""
        return [Result(evaluation) for evaluation in list(self._history.evaluations)]

    @property
    def latest(self) -> Result | None:
        """The newest result, confirmations aside."""
        latest = self._history.latest
        return Result(latest) if latest else None

    @property
    def best(self) -> Result | None:
        """The highest mean under the current settings, confirmations aside, and the earliest on ties."""
        best = self._history.best
        return Result(best) if best else None

    @property
    def failures(self) -> list[Failure]:
        """Evaluations that gave no number, each with ``step``, ``message`` and ``traceback``."""
        return list(self._history.failures)

    def snapshot(self, result: Result) -> Snapshot:
        """The weights and statistics behind a result, if they were kept."""
        return self._journal.snapshot(self._find(result))

    def pin(self, result: Result) -> None:
        """Keeps the result's snapshot for good."""
        self._journal.pin(self._find(result))

    def figure(self, name: str = "returns") -> go.Figure:
        """One of the dashboard's figures, with all its data. An unknown name lists the choices."""
        from rleval_nb.view.binding import plotly_figure

        return plotly_figure(self._history, name)

    def to_pandas(self) -> pd.DataFrame:
        """A row for each episode."""
        import pandas as pd

        evaluations = list(self._history.evaluations)
        sizes = [len(each.episodes) for each in evaluations]
        episodes = np.concatenate([each.episodes for each in evaluations] or [np.zeros(0, EPISODE)])

        def repeated(values: list[Any], dtype: type = int) -> np.ndarray:
            return np.repeat(np.array(values, dtype), sizes)

        columns: dict[str, Any] = {
            **{name: repeated([getattr(each, name) for each in evaluations]) for name in ("id", "step", "segment")},
            "confirmation": repeated([each.confirms is not None for each in evaluations], bool),
            "episode": np.concatenate([np.arange(size) for size in sizes or [0]]),
            **{name: episodes[name] for name in ("seed", "return", "length", "terminated", "truncated")},
        }
        unmeasured = repeated([not each.measures_success for each in evaluations], bool)
        for name in ("succeeded", "succeeded_at_end"):
            columns[name] = pd.arrays.BooleanArray(episodes[name].copy(), unmeasured.copy())
        start = 0
        for each in evaluations:
            for group, returns in each.agent_returns.items():
                for agent, values in enumerate(returns.T):
                    column = columns.setdefault(f"return/{group}/{agent}", np.full(len(episodes), np.nan))
                    column[start : start + len(values)] = values
            start += len(each.episodes)
        return pd.DataFrame(columns)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes a report as one file that needs no kernel and no network."""
        from rleval_nb.view.report import report

        return report([self], path)

    def __repr__(self) -> str:
        from rleval_nb.view.summary import as_text

        return as_text(self._history)

    def _ipython_display_(self) -> None:
        from rleval_nb.view.display import display_run

        display_run(self._journal)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a stored run for reading. It follows a writer that is still at work."""
    return Run(Journal.for_reading(Path(path)))
