"""The user's side of a study: groups of runs, compared at one step. It needs no torch."""

import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from rleval_nb.errors import UnknownTag, listed, warn_caller
from rleval_nb.run.journal import Journal
from rleval_nb.runs import Run
from rleval_nb.study import doubts, frames
from rleval_nb.study.analysis import Analysis, GroupComparison
from rleval_nb.study.estimates import STATISTICS
from rleval_nb.study.follower import Follower
from rleval_nb.study.scores import SHORT, Rules
from rleval_nb.view.display import StudyPresenter
from rleval_nb.view.report import render_study, write_report
from rleval_nb.view.study import basis, figures, formats, page, tables

if TYPE_CHECKING:
    import plotly.graph_objects as go

_Source = str | os.PathLike[str] | Run
_UNSEEN_IN_SCORES = ("runs-left-out", "averaged-rows")
_FIGURES = ("curves", "aggregates", "profiles", "improvement")


def _one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _checked_step(step: Any) -> int | Literal["final"] | None:
    if step is None or (isinstance(step, str) and step == "final"):
        return None if step is None else "final"
    if isinstance(step, bool) or not isinstance(step, numbers.Real) or not 0 <= float(step) < 2**63 or step % 1:
        raise ValueError(f"step must be a whole number from 0 up, 'final' or None, not {step!r}.")
    return math.floor(step)


def _checked_ranges(ranges: Any) -> dict[str, tuple[float, float]]:
    if not isinstance(ranges, Mapping):
        raise TypeError(f"ranges must be a dict such as {{'CartPole-v1': (0, 500)}}, not {type(ranges).__name__}.")
    checked = {}
    for task, ends in ranges.items():
        try:
            low, high = map(float, () if isinstance(ends, str) else ends)
        except (TypeError, ValueError):
            low = high = math.nan
        if not (math.isfinite(high - low) and low < high):
            raise ValueError(f"The range of {task!r} must be two finite numbers, the lower first, not {ends!r}.")
        checked[str(task)] = low, high
    return checked


def _given(source: Any, group: object = None) -> list[Path | Journal]:
    given: list[Any] = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not given and group is not None:
        raise ValueError(f"The group {group!r} has no folder or run. Check its pattern, or leave it out.")
    if not given or not all(isinstance(each, str | os.PathLike | Run) for each in given):
        kinds = (
            "a folder, a non-empty list of folders or runs (evaluator.run), a dict of those by group, or a DataFrame"
        )
        raise TypeError(f"Study takes {kinds}.")
    return [each._journal if isinstance(each, Run) else Path(each) for each in given]


def _follower(source: Any, rules: Rules) -> Follower:
    if isinstance(source, pd.DataFrame):
        runs = frames.runs_of(source, rules.by)
        return Follower(lambda: runs, replace(rules, by="name"), "Study")
    if not isinstance(source, Mapping):
        return Follower.of(_given(source), rules)
    if rules.by != "name":
        raise ValueError("A dict names the groups itself. Leave out by, or pass a list.")
    pairs = [(str(group), each) for group, own in source.items() for each in _given(own, group)]
    return Follower.of([each for _, each in pairs] or _given([]), rules, [group for group, _ in pairs])


class Study:
    """Compares groups of runs, such as the training seeds of two methods. Display it in a notebook for a live view.

    Each call takes the runs as they are at that moment, and raises any warning that bears on its answer.

    Args:
        source: This is a folder, which is searched at any depth for stored runs and for Stable-Baselines3's
            ``evaluations.npz``. It can also be a list of folders or ``Run`` objects, or a dict from group names to
            those. Or it is a DataFrame with the columns ``group``, ``run`` and ``return``, and optionally ``task`` and
            ``step``.
        by: Runs are grouped by their ``"name"``, or by the tag or the DataFrame's column that you name here. A run
            without a name is grouped by its parent folder.
        ranges: This maps each task to the pair of returns that are scaled to 0 and 1. The default is the task's lowest
            and highest score.
        step: Runs are scored at this step, or with ``"final"`` at their own last results. The default is, for each
            task, the furthest step that all groups reach.
        short: This decides what becomes of a group with a run that stopped, or only failed, before that step.
            ``"refuse"`` gives the group no aggregate and no verdict, ``"last"`` uses the run's last score, and
            ``"drop"`` leaves the run out.

    Raises:
        FileNotFoundError: A folder does not exist. A folder without runs raises only once you ask for statistics.
        ValueError: An argument is out of range, no run has the tag, or a DataFrame lacks a column or a number.
    """

    def __init__(
        self,
        source: "_Source | Iterable[_Source] | Mapping[str, _Source | Iterable[_Source]] | pd.DataFrame",
        *,
        by: str = "name",
        ranges: Mapping[str, tuple[float, float]] | None = None,
        step: int | Literal["final"] | None = None,
        short: Literal["refuse", "last", "drop"] = "refuse",
    ) -> None:
        if not isinstance(by, str):
            raise TypeError(f"by must be 'name' or the name of one tag, not {by!r}.")
        ranges = None if ranges is None else _checked_ranges(ranges)
        rules = Rules(by, ranges, _checked_step(step), _one_of("short", short, SHORT))
        self._follower = _follower(source, rules)
        self._presenter = StudyPresenter(self._follower)
        scores = self._follower.now().scores
        if not scores.groups and (traces := [each.trace for each in scores.runs if each.trace]):
            tags = listed(sorted({tag for each in traces for tag in each.tags}))
            cure = f"Their tags are: {tags}." if tags else "They have no tags: group them by name, or in a dict."
            raise UnknownTag(f"No run has the tag {by!r}. {cure}")

    def _now(self) -> Analysis:
        if not (analysis := self._follower.now()).scores.runs:
            cure = "A run is a folder that was given as run_dir, or has Stable-Baselines3's evaluations.npz."
            raise FileNotFoundError(f"There is no run in {self._follower.title!r}, at any depth. {cure}")
        return analysis

    def _told(self) -> Analysis:
        """For a call whose answer has no room for the warnings."""
        for finding in (analysis := self._now()).findings:
            if not finding.is_note:
                warn_caller(str(finding), UserWarning)
        return analysis

    def scores(self) -> pd.DataFrame:
        """Returns a DataFrame with a row for each run and task.

        Its columns are ``group``, ``task``, ``run``, ``step``, ``score`` and ``short``. The score is not scaled, and
        the step is that of the result which gives it. A run without such a result has NaN in both.
        """
        scores = (analysis := self._follower.now()).scores
        for finding in (each for each in analysis.findings if each.code in _UNSEEN_IN_SCORES):
            warn_caller(str(finding), UserWarning)
        rows = [(e.group, e.task, e.run.label, e.step, e.value, e.is_short) for e in scores.all]
        frame = pd.DataFrame(rows, columns=["group", "task", "run", "step", "score", "short"])
        return frame.astype({"score": float, "short": bool}).assign(step=pd.to_numeric(frame["step"]))

    def aggregate(self, statistic: str = "iqm") -> pd.DataFrame:
        """Aggregates each group's scores over its runs and over the tasks that all groups have.

        Args:
            statistic: This is ``"iqm"`` (the interquartile mean), ``"mean"``, ``"median"`` or ``"optimality_gap"``.

        Returns:
            It returns a DataFrame by group, with the ``estimate`` and the ``low`` and ``high`` ends of its 95%
            interval. A group that is held up by a short run has NaN, and one with a single run on a task has no
            interval. ``attrs["caption"]`` states the step, the scaling and the number of runs.
        """
        _one_of("statistic", statistic, STATISTICS)
        scores = (analysis := self._told()).scores
        rows = [analysis.aggregate(group, statistic) for group in scores.groups]
        frame = pd.DataFrame(rows, pd.Index(scores.groups, name="group"), ["estimate", "low", "high"], float)
        is_scaled = scores.is_scaled_for(statistic)
        statement = basis.statement(scores, scores.shared_tasks or scores.tasks, "Scores are" if is_scaled else None)
        caveat = basis.caveat((statistic, analysis.sample(group)) for group in scores.groups)
        frame.attrs["caption"] = f"{statement} {caveat}".strip()
        return frame

    @staticmethod
    def _group(analysis: Analysis, name: object) -> str:
        if str(name) not in (groups := analysis.scores.groups):
            raise ValueError(f"There is no group {name!r}. The groups are: {', '.join(map(repr, groups)) or 'none'}.")
        return str(name)

    def compare(self, a: str, b: str) -> GroupComparison:
        """Compares the mean scores of two groups. Unlike the report, it does not correct for making many comparisons.

        Args:
            a: This is the name of one group.
            b: This is the name of the group that it is compared with.

        Returns:
            It returns a ``Comparison`` with five more attributes. ``probability`` is the chance that a run of ``a``
            beats a run of ``b`` on a task, and ``probability_interval`` is its 95% interval. ``p_value`` is that of the
            difference. ``more_runs`` is about how many more runs each group needs on each task to settle a difference
            of this size, or None if there is a verdict or no such number. ``remark`` says why there is no verdict, or
            how far it holds.

        Raises:
            ValueError: There is no such group, or both names are the same.
        """
        pair = [self._group(analysis := self._now(), a), self._group(analysis, b)]
        if pair[0] == pair[1]:
            raise ValueError(f"compare takes two different groups, and got {a!r} twice.")
        found = [*doubts.findings(analysis.scores, pair), doubts.few_runs(analysis.lone_sizes(pair))]
        texts = tuple(str(each) for each in found if each and not each.is_note)
        for text in texts:
            warn_caller(text, UserWarning)
        return replace(analysis.compare(pair[0], pair[1]), warnings=texts)

    def figure(
        self,
        name: str = "curves",
        statistic: str = "iqm",
        *,
        task: str | None = None,
        against: str | None = None,
        threshold: float | None = None,
    ) -> "go.Figure":
        """Returns one of the study's figures as a plotly figure, with its caption.

        Args:
            name: This is ``"curves"``, ``"aggregates"``, ``"profiles"`` or ``"improvement"``.
            statistic: Curves show this statistic. It is one that ``aggregate`` takes, ``"profile"`` or
                ``"improvement"``.
            task: Curves show this one task, unscaled and beyond the study's step too. The default is the tasks that all
                groups have, or else the first.
            against: For the probability of improvement, each other group is compared with this one. The default is all
                pairs if there are few, and otherwise the first group.
            threshold: The curve of a profile shows the share of runs above this score. The default is the middle of the
                range.
        """
        import plotly.graph_objects as go

        _one_of("name", name, _FIGURES)
        _one_of("statistic", statistic, [*STATISTICS, "profile", "improvement"])
        scores = (analysis := self._told()).scores
        if not scores.tasks:
            raise ValueError("No run has a result yet, so there is nothing to draw.")
        rival = scores.groups[0] if against is None else self._group(analysis, against)
        if task is not None and name != "curves":
            raise ValueError(f"task is for curves, and {name!r} is over all shared tasks. Leave it out.")
        task = scores.tasks[0] if task is None and not scores.shared_tasks else task
        if name == "improvement":
            has_few = against is None and analysis.has_all_pairs and len(analysis.comparisons) <= figures.MAX_PAIRS
            figure = figures.improvement(analysis, None if has_few else rival)
        elif name == "curves":
            curves = figures.Curves(analysis, None if task is None else _one_of("task", task, scores.tasks))
            special = {"profile": partial(curves.profile, threshold), "improvement": partial(curves.improvement, rival)}
            figure = special.get(statistic, partial(curves.of, statistic))()
        else:
            figure = (figures.aggregates if name == "aggregates" else figures.profiles)(analysis)
        return go.Figure(figure["traces"], {**figure["layout"], **figures.paper_of(figure), "template": "plotly_white"})

    def table(self, format: str = "markdown", statistic: str = "iqm") -> str:
        """Returns a table of each group's mean return on each task and its aggregate, with intervals and a caption.

        Args:
            format: This is ``"markdown"``, ``"latex"`` or ``"csv"``.
            statistic: This is the aggregate, as ``aggregate`` takes it.
        """
        write = formats.FORMATS[_one_of("format", format, formats.FORMATS)]
        return write(tables.table_of(self._told(), _one_of("statistic", statistic, STATISTICS)))

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes the study's report as one HTML file that needs no kernel and no network, and returns its path.

        Args:
            path: This is the file to write.
        """
        self._now()
        return write_report(partial(render_study, self._follower), Path(path))

    def __repr__(self) -> str:
        return "\n".join(page.as_lines(self._follower.now(), self._follower.title))

    def _ipython_display_(self) -> None:
        self._presenter.display()
