"""All that a study's page shows, in the live view and in the report alike, and the same as plain text."""

import math
from collections.abc import Container
from typing import Any

from rleval_nb.errors import count_of
from rleval_nb.records import Finding
from rleval_nb.study import concerns, doubts
from rleval_nb.study.analysis import Analysis, GroupComparison
from rleval_nb.view import assets, words
from rleval_nb.view.figures import Figure
from rleval_nb.view.study import answers, basis, figures, formats, tables

_TEXT_ROWS = 20


def findings(analysis: Analysis) -> list[Finding]:
    found = [*analysis.findings, doubts.few_runs(analysis.lone_sizes(analysis.scores.groups))]
    return sorted(filter(None, found), key=lambda each: each.is_note)


def summary_line(analysis: Analysis) -> str:
    scores = analysis.scores
    counts = (len(scores.runs), "run"), (len(scores.groups), "group"), (len(scores.tasks), "task")
    return ", ".join(count_of(*each) for each in counts)


def _method(analysis: Analysis) -> str:
    scores = analysis.scores
    tasks = analysis.tasks_in(analysis.comparisons)
    tested = sum(not math.isnan(each.p_value) for each in analysis.comparisons.values())
    scaled = None if not scores.is_scaled else "Scores are" if scores.shared_tasks else "Over several tasks, scores are"
    text = f"{basis.statement(scores, tasks, scaled)} A verdict is on the difference of the means, by Welch's test"
    if tested < 2:
        return f"{text}."
    if analysis.has_all_pairs:
        text += f", and p-values and further runs are corrected for the {tested:,} comparisons by Holm's method. "
    else:
        text += ". Of so many groups only the leader is compared, corrected for all pairs by Bonferroni's method. "
    text += "So an interval, which is for its comparison alone, may exclude zero without a verdict."
    is_thin = doubts.few_runs(analysis.lone_sizes(scores.groups)) is not None
    return text + " With so few runs, scores with two peaks bring false verdicts more often than it allows." * is_thin


def _ranked(analysis: Analysis) -> list[tuple[tuple[str, str], GroupComparison]]:
    """Verdicts first."""
    return sorted(analysis.comparisons.items(), key=lambda item: item[1].verdict == "inconclusive")


def _verdict(comparison: GroupComparison) -> str:
    return "no verdict" if math.isnan(comparison.difference) or comparison.is_withheld else comparison.verdict


def _choices(analysis: Analysis) -> dict[str, dict[str, Figure]]:
    """For each place on the page, the figures that it can show, by their labels."""
    scores, curves = analysis.scores, {}
    if basis.has_steps(scores):
        if scores.shared_tasks:
            shared = figures.Curves(analysis)
            curves = {label: shared.of(statistic) for statistic, label in basis.NAMES.items()}
            curves["Share of runs above half"] = shared.profile()
            curves |= {f"Improvement over {group}": shared.improvement(group) for group in list(shared.courses)[:1]}
        if scores.is_scaled or any((each.series.furthest or 0) > each.goal for each in scores.all):
            curves |= {f"Mean on {task}": figures.Curves(analysis, task).of("mean") for task in scores.tasks}
    pairs = {"All pairs": figures.improvement(analysis)} if len(analysis.comparisons) <= figures.MAX_PAIRS else {}
    if len(scores.groups) > 2:
        rivals = scores.groups if analysis.has_all_pairs else [analysis.leader]
        pairs |= {f"Over {group}": figures.improvement(analysis, group) for group in rivals}
    found = {"curves": curves, "improvement": pairs}
    found |= {"aggregates": {"": figures.aggregates(analysis)}, "profiles": {"": figures.profiles(analysis)}}
    return {
        place: {label: {**each, "paper": figures.paper_of(each)} for label, each in own.items() if each["traces"]}
        for place, own in found.items()
    }


def _template(analysis: Analysis, openable: Container[int]) -> Any:
    scores = analysis.scores
    return assets.template("study.html").make_module(
        {
            "scores": scores,
            "basis": basis,
            "findings": findings(analysis),
            "concerns": concerns.concerns(scores),
            "numbers": scores.numbers,
            "openable": openable,
            "colours": {group: figures.colour_of(analysis, group) for group in scores.groups},
            "summary_line": summary_line(analysis),
            "id": id,
        }
    )


def content(analysis: Analysis, openable: Container[int]) -> dict[str, Any]:
    """``openable`` has the places of the runs whose own views the page can show."""
    template, table = _template(analysis, openable), tables.table_of(analysis)
    rows = [(*pair, each, _verdict(each)) for pair, each in _ranked(analysis)]
    html = {"attention": template.attention(), "table": template.table(table), "tasks": template.tasks()}
    html |= {"comparisons": template.comparisons(rows, _method(analysis)), "runs": template.runs()}
    return {
        "summary": summary_line(analysis),
        "answers": answers.answers(analysis, findings(analysis)),
        "isEmpty": not analysis.scores.runs,
        "labels": [run.label for run in analysis.scores.runs],
        "html": html,
        "figures": _choices(analysis),
        "tables": {name: write(table) for name, write in formats.FORMATS.items()},
    }


def as_lines(analysis: Analysis, title: str, most: int | None = _TEXT_ROWS) -> list[str]:
    """What needs attention comes first. ``most`` limits the rows of each list."""

    def limited(lines: list[str]) -> list[str]:
        return lines if most is None or len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]

    def run_of(concern: concerns.Concern) -> str:
        return concern.run.label + (f" ({concern.group}, {concern.tasks or '?'})" if concern.group else "")

    blocks = [
        [f"Study {title!r}: {summary_line(analysis)}"],
        limited([f"{c.kind.capitalize()}: {run_of(c)}. {c.text}" for c in concerns.concerns(analysis.scores)]),
        [f"{'Note' if each.is_note else 'Warning'}: {each}" for each in findings(analysis)],
    ]
    if analysis.scores.tasks:
        table = tables.table_of(analysis)
        blocks += [formats.as_text(table), [table.caption]]
    verdicts = []
    for (a, b), each in _ranked(analysis):
        figure = f"The difference is {words.number(each.difference, '+')} (95%: {words.interval_text(each.interval)})."
        parts = [f"{a} against {b}: {_verdict(each)}.", figure * (not math.isnan(each.difference)), each.remark]
        verdicts.append(" ".join(filter(None, parts)))
    blocks += [[*limited(verdicts), _method(analysis)] if verdicts else []]
    return [words.one_line(line) for block in filter(None, blocks) for line in ("", *block)][1:]


def run_lines(analysis: Analysis) -> list[str]:
    rows = [["run", "group", "task", "score", basis.unit(analysis.scores), ""]]
    for each in sorted(analysis.scores.all, key=lambda each: not each.is_short):
        figures = ["-", "-"] if each.step is None else [words.number(each.value), f"{each.step:,}"]
        rows.append([each.run.label, each.group, each.task or "-", *figures, "short" * each.is_short])
    return ["  ".join(row).rstrip() for row in words.aligned(rows, left=3)]


def static_bundle(analysis: Analysis, title: str, caption: str) -> dict[str, object]:
    """Output that needs no script: for saved notebooks, nbconvert and GitHub."""
    page = _template(analysis, ()).static(title, caption, tables.table_of(analysis))
    return {"text/html": str(page), "text/plain": "\n".join(as_lines(analysis, title))}
