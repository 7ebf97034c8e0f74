"""Every figure, defined once: plotly traces and layouts, with a ``bind`` in place of their data.

``binding.py`` fills them in for Python, and ``static/bind.js`` for the browser. A bind's ``kind`` is:

line      the value at ``path`` against the step, broken between attempts
band      the area between items 1 and 2 of the list at ``path``
dots      each item of the list at ``path`` against the step
features  a line for each item of the list at ``path``
matrix    the lists at ``path`` side by side
fields    trace attributes from one chosen row
live      the episodes of the running evaluation (browser only)

Its ``rows`` is a place, "curve" (the default), "earlier" or "aside", or else "best".
"""

import html
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

from rleval_nb.records import MAX_FEATURES, Evaluation, Normalizer, key_label
from rleval_nb.result import agent_metrics
from rleval_nb.view.rows import feature_labels, normalizer_id

Figure = dict[str, Any]
Trace = dict[str, Any]

# After Okabe and Ito, with the blue and the yellow moved so that they read on light and on dark.
PALETTE = ("#2f86c5", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a8f98", "#a89b00")
BLUE, ORANGE, GREEN, GREY = PALETTE[0], PALETTE[1], PALETTE[2], PALETTE[6]


def plain(text: str) -> str:
    """plotly reads tags in its labels."""
    return html.escape(text, quote=False)


def translucent(colour: str, opacity: float) -> str:
    return f"rgba({', '.join(str(int(colour[i : i + 2], 16)) for i in (1, 3, 5))}, {opacity})"


def _figure(title: str, traces: list[Trace], *, section: str, x: str, **layout: Any) -> Figure:
    layout = {"showlegend": False, "yaxis": {}, **layout, "xaxis": {"title": {"text": x}, **layout.get("xaxis", {})}}
    return {"title": title, "section": section, "traces": traces, "layout": layout}


def line(name: str, colour: str, **extra: object) -> Trace:
    style = {"line": {"color": colour, "width": 2}, "marker": {"size": 6}, "hovertemplate": "%{y:.5~g} at %{x:,}"}
    return {"type": "scatter", "mode": "lines+markers", "name": plain(name), **style, **extra}


def band(colour: str, **extra: object) -> Trace:
    style = {"fill": "toself", "fillcolor": translucent(colour, 0.18), "line": {"width": 0}}
    return {"type": "scatter", "mode": "lines", "name": "95% interval", "hoverinfo": "skip", **style, **extra}


def _bound(kind: str, *path: str | int, **options: object) -> Trace:
    return {"bind": {"kind": kind, "path": list(path), **options}}


def _markers(name: str, marker: Trace, **extra: object) -> Trace:
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, "hovertemplate": "%{y:.5~g}", **extra}


def _with_earlier(*traces: Trace) -> list[Trace]:
    """The lines of the curve, over grey ones for the earlier attempts."""
    grey = {"line": {"color": GREY, "width": 1}, "marker": {"size": 3}, "showlegend": False}
    earlier = {"rows": "earlier", "colours": [GREY]}
    return [*({**t, **grey, "name": f"{t['name']}, earlier", "bind": t["bind"] | earlier} for t in traces), *traces]


def _estimate(field: str, name: str, colour: str, dots: str | None = None) -> list[Trace]:
    traces, has_room = [], field == "return"  # a small plot's legend lists its curve alone
    for rows, shade, label in (("earlier", GREY, "earlier attempts"), ("curve", colour, name)):
        listed = {"showlegend": rows == "curve"}
        traces.append(band(shade, **listed, **_bound("band", field, rows=rows)))
        if dots is not None:
            marker = {"size": 4, "color": translucent(shade, 0.55)}
            traces.append(_markers("episode", marker, **listed, **_bound("dots", dots, rows=rows)))
        traces.append(line(label, shade, showlegend=has_room or rows == "curve", **_bound("line", field, 0, rows=rows)))
    diamond = {"size": 8, "color": colour, "symbol": "diamond-open"}
    aside = _bound("line", field, 0, rows="aside")
    traces.append(_markers("off the curve", diamond, showlegend=has_room, **aside))
    if dots is not None:
        ring = {"size": 6, "color": ORANGE, "symbol": "circle-open"}
        traces.append(_markers("running", ring, **_bound("live", dots)))
    return traces


def _normalizer_figures(normalizer: Normalizer, axis: str) -> dict[str, Figure]:
    name, labels = normalizer_id(normalizer), [plain(label) for label in feature_labels(normalizer)]
    unit, most_ticks = ("features", 4) if normalizer.size > MAX_FEATURES else ("feature", 16)  # a range is a long label
    path, is_few, stride = ("normalizers", name), len(labels) <= 64, -(-len(labels) // most_ticks)
    ticks = {"tickvals": list(range(len(labels)))[::stride], "ticktext": labels[::stride], "showgrid": False}
    figure, from_zero = partial(_figure, section="normalizer", x=axis), {"rangemode": "tozero"}

    def curves(field: str) -> Trace:
        return line("", BLUE, marker={"size": 4}, **_bound("features", *path, field, names=labels, colours=PALETTE))

    def inputs(label: str, colour: str, symbol: str, **fields: str) -> Trace:
        bind = {"bind": {"kind": "fields", "fields": {attr: [*path, field] for attr, field in fields.items()}}}
        marker = {"color": colour, "symbol": symbol, "size": 7 if is_few else 3}
        return _markers(label, marker, text=labels, hovertemplate=f"{unit} %{{text}}: %{{y}}", **bind)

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
        **_bound("matrix", *path, "drift"),
    }
    downwards = {**ticks, "autorange": "reversed", "zeroline": False, "automargin": True, "title": {"text": unit}}
    as_map: Figure = {"xaxis": {"showgrid": False}, "yaxis": downwards, "margin": {"r": 76}}
    count = line("count", BLUE, marker={"size": 4}, **_bound("line", *path, "count"))
    title = "What the policy was fed, against the expected 0 ± 1"
    return {
        f"mean: {name}": figure("Mean", _with_earlier(curves("loc"))),
        f"scale: {name}": figure("Scale", _with_earlier(curves("scale")), yaxis=from_zero),
        f"count: {name}": figure("Count", _with_earlier(count), yaxis=from_zero),
        f"drift: {name}": figure("Drift of the mean since the first evaluation", [heat], **as_map),
        f"inputs: {name}": figure(title, fed, shapes=[expected], showlegend=True, **by_feature),
    }


class Catalogue:
    """The figures that a run has data for. ``version`` changes when they do."""

    def __init__(self) -> None:
        self.version = 0
        self._normalizers: dict[str, Normalizer] = {}
        self._metrics: dict[str, None] = {}
        self._agents: dict[str, None] = {}
        self._has_success = False
        self._shape: object = None

    def notice(self, evaluations: Sequence[Evaluation]) -> None:
        for evaluation in evaluations:
            self._normalizers.update({normalizer_id(each): each for each in evaluation.normalizers})
            self._metrics.update(dict.fromkeys(evaluation.metrics))
            self._agents.update(dict.fromkeys(agent_metrics(evaluation)))
            self._has_success |= evaluation.measures_success
        normalizers = [(name, each.size, each.feature_names) for name, each in self._normalizers.items()]
        shape = (normalizers, len(self._metrics), len(self._agents), self._has_success)
        if shape != self._shape:
            self._shape, self.version = shape, self.version + 1

    def normalizers(self) -> list[dict[str, object]]:
        found: list[dict[str, object]] = []
        for name, each in self._normalizers.items():
            grouped = f", {each.size:,} features averaged in groups" if each.size > MAX_FEATURES else ""
            caption = f"{each.kind} at {each.model_id}{grouped}"
            found.append({"id": name, "key": key_label(each.key), "caption": caption, "features": feature_labels(each)})
        return found

    def figures(self, axis: str, has_baseline: bool) -> dict[str, Figure]:
        figure, star = partial(_figure, section="curves", x=axis), {"size": 13, "color": ORANGE, "symbol": "star"}
        best = _markers("best", star, **_bound("line", "return", 0, rows="best"))
        returns = [*_estimate("return", "mean", BLUE, "returns"), best]
        found = {"returns": figure("Return", returns, section="main", showlegend=True)}
        found["lengths"] = figure("Episode length", _estimate("length", "mean", GREEN, "lengths"))
        if has_baseline:
            traces = _estimate("difference", "difference", PALETTE[3])
            found["baseline"] = figure("Difference from the baseline", traces, yaxis={"zerolinewidth": 2})
        if self._has_success:
            at_end = line("at the end", ORANGE, **_bound("line", "success_rate_at_end", 0))
            traces = [*_estimate("success_rate", "ever", BLUE), *_with_earlier(at_end)]
            rate = {"tickformat": ".0%", "range": [-0.04, 1.04]}
            found["success"] = figure("Success rate", traces, yaxis=rate, showlegend=True)
        if self._agents:
            agents = zip(self._agents, cycle(PALETTE))
            traces = [line(n.removeprefix("reward/"), colour, **_bound("line", "agents", n)) for n, colour in agents]
            found["agents"] = figure("Return by group and agent", _with_earlier(*traces), showlegend=True)
        for name in self._metrics:
            found[f"metric: {name}"] = figure(
                name, _with_earlier(line(name, PALETTE[3], **_bound("line", "metrics", name)))
            )
        for normalizer in self._normalizers.values():
            found |= _normalizer_figures(normalizer, axis)
        bars = {"type": "histogram", "nbinsx": 14, "bind": {"kind": "fields", "fields": {"x": ["returns"]}}}
        bars |= {"marker": {"color": BLUE}, "hovertemplate": "%{x}: %{y}<extra></extra>"}
        layout = {"yaxis": {"title": {"text": "episodes"}}, "bargap": 0.06}
        found["distribution"] = _figure("Distribution of returns", [bars], section="episodes", x="return", **layout)
        rewards = line("reward", BLUE, mode="lines", x0=1, bind={"kind": "fields", "fields": {"y": ["rewards"]}})
        found["replay"] = _figure("Reward at each step", [rewards], section="replay", x="step of the episode")
        return found
