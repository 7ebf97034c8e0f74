"""Fills the figures with all of a run's data, for ``run.figure``. ``static/bind.js`` is its twin."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from rleval_nb.run.history import History
from rleval_nb.view import summary
from rleval_nb.view.figures import Catalogue, Figure, Trace, plain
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


def _traces(figure: Figure, rows: list[Row], best_id: int | None) -> Iterator[Trace]:
    chosen = {
        "curve": sorted((row for row in rows if row["place"] == "curve"), key=lambda row: row["step"]),
        **{place: [row for row in rows if row["place"] == place] for place in ("earlier", "aside")},
        "best": [row for row in rows if row["id"] == best_id],
    }
    for trace in figure["traces"]:
        style = {name: value for name, value in trace.items() if name != "bind"}
        for data in _fill(trace["bind"], chosen[trace["bind"].get("rows", "curve")]):
            if any(data.get(axis) for axis in "xy"):
                yield {**style, **data}


def _normalizer_grid(catalogue: Catalogue, figures: dict[str, Figure], rows: list[Row], axis: str) -> go.Figure:
    names = [each["id"] for each in catalogue.normalizers()]
    if not names:
        return go.Figure(layout={"title": {"text": "No normalisers"}})
    titles = [plain(f"{part}: {name}") for name in names for part in _NORMALIZER_CURVES]
    grid = make_subplots(len(names), len(_NORMALIZER_CURVES), subplot_titles=titles, x_title=axis)
    for row, name in enumerate(names, 1):
        for column, part in enumerate(_NORMALIZER_CURVES, 1):
            traces = _traces(figures[f"{part}: {name}"], rows, None)
            grouped = [
                {**t, "legendgroup": f"{row} {t['name']}", "showlegend": column == 1 and "showlegend" not in t}
                for t in traces
            ]
            grid.add_traces(grouped, rows=row, cols=column)
    return grid.update_annotations(font_size=12).update_layout(height=120 + 260 * len(names))


def plotly_figure(history: History, name: str) -> go.Figure:
    evaluations = history.scored
    catalogue, best, axis = Catalogue(), history.best, summary.axis_name(history)
    catalogue.notice(evaluations)
    figures = catalogue.figures(axis, history.baseline is not None)
    del figures["replay"]
    # A name may be cut short, as in "drift" or a metric's own name. The first that fits is meant.
    fitting = [key for key in figures if key in (name, f"metric: {name}") or key.startswith((f"{name}:", f"{name} ("))]
    if not fitting and name != "normalizers":
        raise ValueError(f"This run has no figure {name!r}. It has: {', '.join(map(repr, ['normalizers', *figures]))}.")
    rows = RowBuilder(history.curve, exact=True).build_all(evaluations, history.baseline, best)
    if name == "normalizers":
        return _normalizer_grid(catalogue, figures, rows, axis)
    figure = figures[fitting[0]]
    layout = {**figure["layout"], "title": {"text": plain(f"{history.name}: {figure['title']}")}}
    return go.Figure(list(_traces(figure, rows, best.id if best else None)), layout)
