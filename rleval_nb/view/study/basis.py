"""What every view of a study states: the step, the scaling and the number of runs, and how far to trust an interval."""

from collections.abc import Iterable, Sequence
from math import ceil, floor

from rleval_nb.errors import count_of
from rleval_nb.run.sb3_logs import UNKNOWN_ENV
from rleval_nb.study import calibration
from rleval_nb.study.samples import Sample
from rleval_nb.study.scores import Scores

NAMES = {"iqm": "IQM", "mean": "Mean", "median": "Median", "optimality_gap": "Optimality gap"}
IN_SENTENCES = {name: label.lower() for name, label in NAMES.items()} | {"iqm": "IQM", "profile": "profile"}
IN_SENTENCES["improvement"] = "probability"
_NAMED_TASKS = 3
_FATES = {"refuse": ", on which no figure rests", "last": " counted with the last score", "drop": " left out"}


def span(values: Iterable[int]) -> str:
    ends = sorted(values) or [0]
    return f"{ends[0]:,}" + f" to {ends[-1]:,}" * (ends[0] != ends[-1])


def unit(scores: Scores) -> str:
    return "evaluation" if scores.counts_requests else "step"


def has_steps(scores: Scores) -> bool:
    return any(each.goal or each.run.source for each in scores.all)


def step_on(scores: Scores, task: str) -> str:
    step = scores.step_of(task)
    return (
        span(each.step for each in scores.all if each.task == task and each.step is not None)
        if step is None
        else f"{step:,}"
    )


def _steps(scores: Scores, tasks: Sequence[str]) -> str:
    steps, word = {task: scores.step_of(task) or 0 for task in tasks}, unit(scores)
    if scores.rules.step == "final":
        ends = span(each.step for each in scores.all if each.task in steps and each.step is not None)
        return f"At each run's own last result, at {word} {ends}"
    if len(set(steps.values())) < 2:
        return f"At {word} {span(steps.values())}"
    if len(tasks) > _NAMED_TASKS:
        return f"At each task's own {word}, from {span(steps.values())}"
    return f"At {word} {', '.join(f'{step:,} on {task}' for task, step in steps.items())}"


def scaling(scores: Scores, tasks: Sequence[str]) -> str:
    """The end of a sentence."""
    given = {scores.scales[task].is_given for task in tasks}
    if len(tasks) == 1:
        scale = scores.scales[tasks[0]]
        source = "the given range" if scale.is_given else "the lowest and the highest score"
        return f"scaled so that {scale.low:.6g} is 0 and {scale.high:.6g} is 1, by {source}"
    observed = "each task's lowest and highest score"
    source = (
        f"the given ranges, or else {observed}" if len(given) > 1 else "the given ranges" if any(given) else observed
    )
    return f"scaled to 0 and 1 by {source}"


def _earliest(scores: Scores, tasks: Sequence[str]) -> str:
    """Where evaluations do not fall on the step."""
    used = [each for each in scores.all if each.task in tasks and each.step is not None and not each.is_short]
    if scores.rules.step == "final" or not (behind := [each for each in used if each.step != each.goal]):
        return ""
    lag = max(each.goal - (each.step or 0) for each in behind)
    return f" (by results from up to {count_of(lag, unit(scores))} before)"


def _runs(scores: Scores, tasks: Sequence[str]) -> str:
    counts = [len(scores.counted(group, task)) for group, task in scores.cells if task in tasks]
    text = f"{span(counts)} run{'s' * (set(counts) != {1})} for each group"
    text += (
        f" and task, over {len(tasks):,} tasks" if len(tasks) > 1 else f", on {tasks[0]}" * (tasks[0] != UNKNOWN_ENV)
    )
    fates: dict[str, set[int]] = {}
    for each in (each for each in scores.all if each.is_short and each.task in (*tasks, None)):
        rule = "refuse" if scores.rules.short == "last" and each.step is None else scores.rules.short
        fates.setdefault(_FATES[rule], set()).add(id(each.run))
    return "; ".join([text, *(count_of(len(runs), "short run") + fate for fate, runs in fates.items())]) + "."


def statement(scores: Scores, tasks: Sequence[str], scaled: str | None) -> str:
    """``scaled`` begins the sentence on what is scaled, such as "Scores are"."""
    if not tasks:
        return "No task has runs of all groups." if scores.tasks else "No run has a result yet."
    scale = f"{scaled} {scaling(scores, tasks)}." if scaled else "Returns are not scaled."
    opening = f"{_steps(scores, tasks)}{_earliest(scores, tasks)}, with" if has_steps(scores) else "With"
    return f"{opening} {_runs(scores, tasks)} {scale}"


def caveat(uses: Iterable[tuple[str, Sample | None]]) -> str:
    """For statistics and the samples that they are shown for. Nothing where all intervals are known to hold."""
    worst: dict[str, calibration.Coverage] = {}
    has_none = False
    for statistic, sample in uses:
        if sample is not None and sample.design.fewest < 2:
            has_none = True
        elif sample is not None and (found := calibration.miss(statistic, sample.design)):
            worst[statistic] = min(found, worst.get(statistic, found), key=lambda each: each.low)
    by_size: dict[str, list[str]] = {}
    for statistic, each in worst.items():
        size = f"{each.runs} runs on {count_of(each.tasks, 'task')}"
        by_size.setdefault(size, []).append(
            f"{floor(each.low)} to {ceil(each.high)}% for the {IN_SENTENCES[statistic]}"
        )
    rough = "; ".join(f"{', '.join(parts)} with {size}" for size, parts in by_size.items())
    text = f"Some intervals are rough. For simulated scores of several shapes, their coverage was {rough}."
    return " ".join(filter(None, [text * bool(rough), "A single run gives no interval." * has_none]))
