"""The user's view of one evaluation, and of one replayed episode."""

import base64
import copy
import html
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rleval_nb import movies, stats
from rleval_nb.errors import require_extra
from rleval_nb.findings import topic
from rleval_nb.records import EPISODE, Evaluation, Normalizer, Recording

BUILT_IN_METRICS = frozenset({"reward", "reward_std", "num_episodes", "episode_length", "fps", "step"})
EPISODE_COLUMNS = frozenset({"id", "segment", "confirmation", "task", "episode", "on_curve", *(EPISODE.names or ())})
SUCCESS_RATES = {"success_rate": "succeeded", "success_rate_at_end": "succeeded_at_end"}


def agent_metrics(evaluation: Evaluation) -> dict[str, float]:
    metrics = {}
    for group, returns in evaluation.agent_returns.items():
        metrics[f"reward/{group}"] = float(returns.mean())
        for agent, mean in enumerate(returns.mean(axis=0).tolist()):
            metrics[f"reward/{group}/{agent}"] = mean
    return metrics


def success_flags(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """For each rate that was measured, the flags that it is the mean of."""
    rates = SUCCESS_RATES if evaluation.measures_success else {}
    return {name: flags for name, field in rates.items() if len(flags := evaluation.successes(field))}


def info_figures(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """For each of ``info_metrics`` that was measured, the figures that it is the mean of."""
    found = {name: values[np.isfinite(values)] for name, values in evaluation.info.items()}
    return {name: values for name, values in found.items() if len(values)}


def _metrics(evaluation: Evaluation) -> dict[str, float]:
    episodes = evaluation.episodes
    frames = sum(episodes["length"].tolist())
    return {
        "reward": evaluation.mean,
        "reward_std": math.sqrt(stats.variance(evaluation.returns)),
        "num_episodes": len(episodes),
        "episode_length": frames / len(episodes),
        "fps": frames / evaluation.seconds if evaluation.seconds else 0.0,
        "step": evaluation.step,
        **{name: stats.mean(flags) for name, flags in success_flags(evaluation).items()},
        **agent_metrics(evaluation),
        **evaluation.metrics,
        **{name: stats.mean(values) for name, values in info_figures(evaluation).items()},
    }


def all_metrics(evaluation: Evaluation) -> dict[str, float]:
    """A Result's numbers, without the prefix."""
    others = {f"{each.task}/{k}": v for each in evaluation.other_tasks for k, v in _metrics(each).items()}
    return _metrics(evaluation) | others


def rank(evaluation: Evaluation, key: str) -> tuple[float, float]:
    """Higher is better. One without a number for ``key`` comes last."""
    value = evaluation.mean if key == "reward" else all_metrics(evaluation).get(key, math.nan)
    return -math.inf if math.isnan(value) else value, evaluation.mean


def interval_of(evaluation: Evaluation, key: str) -> stats.Interval | None:
    """None for a number that is no mean over episodes, or is one over a single episode."""
    if (flags := success_flags(evaluation).get(key)) is not None:
        return stats.wilson_interval(flags)
    samples = {"reward": evaluation.returns, "episode_length": evaluation.episodes["length"]}
    for group, returns in evaluation.agent_returns.items():
        samples |= {f"reward/{group}/{agent}": each for agent, each in enumerate(returns.T)}
        samples[f"reward/{group}"] = returns.mean(axis=1)
    if (values := (samples | info_figures(evaluation)).get(key)) is not None:
        return stats.t_interval(values)
    others = (each for each in evaluation.other_tasks if key.startswith(f"{each.task}/"))
    return next(filter(None, (interval_of(each, key.removeprefix(f"{each.task}/")) for each in others)), None)


def named_findings(evaluation: Evaluation, notes: bool) -> list[str]:
    """The headline's warnings or notes, and under its name any that only another task has."""
    found = list(evaluation.notes if notes else evaluation.warnings)
    shared = set(map(topic, found)) if evaluation.other_tasks else set()
    for each in evaluation.other_tasks:
        own = each.notes if notes else each.warnings
        found += [f"In task '{each.task}': {text}" for text in own if topic(text) not in shared]
    return found


class Result(dict[str, Any]):
    """Holds the scores of one evaluation. It is a copy, so changing it does not change the run.

    A result is a dict of Python numbers. It always has ``eval/reward``, ``eval/reward_std``, ``eval/episode_length``,
    ``eval/num_episodes``, ``eval/fps`` and ``eval/step``, and any metrics of your own. With ``success_key``, it also
    has ``eval/success_rate`` for success at any step and ``eval/success_rate_at_end``, if any episode measured them.
    Several agents add ``eval/reward/<group>`` and ``eval/reward/<group>/<agent>``. With several tasks, the result is
    the headline task's, and the others add ``eval/<task>/<key>``.

    Attributes:
        id: This number identifies the result in its run. Steps may repeat, but ids do not.
        step: This is the training step of the snapshot that was scored.
        mean: This is the mean return over the episodes.
        returns: This array has the return of each episode, in order.
        lengths: This array has the number of steps in each episode.
        seeds: This array has the seed of each episode.
        terminated: This array says for each episode whether it reached a terminal state.
        truncated: This array says for each episode whether it was cut off, as by a time limit.
        warnings: This lists the reasons why the score may be wrong. Each string ends with its ``[code]``.
        notes: This lists the findings that need no action, in the same form.
        confirms: For a confirmation, this is the id of the result that it confirms. Otherwise it is None.
    """

    def __init__(
        self, evaluation: Evaluation, whole: Callable[[Evaluation], Sequence[Normalizer]] | None = None
    ) -> None:
        super().__init__({f"{evaluation.log_prefix}/{k}": v for k, v in all_metrics(evaluation).items()})
        self._evaluation, self._whole = evaluation, whole
        episodes = evaluation.episodes
        self.id: int = evaluation.id
        self.step: int = evaluation.step
        self.mean: float = evaluation.mean
        self.confirms: int | None = evaluation.confirms
        self.warnings: list[str] = list(evaluation.warnings)
        self.notes: list[str] = list(evaluation.notes)
        self.returns: np.ndarray = episodes["return"].copy()
        self.lengths: np.ndarray = episodes["length"].copy()
        self.seeds: np.ndarray = episodes["seed"].copy()
        self.terminated: np.ndarray = episodes["terminated"].copy()
        self.truncated: np.ndarray = episodes["truncated"].copy()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is cut off from its run."""
        return {**vars(self), "normalizers": self.normalizers, "_whole": None}

    @property
    def tasks(self) -> dict[str, "Result"]:
        """This maps each task's name to its own ``Result``, with the headline task first.

        A task that failed is missing, and the dict is empty if the env has no name.
        """
        parts = (replace(self._evaluation, other_tasks=()), *self._evaluation.other_tasks)
        return {each.task: Result(each, self._whole) for each in parts if each.task is not None}

    @cached_property
    def normalizers(self) -> list[Normalizer]:
        """This lists the normaliser statistics that were applied, with an item for each normalised key.

        An item has a ``model_id``, a ``key``, a sample ``count``, and the ``loc`` and ``scale`` that were applied as
        ``(x - loc) / scale``. Large statistics are read from the result's snapshot.
        """
        own = self._evaluation.normalizers
        if self._whole is None or all(each.whole_shape is None for each in own):
            return list(own)
        whole = {(each.model_id, each.key): each for each in self._whole(self._evaluation)}
        return [whole.get((each.model_id, each.key), each) for each in own]

    @property
    def interval(self) -> stats.Interval | None:
        """This is the 95% t interval of the mean return as ``(low, high)``, or None for a single episode."""
        return self._evaluation.interval

    @property
    def agent_returns(self) -> dict[str, np.ndarray]:
        """This maps each group of agents to an array of returns, with a row for each episode and a column per agent."""
        return {group: returns.copy() for group, returns in self._evaluation.agent_returns.items()}

    @property
    def settings(self) -> dict[str, Any]:
        """This dict says what was measured: the env, the seeds, the limit on steps and the other settings."""
        return copy.deepcopy(dict(self._evaluation.settings))

    @property
    def provenance(self) -> dict[str, Any]:
        """This dict says how the result was computed.

        ``weights`` and ``statistics`` name the sources of those. ``path`` and ``path_reason`` say how the episodes were
        played, and ``batch_size``, ``device`` and ``backend`` say where. ``checks`` has the verdict of each check.
        """
        return copy.deepcopy(dict(self._evaluation.provenance))


class ReplayResult:
    """Holds one episode that ``Evaluator.replay`` played again. Display it in a notebook to watch the video.

    Attributes:
        video: These are the bytes of the video, as H.264 in an MP4 file.
        media_type: This is the media type of the video, ``"video/mp4"``.
        rewards: This array has the reward of each step.
        warnings: This list has a warning if the return differs from the recorded one, and is otherwise empty.
    """

    def __init__(self, recording: Recording, mute: Set[str]) -> None:
        self._recording = recording
        self.video: bytes = recording.video
        self.media_type: str = recording.media_type
        self.rewards: np.ndarray = recording.rewards.copy()
        self.warnings: list[str] = [str(found) for found in [recording.mismatch] if found and found.code not in mute]

    @cached_property
    def frames(self) -> np.ndarray:
        """This array has the video's RGB frames, with the shape ``(frames, height, width, 3)``.

        The first frame shows the env after its reset.
        """
        require_extra("av", "video", "Decoding a replay")
        return movies.decode(self.video)

    def __repr__(self) -> str:
        which = f"episode {self._recording.episode} of result {self._recording.result_id}"
        which += "" if self._recording.task is None else f" on {self._recording.task!r}"
        return f"Replay of {which}: {len(self.rewards):,} steps, return {self.rewards.sum():.6g}"

    def _repr_html_(self) -> str:
        source = f"data:{html.escape(self.media_type)};base64,{base64.b64encode(self.video).decode()}"
        caption = html.escape(". ".join([repr(self), *self.warnings]))
        return f'<video controls loop muted playsinline style="max-width:100%" src="{source}"></video><p>{caption}</p>'
