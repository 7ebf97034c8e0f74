"""The figures that a run has data for, each defined once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle, product
from typing import NamedTuple

from rleval_nb.records import MAX_FEATURES, TRAINING_RETURN, Evaluation, Normalizer, key_label
from rleval_nb.result import SUCCESS_RATES, agent_metrics
from rleval_nb.run.history import History
from rleval_nb.view import summary, training
from rleval_nb.view.figures import (
    BLUE,
    GREEN,
    ORANGE,
    PALETTE,
    PINK,
    Figure,
    Trace,
    band,
    bound_to,
    estimate,
    line,
    markers,
    new_figure,
    normalizer_figures,
    training_traces,
    translucent,
    with_earlier,
)
from rleval_nb.view.rows import feature_labels, normalizer_id


class Scene(NamedTuple):
    """What the figures depend on, besides the results."""

    axis: str
    has_baseline: bool
    target: float | None
    best_by: str
    training: tuple[str, ...]  # the names of its curves
    remark: str | None  # on the training return
    is_other_scale: bool

    @classmethod
    def of(cls, history: History) -> "Scene":
        rule = history.rule.target, history.opening.best_by
        labels = training.remark(history), training.is_other_scale(history)
        return cls(summary.axis_name(history), history.baseline is not None, *rule, tuple(history.training), *labels)


def _training_return(scene: Scene, **extra: object) -> list[Trace]:
    label = "training return" + (f" ({scene.remark})" if scene.remark else "")
    return training_traces(TRAINING_RETURN, label, PINK, **extra)


def _training_figures(scene: Scene) -> dict[str, Figure]:
    figure = partial(new_figure, section="training", x=scene.axis, yaxis={"exponentformat": "SI"})
    names = [name for name in scene.training if name != TRAINING_RETURN]
    return {f"training: {name}": figure(name, training_traces(name, name, PINK)) for name in names}


def _replay_figures() -> dict[str, Figure]:
    """Their row is a list of replays."""

    def of(name: str, colour: str, index: int, field: str) -> Trace:
        # The first is wider, to show where both get the same reward.
        style = {"mode": "lines", "x0": 1, "line": {"color": colour, "width": 5 if name == "first" else 2}}
        return line(name, colour, **style, bind={"kind": "fields", "fields": {"y": [index, field]}})

    figure = partial(new_figure, section="replay", x="step of the episode")
    pair = {field: [of("first", ORANGE, 0, field), of("second", BLUE, 1, field)] for field in ("rewards", "totals")}
    return {
        "replay": figure("Reward at each step", [of("reward", BLUE, 0, "rewards")]),
        "both rewards": figure("Reward at each step", pair["rewards"]),
        "both returns": figure("Return so far", pair["totals"]),
    }


def _target(scene: Scene, tasks: Iterable[str | None]) -> tuple[str, Figure]:
    """The name of the figure that shows ``best_by``, and the line to draw there for one task."""
    task = next((each for each in tasks if each and scene.best_by.startswith(f"{each}/")), None)
    key = scene.best_by.removeprefix(f"{task}/") if task else scene.best_by
    names = {"reward": "returns", "episode_length": "lengths", **dict.fromkeys(SUCCESS_RATES, "success")}
    label = {"text": f"target {scene.target:g}", "textposition": "middle", "yanchor": "top", "font": {"color": GREEN}}
    shape = {
        "type": "line",
        "name": "target",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": scene.target,
        "y1": scene.target,
    }
    shape |= {"line": {"color": GREEN, "width": 1.5, "dash": "dash"}, "label": label, "layer": "below"}
    return names.get(key, "agents" if key.startswith("reward/") else f"metric: {key}"), {"task": task, "shape": shape}


class Catalogue:
    """``version`` changes when the results call for other figures."""

    def __init__(self) -> None:
        self.version = 0
        self._normalizers: dict[str, Normalizer] = {}
        self._agents: dict[str, None] = {}
        self._tasks: dict[str | None, None] = {}
        self._having: dict[str, dict[str | None, None]] = defaultdict(dict)  # by a figure's name, its tasks
        self._with_intervals: set[str] = set()
        self._shape: object = None

    def notice(self, evaluations: Sequence[Evaluation]) -> None:
        for part in (part for evaluation in evaluations for part in evaluation.parts):
            self._normalizers.update({normalizer_id(each): each for each in part.normalizers})
            self._agents.update(dict.fromkeys(agent_metrics(part)))
            self._with_intervals.update(part.info)
            self._tasks[part.task] = None
            names = [f"metric: {name}" for name in (*part.info, *part.metrics)]
            for name in names + ["success"] * part.measures_success + ["agents"] * bool(part.agent_returns):
                self._having[name][part.task] = None
        normalizers = [(name, each.size, each.feature_names) for name, each in self._normalizers.items()]
        counts = len(self._agents), len(self._tasks), len(self._with_intervals), *map(len, self._having.values())
        if (shape := (normalizers, *counts)) != self._shape:
            self._shape, self.version = shape, self.version + 1

    def normalizers(self) -> list[dict[str, object]]:
        found: list[dict[str, object]] = []
        for name, each in self._normalizers.items():
            grouped = f", {each.size:,} features averaged in groups" if each.size > MAX_FEATURES else ""
            caption = f"{each.kind} at {each.model_id}{grouped}"
            found.append({"id": name, "key": key_label(each.key), "caption": caption, "features": feature_labels(each)})
        return found

    def _by_task(self, axis: str) -> Figure:
        traces, styles = [], product(("solid", "dash", "dot"), PALETTE)
        for index, (task, (dash, colour)) in enumerate(zip(filter(None, self._tasks), cycle(styles))):
            shared: Trace = {"legendgroup": str(index)}
            shade: Trace = {"fillcolor": translucent(colour, min(0.18, 0.6 / len(self._tasks))), "showlegend": False}
            traces.append(band(colour, **shade, **shared, **bound_to("band", "return", task=task)))
            shared |= {"line": {"color": colour, "width": 2, "dash": dash}, "marker": {"size": 4}}
            traces.append(line(task, colour, **shared, **bound_to("line", "return", 0, task=task)))
        return new_figure("Return by task", traces, section="tasks", x=axis, showlegend=True)

    def figures(self, scene: Scene) -> dict[str, Figure]:
        axis = scene.axis
        figure, star = partial(new_figure, section="curves", x=axis), {"size": 13, "color": ORANGE, "symbol": "star"}
        best = markers("best", star, **bound_to("line", "return", 0, rows="best"))
        returns = [*estimate("return", "mean", BLUE, "returns"), best]
        main: Figure = {"section": "main", "showlegend": True}
        if has_training_return := TRAINING_RETURN in scene.training:
            returns[:0] = _training_return(scene, **({"yaxis": "y2"} if scene.is_other_scale else {}))
        if scene.is_other_scale:
            right = {"overlaying": "y", "side": "right", "showgrid": False, "zeroline": False, "tickmode": "auto"}
            main |= {"yaxis2": {**right, "tickfont": {"color": PINK}}, "margin": {"r": 48}}
        found = {"returns": figure("Return", returns, **main)}
        found["lengths"] = figure("Episode length", estimate("length", "mean", GREEN, "lengths"))
        if scene.has_baseline:
            traces = estimate("difference", "difference", PALETTE[3])
            found["baseline"] = figure("Difference from the baseline", traces, yaxis={"zerolinewidth": 2})
        if "success" in self._having:
            at_end = line("at the end", ORANGE, **bound_to("line", "success_rate_at_end", 0))
            traces = [*estimate("success_rate", "ever", BLUE), *with_earlier(at_end)]
            rate = {"tickformat": ".0%", "range": [-0.04, 1.04]}
            found["success"] = figure("Success rate", traces, yaxis=rate, showlegend=True)
        if self._agents:
            agents = zip(self._agents, cycle(PALETTE))
            traces = [line(n.removeprefix("reward/"), colour, **bound_to("line", "agents", n)) for n, colour in agents]
            found["agents"] = figure("Return by group and agent", with_earlier(*traces), showlegend=True)
        for name in (key.removeprefix("metric: ") for key in self._having if key.startswith("metric: ")):
            traces = estimate(("info", name), name, PALETTE[5]) if name in self._with_intervals else []
            traces += with_earlier(line(name, PALETTE[3], **bound_to("line", "metrics", name)))
            found[f"metric: {name}"] = figure(name, traces)
        for name, tasks in self._having.items():
            found[name]["tasks"] = list(tasks)
        if scene.target is not None and (target := _target(scene, self._tasks))[0] in found:
            found[target[0]]["target"] = target[1]
        if len(self._tasks.keys() - {None}) > 1:
            found["tasks"] = self._by_task(axis)
        if has_training_return:
            found["training"] = figure("Training return", _training_return(scene), section=None, showlegend=True)
        found |= _training_figures(scene)
        for normalizer in self._normalizers.values():
            found |= normalizer_figures(normalizer, axis)
        bars = {"type": "histogram", "nbinsx": 14, "bind": {"kind": "fields", "fields": {"x": ["returns"]}}}
        bars |= {"marker": {"color": BLUE}, "hovertemplate": "%{x}: %{y}<extra></extra>"}
        layout = {"yaxis": {"title": {"text": "episodes"}}, "bargap": 0.06}
        found["distribution"] = new_figure("Distribution of returns", [bars], section="episodes", x="return", **layout)
        return found | _replay_figures()
