"""The HTML report: one file, with the dashboard's own views."""

import base64
import gzip
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rleval_nb.errors import StoreError
from rleval_nb.records import Evaluation
from rleval_nb.run.exports import exporting
from rleval_nb.run.history import History
from rleval_nb.run.journal import Journal
from rleval_nb.study.concerns import concerns
from rleval_nb.study.follower import Follower
from rleval_nb.view import assets
from rleval_nb.view.answers import answers
from rleval_nb.view.explanations import explanations
from rleval_nb.view.feed import Feed
from rleval_nb.view.static_summary import thinned
from rleval_nb.view.study import page

MAX_RUNS = 60  # of those that a study has found, with their own views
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


def _page(title: str, runs: list[dict[str, Any]], study: dict[str, Any] | None) -> str:
    # The tables are in the page itself, so that they need no script.
    scripted = study and {name: value for name, value in study.items() if name not in ("html", "answers")}
    data: dict[str, Any] = {"runs": [Feed(each["history"]).everything() for each in runs], "study": scripted}
    data["explanations"] = explanations()
    return assets.template("report.html").render(
        title=title,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=[{**each, "listed": _listed(each["history"]), "protocols": _protocols(each["history"])} for each in runs],
        study=study,
        # Base64 cannot close the script element, whatever text the run holds.
        data=base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 4)).decode(),
        style=assets.style("study.css", "report.css"),
        plotly=base64.b64encode(assets.gzipped_plotly()).decode(),
        script=assets.script("report.js"),
    )


def _about(journal: Journal) -> dict[str, Any]:
    journal.gather()
    problems = [journal.problem] if journal.is_reader and journal.problem else []
    return {"history": journal.history, "problems": problems, "answers": answers(journal.history, None, problems)}


def render(journal: Journal) -> str:
    return _page(journal.history.name, [_about(journal)], None)


def render_study(follower: Follower) -> str:
    """With each run's own views. Of very many, those that need attention go first."""
    runs, included = (analysis := follower.now()).scores.runs, {}
    urgent: dict[int, list[str]] = {}
    for each in concerns(analysis.scores):
        urgent.setdefault(id(each.run), []).append(each.kind)
    readable = [number for number, run in enumerate(runs) if run.can_open]
    for number in sorted(readable, key=lambda each: id(runs[each]) not in urgent)[: max(MAX_RUNS, follower.given)]:
        with suppress(StoreError, OSError):  # it has gone or broken since it was scored
            if (journal := runs[number].journal()) is not None:
                included[number] = {**_about(journal), "number": number, "label": runs[number].label}
                included[number]["kinds"] = urgent.get(id(runs[number]), [])
    content = {**page.content(analysis, included), "omitted": len(readable) - len(included)}
    return _page(follower.title, [included[number] for number in sorted(included)], content)


def write_report(render_page: Callable[[], str], target: Path) -> Path:
    with exporting(target := target.expanduser(), "report.html") as draft:
        draft.write_text(render_page(), encoding="utf-8", errors="replace")
    return target
