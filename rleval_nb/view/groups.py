"""Several runs in one figure. Runs with the same name form a group, and the run is the unit."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rleval_nb import stats
from rleval_nb.records import Evaluation
from rleval_nb.run.history import History
from rleval_nb.view import summary
from rleval_nb.view.figures import PALETTE, Figure, band, line, plain, translucent
from rleval_nb.view.static_summary import thinned

_MAX_POINTS = 400


def by_name(histories: Sequence[History]) -> dict[str, list[History]]:
    groups = defaultdict(list)
    for history in histories:
        if history.latest is not None:
            groups[history.name].append(history)
    return dict(groups)


def _one_for_each_step(history: History) -> list[Evaluation]:
    return list({each.step: each for each in list(history.curve.results)}.values())


def across_runs(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolates (steps, means) curves where all of them have data. Returns steps, and (run, step) values."""
    start, end = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    grid = grid[(grid >= start) & (grid <= end)]
    if len(grid) > _MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_POINTS).astype(int)]
    return grid, np.array([np.interp(grid, steps, means) for steps, means in curves])


def figure(groups: dict[str, list[History]]) -> Figure:
    traces = []
    for index, (name, histories) in enumerate(groups.items()):
        colour, shared = PALETTE[index % len(PALETTE)], {"legendgroup": str(index)}
        runs = [_one_for_each_step(history) for history in histories]
        steps, values = across_runs([(np.array([e.step for e in r]), np.array([e.mean for e in r])) for r in runs])
        has_band = len(runs) > 1 and len(steps) > 0
        for number, run in enumerate(runs, 1):
            shown = thinned(run, _MAX_POINTS)
            style = {"color": translucent(colour, 0.55), "width": 1} if has_band else {"color": colour, "width": 2}
            points = {"x": [each.step for each in shown], "y": [each.mean for each in shown], **shared}
            label = f"{name}, run {number}" if len(runs) > 1 else name
            traces.append(line(label, colour, line=style, marker={"size": 3}, showlegend=not has_band, **points))
        if has_band:
            low, high = zip(*(stats.t_interval(column) or () for column in values.T), strict=True)
            outline = {"x": [*steps.tolist(), *steps[::-1].tolist()], "y": [*high, *low[::-1]]}
            traces.append(band(colour, showlegend=False, **outline, **shared))
            mean = {"x": steps.tolist(), "y": values.mean(axis=0).tolist(), "line": {"color": colour, "width": 3}}
            traces.append(line(f"{name} (mean of {len(runs)})", colour, mode="lines", **mean, **shared))
    axis = summary.axis_name(next(iter(groups.values()))[0])
    layout = {"showlegend": True, "xaxis": {"title": {"text": plain(axis)}}, "yaxis": {}}
    return {"title": "Return of each run, with the 95% interval across runs", "traces": traces, "layout": layout}
