"""What a reader has to know before trusting a study: the runs that need attention, and the findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rleval_nb.comparison import FEW_RUNS, differing_settings
from rleval_nb.errors import count_of, listed
from rleval_nb.records import Finding
from rleval_nb.study.scores import Score, Scores
from rleval_nb.study.sources import Found

_COLLAPSE = 0.5  # of the span of all returns on the task
_MAX_NAMED = 3
_KINDS = ("unreadable", "untagged", "short", "diverged", "failed", "warned")


class Concern(NamedTuple):
    kind: str
    run: Found
    score: Score | None  # None for a run that is left out
    text: str


def _spans(scores: Scores) -> dict[str | None, float]:
    returns = defaultdict(list)
    for each in scores.all:
        returns[each.task].append(each.series.returns)
    return {task: float(np.ptp(own)) for task, parts in returns.items() if len(own := np.concatenate(parts))}


def _concern(score: Score, span: float) -> tuple[str, str] | None:
    if score.is_short:
        return "short", score.reason
    series = score.series
    returns = series.returns[series.steps <= score.goal]
    # Two results in a row at each end, so that one unlucky evaluation is not called a collapse.
    peak = np.minimum(returns[:-1], returns[1:]).max(initial=-np.inf)
    if peak - returns[-2:].max() > _COLLAPSE * span > 0:
        return "diverged", f"Its return fell from {peak:.4g} to {score.value:.4g}, which counts as its score."
    if failed := sorted(series.failures):
        last = f"at step {failed[-1]:,}: {series.failures[failed[-1]]}"
        return "failed", f"{count_of(len(failed), 'evaluation')} failed, {'the last ' * (len(failed) > 1)}{last}"
    return ("warned", warning) if (warning := series.warnings.get(score.step or 0)) else None


def concerns(scores: Scores) -> list[Concern]:
    """The gravest first."""
    found = [
        Concern("unreadable", run, None, run.trouble)
        if run.trouble
        else Concern("untagged", run, None, f"It has no tag '{scores.rules.by}', and so no group.")
        for run in scores.left_out
    ]
    spans = _spans(scores)
    found += [Concern(c[0], e.run, e, c[1]) for e in scores.all if (c := _concern(e, spans.get(e.task, 0)))]
    return sorted(found, key=lambda each: _KINDS.index(each.kind))


def _labels(members: Sequence[Score]) -> list[str]:
    """A DataFrame's labels recur in each group."""
    return list(dict.fromkeys(e.run.label if e.run.source else f"{e.group}/{e.run.label}" for e in members))


def _short(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    if not (short := [each for each in scores.all if each.is_short and each.group in groups]):
        return
    labels, owners = _labels(short), listed(list(dict.fromkeys(each.group for each in short)))
    text = f"{count_of(len(labels), 'run')} of {owners} {'is' if len(labels) == 1 else 'are'} short: {listed(labels)}. "
    empty = any(each.step is None for each in short)
    text += {
        "refuse": "A group gets no figure and no verdict that rests on a short run. Train on, choose another step, or "
        "say short='last' to use their last scores, or short='drop' to leave them out.",
        "last": "Their last scores are used, from before the step."
        + " A run without any score still holds up its group, unless short='drop'." * empty,
        "drop": "They are left out, which flatters a group whose runs fail.",
    }[scores.rules.short]
    yield Finding("short-runs", text)


def _early(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    """A group that ends early sets the step, and would win if it only starts faster."""
    early = []
    for task in scores.tasks:
        if (ahead := scores.ahead_on(task, groups)) is not None:
            reach, step = scores.furthest[task], scores.step_of(task)
            behind = listed([group for group in reach if reach[group] == step])
            early.append(f"On '{task}' it is {step:,}, where {behind} ends, though '{ahead}' reaches {reach[ahead]:,}.")
    if early:
        more = f" So it is on {len(early) - _MAX_NAMED} more tasks." * (len(early) > _MAX_NAMED)
        text = f"Scores are taken at a step that all groups reach. {' '.join(early[:_MAX_NAMED])}{more} "
        yield Finding("early-step", text + "That favours a fast start. To see the later scores, give the step.")


def _uneven(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    for task in scores.tasks if scores.rules.step == "final" else ():
        if own := [each for group in groups for each in scores.counted(group, task) if each.step is not None]:
            first, last = (pick(own, key=lambda each: each.goal) for pick in (min, max))
            if last.goal - first.goal > first.spacing:
                text = f"Runs are scored at their own ends, which on '{task}' lie from step {first.goal:,} "
                text += f"({listed(_labels([first]))}) to {last.goal:,}. For equal budgets, give a step."
                yield Finding("early-step", text)
                return


def _settings(members: Sequence[Score]) -> Iterator[str]:
    def settings_of(score: Score) -> dict[str, object]:
        is_counted = score.run.trace is not None and score.run.trace.counted
        return {**score.series.settings, "steps": "only count evaluations" if is_counted else "of training"}

    settings = [settings_of(each) for each in members]
    # Another tool's log does not say what its settings were.
    recorded = set.intersection(*map(set, settings)) - {"seeding", "success_key"} if settings else set()
    for name in (name for name in differing_settings(settings) if name in recorded):
        by_value = defaultdict(list)
        for member, own in zip(members, settings, strict=True):
            by_value[repr(own[name])].append(member)
        (usual, most), *others = sorted(by_value.items(), key=lambda item: -len(item[1]))
        odd = "; ".join(f"{value} in {listed(_labels(own))}" for value, own in others[:_MAX_NAMED])
        yield f"{name} is {odd}; and {usual} in {listed(_labels(most))}"


def _repeats(members: Sequence[Score]) -> Iterator[list[Score]]:
    """Equal returns at a cap are no sign of anything, but equal curves are."""
    alike = defaultdict(list)
    for each in members:
        returns, origin = each.series.returns, each.run.trace and each.run.trace.origin
        alike[returns.tobytes(), None if len(set(returns[:50].tolist())) > 2 else origin or id(each)].append(each)
    return (own for own in alike.values() if len(own) > 1)


def _unlike(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    differences, repeats = [], []
    for task in scores.tasks:
        members = [each for group in groups for each in scores.cells.get((group, task), ()) if len(each.series.steps)]
        differences += [f"On '{task}', {text}." for text in _settings(members)]
        repeats += [listed(_labels(own)) for own in _repeats(members)]
    if differences:
        more = f" {len(differences) - _MAX_NAMED} more settings differ." * (len(differences) > _MAX_NAMED)
        text = f"Runs of one task have different settings. {' '.join(differences[:_MAX_NAMED])}{more} "
        yield Finding("settings-differ", text + "Their scores may measure different things. Evaluate all alike.")
    if repeats:
        named = "; ".join(list(dict.fromkeys(repeats))[:_MAX_NAMED])
        text = f"Some runs have the very same results, as copies of a folder or repeats of a seed do: {named}. "
        yield Finding("repeated-run", text + "Each counts, which makes intervals too narrow. Keep one of them.")


def _tasks(scores: Scores) -> Iterator[Finding]:
    if unshared := [task for task in scores.tasks if task not in scores.shared_tasks]:
        text = f"Not all groups have {listed(unshared)}, so aggregates use the other tasks."
        if not scores.shared_tasks:
            text = "No task has runs of all groups, so there are no aggregates. Each task has its own figures, and two "
            text += "groups are compared on the tasks that both have. For aggregates, pass only the groups that match."
        yield Finding("unshared-tasks", text, is_note=bool(scores.shared_tasks))
    given = scores.rules.ranges
    if given and (lacking := [task for task in scores.tasks if task not in given]):
        unused = [task for task in given if task not in scores.tasks]
        text = f"ranges has none for {listed(lacking)}, where the lowest and the highest score stand in."
        yield Finding("missing-range", text + f" It has {listed(unused)}, which no run does." * bool(unused))


def left_out(scores: Scores) -> Iterator[Finding]:
    if unreadable := [each for each in scores.left_out if each.trouble]:
        text = f"Left out as unreadable: {listed([each.label for each in unreadable])}. {unreadable[0].trouble}"
        yield Finding("runs-left-out", text)
    if untagged := [each.label for each in scores.left_out if not each.trouble]:
        text = f"Left out for lack of the tag '{scores.rules.by}': {listed(untagged)}. Tag them, or group by name."
        yield Finding("runs-left-out", text)


def findings(scores: Scores, groups: Sequence[str] | None = None) -> list[Finding]:
    """Those that bear on these groups, or on any."""
    groups = scores.groups if groups is None else groups
    found = [*_short(scores, groups), *left_out(scores), *_early(scores, groups), *_uneven(scores, groups)]
    found += [*_unlike(scores, groups), *_tasks(scores)]
    if warned := [e for e in scores.all if e.group in groups and e.step in e.series.warnings]:
        codes = Counter(Finding.parse(each.series.warnings[each.step or 0]).code for each in warned)
        text = f"The scores of {listed(_labels(warned))} came with warnings ({', '.join(codes)}), and may be wrong."
        found.append(Finding("warned-scores", f"{text} Their own dashboards have the cures."))
    return found


def few_runs(sizes: dict[str, int]) -> Finding | None:
    """For groups whose figures rest on the runs of a single task, given how many each has."""
    if not (few := [group for group, size in sizes.items() if size < FEW_RUNS]):
        return None
    text = f"{listed(few)} {'has' if len(few) == 1 else 'have'} fewer than {FEW_RUNS} runs, which may all miss a way "
    return Finding("few-runs", text + "to fail. Train more seeds before you rely on an interval or a verdict.")
