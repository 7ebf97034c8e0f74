"""Fills the figures with all of a run's data, for ``run.figure``. ``static/bind.js`` is its twin."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from rleval_nb.run.history import History
from rleval_nb.view import training
from rleval_nb.view.catalogue import Catalogue, Scene
from rleval_nb.view.figures import Figure, Trace, plain
from rleval_nb.view.rows import Row, RowBuilder

_NORMALIZER_CURVES = ("mean", "scale", "count")


def _at(value: Any, path: Sequence[str | int]) -> Any:
    for part in path:
        try:
            value = value[part]
        except (KeyError, IndexError):
            return None
    return value


def _segments(rows: Sequence[Row], path: Sequence[str | int]) -> Iterator[list[tuple[int, Any]]]:
    for _, group in groupby(rows, lambda row: row["segment"]):
        if points := [(row["step"], value) for row in group if (value := _at(row, path)) is not None]:
            yield points


def _joined(pieces: Iterator[list[tuple[int, Any]]]) -> Trace:
    points = [point for piece in pieces for point in (*piece, (None, None))][:-1]
    return {"x": [x for x, _ in points], "y": [y for _, y in points]}


def _fill(bind: Trace, rows: Sequence[Row]) -> Iterator[Trace]:
    kind, path = bind["kind"], bind.get("path", [])
    if kind == "line":
        yield _joined(_segments(rows, path))
    elif kind == "band":
        yield _joined([(x, v[2]) for x, v in s] + [(x, v[1]) for x, v in s[::-1]] for s in _segments(rows, path))
    elif kind == "dots":
        yield _joined(iter([[(row["step"], value) for row in rows for value in _at(row, path)]]))
    elif kind == "features":
        for index, name in enumerate(bind["names"]):
            colour = bind["colours"][index % len(bind["colours"])]
            yield {**_joined(_segments(rows, [*path, index])), "name": name, "line": {"color": colour}}
    elif kind == "matrix":
        for points in _segments(rows, path):
            yield {"x": list(dict(points)), "z": list(dict(points).values())}
    elif kind == "fields" and rows:
        yield {attribute.replace(".", "_"): _at(rows[-1], at) for attribute, at in bind["fields"].items()}


def _means(stretches: Sequence[Any], points: int | None) -> list[tuple[int, Any]]:
    """Of so many groups of neighbours, or of each stretch. A step is never parted."""
    if points is None:
        return [(step, value) for step, value, *_ in stretches]
    size, groups = len(stretches) / points, list[list[Any]]()
    for each in (each for each in stretches if each[1] is not None):
        if not groups or (len(groups[-1]) >= size and groups[-1][-1][0] != each[0]):
            groups.append([])
        groups[-1].append(each)

    def mean(group: list[Any], item: int) -> float:
        weights = [each[2] if len(each) > 2 else 1 for each in group]
        return sum(each[item] * weight for each, weight in zip(group, weights, strict=True)) / sum(weights)

    return [(int(mean(group, 0) + 0.5), mean(group, 1)) for group in groups]


def _training(bind: Trace, history: History) -> Trace:
    *earlier, stretches = training.lines(history.training[bind["name"]].outline(), 17)
    if bind["part"] in ("earlier", "mean"):
        return _joined(
            _means(each, bind.get("points")) for each in (earlier if bind["part"] == "earlier" else [stretches])
        )
    pairs = (sorted([each[3:5], each[5:7]]) if len(each) > 2 else [each] for each in stretches if each[1] is not None)
    extremes = [(step, value) for pair in pairs for step, value in pair]
    top = max((value for _, value in extremes), default=0)
    return _joined(iter([extremes if bind["part"] == "extremes" else [(e[7], top) for e in stretches if len(e) > 7]]))


def _rows_of(rows: list[Row], task: str | None) -> list[Row]:
    parts = (part for row in rows for part in (row, *row.get("others", ())))
    return rows if task is None else [part for part in parts if part.get("task") == task]


def _traces(figure: Figure, rows: list[Row], history: History, task: str | None) -> Iterator[Trace]:
    best = history.best
    for trace in figure["traces"]:
        style, bind = {name: value for name, value in trace.items() if name != "bind"}, trace["bind"]
        own, wanted = _rows_of(rows, bind.get("task", task)), bind.get("rows", "curve")
        own = [row for row in own if ((best and row["id"] == best.id) if wanted == "best" else row["place"] == wanted)]
        if bind["kind"] != "training":
            filled = list(_fill(bind, sorted(own, key=lambda row: row["step"]) if wanted == "curve" else own))
        else:
            filled = [_training(bind, history)] if task is None or figure["section"] != "main" else []
        yield from ({**style, **data} for data in filled if any(data.get(axis) for axis in "xy"))


def _normalizer_grid(
    catalogue: Catalogue, figures: dict[str, Figure], bound: Callable[[Figure], Iterator[Trace]], axis: str
) -> go.Figure:
    names = [each["id"] for each in catalogue.normalizers()]
    if not names:
        return go.Figure(layout={"title": {"text": "No normalisers"}})
    titles = [plain(f"{part}: {name}") for name in names for part in _NORMALIZER_CURVES]
    grid = make_subplots(len(names), len(_NORMALIZER_CURVES), subplot_titles=titles, x_title=axis)
    for row, name in enumerate(names, 1):
        for column, part in enumerate(_NORMALIZER_CURVES, 1):
            traces = bound(figures[f"{part}: {name}"])
            grouped = [
                {**t, "legendgroup": f"{row} {t['name']}", "showlegend": column == 1 and "showlegend" not in t}
                for t in traces
            ]
            grid.add_traces(grouped, rows=row, cols=column)
    return grid.update_annotations(font_size=12).update_layout(height=120 + 260 * len(names))


def plotly_figure(history: History, name: str, task: str | None = None) -> go.Figure:
    if task is not None and task not in history.tasks:
        raise ValueError(f"This run has no task {task!r}. It has: {', '.join(map(repr, history.tasks)) or 'one env'}.")
    evaluations, final = history.scored, history.curve.final
    catalogue, scene, shown = Catalogue(), Scene.of(history), None if final and final.task == task else task
    catalogue.notice(evaluations)
    figures = {key: each for key, each in catalogue.figures(scene).items() if each["section"] != "replay"}
    # A name may be cut short, as in "drift" or a metric's own name. The first that fits is meant.
    whole = [key for key in (name, f"metric: {name}", f"training: {name}") if key in figures]
    fitting = whole or [key for key in figures if key.startswith((f"{name}:", f"{name} ("))]
    if not fitting and name != "normalizers":
        raise ValueError(f"This run has no figure {name!r}. It has: {', '.join(map(repr, ['normalizers', *figures]))}.")
    rows = RowBuilder(history.curve, exact=True).build_all(evaluations, history.baseline, history.best)
    traces = partial(_traces, rows=rows, history=history, task=shown)
    if name == "normalizers":
        return _normalizer_grid(catalogue, figures, traces, scene.axis)
    figure, title = figures[fitting[0]], history.name if task is None else f"{history.name}, {task}"
    layout = {**figure["layout"], "title": {"text": plain(f"{title}: {figure['title']}")}}
    if (target := figure.get("target")) and target["task"] == shown:
        layout["shapes"] = [target["shape"]]
    return go.Figure(list(traces(figure)), layout)
