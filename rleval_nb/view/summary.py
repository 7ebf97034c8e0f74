"""The headline figures of a run, in words. The dashboard, the report and the fallbacks all use them."""

from typing import NamedTuple

from rleval_nb import stats
from rleval_nb.comparison import compare_evaluations
from rleval_nb.errors import listed
from rleval_nb.findings import topic
from rleval_nb.records import SUCCESS_FIELDS, TRAINING_RETURN, Evaluation
from rleval_nb.result import interval_of, named_findings
from rleval_nb.run.history import History, Span
from rleval_nb.view import task_table, training
from rleval_nb.view.words import count_of, interval_text, metric_text, number, where

BUSY_SHARE = 0.3
_COST_WINDOW = 6
_EARLIER_WARNINGS = 10
_METRIC_TILES = 3


class Tile(NamedTuple):
    label: str
    value: str
    details: list[str]


def _interval_line(interval: stats.Interval | None) -> str:
    return "one episode: no interval" if interval is None else f"95%: {interval_text(interval)}"


def axis_name(history: History) -> str:
    final = history.curve.final
    return "evaluation" if (not history.training if final is None else final.counted) else "training step"


def remark(history: History, evaluation: Evaluation) -> str | None:
    """Says so if a result is not on the curve."""
    remarks = {"earlier": "from an earlier attempt", "aside": "off the curve"}
    if evaluation.confirms is not None or (text := remarks.get(history.curve.place(evaluation))) is None:
        return None
    final = history.curve.final
    return text + ", under other settings" * (final is not None and not final.measures_as(history.by_id[evaluation.id]))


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


def success(evaluation: Evaluation) -> Tile:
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
    return min(1.0, sum(part.seconds for each in recent[1:] for part in each.parts) / span) if span > 0 else None


def advice(history: History) -> str | None:
    share, latest = busy_share(history), history.latest
    if share is None or share < BUSY_SHARE or latest is None or latest.provenance.get("backend") != "thread":
        return None
    return (
        f"Evaluation is busy {share:.0%} of the time, on a thread that shares the interpreter with training. "
        "Use backend='process', or evaluate less often."
    )


def cost(history: History) -> Tile | None:
    if (latest := history.latest) is None or "path" not in latest.provenance:  # which another tool's log lacks
        return None
    details = [f"{latest.provenance.get('path')} path, {latest.provenance.get('backend')}"]
    if latest.slowest_part is not None:
        details.append(f"{latest.slowest_share:.0%} in {latest.slowest_part}")
    if (share := busy_share(history)) is not None:
        details.append(f"busy {share:.0%} of the time")
    details += [f"for {len(latest.parts)} tasks"] * bool(latest.other_tasks)
    seconds = sum(each.seconds for each in latest.parts)
    value = f"{1000 * seconds:.2g} ms" if seconds < 0.095 else f"{seconds:,.{2 if seconds < 10 else 0}f} s"
    return Tile("Cost per evaluation", value, details)


def _measure(label: str, evaluation: Evaluation, key: str) -> Tile:
    interval = interval_of(evaluation, key)
    return Tile(label, metric_text(evaluation, key), [f"95%: {interval_text(interval, key)}"] if interval else [])


def _chosen(label: str, evaluation: Evaluation, key: str, detail: str) -> Tile:
    """A score by ``best_by``."""
    if key == "reward":
        return _score(label, evaluation, detail)
    tile = _measure(label, evaluation, key)
    return tile._replace(details=[*tile.details, f"by {key}", f"return {number(evaluation.mean)}", detail])


def _key(history: History, task: str | None) -> str:
    return history.opening.best_by if task is None else "reward"


def confirmed(history: History, task: str | None) -> Tile | None:
    """What has stopped training, or else the best, or else the newest."""
    key, stop, best = _key(history, task), history.stop, history.best
    found = {i: part for i, each in history.confirmations.copy().items() if (part := each.on_task(task))}
    preferred = (found.get(stop.details.get("result", 0)) if stop else None) or (best and found.get(best.id))
    if (confirmation := preferred or max(found.values(), key=lambda each: each.id, default=None)) is None:
        return None
    tile = _chosen("Confirmed", confirmation, key, f"{len(confirmation.episodes)} fresh episodes")
    if (chosen := history.by_id[confirmation.confirms or 0]) is not best:
        tile.details.append(f"{where(chosen)}, selected at {metric_text(chosen.on_task(task) or chosen, key)}")
    return tile


def training_return(history: History, task: str | None) -> Tile | None:
    if task is not None or (recent := training.recent_return(history)) is None:
        return None
    details = [f"last {count_of(recent[1], 'episode')}", *filter(None, [training.remark(history)])]
    return Tile("Training return", number(recent[0]), details)


def placed(history: History, label: str, evaluation: Evaluation, key: str = "reward") -> Tile:
    """A result that need not be on the curve."""
    tile = _chosen(label, evaluation, key, where(evaluation))
    return tile._replace(details=[*tile.details, *filter(None, [remark(history, evaluation)])])


def best(history: History, task: str | None, label: str) -> Tile | None:
    if (found := history.best and history.best.on_task(task)) is None:
        return None
    tile = placed(history, label, found, _key(history, task))
    return tile._replace(details=tile.details + ["by the headline"] * (task is not None))


def against(final: Evaluation, other: Evaluation) -> Tile:
    comparison = compare_evaluations(final, other)
    verdict = f"{comparison.verdict} ({'paired' if comparison.paired else 'unpaired'})"
    details = [_interval_line(comparison.interval), verdict]
    return Tile(f"Against {where(other)}", number(comparison.difference, "+"), details)


def measures(evaluation: Evaluation) -> list[Tile]:
    return [_measure(name, evaluation, name) for name in list(evaluation.info)[:_METRIC_TILES]]


def length(evaluation: Evaluation) -> Tile:
    return _measure("Episode length", evaluation, "episode_length")


def tiles(history: History, latest_label: str = "Latest") -> list[Tile]:
    """All of the headline's figures, for where there is no dashboard."""
    latest, final, baseline = history.latest, history.curve.final, history.baseline
    trained = training_return(history, None)
    if latest is None or final is None:
        return list(filter(None, [trained]))
    is_live = latest_label == "Latest"
    found = [
        _score(latest_label if latest is final else "Final", final),
        placed(history, "Latest", latest) if is_live and latest is not final else None,
        best(history, None, "Best so far" if is_live else "Best"),
        confirmed(history, None),
        against(final, baseline) if baseline is not None and baseline is not final else None,
    ]
    return list(filter(None, [*found, success(final), *measures(final), trained]))


def stop_text(history: History) -> str | None:
    if (stop := history.stop) is None:
        return None
    rule, key, cause = history.rule, history.opening.best_by, stop.reason
    if (
        stop.reason == "target"
        and (chosen := history.by_id.get(stop.details.get("result", 0)))
        and rule.target is not None
    ):
        cause = f"the snapshot of {where(chosen)} is confirmed at the target, {'' if key == 'reward' else f'{key} '}"
        cause += f"{rule.target:g}, or above"
    elif stop.reason == "patience" and rule.patience:
        cause = f"{count_of(rule.patience, 'evaluation')} in a row brought no new best"
    elif stop.reason == "user":
        cause = "Stop training was pressed"
    return f"At {axis_name(history).removeprefix('training ')} {stop.step:,}: {cause}."


def _span_text(span: Span) -> str:
    unit, first, last = "evaluation" if span.newest.counted else "step", span.first_step, span.last_step
    steps = f"{unit} {first:,}" if first == last else f"{unit}s {first:,} to {last:,}"
    return f"At {steps}" + (f", in {span.count:,} results" if span.count > 1 else "")


def findings(history: History) -> dict[str, list[tuple[str, str]]]:
    """Each finding once, with its steps. A warning is "earlier" unless the best, the final or a later result has it."""
    final, best = history.curve.final, history.best
    of_best = {topic(text) for text in named_findings(best, notes=False)} if best else set()
    found: dict[str, list[tuple[str, str]]] = {"warnings": [], "earlier": [], "notes": []}
    for (name, is_note), span in history.findings.copy().items():
        if (final and span.newest.id >= final.id) or (name in of_best and not is_note):
            found["notes" if is_note else "warnings"].append((span.text, _span_text(span)))
        elif not is_note:
            found["earlier"].append((span.text, _span_text(span)))
    return {**found, "earlier": found["earlier"][-_EARLIER_WARNINGS:]}


def details(history: History) -> list[str]:
    """What a row of ``rleval show`` has no column for."""
    usual = ("Latest", "Final", "Success", *(("Best", "Confirmed") if history.opening.best_by == "reward" else ()))
    found = [tile for tile in tiles(history, "Final") if tile.label not in usual]
    return [*(_tile_text(tile) for tile in found if not tile.label.startswith("Against")), *_story(history)]


def _tile_text(tile: Tile) -> str:
    text = f"{tile.label}: {tile.value}" + f" ({'; '.join(tile.details)})" * bool(tile.details)
    return text.replace("– (not measured)", "not measured")


def _story(history: History) -> list[str]:
    lines = task_table.as_lines(history)
    if names := [name for name in history.training if name != TRAINING_RETURN]:
        lines.append(f"Training curves: {listed(names)}")
    return lines + [f"Stopped. {text}" for text in filter(None, [stop_text(history)])]


def as_text(history: History, state: str | None = None) -> str:
    counts = [count_of(len(history.evaluations), "evaluation")]
    if history.failures:
        counts.append(count_of(len(history.failures), "failure"))
    counts += [*missed(history), *filter(None, [state])]
    lines = [f"{'Evaluator' if state else 'Run'} {history.name!r}: {', '.join(counts)}"]
    if labels := tags(history):
        lines.append(f"Tags: {', '.join(f'{name}={value}' for name, value in labels)}")
    lines += [*map(_tile_text, tiles(history)), *_story(history)]
    if history.latest is not None and history.latest.warnings:
        lines.append(f"{count_of(len(history.latest.warnings), 'warning')}: see run.latest.warnings")
    return "\n  ".join(lines)
