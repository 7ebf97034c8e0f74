"""The three questions that a study's page begins with, answered in words."""

import math
from collections.abc import Sequence

from rleval_nb.errors import count_of, listed
from rleval_nb.records import Finding
from rleval_nb.study.analysis import Analysis
from rleval_nb.study.concerns import concerns
from rleval_nb.view.answers import Answer
from rleval_nb.view.words import interval_text, number


def _leader(analysis: Analysis) -> Answer:
    question, scores = "Which group leads?", analysis.scores
    scored = [group for group in scores.groups if not math.isnan(analysis.aggregate(group, "mean")[0])]
    if not scored:
        text = "No group has an aggregate yet." if scores.shared_tasks else "No task has scores of all groups."
        return Answer(question, "–", text, "none", [])
    mean, low, high = analysis.aggregate(analysis.leader, "mean")
    measure = (
        f"mean scaled score over {count_of(len(scores.shared_tasks), 'task')}" if scores.is_scaled else "mean return"
    )
    text = f"Its {measure} is {number(mean)}" + f" (95%: {interval_text((low, high))})" * (not math.isnan(low))
    if unscored := len(scores.groups) - len(scored):
        return Answer(question, analysis.leader, f"{text}. Not ranked: {count_of(unscored, 'group')}.", "warning", [])
    return Answer(question, analysis.leader, f"{text}.", "none", [])


def _lead(analysis: Analysis, has_leader: bool) -> Answer:
    question, groups = "Is it really better?", analysis.scores.groups
    if not has_leader or len(groups) < 2:
        return Answer(question, "–", "This takes two groups with scores on the same tasks.", "none", [])
    leader, comparisons = analysis.leader, analysis.comparisons
    beaten = {b for (a, b), each in comparisons.items() if a == leader and each.verdict == "better"}
    if not (open_rivals := [group for group in groups if group != leader and group not in beaten]):
        return Answer(question, "Yes", "Its lead over each other group is beyond chance at the 5% level.", "good", [])
    text = f"There is no verdict in its favour against {listed(open_rivals)}. The comparisons say why."
    return Answer(question, f"Than {len(beaten)} of {len(groups) - 1}" if beaten else "Inconclusive", text, "none", [])


def _trust(analysis: Analysis, findings: Sequence[Finding]) -> Answer:
    question, warnings = "Can I trust that?", [each for each in findings if not each.is_note]
    if found := concerns(analysis.scores):
        text = f"{found[0].run.label} ({found[0].kind}): {found[0].text}"
        return Answer(
            question, f"Look at {count_of(len({id(each.run) for each in found}), 'run')}", text, "warning", []
        )
    if warnings:
        return Answer(question, count_of(len(warnings), "warning"), warnings[0].text, "warning", [])
    if not analysis.scores.runs:
        return Answer(question, "–", "Each run is looked at as it arrives.", "none", [])
    return Answer(question, "No warnings", "No run is short, has diverged or has failed.", "good", [])


def answers(analysis: Analysis, findings: Sequence[Finding]) -> list[Answer]:
    leader = _leader(analysis)
    return [leader, _lead(analysis, leader.value != "–"), _trust(analysis, findings)]
