"""A study's findings: what a reader has to know before trusting its figures."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rleval_nb.comparison import FEW_RUNS, differing_settings
from rleval_nb.errors import count_of, listed
from rleval_nb.records import Finding
from rleval_nb.study.scores import Score, Scores

_MAX_NAMED = 3
_SEED_OR_TIME = re.compile(r"\d+(?=\D*$)|(?:\d{2,}[-_:T]){2,}\d+|\d{6,}")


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
        "refuse": "A group gets no figure and no verdict that rests on a short run. Wait, choose another step, or "
        "say short='last' to use their last scores, or short='drop' to leave them out.",
        "last": "Last scores are used in their place, from before the step."
        + " A run without any score still holds up its group, unless short='drop'." * empty,
        "drop": "Short runs are left out, which flatters a group whose runs fail.",
    }[scores.rules.short]
    yield Finding("short-runs", text)


def _stale(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    if failed := [each for each in scores.all if each.group in groups and each.has_just_failed]:
        text = f"The last evaluation of {listed(_labels(failed))} up to the step failed, so an older result counts. "
        text += "That flatters a run which has diverged. Give an earlier step, or a later one to see it as short."
        yield Finding("failed-runs", text)
    if lagging := [(task, lags) for task in scores.tasks if (lags := scores.lags_on(task, groups))]:
        (task, lags), more = lagging[0], f", and so on {len(lagging) - 1:,} more tasks" * (len(lagging) > 1)
        first, last = (f"{lags[g]:,.0f} for '{g}'" for g in (pick(lags, key=lags.__getitem__) for pick in (min, max)))
        text = f"The groups' results are from different steps: on '{task}' about {first} and {last}{more}. "
        yield Finding("uneven-steps", text + "Give a step just after an evaluation of each, or step='final'.")


def _mixed(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    """Seeds differ in a number alone. Anything else that recurs among the runs of a folder looks like a setting."""
    for (group, task), members in scores.cells.items() if scores.rules.by == "name" else ():
        marks: dict[str, Counter[object]] = defaultdict(Counter)
        for run in (each.run for each in members if group in groups and each.run.group is None):
            if run.trace and run.trace.name is None and run.home:
                marks["their folders' names"][_SEED_OR_TIME.sub("", run.home.name)] += 1
                for tag, value in run.trace.tags.items():
                    marks[f"the tag '{tag}'"][value] += 1
        if differing := [what for what, counts in marks.items() if sum(n > 1 for n in counts.values()) > 1]:
            text = f"The runs of '{group}' on '{task}' are one group by their folder, but differ in {differing[-1]}. "
            yield Finding("mixed-group", text + "If those are settings, group by a tag, or pass a dict of groups.")
            return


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
        text = f"The group that ends first sets the step. {' '.join(early[:_MAX_NAMED])}{more} "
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
    for name in (name for name in differing_settings(settings) if name not in ("seeding", "success_key")):
        by_value = defaultdict(list)
        for member, own in zip(members, settings, strict=True):
            if name in own or not (member.run.trace and member.run.trace.is_log):
                by_value[repr(own.get(name))].append(member)
        if len(by_value) < 2:
            continue
        (usual, most), *others = sorted(by_value.items(), key=lambda item: -len(item[1]))
        odd = "; ".join(f"{value} in {listed(_labels(own))}" for value, own in others[:_MAX_NAMED])
        yield f"{name} is {odd}; and {usual} in {listed(_labels(most))}"


def _repeats(members: Sequence[Score]) -> Iterator[list[Score]]:
    """Equal returns at a cap are no sign of anything, but equal curves are."""
    alike = defaultdict(list)
    for each in members:
        returns, origin = each.series.returns, each.run.trace and each.run.trace.origin
        is_telling = len(set(returns[:50].tolist())) > 2
        alike[each.group, returns.tobytes(), None if is_telling else origin or id(each)].append(each)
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


def _tasks(scores: Scores, groups: Sequence[str]) -> Iterator[Finding]:
    shared = scores.tasks_of(groups)
    if unshared := [t for t in scores.tasks if t not in shared and any((g, t) in scores.cells for g in groups)]:
        text = f"Not all groups have {listed(unshared)}, so what covers them all uses only {listed(shared)}."
        if not shared:
            text = "No task has runs of all groups, so there are no aggregates. Each task has its own figures, and two "
            text += "groups are compared on the tasks that both have."
        yield Finding("unshared-tasks", f"{text} Train the missing runs, or pass only the groups that match.")
    given = scores.rules.ranges
    if given and (lacking := [task for task in scores.tasks if task not in given]):
        unused = [task for task in given if task not in scores.tasks]
        text = f"ranges has none for {listed(lacking)}, where the lowest and the highest score stand in."
        yield Finding("missing-range", text + f" It has {listed(unused)}, which no run does." * bool(unused))


def _left_out(scores: Scores) -> Iterator[Finding]:
    if unreadable := [each for each in scores.left_out if each.trouble]:
        text = f"Left out: {listed([each.label for each in unreadable])}. {unreadable[0].trouble}"
        yield Finding("runs-left-out", text)
    if untagged := [each.label for each in scores.left_out if not each.trouble]:
        text = f"Left out for lack of the tag '{scores.rules.by}': {listed(untagged)}. Tag them, or group by name."
        yield Finding("runs-left-out", text)


def findings(scores: Scores, groups: Sequence[str] | None = None) -> list[Finding]:
    """Those that bear on these groups, or on any."""
    groups = scores.groups if groups is None else groups
    found = [*_short(scores, groups), *_stale(scores, groups), *_left_out(scores)]
    found += [*_early(scores, groups), *_uneven(scores, groups)]
    found += [*_unlike(scores, groups), *_tasks(scores, groups), *_mixed(scores, groups)]
    found += dict.fromkeys(
        e.run.trace.doubt for e in scores.all if e.group in groups and e.run.trace and e.run.trace.doubt
    )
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
