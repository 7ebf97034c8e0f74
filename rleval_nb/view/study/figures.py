"""A study's figures, as plotly traces and layouts with their data in place."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from rleval_nb.errors import listed
from rleval_nb.run.sb3_logs import UNKNOWN_ENV
from rleval_nb.study.analysis import Analysis, Figures
from rleval_nb.study.estimates import Bands
from rleval_nb.study.samples import Axis, Course, Sample, courses_of
from rleval_nb.study.scores import ALWAYS_SCALED
from rleval_nb.view.figures import GREY, PALETTE, Figure, Trace, band, line, new_figure, plain, translucent
from rleval_nb.view.study import basis

# Okabe and Ito's six, and then those that are furthest from all before them under protanopia, deuteranopia and
# tritanopia alike, among the colours that read on light and on dark.
COLOURS = (*PALETTE[:6], "#903c90", "#9cc06c", "#904824", "#9084fc", "#486060", "#d8a8a8")
_DASHES = ("solid", "dash", "dot", "dashdot")
_SYMBOLS = ("circle", "diamond", "square", "triangle-up")
_ALIKE = 6  # groups with one dash and one symbol
_LABEL_WIDTH, _LABEL_LINES = 28, 3
_CURVE_POINTS, _TASK_POINTS, _THRESHOLDS = 60, 40, 101
_RUN_LINES, _STUDY_LINES = 30, 300  # single runs are drawn up to so many in a figure, and in the study
MAX_PAIRS = 10


def colour_of(analysis: Analysis, group: str) -> str:
    return COLOURS[analysis.places[group] % len(COLOURS)]


def _pattern(analysis: Analysis, group: str) -> int:
    return analysis.places[group] // _ALIKE % len(_DASHES)


def wrapped(text: str, width: int = _LABEL_WIDTH, most_lines: int | None = _LABEL_LINES) -> str:
    """As a label. Long names tend to differ at their ends, and two dollar signs would be read as a formula."""
    lines = textwrap.wrap(text, width) if len(text) > width else [text]
    if most_lines and len(lines) > most_lines:
        lines = [*lines[: most_lines - 1], f"…{text[1 - width :]}"]
    return "<br>".join(map(plain, lines)).replace("$", "&#36;")


def _listed(values: np.ndarray | Sequence[float]) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in np.asarray(values, float).tolist()]


def _figure(title: str, caption: Sequence[str], traces: list[Trace], height: int, x: str, **layout: object) -> Figure:
    figure = new_figure(title, traces, section="study", x=x, **layout)
    return {**figure, "caption": " ".join(filter(None, caption)), "height": height}


def _dotted(x: float) -> Trace:
    place = {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    return {"type": "line", **place, "line": {"color": GREY, "width": 1, "dash": "dot"}}


def _absent(analysis: Analysis, shown: Sequence[str], tasks: Sequence[str]) -> str:
    missing = [
        g for g in analysis.scores.groups if g not in shown and any((g, t) in analysis.scores.cells for t in tasks)
    ]
    return f"Not shown, for short runs: {listed(missing)}." * bool(missing)


def _lines(analysis: Analysis, x: Sequence[float | None], curves: Mapping[str, Bands], hover: str) -> list[Trace]:
    """All bands lie below all lines."""
    bands, lines = [], []
    for group, (estimate, low, high) in curves.items():
        colour, place = colour_of(analysis, group), analysis.places[group]
        if (known := np.isfinite(low)).any():
            # A band is one outline for each stretch without a gap.
            stretches = np.split(np.flatnonzero(known), np.flatnonzero(np.diff(np.flatnonzero(known)) > 1) + 1)
            xs = [each for s in stretches for each in (*(x[i] for i in (*s, *s[::-1])), None)][:-1]
            ys = [each for s in stretches for each in (*_listed(np.append(high[s], low[s[::-1]])), None)][:-1]
            shade = translucent(colour, 0.16 if len(curves) <= 4 else 0.07)
            shared = {"legendgroup": str(place), "uid": f"band{place}", "showlegend": False}
            bands.append(band(colour, x=xs, y=ys, fillcolor=shade, **shared))
        style = {"color": colour, "width": 2.2, "dash": _DASHES[_pattern(analysis, group)]}
        mode = "lines" if np.isfinite(estimate).sum() > 1 else "lines+markers"
        own = {"legendgroup": str(place), "uid": f"line{place}", "hovertemplate": hover, "marker": {"color": colour}}
        lines.append(line("", colour, x=list(x), y=_listed(estimate), mode=mode, line=style, **own))
        lines[-1]["name"] = wrapped(group, 40, 2)
    return [*bands, *lines]


def _run_lines(analysis: Analysis, task: str, axis: Axis) -> list[Trace]:
    """Short runs too, which shows where they end."""
    scores = analysis.scores
    members = [each for each in scores.all if each.task == task and len(each.series.steps)]
    traces = []
    for each in members if len(members) <= _RUN_LINES and len(scores.all) <= _STUDY_LINES else ():
        if not len(own := np.flatnonzero(each.series.steps <= (each.goal if axis.is_share else axis.end))):
            continue
        own = own[np.unique(np.linspace(0, len(own) - 1, 2 * _CURVE_POINTS).round().astype(int))]
        x = (
            _listed(100 * each.series.steps[own] / max(each.goal, 1))
            if axis.is_share
            else each.series.steps[own].tolist()
        )
        colour, number = colour_of(analysis, each.group), scores.numbers[id(each.run)]
        style = {"line": {"color": translucent(colour, 0.45), "width": 0.8}, "marker": {"size": 4, "color": colour}}
        shared = {"legendgroup": str(analysis.places[each.group]), "showlegend": False, "meta": {"run": number}}
        mode = "lines" if len(own) > 1 else "markers"
        traces.append(
            line(each.run.label, colour, x=x, y=_listed(each.series.returns[own]), mode=mode, **style, **shared)
        )
    return traces


class Curves:
    """Any statistic over the steps, on the shared tasks or on one."""

    def __init__(self, analysis: Analysis, task: str | None = None) -> None:
        self._analysis, scores = analysis, analysis.scores
        self._tasks = scores.shared_tasks if task is None else [task]
        self._is_scaled = task is None and scores.is_scaled
        points = _CURVE_POINTS if task is None else _TASK_POINTS
        self._axis, self.courses = courses_of(scores, self._tasks, self._is_scaled, points, goes_on=task is not None)

    def _figure(self, title: str, statistic: str, curves: Mapping[str, Bands], y: str, **yaxis: object) -> Figure:
        analysis, scores, tasks, is_share = self._analysis, self._analysis.scores, self._tasks, self._axis.is_share
        curves = {group: bands for group, bands in curves.items() if np.isfinite(bands.estimate).any()}
        x = _listed(100 * self._axis.points) if is_share else self._axis.points.tolist()
        traces = _lines(analysis, x, curves, "%{y:.5~g} at %{x:,}" + "%" * is_share)
        runs = _run_lines(analysis, tasks[0], self._axis) if y == "return" else []
        is_scaled = self._is_scaled or statistic in ALWAYS_SCALED
        marked = self._axis.marked
        opening = "Up to " if marked is None else "The dotted line is where runs are scored: at "
        is_cut = scores.rules.short == "refuse" and any(e.is_short for e in scores.all if e.task in (*tasks, None))
        caption = [
            basis.statement(scores, tasks, "Scores are" if is_scaled else None).replace("At ", opening, 1),
            "Bands are 95% intervals at each step." + " Thin lines are single runs." * bool(runs),
            "A group's curve is of the runs that have begun, and ends where one of them falls short." * is_cut,
            basis.caveat((statistic, self.courses[group]) for group in curves),
        ]
        name = "training step" if basis.unit(scores) == "step" else "evaluation"
        x_title = f"% of the way to the {basis.unit(scores)} that is scored" if is_share else name
        layout = {"showlegend": True, "yaxis": {"title": {"text": y}, "automargin": True, **yaxis}}
        layout["shapes"] = [] if marked is None else [_dotted(marked)]
        title += f" on {tasks[0]}" * (tasks[0] != UNKNOWN_ENV) if len(tasks) == 1 else f" over {len(tasks):,} tasks"
        return _figure(title, caption, [*runs, *traces], 360 + 8 * min(len(curves), 12), x_title, **layout)

    def of(self, statistic: str) -> Figure:
        curves = {group: course.curve(statistic) for group, course in self.courses.items()}
        y = "gap, lower is better" if statistic == "optimality_gap" else "scaled score" if self._is_scaled else "return"
        return self._figure(basis.NAMES[statistic], statistic, curves, y)

    def profile(self, threshold: float | None = None) -> Figure:
        if threshold is None:
            scale = self._analysis.scores.scales[self._tasks[0]]
            threshold = 0.5 if self._is_scaled else (scale.low + scale.high) / 2
        curves = {group: course.profile(threshold) for group, course in self.courses.items()}
        return self._figure(f"Share of runs above {threshold:.4g}", "profile", curves, "share", range=[-0.02, 1.02])

    def improvement(self, against: str) -> Figure:
        rival: Course | None = self.courses.get(against)
        curves = {g: course.improvement(rival) for g, course in self.courses.items() if rival and g != against}
        title = f"Probability of improvement over {against}"
        return self._figure(title, "improvement", curves, "probability", range=[-0.02, 1.02])


def _point(analysis: Analysis, group: str, row: int, figures: Figures, **axes: str) -> Trace:
    (estimate, low, high), colour = figures, colour_of(analysis, group)
    marker = {"color": colour, "size": 9, "symbol": _SYMBOLS[_pattern(analysis, group)]}
    trace: Trace = {"type": "scatter", "mode": "markers", "x": [estimate], "y": [row], "marker": marker, **axes}
    trace |= {"name": wrapped(group), "hovertemplate": f"{estimate:.4g}", "cliponaxis": False}
    if not math.isnan(low):
        ends = {"array": [high - estimate], "arrayminus": [estimate - low]}
        trace["error_x"] = {"type": "data", "color": translucent(colour, 0.6), "thickness": 4, "width": 0, **ends}
        trace["hovertemplate"] += f" (95%: {low:.4g} to {high:.4g})"
    return trace


def _rows(labels: Sequence[str]) -> tuple[dict[str, object], int]:
    """An axis with a row for each label, and the height that they need."""
    lines = max((label.count("<br>") + 1 for label in labels), default=1)
    ticks = {"tickvals": list(range(len(labels))), "ticktext": list(labels), "automargin": True, "ticklabelstandoff": 6}
    axis = {**ticks, "range": [len(labels) - 0.5, -0.5], "zeroline": False, "fixedrange": True}
    return axis, 66 + len(labels) * (10 + 15 * lines)


def _samples(analysis: Analysis) -> dict[str, Sample]:
    return {group: sample for group in analysis.scores.groups if (sample := analysis.sample(group))}


def aggregates(analysis: Analysis) -> Figure:
    scores, samples = analysis.scores, _samples(analysis)
    (rows, height), traces, layout = _rows([wrapped(group) for group in samples]), [], {}
    for panel, (statistic, name) in enumerate(basis.NAMES.items()):
        suffix, domain = str(panel + 1) * bool(panel), [0.26 * panel, 0.26 * panel + 0.22]
        axes = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
        traces += [_point(analysis, g, i, analysis.aggregate(g, statistic), **axes) for i, g in enumerate(samples)]
        ticks = {"nticks": 6, "fixedrange": True, "zeroline": False, "title": {"text": name}}
        layout[f"xaxis{suffix}"] = {"domain": domain, "anchor": axes["yaxis"], **ticks}
        layout[f"yaxis{suffix}"] = {**rows, "anchor": axes["xaxis"], "showticklabels": not panel}
    caption = [
        basis.statement(
            scores, scores.shared_tasks, "Scores are" if scores.is_scaled else "For the gap alone, returns are"
        ),
        "Bars are 95% intervals. A lower gap is better.",
        _absent(analysis, list(samples), scores.shared_tasks),
        basis.caveat((statistic, sample) for statistic in basis.NAMES for sample in samples.values()),
    ]
    return _figure("Aggregates", caption, traces, height, "", **layout)


def profiles(analysis: Analysis) -> Figure:
    scores, samples = analysis.scores, _samples(analysis)
    values = np.concatenate([sample.values[0] for sample in samples.values()] or [np.zeros(1)])
    margin = 0.03 * (np.ptp(values) or abs(values[0]) or 1)
    # A profile steps down at each score. Few scores are all drawn, and many through their quantiles.
    steps = np.quantile(values, np.linspace(0, 1, _THRESHOLDS), method="nearest")
    thresholds = np.unique([values.min() - margin, *steps, values.max() + margin])
    curves = {
        group: Bands(*(np.repeat(each, 2)[:-1] for each in s.profile(thresholds))) for group, s in samples.items()
    }
    x = _listed(np.repeat(thresholds, 2)[1:])
    caption = [
        basis.statement(scores, scores.shared_tasks, "Scores are" if scores.is_scaled else None),
        "Bands are 95% intervals at each threshold.",
        _absent(analysis, list(samples), scores.shared_tasks),
        basis.caveat(("profile", sample) for sample in samples.values()),
    ]
    traces = _lines(analysis, x, curves, "%{y:.0%} above %{x:.4~g}")
    layout = {"showlegend": True, "yaxis": {"title": {"text": "share of runs above"}, "range": [-0.02, 1.02]}}
    title, height = "Performance profiles", 340 + 8 * min(len(samples), 12)
    return _figure(title, caption, traces, height, "scaled score" if scores.is_scaled else "return", **layout)


def improvement(analysis: Analysis, against: str | None = None) -> Figure:
    """Of all pairs, or of each group over one."""
    scores, rows, uses = analysis.scores, {}, []
    for a, b in analysis.comparisons if against is None else ((g, against) for g in scores.groups if g != against):
        tasks = scores.tasks_of([a, b])
        if (first := analysis.sample(a, tasks)) and (second := analysis.sample(b, tasks)):
            rows[a, b] = first.improvement(second).at()
            uses += [("improvement", first), ("improvement", second)]
    traces = [_point(analysis, a, row, figures) for row, ((a, _), figures) in enumerate(rows.items())]
    axis, height = _rows([wrapped(a) if against else f"{wrapped(a)}<br>over {wrapped(b)}" for a, b in rows])
    tasks = analysis.tasks_in(rows)
    caption = [
        basis.statement(scores, tasks or scores.tasks, None),
        "It is the chance that a run of one group beats a run of the other on a task, which no scaling changes.",
        "Each pair is compared on the tasks that both have." * (len(scores.shared_tasks) < len(tasks)),
        "Bars are 95% intervals, each for one comparison alone.",
        _absent(analysis, [group for pair in rows for group in pair], scores.shared_tasks),
        basis.caveat(uses),
    ]
    layout = {"yaxis": axis, "xaxis": {"range": [-0.02, 1.02], "dtick": 0.25, "fixedrange": True, "zeroline": False}}
    title = "Probability of improvement" + f" over {against}" * bool(against)
    return _figure(title, caption, traces, height, "probability", shapes=[_dotted(0.5)], **layout)


def paper_of(figure: Figure) -> dict[str, object]:
    """What its layout needs besides to stand alone, with its own title and caption, in print."""
    caption = wrapped(figure["caption"], 130, None)
    below = 14 * (caption.count("<br>") + 1)
    # A title is the only text that can be placed against the whole picture, whatever room the labels take.
    title = {"text": wrapped(figure["title"], 80, 2), "font": {"size": 15}, "x": 0.02, "xanchor": "left"}
    title |= {"y": 1, "yanchor": "top", "pad": {"t": 16}}
    title["subtitle"] = {"text": caption, "font": {"size": 10.5, "color": "#5c6370"}}
    sizes = {
        "width": 860,
        "height": figure["height"] + 70 + below,
        "margin": {"l": 70, "r": 24, "t": 64 + below, "b": 66},
    }
    return {"title": title, "legend": {"traceorder": "normal"}, **sizes}
