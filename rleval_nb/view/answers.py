"""The three questions that a dashboard and a report begin with, answered in words."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rleval_nb.comparison import compare_evaluations
from rleval_nb.records import Evaluation, Finding, Notice
from rleval_nb.run.history import History
from rleval_nb.view import summary, words
from rleval_nb.view.summary import Tile
from rleval_nb.view.words import count_of, interval_text, number, where

MAX_DROPPED = 3  # endings whose lost evaluations stay in view
_LOOKBACK = 0.25  # of the curve's steps. Neighbouring results differ mostly by noise
_MAX_TEXT = 300

Tone = Literal["none", "good", "warning", "failure"]
_TRENDS: dict[str, tuple[str, Tone]] = {
    "better": ("Improving", "good"),
    "worse": ("Getting worse", "warning"),
    "inconclusive": ("No clear change", "none"),
}


class Answer(NamedTuple):
    question: str
    value: str
    text: str
    tone: Tone
    facts: list[Tile]  # the most telling first


def _facts(tiles: Iterable[Tile | None]) -> list[Tile]:
    return list(filter(None, tiles))


def _how_good(history: History, task: str | None) -> Answer:
    """Of the newest weights of training's. A resumed run's are off the curve until a step is given."""
    question, newest, on_curve = "How good is it?", history.latest, history.curve.final
    whole, other = (on_curve, newest) if newest is None or newest.aside else (newest, on_curve)
    if whole is None or (final := whole.on_task(task)) is None:
        text = "There is no result yet." if whole is None else f"This task has no result at {where(whole)}."
        return Answer(question, "–", text, "none", [])
    text = f"95%: {interval_text(final.interval)}." if final.interval else "No interval."
    text += f" Mean return of {count_of(len(final.episodes), 'episode')}"
    text += f" at {where(final)}." if whole is on_curve else ", off the curve because no step was given."
    facts = [summary.best(history, task, "Best")]
    if other is not None and other is not whole and (part := other.on_task(task)) is not None:
        facts.append(summary.placed(history, "Latest" if other is newest else "On the curve", part))
    # A card may clip their ends, and where a result is from matters most.
    facts = [each._replace(details=each.details[::-1]) for each in _facts(facts)]
    facts += [summary.success(final) if final.measures_success else None, *summary.measures(final)]
    return Answer(question, number(final.mean), text, "none", _facts([*facts, summary.length(final)]))


def _earlier(curve: list[Evaluation], task: str | None) -> Evaluation | None:
    """The last result that lies well before the final one, in its attempt if that has any.

    Clicks can put several at one step.
    """
    cut = curve[-1].step - _LOOKBACK * (curve[-1].step - curve[0].step)
    end = min(bisect_right(curve, cut, key=lambda each: each.step), len(curve) - 1)
    attempt = bisect_left(curve, curve[-1].segment, key=lambda each: each.segment)  # where the last one begins
    end = max(end, attempt + 1) if attempt < len(curve) - 1 else end
    return next(filter(None, (curve[index].on_task(task) for index in reversed(range(end)))), None)


def _since(final: Evaluation, reference: Evaluation, name: str) -> Tile:
    tile = summary.against(final, reference)
    return Tile(f"Since {name}", tile.value, [*tile.details, where(reference)])


def _trend(history: History, task: str | None) -> Answer:
    question, curve = "Is it getting better?", list(history.curve.results)
    final, earlier = (curve[-1].on_task(task), _earlier(curve, task)) if curve else (None, None)
    baseline, first = (each and each.on_task(task) for each in (history.baseline, next(iter(curve), None)))
    reference = baseline if baseline not in (None, final) else first if first not in (earlier, final) else None
    against = (
        _since(final, reference, "baseline" if reference is baseline else "start") if final and reference else None
    )
    facts = _facts([against, summary.training_return(history, task)])
    if final is None or earlier is None:
        text = "This task has no result at the last step." if curve and final is None else "This takes two results."
        return Answer(question, "–", text, "none", facts)
    comparison = compare_evaluations(final, earlier)
    text = f"{number(comparison.difference, '+')} since {where(earlier)}"
    if comparison.interval is None:
        return Answer(question, "Cannot tell", f"{text}, but one episode gives no interval.", "none", facts)
    value, tone = _TRENDS[comparison.verdict]
    text += f" (95%: {interval_text(comparison.interval)})" + ", on the same seeds" * comparison.paired
    if earlier.segment != final.segment:  # the grey results in between may have been far better
        return Answer(question, "Restarted", f"Steps went back. {text}.", "none", facts)
    return Answer(question, value, f"{text}.", tone, facts)


def _checks(final: Evaluation) -> Tile | None:
    counts = Counter(kind for _, _, kind in words.checks(final) if kind != "does")
    if not counts:
        return None
    names = {"could": "could not be made", "failed": "failed", "corrected": "corrected", "noted": "with a note"}
    others = [f"{counts[kind]} {name}" for kind, name in names.items() if counts[kind]]
    return Tile(
        "Checks passed",
        f"{counts.total() - counts['could'] - counts['failed']} of {counts.total()}",
        others or ["on the last result"],
    )


def _warnings(history: History, notices: Sequence[Notice]) -> list[Finding]:
    found = [each.finding for each in notices]
    found += [Finding.parse(text) for text, _ in summary.findings(history)["warnings"]]
    return list(dict.fromkeys([*found, *(each.finding for each in history.dropped[-MAX_DROPPED:])]))


def _trust(history: History, task: str | None, notices: Sequence[Notice]) -> Answer:
    question, final = "Can I trust that?", history.curve.final and history.curve.final.on_task(task)
    unconfirmed = Tile("Confirmed", "not yet", ["the best score is partly luck"])
    confirmed = summary.confirmed(history, task) or (unconfirmed if len(history.curve.results) > 1 else None)
    facts = _facts([_checks(final) if final else None, confirmed])
    if (failure := history.standing_failure) is not None:
        value = "A task failed" if history.has_partial_result else "Evaluation failed"
        return Answer(question, value, failure.message[:_MAX_TEXT], "failure", facts)
    if warnings := _warnings(history, notices):
        return Answer(question, count_of(len(warnings), "warning"), warnings[0].text[:_MAX_TEXT], "warning", facts)
    if final is None:
        return Answer(question, "–", "Each result is checked as it arrives.", "none", facts)
    if not words.checks(final):
        return Answer(question, "Not checked", "This result was stored without any checks.", "none", facts)
    return Answer(question, "No warnings", "It is one training run. Other seeds may score otherwise.", "good", facts)


def answers(history: History, task: str | None = None, notices: Sequence[Notice] = ()) -> list[Answer]:
    """Of the headline, or of the same snapshots on another ``task``."""
    return [_how_good(history, task), _trend(history, task), _trust(history, task, notices)]
