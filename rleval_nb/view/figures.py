"""Every figure, defined once: plotly traces and layouts, with a ``bind`` in place of their data.

``binding.py`` fills them in for Python, and ``static/bind.js`` for the browser. A bind's ``kind`` is:

line      the value at ``path`` against the step, broken between segments
band      the area between items 1 and 2 of the list at ``path``
dots      each item of the list at ``path`` against the step
features  a line for each item of the list at ``path``
matrix    the lists at ``path`` side by side, for the current segment
fields    trace attributes from one chosen row
live      the episodes of the running evaluation (browser only)

Its ``rows`` is "current" (segment), "earlier" or "best", and all rows if it is absent.
"""

import html
from collections.abc import Sequence
from typing import Any

from rleval_nb.records import Evaluation, Normalizer, key_label
from rleval_nb.result import agent_metrics
from rleval_nb.view.rows import MAX_FEATURES, feature_labels, normalizer_id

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


def _figure(title: str, section: str, traces: list[Trace], x: str, y: str | None = None, **layout: Any) -> Figure:
    axes = {"xaxis": {"title": {"text": x}, **layout.pop("xaxis", {})}, "yaxis": layout.pop("yaxis", {})}
    if y is not None:
        axes["yaxis"]["title"] = {"text": y}
    return {"title": title, "section": section, "traces": traces, "layout": {"showlegend": False, **axes, **layout}}


def line(name: str, colour: str, **extra: Any) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": plain(name),
        "line": {"color": colour, "width": 2},
        "marker": {"size": 6},
        "hovertemplate": "%{y:.5~g} at %{x:,}",
        **extra,
    }


def band(colour: str, **extra: Any) -> Trace:
    style = {"fill": "toself", "fillcolor": translucent(colour, 0.18), "line": {"width": 0}}
    return {"type": "scatter", "mode": "lines", "name": "95% interval", "hoverinfo": "skip", **style, **extra}


def _bound(kind: str, *path: Any, **options: Any) -> dict[str, Any]:
    return {"bind": {"kind": kind, "path": list(path), **options}}


def _markers(name: str, marker: dict[str, Any], **extra: Any) -> Trace:
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, "hovertemplate": "%{y:.5~g}", **extra}


def _estimate(field: str, name: str, colour: str, dots: str | None = None) -> list[Trace]:
    traces = []
    for rows, shade, label in (("earlier", GREY, "earlier segments"), ("current", colour, name)):
        listed = {"showlegend": rows == "current"}
        traces.append(band(shade, **listed, **_bound("band", field, rows=rows)))
        if dots is not None:
            marker = {"size": 4, "color": translucent(shade, 0.55)}
            traces.append(_markers("episode", marker, **listed, **_bound("dots", dots, rows=rows)))
        traces.append(line(label, shade, **_bound("line", field, 0, rows=rows)))
    if dots is not None:
        traces.append(
            _markers("running", {"size": 6, "color": ORANGE, "symbol": "circle-open"}, **_bound("live", dots))
        )
    return traces


def _normalizer_figures(normalizer: Normalizer, axis: str) -> dict[str, Figure]:
    name, labels = normalizer_id(normalizer), [plain(label) for label in feature_labels(normalizer)]
    path = ("normalizers", name)
    unit = "features" if normalizer.loc.size > MAX_FEATURES else "feature"
    stride = -(-len(labels) // 16)
    ticks = {"tickvals": list(range(len(labels)))[::stride], "ticktext": labels[::stride], "showgrid": False}

    def curves(title: str, field: str, **layout: Any) -> Figure:
        bind = _bound("features", *path, field, names=labels, colours=PALETTE)
        return _figure(title, "normalizer", [line("", BLUE, marker={"size": 4}, **bind)], axis, **layout)

    def inputs(label: str, colour: str, symbol: str, **fields: str) -> Trace:
        bind = {"bind": {"kind": "fields", "fields": {attr: [*path, field] for attr, field in fields.items()}}}
        marker = {"color": colour, "symbol": symbol, "size": 7 if len(labels) <= 64 else 3}
        return _markers(label, marker, text=labels, hovertemplate=f"{unit} %{{text}}: %{{y}}", **bind)

    spread = inputs("mean ± std", BLUE, "circle", y="mean", **{"error_y.array": "std"})
    spread["error_y"] = {"type": "data", "color": BLUE, "thickness": 1.5 if len(labels) <= 64 else 0.6, "width": 0}
    heat = {
        "type": "heatmap",
        "transpose": True,
        "colorscale": [[0, BLUE], [0.5, translucent(GREY, 0.12)], [1, PALETTE[5]]],
        "zmid": 0,
        "colorbar": {"thickness": 10, "outlinewidth": 0, "title": {"text": "scales"}},
        "hovertemplate": f"{unit} %{{y}} at %{{x:,}}: %{{z}} scales<extra></extra>",
        **_bound("matrix", *path, "drift"),
    }
    expected = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": -1, "y1": 1, "layer": "below"}
    figures = {
        "mean": curves("Mean", "loc"),
        "scale": curves("Scale", "scale", yaxis={"rangemode": "tozero"}),
        "count": _figure(
            "Count",
            "normalizer",
            [line("count", GREY, marker={"size": 4}, **_bound("line", *path, "count"))],
            axis,
            yaxis={"rangemode": "tozero"},
        ),
        "drift": _figure(
            "Drift of the mean since the first evaluation",
            "normalizer",
            [heat],
            axis,
            unit,
            xaxis={"showgrid": False},
            yaxis={**ticks, "autorange": "reversed", "zeroline": False, "automargin": True},
            margin={"r": 76},
        ),
        "inputs": _figure(
            "What the policy was fed, against the expected 0 ± 1",
            "normalizer",
            [inputs("max", ORANGE, "triangle-up", y="max"), spread, inputs("min", GREEN, "triangle-down", y="min")],
            unit,
            xaxis={**ticks, "zeroline": False, "range": [-0.6, len(labels) - 0.4]},
            shapes=[{**expected, "fillcolor": translucent(GREY, 0.18), "line": {"width": 0}}],
            showlegend=True,
        ),
    }
    return {f"{part}: {name}": figure for part, figure in figures.items()}


class Catalogue:
    """The figures that a run has data for. ``version`` changes when they do."""

    def __init__(self) -> None:
        self.version = 0
        self._normalizers: dict[str, Normalizer] = {}
        self._metrics: dict[str, None] = {}
        self._agents: dict[str, None] = {}
        self._has_success = False
        self._shape: Any = None

    def notice(self, evaluations: Sequence[Evaluation]) -> None:
        for evaluation in evaluations:
            self._normalizers.update({normalizer_id(each): each for each in evaluation.normalizers})
            self._metrics.update(dict.fromkeys(evaluation.metrics))
            self._agents.update(dict.fromkeys(agent_metrics(evaluation)))
            self._has_success |= evaluation.measures_success
        normalizers = [(name, each.loc.size, each.feature_names) for name, each in self._normalizers.items()]
        shape = (normalizers, len(self._metrics), len(self._agents), self._has_success)
        if shape != self._shape:
            self._shape, self.version = shape, self.version + 1

    def normalizers(self) -> list[dict[str, Any]]:
        return [
            {
                "id": name,
                "key": key_label(each.key),
                "caption": f"{each.kind} at {each.model_id}"
                + (f", {each.loc.size:,} features averaged in groups" if each.loc.size > MAX_FEATURES else ""),
                "features": feature_labels(each),
            }
            for name, each in self._normalizers.items()
        ]

    def figures(self, axis: str, has_baseline: bool) -> dict[str, Figure]:
        best = _markers(
            "best", {"size": 13, "color": ORANGE, "symbol": "star"}, **_bound("line", "return", 0, rows="best")
        )
        found = {
            "returns": _figure(
                "Return", "main", [*_estimate("return", "mean", BLUE, "returns"), best], axis, showlegend=True
            ),
            "lengths": _figure("Episode length", "curves", _estimate("length", "mean", GREEN, "lengths"), axis),
        }
        if has_baseline:
            traces = _estimate("difference", "difference", PALETTE[3])
            found["baseline"] = _figure(
                "Difference from the baseline", "curves", traces, axis, yaxis={"zerolinewidth": 2}
            )
        if self._has_success:
            traces = [
                *_estimate("success_rate", "ever", BLUE),
                line("at the end", ORANGE, **_bound("line", "success_rate_at_end", 0)),
            ]
            rate = {"tickformat": ".0%", "range": [-0.04, 1.04]}
            found["success"] = _figure("Success rate", "curves", traces, axis, yaxis=rate, showlegend=True)
        if self._agents:
            traces = [
                line(name.removeprefix("reward/"), PALETTE[i % len(PALETTE)], **_bound("line", "agents", name))
                for i, name in enumerate(self._agents)
            ]
            found["agents"] = _figure("Return by group and agent", "curves", traces, axis, showlegend=True)
        for name in self._metrics:
            found[f"metric: {name}"] = _figure(
                name, "curves", [line(name, PALETTE[3], **_bound("line", "metrics", name))], axis
            )
        for normalizer in self._normalizers.values():
            found |= _normalizer_figures(normalizer, axis)
        bars = {
            "type": "histogram",
            "nbinsx": 14,
            "marker": {"color": BLUE},
            "hovertemplate": "%{x}: %{y}<extra></extra>",
        }
        bars["bind"] = {"kind": "fields", "fields": {"x": ["returns"]}}
        found["distribution"] = _figure(
            "Distribution of returns", "episodes", [bars], "return", "episodes", bargap=0.06
        )
        rewards = line("reward", BLUE, mode="lines", x0=1, bind={"kind": "fields", "fields": {"y": ["rewards"]}})
        found["replay"] = _figure("Reward at each step", "replay", [rewards], "step of the episode")
        return found
