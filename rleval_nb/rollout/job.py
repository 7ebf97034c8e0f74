"""What a worker is told, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rleval_nb.records import Finding, Key

if TYPE_CHECKING:
    from rleval_nb.rollout.inputs import Moments
    from rleval_nb.snapshot.snapshot import Contents
    from rleval_nb.snapshot.statistics import Statistics


@dataclass(frozen=True)
class Blueprint:
    """What a worker builds once."""

    env: Any
    policy: Any  # a private copy, or None
    policy_factory: Callable[[Any], Any] | None
    device: str | None
    reward_keys: tuple[Key, ...] | None  # inside "next"; None means the env's own
    done_keys: tuple[Key, ...] | None
    success_key: Key | None
    dump_video: bool
    aggregates_log_probs: bool


@dataclass(frozen=True)
class Job:
    """Episode ``i`` of ``count`` starts from ``seed + i``, in row ``i % width`` of round ``i // width``."""

    contents: Contents
    step: int
    seed: int
    count: int
    width: int
    width_was_given: bool
    max_steps: int | None
    exploration: str
    keeps_steps: bool  # for metrics_fn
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
    data: bytes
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
