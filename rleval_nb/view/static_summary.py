"""A run as output that needs no script: for saved notebooks, nbconvert and GitHub."""

import base64
import math
from collections.abc import Sequence
from itertools import groupby

from rleval_nb.records import Evaluation
from rleval_nb.run.history import History
from rleval_nb.view import assets, summary, words
from rleval_nb.view.figures import BLUE, GREY

_WIDTH, _HEIGHT = 680, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 12, 42
_MAX_POINTS = 400


def thinned(evaluations: Sequence[Evaluation], limit: int) -> list[Evaluation]:
    """At most about ``limit`` evaluations: the ends, and the lowest and highest of each stretch."""
    if len(evaluations) <= limit:
        return list(evaluations)
    size = -(-2 * len(evaluations) // limit)
    stretches = (evaluations[start : start + size] for start in range(0, len(evaluations), size))
    kept = {pick(stretch, key=lambda each: each.mean) for stretch in stretches for pick in (min, max)}
    return [each for each in evaluations if each in kept or each in (evaluations[0], evaluations[-1])]


def _ticks(low: float, high: float) -> list[float]:
    """A few round values."""
    if not 0 < (rough := (high - low) / 6) < math.inf:
        return [low]
    unit = 10.0 ** math.floor(math.log10(rough))
    size = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [size * count for count in range(math.ceil(low / size), math.floor(high / size) + 1)]


def _curve(history: History) -> str:
    earlier = thinned([each for each in history.scored if history.curve.place(each) == "earlier"], _MAX_POINTS)
    segments = [list(group) for _, group in groupby(earlier, lambda each: each.segment)]
    segments.append(thinned(list(history.curve.results), _MAX_POINTS))
    evaluations = [*earlier, *segments[-1]]
    bounds = {each: each.interval or (each.mean, each.mean) for each in evaluations}
    first, last = min(each.step for each in evaluations), max(each.step for each in evaluations)
    low, high = min(b[0] for b in bounds.values()), max(b[1] for b in bounds.values())

    def x(step: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * ((step - first) / (last - first) if last > first else 0.5), 1)

    def y(value: float) -> float:
        return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * ((high - value) / (high - low) if high > low else 0.5), 1)

    return assets.template("curve.svg").render(
        box={"width": _WIDTH, "height": _HEIGHT, "left": _LEFT, "right": _WIDTH - _RIGHT},
        segments=[[(x(each.step), y(each.mean), *map(y, bounds[each])) for each in members] for members in segments],
        colours=[GREY] * (len(segments) - 1) + [BLUE],
        x_ticks=[(x(step), f"{step:,.0f}") for step in _ticks(first, last) if step == int(step)],
        y_ticks=[(y(value), words.number(value)) for value in _ticks(low, high)],
        axis=summary.axis_name(history),
    )


def bundle(history: History, caption: str) -> dict[str, object]:
    curve = _curve(history) if history.curve.final else None
    image = curve and base64.b64encode(curve.encode()).decode()
    page = assets.template("summary.html").render(history=history, caption=caption, curve=image)
    return {"text/html": page, "text/plain": summary.as_text(history), **({"image/svg+xml": curve} if curve else {})}
