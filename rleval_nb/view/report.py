"""The HTML report: one file, with the dashboard's own views."""

import base64
import gzip
import json
from collections.abc import Sequence
from datetime import datetime
from itertools import combinations
from pathlib import Path

import numpy as np

from rleval_nb.comparison import compare_finals
from rleval_nb.records import Evaluation
from rleval_nb.run.exports import exporting
from rleval_nb.run.history import History
from rleval_nb.view import assets, groups
from rleval_nb.view.feed import Feed
from rleval_nb.view.static_summary import thinned

_TABLE_ROWS = 200


def _protocols(history: History) -> list[list[Evaluation]]:
    """The evaluations of each task under each set of settings."""
    found: dict[str, list[Evaluation]] = {}
    for part in (part for evaluation in history.scored for part in evaluation.parts):
        found.setdefault(repr((part.task, sorted(part.settings.items()))), []).append(part)
    return list(found.values())


def _listed(history: History) -> list[Evaluation]:
    listed = {
        *thinned(list(history.evaluations), _TABLE_ROWS),
        *history.confirmations.copy().values(),
        history.best,
        history.curve.final,
    }
    return sorted(filter(None, listed), key=lambda each: each.id)


def render(histories: Sequence[History]) -> str:
    named = groups.by_name(histories) if len(histories) > 1 else {}
    finals = {name: [each.curve.final for each in members if each.curve.final] for name, members in named.items()}
    data = {"runs": [Feed(each).everything() for each in histories], "groups": groups.figure(named) if named else None}
    return assets.template("report.html").render(
        title=histories[0].name if len(histories) == 1 else f"{len(histories)} runs",
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=[{"history": each, "listed": _listed(each), "protocols": _protocols(each)} for each in histories],
        scores={name: np.array([final.mean for final in members]) for name, members in finals.items()},
        comparisons={(a, b): compare_finals(finals[a], finals[b]) for a, b in combinations(finals, 2)},
        # Base64 cannot close the script element, whatever text the run holds.
        data=base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4)).decode(),
        style=assets.static("style.css") + assets.static("report.css"),
        plotly=base64.b64encode(assets.gzipped_plotly()).decode(),
        script=assets.script("report.js"),
    )


def write_report(histories: Sequence[History], target: Path) -> Path:
    with exporting(target, "report.html") as draft:
        draft.write_text(render(histories), encoding="utf-8", errors="replace")
    return target
