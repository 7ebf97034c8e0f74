"""The HTML report: one file, with the dashboard's own views."""

import base64
import gzip
import json
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from rleval_nb import stats
from rleval_nb.records import Evaluation
from rleval_nb.run.history import History
from rleval_nb.view import assets, groups, summary
from rleval_nb.view.feed import MAX_FAILURES, Feed, failure_entry
from rleval_nb.view.static_summary import thinned

_TABLE_ROWS = 200


def _table_row(evaluation: Evaluation, history: History, best: Evaluation | None) -> dict[str, Any]:
    marks = ["best"] if evaluation is best else []
    marks += ["baseline"] if evaluation is history.baseline else []
    marks += [f"confirms #{evaluation.confirms}"] if evaluation.confirms else []
    marks += [summary.count_of(len(evaluation.warnings), "warning")] if evaluation.warnings else []
    episodes = evaluation.episodes
    return {
        "id": evaluation.id,
        "step": f"{evaluation.step:,}",
        "mean": summary.number(evaluation.mean),
        "interval": summary.interval_text(evaluation.interval),
        "length": summary.number(stats.mean(episodes["length"])),
        "episodes": len(episodes),
        "success": f"{stats.mean(episodes['succeeded']):.0%}" if evaluation.measures_success else "not measured",
        "marks": ", ".join(marks),
    }


def _protocols(evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """One for each set of settings."""
    found: dict[str, list[Evaluation]] = {}
    for evaluation in evaluations:
        if evaluation.confirms is None:
            found.setdefault(repr(sorted(evaluation.settings.items())), []).append(evaluation)
    return [
        {
            "span": f"#{members[0].id} to #{members[-1].id}",
            "entries": summary.describe({**members[-1].settings, **members[-1].provenance, "request": None}),
        }
        for members in found.values()
    ]


def _section(history: History) -> dict[str, Any]:
    evaluations, best = list(history.evaluations), history.best
    listed = {*thinned(evaluations, _TABLE_ROWS), *list(history.confirmations.values()), *filter(None, [best])}
    return {
        "name": history.name,
        "count": summary.count_of(len(evaluations), "evaluation"),
        "tiles": summary.tiles(history, "Final"),
        "unconfirmed": best is not None and best.id not in history.confirmations and len(evaluations) > 1,
        "findings": summary.findings(history),
        "failures": [failure_entry(each) for each in history.failures[-MAX_FAILURES:]],
        "failure_count": len(history.failures),
        "table": [_table_row(each, history, best) for each in sorted(listed, key=lambda each: each.id)],
        "is_thinned": len(listed) < len(evaluations),
        "axis": summary.axis_name(history).capitalize(),
        "protocols": _protocols(evaluations),
        "versions": summary.describe(history.openings[-1].versions) if history.openings else [],
    }


def render(histories: Sequence[History]) -> str:
    named = groups.by_name(histories) if len(histories) > 1 else {}
    data = {
        "runs": [Feed(history).everything() for history in histories],
        "groups": groups.figure(named) if named else None,
    }
    return assets.template("report.html").render(
        title=histories[0].name if len(histories) == 1 else f"{len(histories)} runs",
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=[_section(history) for history in histories],
        scores=groups.scores(named),
        comparisons=groups.comparisons(named),
        # Base64 cannot close the script element, whatever text the run holds.
        data=base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4)).decode(),
        style=assets.static("style.css") + assets.static("report.css"),
        plotly=base64.b64encode(assets.gzipped_plotly()).decode(),
        script=assets.script("report.js"),
    )


def write_report(histories: Sequence[History], target: Path) -> Path:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the report a file name, such as report.html.")
    page = render(histories)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return target
