"""The user's side of runs: reading, comparing and reporting them. It needs no torch until a snapshot is opened."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rleval_nb.comparison import Comparison, compare_evaluations, compare_finals
from rleval_nb.errors import EvaluationError, StoreError, warn_caller
from rleval_nb.records import FEATURE_GROUPS, Evaluation, Failure, Finding, Normalizer, Notice
from rleval_nb.result import Result
from rleval_nb.run.history import History
from rleval_nb.run.journal import Journal
from rleval_nb.run.sb3_reader import open_reader
from rleval_nb.study.follower import Follower
from rleval_nb.study.scores import Rules
from rleval_nb.view import display, summary
from rleval_nb.view.report import render, render_study, write_report

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from rleval_nb.snapshot.snapshot import Snapshot


class Run:
    """Holds the history of one training run. Get it from ``evaluator.run`` or ``load_run``.

    Display it in a notebook for its dashboard. Methods that take a result raise ``TypeError`` for anything else, and
    ``ValueError`` for a result of another run.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._heard: Notice | None = None

    def _refresh(self) -> None:
        (journal := self._journal).refresh()
        if journal.is_reader and journal.problem not in (None, self._heard):
            self._heard = journal.problem
            warn_caller(str(journal.problem and journal.problem.finding), RuntimeWarning)

    @property
    def _history(self) -> History:
        self._refresh()
        return self._journal.history

    @property
    def _whole_history(self) -> History:
        self._journal.gather()
        return self._history

    def _whole_normalizers(self, evaluation: Evaluation) -> Sequence[Normalizer]:
        from rleval_nb.snapshot.snapshot import kept_normalizers

        try:
            return kept_normalizers(self._journal, evaluation)
        except EvaluationError as error:
            text = f"Large normalisers are given as the means of {FEATURE_GROUPS} groups of features. {error}"
        if "summarised-statistics" not in self._journal.mute:
            warn_caller(str(Finding("summarised-statistics", text)), UserWarning)
        return ()

    def _result(self, evaluation: Evaluation) -> Result:
        return Result(evaluation, self._whole_normalizers)

    def _find(self, result: Result) -> Evaluation:
        if not isinstance(result, Result):
            raise TypeError(f"Expected a Result, such as run.best, and got {type(result).__name__}.")
        theirs = result._evaluation
        own = (whole := self._history.by_id.get(theirs.id)) and whole.on_task(theirs.task)
        if own is None or (own.time, own.step) != (theirs.time, theirs.step):
            raise ValueError(f"That result is not from the run {self.name!r}. Use one of its own results.")
        return own

    @property
    def name(self) -> str:
        """This is the run's label in the dashboard, in reports and in studies."""
        return self._journal.history.name

    @property
    def tags(self) -> dict[str, str | float]:
        """This is the dict of strings and numbers that describes the run."""
        return dict(self._history.opening.tags)

    @property
    def results(self) -> list[Result]:
        """This lists all results, oldest first. It includes confirmations, whose ``confirms`` is not None."""
        return [self._result(evaluation) for evaluation in list(self._history.evaluations)]

    @property
    def latest(self) -> Result | None:
        """This is the newest result that is not a confirmation, or None if there is none yet."""
        latest = self._history.latest
        return self._result(latest) if latest else None

    @property
    def final(self) -> Result | None:
        """This is the last result of the learning curve, or None if there is none yet.

        Unlike ``latest``, it is not changed by scoring an old ``Snapshot`` again.
        """
        final = self._history.curve.final
        return self._result(final) if final else None

    @property
    def best(self) -> Result | None:
        """This is the result with the highest ``best_by`` under the current settings, or None if there is none yet.

        Confirmations do not count. A tie goes to the higher return, and then to the earlier result.
        """
        best = self._history.best
        return self._result(best) if best else None

    @property
    def failures(self) -> list[Failure]:
        """This lists the evaluations without a score. Each has a ``step``, ``task``, ``message`` and ``traceback``."""
        return list(self._history.failures)

    @property
    def stop_reason(self) -> str | None:
        """This says why ``should_stop`` was true: ``"target"``, ``"patience"`` or ``"user"``.

        It is None before that, and again once training goes on.
        """
        self._journal.refresh()
        return stop.reason if (stop := self._journal.stop) else None

    def training(self, *, earlier: bool = False) -> "pd.DataFrame":
        """Returns the training curves as a DataFrame with the columns ``step``, ``name`` and ``value``.

        Each training episode is a row with the name ``"return"``, and each scalar has the name that ``tick`` was given.

        Args:
            earlier: If true, the attempts from before the steps went back are included, with a column ``on_curve``.

        Raises:
            RuntimeError: A Monitor file of Stable-Baselines3's cannot be read. The message says where and why.
        """
        from rleval_nb.view.table import training_frame

        history = self._whole_history
        if self._journal.training_fault is not None:
            raise StoreError(self._journal.training_fault)
        return training_frame(history, earlier)

    def snapshot(self, result: Result) -> "Snapshot":
        """Returns the ``Snapshot`` of weights and normaliser statistics that a result scored.

        Args:
            result: This is one of the run's results, such as ``run.best``.

        Raises:
            EvaluationError: The snapshot is no longer kept. The message names the nearest ones that are.
            RuntimeError: Its file is damaged.
        """
        from rleval_nb.snapshot.snapshot import kept_snapshot

        return kept_snapshot(self._journal, self._find(result))

    def pin(self, result: Result) -> None:
        """Keeps a result's snapshot for good, whatever ``keep_best`` and ``keep_mb`` say.

        Args:
            result: This is one of the run's results.

        Raises:
            EvaluationError: The snapshot is already gone.
            RuntimeError: The run is from ``load_run``, and so is read-only.
        """
        self._journal.pin(self._find(result))

    def figure(self, name: str = "returns", task: str | None = None) -> "go.Figure":
        """Returns one of the dashboard's figures as a plotly figure, with all its results.

        Args:
            name: This is ``"returns"``, ``"lengths"``, ``"normalizers"``, ``"drift"``, ``"inputs"``,
                ``"distribution"``, ``"success"``, ``"agents"``, ``"baseline"``, ``"tasks"``, ``"training"``, or the
                name of a metric or a scalar.
            task: The figure shows the task of this name. The default is the headline task.

        Raises:
            ValueError: The run has no such figure. The message lists those that it has.
        """
        from rleval_nb.view.binding import plotly_figure

        return plotly_figure(self._whole_history, name, task)

    def to_pandas(self) -> "pd.DataFrame":
        """Returns a DataFrame with a row for each episode of each result.

        The columns ``id``, ``step`` and ``confirmation`` say which result it is from, and ``on_curve`` whether that is
        on the learning curve. ``segment`` numbers the stretches of results in which the steps never go back. The
        episode itself has ``episode``, ``seed``, ``return``, ``length``, ``terminated``, ``truncated``, ``succeeded``
        and ``succeeded_at_end``. Named tasks add ``task``, and each agent and each key of ``info_metrics`` adds a
        column.
        """
        from rleval_nb.view.table import episode_frame

        return episode_frame(self._history)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes the run's report as one HTML file that needs no kernel and no network, and returns its path.

        Args:
            path: This is the file to write.
        """
        return report([self], path)

    def __repr__(self) -> str:
        return summary.as_text(self._whole_history)

    def _ipython_display_(self) -> None:
        display.display_run(self._journal)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a stored run, and returns a read-only ``Run`` that stays up to date while the run is being written.

    Args:
        path: This is a folder that was given as ``run_dir``, or one with Stable-Baselines3's ``evaluations.npz``.

    Raises:
        FileNotFoundError: There is no run in the folder.
        RuntimeError: The run is damaged, belongs to another program, or has a newer format.
    """
    return Run(open_reader(Path(path)))


def report(runs: Iterable[Run], path: str | os.PathLike[str]) -> Path:
    """Writes a report as one HTML file that needs no kernel and no network, and returns its path.

    Args:
        runs: This is a list of runs. One run gets its own report, and several get the report of their ``Study``.
        path: This is the file to write. Missing folders are made.

    Raises:
        TypeError: ``runs`` is empty, or holds something other than runs.
        IsADirectoryError: The path is a folder.
        FileExistsError: The path is one of a stored run's own files.
    """
    listed = list(runs) if isinstance(runs, Iterable) else [runs]
    if not listed or not all(isinstance(run, Run) for run in listed):
        raise TypeError("report takes a non-empty list of runs, from evaluator.run or load_run(path).")
    if len(listed) > 1:
        return write_report(partial(render_study, Follower.of([run._journal for run in listed], Rules())), Path(path))
    listed[0]._refresh()
    return write_report(partial(render, listed[0]._journal), Path(path))


def _finals(runs: object) -> list[Evaluation]:
    if not isinstance(runs, list | tuple) or not runs or not all(hasattr(run, "final") for run in runs):
        raise TypeError("compare takes two results, such as run.best and run.latest, or two non-empty lists of runs.")
    if empty := [run.name for run in runs if run.final is None]:
        raise ValueError(f"The run {empty[0]!r} has no results yet. Evaluate it, or leave it out.")
    return [run.final._evaluation for run in runs]


def compare(a: Result | Sequence[Run], b: Result | Sequence[Run], paired: bool | None = None) -> Comparison:
    """Compares two results by their episodes, or two lists of runs by their final scores.

    Args:
        a: This is a ``Result``, or a list of runs.
        b: This is what ``a`` is compared with, and must be of the same kind.
        paired: By default, results with the same seeds and settings are compared episode by episode. True also pairs
            results whose envs differ, such as two tasks, and False never pairs.

    Returns:
        It returns a ``Comparison``, with a paired t interval or else Welch's interval.

    Raises:
        TypeError: The sides are neither two results nor two non-empty lists of runs.
        ValueError: A run has no results, or ``paired`` is true for runs or for results with different seeds.
    """
    if paired not in (None, True, False):
        raise TypeError(f"paired must be True, False or None, not {paired!r}.")
    if isinstance(a, Result) and isinstance(b, Result):
        comparison = compare_evaluations(a._evaluation, b._evaluation, paired)
    elif paired:
        raise ValueError("paired=True is for two results. Runs are independent of each other, so leave it out.")
    else:
        comparison = compare_finals(_finals(a), _finals(b))
    for text in comparison.warnings:
        warnings.warn(text, stacklevel=2)
    return comparison
