"""What a worker is told, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from rleval_nb.findings import Finding
from rleval_nb.records import Evaluation, Key, key_label
from rleval_nb.rollout.inputs import Moments
from rleval_nb.snapshot.snapshot import Contents
from rleval_nb.snapshot.statistics import Statistics

_RECORDED = ("num_trajectories", "seed", "max_steps", "exploration_type")


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """What is the same for every job of a worker."""

    env: object
    policy: object  # a private copy, or None
    policy_factory: Callable[[Any], object] | None
    device: str | None
    reward_keys: tuple[Key, ...] | None  # inside "next"; None means the env's own
    done_keys: tuple[Key, ...] | None
    success_key: Key | None
    keeps_steps: bool  # for metrics_fn
    dump_video: bool
    aggregates_log_probs: bool

    @property
    def recorded(self) -> dict[str, object]:
        return {
            "reward_keys": self.reward_keys and [key_label(key) for key in self.reward_keys],
            "done_keys": self.done_keys and [key_label(key) for key in self.done_keys],
            "success_key": self.success_key and key_label(self.success_key),
        }


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Episode ``i`` starts from ``seed + i``, in row ``i % batch_size`` of round ``i // batch_size``."""

    num_trajectories: int
    seed: int
    max_steps: int | None
    exploration_type: str
    batch_size: int  # the one that is wanted: an env may insist on another
    num_envs: int | None = None  # the same, if the user gave it

    @classmethod
    def of(cls, evaluation: Evaluation) -> Self:
        recorded = {name: evaluation.settings[name] for name in _RECORDED}
        return cls(**recorded, batch_size=evaluation.provenance["batch_size"])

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


@dataclass(frozen=True)
class Episode:
    index: int
    record: tuple[Any, ...]  # the fields of records.EPISODE
    agent_returns: Mapping[str, np.ndarray]
    steps: Any = None  # a TensorDict over time, if the job keeps them

    @property
    def total(self) -> float:
        return float(self.record[1])

    @property
    def length(self) -> int:
        return int(self.record[2])


@dataclass(frozen=True)
class Video:
    video: bytes
    rewards: np.ndarray
    frames_per_second: float
    steps_per_frame: int


@dataclass
class Outcome:
    settings: dict[str, Any]
    provenance: dict[str, Any]
    statistics: list[Statistics]
    findings: list[Finding]
    episodes: list[Episode] = field(default_factory=list)
    inputs: dict[tuple[str, Key], Moments] = field(default_factory=dict)
    saw_success: bool = False  # whether success_key was ever there
    video: Video | None = None
    seconds: float = 0.0


OnEpisode = Callable[[int, float, int], None]  # index, return, length


def merge(outcomes: Sequence[Outcome]) -> Outcome:
    """Joins the shares of several workers."""
    first, *others = outcomes
    for other in others:
        first.episodes += other.episodes
        first.findings += other.findings
        first.saw_success |= other.saw_success
        for key, moments in other.inputs.items():
            first.inputs[key].absorb(moments)
    first.episodes.sort(key=lambda episode: episode.index)
    return first
