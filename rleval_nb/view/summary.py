"""The headline figures of a run, in words. The dashboard, the report and the fallbacks all use them."""

from collections.abc import Mapping
from typing import NamedTuple

from rleval_nb import stats
from rleval_nb.comparison import compare_evaluations
from rleval_nb.findings import topic
from rleval_nb.records import SUCCESS_FIELDS, Evaluation
from rleval_nb.run.history import History, Span

BUSY_SHARE = 0.3
_COST_WINDOW = 6
_EARLIER_WARNINGS = 10


class Tile(NamedTuple):
    label: str
    value: str
    details: list[str]


def number(value: float, sign: str = "") -> str:
    if value != 0 and not 1e-3 <= abs(value) < 1e9:
        return f"{value:{sign}.3g}"
    decimals = 0 if abs(value) >= 1e4 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 or not value else 3
    return f"{value:{sign},.{decimals}f}"


def interval_text(interval: stats.Interval | None) -> str:
    return "no interval" if interval is None else f"{number(interval[0])} to {number(interval[1])}"


def _interval_line(interval: stats.Interval | None) -> str:
    return "one episode: no interval" if interval is None else f"95%: {interval_text(interval)}"


def axis_name(history: History) -> str:
    return "evaluation" if (final := history.curve.final) is None or final.counted else "training step"


def where(evaluation: Evaluation) -> str:
    return f"{'evaluation' if evaluation.counted else 'step'} {evaluation.step:,}"


def remark(history: History, evaluation: Evaluation) -> str | None:
    """Says so if a result is not on the curve."""
    remarks = {"earlier": "from an earlier attempt", "aside": "off the curve"}
    if evaluation.confirms is not None or (text := remarks.get(history.curve.place(evaluation))) is None:
        return None
    final = history.curve.final
    return text + ", under other settings" * (final is not None and final.settings != evaluation.settings)


def tags(history: History) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in history.opening.tags.items()]


def missed(history: History) -> list[str]:
    """Counts of the requests that never gave a result or a failure."""
    counts = {how: history.missed[how] for how in ("skipped", "replaced")}
    counts["dropped"] = sum(len(each.steps) for each in list(history.dropped))
    return [f"{count_of(count, 'request')} {how}" for how, count in counts.items() if count]


def _score(label: str, evaluation: Evaluation, detail: str | None = None) -> Tile:
    details = [_interval_line(evaluation.interval), detail or where(evaluation)]
    return Tile(label, number(evaluation.mean), details)


def _success(evaluation: Evaluation) -> Tile:
    ever, at_end = map(evaluation.successes, SUCCESS_FIELDS)
    if not len(ever):
        return Tile("Success", "–", ["not measured"])
    low, high = stats.wilson_interval(ever)
    details = [f"95%: {low:.0%} to {high:.0%}", *([f"{stats.mean(at_end):.0%} at the end"] if len(at_end) else [])]
    if len(ever) < len(evaluation.episodes):
        details.append(f"measured in {len(ever):,} of {len(evaluation.episodes):,}")
    return Tile("Success", f"{stats.mean(ever):.0%}", details)


def busy_share(history: History) -> float | None:
    """The share of recent time in which background evaluations ran."""
    recent = history.evaluations[-_COST_WINDOW:]
    if len(recent) < _COST_WINDOW or any(each.provenance.get("request", "call") == "call" for each in recent):
        return None
    span = recent[-1].time - recent[0].time
    return min(1.0, sum(each.seconds for each in recent[1:]) / span) if span > 0 else None


def advice(history: History) -> str | None:
    share, latest = busy_share(history), history.latest
    if share is None or share < BUSY_SHARE or latest is None or latest.provenance.get("backend") != "thread":
        return None
    return (
        f"Evaluation is busy {share:.0%} of the time, on a thread that shares the interpreter with training. "
        "Use backend='process', or evaluate less often."
    )


def _cost(history: History, latest: Evaluation) -> Tile:
    details = [f"{latest.provenance.get('path')} path, {latest.provenance.get('backend')}"]
    if latest.slowest_part is not None:
        details.append(f"{latest.slowest_share:.0%} in {latest.slowest_part}")
    if (share := busy_share(history)) is not None:
        details.append(f"busy {share:.0%} of the time")
    value = f"{latest.seconds:.2f} s" if latest.seconds < 10 else f"{latest.seconds:,.0f} s"
    return Tile("Cost per evaluation", value, details)


def tiles(history: History, latest_label: str = "Latest") -> list[Tile]:
    latest, final, best = history.latest, history.curve.final, history.best
    if latest is None or final is None:
        return []
    found = [_score(latest_label if latest is final else "Final", final)]
    others = (
        {"Latest": None if latest is final else latest, "Best so far": best}
        if latest_label == "Latest"
        else {"Best": best}
    )
    for label, each in others.items():
        if each is not None:
            found.append(tile := _score(label, each))
            tile.details.extend(filter(None, [remark(history, each)]))
    confirmations = history.confirmations.copy()
    newest = max(confirmations.values(), key=lambda each: each.id, default=None)
    if confirmation := (best and confirmations.get(best.id)) or newest:
        chosen = history.by_id[confirmation.confirms or 0]
        tile = _score("Confirmed", confirmation, f"{len(confirmation.episodes)} fresh episodes")
        if chosen is not best:
            tile.details.append(f"{where(chosen)}, selected at {number(chosen.mean)}")
        found.append(tile)
    if (baseline := history.baseline) is not None and baseline is not final:
        comparison = compare_evaluations(final, baseline)
        verdict = f"{comparison.verdict} ({'paired' if comparison.paired else 'unpaired'})"
        details = [_interval_line(comparison.interval), verdict]
        found.append(Tile(f"Against {where(baseline)}", number(comparison.difference, "+"), details))
    return [*found, _success(final), _cost(history, latest)]


def _span_text(span: Span) -> str:
    unit, first, last = "evaluation" if span.newest.counted else "step", span.first_step, span.last_step
    steps = f"{unit} {first:,}" if first == last else f"{unit}s {first:,} to {last:,}"
    return f"At {steps}" + (f", in {span.count:,} results" if span.count > 1 else "")


def findings(history: History) -> dict[str, list[tuple[str, str]]]:
    """Each finding once, with its steps. A warning is "earlier" unless the best, the final or a later result has it."""
    final, best = history.curve.final, history.best
    of_best = {topic(text) for text in best.warnings} if best else set()
    found: dict[str, list[tuple[str, str]]] = {"warnings": [], "earlier": [], "notes": []}
    for (name, is_note), span in history.findings.copy().items():
        if (final and span.newest.id >= final.id) or (name in of_best and not is_note):
            found["notes" if is_note else "warnings"].append((span.text, _span_text(span)))
        elif not is_note:
            found["earlier"].append((span.text, _span_text(span)))
    return {**found, "earlier": found["earlier"][-_EARLIER_WARNINGS:]}


def describe(mapping: Mapping[str, object]) -> list[tuple[str, str]]:
    """Settings or provenance as label and text."""
    texts = {name: ", ".join(map(str, value)) if isinstance(value, list) else value for name, value in mapping.items()}
    return [
        (name.replace("_", " "), str(text)) for name, text in texts.items() if text is not None and name != "checks"
    ]


def checks(evaluation: Evaluation) -> list[tuple[str, str, str]]:
    """Each check's title and verdict, and the verdict's first word. Results of the first release have none."""
    verdicts = evaluation.provenance.get("checks", {})
    return [(title, verdict, verdict.partition(" ")[0].rstrip(":")) for title, verdict in verdicts.items()]


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_text(history: History, state: str | None = None) -> str:
    counts = [count_of(len(history.evaluations), "evaluation")]
    if history.failures:
        counts.append(count_of(len(history.failures), "failure"))
    counts += [*missed(history), *filter(None, [state])]
    lines = [f"{'Evaluator' if state else 'Run'} {history.name!r}: {', '.join(counts)}"]
    if labels := tags(history):
        lines.append(f"  Tags: {', '.join(f'{name}={value}' for name, value in labels)}")
    for tile in tiles(history)[:-1]:
        lines.append(f"  {tile.label}: {tile.value} ({'; '.join(tile.details)})")
    if history.latest is not None and history.latest.warnings:
        lines.append(f"  {count_of(len(history.latest.warnings), 'warning')}: see run.latest.warnings")
    return "\n".join(line.replace("– (not measured)", "not measured") for line in lines)
