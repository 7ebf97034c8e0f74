"""What a worker is told, and what it answers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rleval_nb.agents.base import Agent
from rleval_nb.findings import topic
from rleval_nb.normalizers.statistics import Statistics
from rleval_nb.records import Evaluation, Finding, Key, Recording, as_key, key_label
from rleval_nb.rollout.episodes import Episode
from rleval_nb.rollout.inputs import Moments
from rleval_nb.snapshot.contents import Contents

_RECORDED = ("num_trajectories", "seed", "max_steps", "exploration_type")


def _key_of(label: str) -> Key:
    return as_key(label.split("."))


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """What is the same for every job of one task."""

    env: object
    policy: object  # a template for private copies, or None
    agent: type[Agent] | None  # its kind
    policy_factory: Callable[[Any], object] | None
    device: str | None
    reward_keys: tuple[Key, ...] | None  # inside "next"; None means the env's own
    done_keys: tuple[Key, ...] | None
    success_key: Key | None
    keeps_steps: bool  # for metrics_fn
    dump_video: bool
    aggregates_log_probs: bool
    reset_options: Mapping[str, Any] | None = None
    recorded_options: object = None  # the same, as JSON
    info_metrics: Mapping[Key, str] = field(default_factory=dict)

    @property
    def recorded(self) -> dict[str, object]:
        return {
            "reward_keys": self.reward_keys and [key_label(key) for key in self.reward_keys],
            "done_keys": self.done_keys and [key_label(key) for key in self.done_keys],
            "success_key": self.success_key and key_label(self.success_key),
        }

    def for_job(self, job: "Job") -> Self:
        """Itself, unless the job repeats a result that had other keys."""
        wanted: dict[str, Any] = {}
        for name, own in self.recorded.items():
            if job.repeats is not None and (labels := job.repeats.get(name)) != own:
                wanted[name] = tuple(map(_key_of, labels)) if isinstance(labels, list) else labels and _key_of(labels)
        return replace(self, **wanted) if wanted else self


Configs = Mapping[str | None, WorkerConfig]  # by the task's name


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Episode ``i`` starts from ``seed + i``, in row ``i % batch_size`` of round ``i // batch_size``."""

    num_trajectories: int
    seed: int
    max_steps: int | None
    exploration_type: str
    batch_size: int  # the one that is wanted: an env may insist on another
    num_envs: int | None = None  # the same, if the user gave it
    task: str | None = None
    timeout: float | None = None

    def as_in(self, evaluation: Evaluation) -> Self:
        """For playing this task as it was played then."""
        recorded = {name: evaluation.settings[name] for name in _RECORDED}
        return replace(self, **recorded, batch_size=evaluation.provenance["batch_size"], num_envs=None)

    @property
    def recorded(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _RECORDED}


@dataclass(frozen=True)
class Job:
    contents: Contents
    step: int
    settings: Settings
    share: tuple[int, int] = (0, 1)  # this worker, of how many
    replay: int | None = None  # the one episode to play, with frames
    replay_length: int = 0
    repeats: Mapping[str, Any] | None = None  # the settings of the result that it confirms or replays

    def rounds(self, size: int, rows_run_apart: bool) -> Iterator[tuple[int, np.ndarray]]:
        """This worker's, each as its first episode and its live rows. An episode keeps its row in any share."""
        (worker, workers), count = self.share, self.settings.num_trajectories
        mine = np.zeros(-(-count // size) * size, bool)
        if self.replay is not None:
            mine[self.replay] = True
        elif rows_run_apart:
            mine[worker * count // workers : (worker + 1) * count // workers] = True
        else:
            mine[:count] = np.arange(count) // size % workers == worker
        return ((number * size, live) for number, live in enumerate(mine.reshape(-1, size)) if live.any())


@dataclass
class Outcome:
    settings: dict[str, object]
    provenance: dict[str, Any]
    statistics: list[Statistics]
    findings: list[Finding]
    episodes: list[Episode] = field(default_factory=list)
    inputs: dict[tuple[str, Key], Moments] = field(default_factory=dict)
    saw_success: bool = False  # whether success_key was ever there
    saw_metrics: set[str] = field(default_factory=set)  # likewise, the labels of info_metrics
    entries: dict[str, None] = field(default_factory=dict)  # the labels of the env's entries and of its infos' keys
    recording: Recording | None = None
    seconds: float = 0.0
    slowest: tuple[str | None, float] = (None, 0.0)  # the part that took most of them, and its share
    checked: dict[str, str] = field(default_factory=dict)  # by the checks' titles, whether and when they ran


OnEpisode = Callable[[int, float, int], None]  # index, return, length


def merge(outcomes: Sequence[Outcome]) -> Outcome:
    """Joins the shares of several workers."""
    first, *others = outcomes
    for other in others:
        first.episodes += other.episodes
        heard = {topic(str(finding)) for finding in first.findings}  # each worker names an episode of its own
        first.findings += [finding for finding in other.findings if topic(str(finding)) not in heard]
        first.saw_success |= other.saw_success
        first.saw_metrics |= other.saw_metrics
        first.entries |= other.entries
        for key, moments in other.inputs.items():
            first.inputs[key].absorb(moments)
    first.episodes.sort(key=lambda episode: episode.index)
    return first
