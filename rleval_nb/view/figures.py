"""What figures are made of: plotly traces and layouts, with a ``bind`` in place of their data.

``binding.py`` fills them in for Python, and ``static/bind.js`` for the browser. A bind's ``kind`` is:

line      the value at ``path`` against the step, broken between attempts
band      the area between items 1 and 2 of the list at ``path``
dots      each item of the list at ``path`` against the step
features  a line for each item of the list at ``path``
matrix    the lists at ``path`` side by side
fields    trace attributes from one chosen row
live      the episodes of the running evaluation (browser only)
training  a ``part`` of the training curve with this ``name``: "mean", "extremes", "earlier" or "broken"

Its ``rows`` is a place, "curve" (the default), "earlier" or "aside", or else "best". They are those of its ``task``, or
else of the task that is shown. A figure with ``tasks`` has data for only those, and training goes with the headline.
"""

import html
from functools import partial
from typing import Any

from rleval_nb.records import MAX_FEATURES, TRAINING_RETURN, Normalizer, key_parts
from rleval_nb.view.rows import feature_labels, normalizer_id

Figure = dict[str, Any]
Trace = dict[str, Any]

# After Okabe and Ito, with the blue and the yellow moved so that they read on light and on dark.
PALETTE = ("#2f86c5", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a8f98", "#a89b00")
BLUE, ORANGE, GREEN, PINK, GREY = (PALETTE[index] for index in (0, 1, 2, 3, 6))
_RETURN_POINTS = 60  # of the line through training's episodes


def plain(text: str) -> str:
    """plotly reads tags in its labels."""
    return html.escape(text, quote=False)


def translucent(colour: str, opacity: float) -> str:
    return f"rgba({', '.join(str(int(colour[i : i + 2], 16)) for i in (1, 3, 5))}, {opacity})"


def new_figure(title: str, traces: list[Trace], *, section: str | None, x: str, **layout: Any) -> Figure:
    layout = {"showlegend": False, "yaxis": {}, **layout, "xaxis": {"title": {"text": x}, **layout.get("xaxis", {})}}
    return {"title": title, "section": section, "traces": traces, "layout": layout}


def line(name: str, colour: str, **extra: object) -> Trace:
    style = {"line": {"color": colour, "width": 2}, "marker": {"size": 6}, "hovertemplate": "%{y:.5~g} at %{x:,}"}
    return {"type": "scatter", "mode": "lines+markers", "name": plain(name), **style, **extra}


def band(colour: str, **extra: object) -> Trace:
    style = {"fill": "toself", "fillcolor": translucent(colour, 0.18), "line": {"width": 0}}
    return {"type": "scatter", "mode": "lines", "name": "95% interval", "hoverinfo": "skip", **style, **extra}


def bound_to(kind: str, *path: str | int, **options: object) -> Trace:
    return {"bind": {"kind": kind, "path": list(path), **options}}


def markers(name: str, marker: Trace, **extra: object) -> Trace:
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, "hovertemplate": "%{y:.5~g}", **extra}


def with_earlier(*traces: Trace) -> list[Trace]:
    """The lines of the curve, over grey ones for the earlier attempts."""
    grey = {"line": {"color": GREY, "width": 1}, "marker": {"size": 3}, "showlegend": False}
    earlier = {"rows": "earlier", "colours": [GREY]}
    return [*({**t, **grey, "name": f"{t['name']}, earlier", "bind": t["bind"] | earlier} for t in traces), *traces]


def estimate(path: str | tuple[str, str], name: str, colour: str, dots: str | None = None) -> list[Trace]:
    field = key_parts(path)
    traces, has_room = [], path == "return"  # a small plot's legend lists its curve alone
    for rows, shade, label in (("earlier", GREY, "earlier attempts"), ("curve", colour, name)):
        listed = {"showlegend": rows == "curve"}
        traces.append(band(shade, showlegend=has_room and rows == "curve", **bound_to("band", *field, rows=rows)))
        if dots is not None:
            marker = {"size": 4, "color": translucent(shade, 0.55)}
            traces.append(markers("episode", marker, **listed, **bound_to("dots", dots, rows=rows)))
        traces.append(
            line(label, shade, showlegend=has_room or rows == "curve", **bound_to("line", *field, 0, rows=rows))
        )
    diamond = {"size": 8, "color": colour, "symbol": "diamond-open"}
    aside = bound_to("line", *field, 0, rows="aside")
    traces.append(markers("off the curve", diamond, showlegend=has_room, **aside))
    if dots is not None:
        ring = {"size": 6, "color": ORANGE, "symbol": "circle-open"}
        traces.append(markers("running", ring, showlegend=False, **bound_to("live", dots)))
    return traces


def normalizer_figures(normalizer: Normalizer, axis: str) -> dict[str, Figure]:
    name, labels = normalizer_id(normalizer), [plain(label) for label in feature_labels(normalizer)]
    unit, most_ticks = ("features", 4) if normalizer.size > MAX_FEATURES else ("feature", 16)  # a range is a long label
    path, is_few, stride = ("normalizers", name), len(labels) <= 64, -(-len(labels) // most_ticks)
    ticks = {"tickvals": list(range(len(labels)))[::stride], "ticktext": labels[::stride], "showgrid": False}
    figure, from_zero = partial(new_figure, section="normalizer", x=axis), {"rangemode": "tozero"}

    def curves(field: str) -> Trace:
        return line("", BLUE, marker={"size": 4}, **bound_to("features", *path, field, names=labels, colours=PALETTE))

    def inputs(label: str, colour: str, symbol: str, **fields: str) -> Trace:
        bind = {"bind": {"kind": "fields", "fields": {attr: [*path, field] for attr, field in fields.items()}}}
        marker = {"color": colour, "symbol": symbol, "size": 7 if is_few else 3}
        return markers(label, marker, text=labels, hovertemplate=f"{unit} %{{text}}: %{{y}}", **bind)

    spread = inputs("mean ± std", BLUE, "circle", y="mean", **{"error_y.array": "std"})
    spread["error_y"] = {"type": "data", "color": BLUE, "thickness": 1.5 if is_few else 0.6, "width": 0}
    fed = [inputs("max", ORANGE, "triangle-up", y="max"), spread, inputs("min", GREEN, "triangle-down", y="min")]
    shade = {"fillcolor": translucent(GREY, 0.18), "line": {"width": 0}}
    expected = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": -1, "y1": 1, "layer": "below", **shade}
    by_feature: Figure = {"x": unit, "xaxis": {**ticks, "zeroline": False, "range": [-0.6, len(labels) - 0.4]}}
    heat = {
        "type": "heatmap",
        "transpose": True,
        "colorscale": [[0, BLUE], [0.5, translucent(GREY, 0.12)], [1, PALETTE[5]]],
        "zmid": 0,
        "colorbar": {"thickness": 10, "outlinewidth": 0, "title": {"text": "scales"}},
        "hovertemplate": f"{unit} %{{y}} at %{{x:,}}: %{{z}} scales<extra></extra>",
        **bound_to("matrix", *path, "drift"),
    }
    downwards = {**ticks, "autorange": "reversed", "zeroline": False, "automargin": True, "title": {"text": unit}}
    as_map: Figure = {"xaxis": {"showgrid": False}, "yaxis": downwards, "margin": {"r": 76}}
    count = line("count", BLUE, marker={"size": 4}, **bound_to("line", *path, "count"))
    title = "What the policy was fed, against the expected 0 ± 1"
    return {
        f"mean: {name}": figure("Mean", with_earlier(curves("loc"))),
        f"scale: {name}": figure("Scale", with_earlier(curves("scale")), yaxis=from_zero),
        f"count: {name}": figure("Count", with_earlier(count), yaxis=from_zero),
        f"drift: {name}": figure("Drift of the mean since the first evaluation", [heat], **as_map),
        f"inputs: {name}": figure(title, fed, shapes=[expected], showlegend=True, **by_feature),
    }


def training_traces(name: str, label: str, colour: str, **extra: object) -> list[Trace]:
    def bound(part: str, **options: object) -> Trace:
        return {"bind": {"kind": "training", "name": name, "part": part, **options}, "legendgroup": "training", **extra}

    def thin(label: str, colour: str, width: float, **more: object) -> Trace:
        return line(label, colour, mode="lines", line={"color": colour, "width": width}, **more)

    if name == TRAINING_RETURN:
        dots = {"size": 3, "color": translucent(colour, 0.3)}
        extremes = markers("training episode", dots, showlegend=False, **bound("extremes"))
    else:
        extremes = thin("lowest and highest", translucent(colour, 0.35), 1, showlegend=False, **bound("extremes"))
    smoothing = {"points": _RETURN_POINTS} if name == TRAINING_RETURN else {}
    cross = {"size": 8, "color": PALETTE[5], "symbol": "x"}
    return [
        thin(f"{label}, earlier", translucent(GREY, 0.6), 1, showlegend=False, **bound("earlier", **smoothing)),
        extremes,
        thin(label, colour, 1.5, **bound("mean", **smoothing)),
        markers("not finite", cross, hovertemplate="at %{x:,}", **bound("broken")),
    ]
