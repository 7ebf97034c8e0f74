"""What a worker has built, which stays the same from job to job."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from rleval_nb.adapters.stacks import batch_rows
from rleval_nb.agents.base import Agent
from rleval_nb.envs.base import EnvBatch
from rleval_nb.envs.batch import Batch
from rleval_nb.envs.layout import Layout
from rleval_nb.envs.rewards import RewardPlan
from rleval_nb.envs.traits import Traits
from rleval_nb.errors import Rerouted
from rleval_nb.rollout.episodes import EnvironmentLoop, Observer
from rleval_nb.rollout.job import Job, WorkerConfig
from rleval_nb.rollout.rules import Rules

ENDLESS_STEPS = 10_000  # the cap where nothing else gives one


class Remedy(Enum):
    """A slower way to play, for where a check has shown the usual one to give a wrong number."""

    PLAY_ALONE = auto()
    REAL_POLICY = auto()
    REAL_TRANSFORMS = auto()


class _OwnDraws(Observer):
    """A policy's draws go by its batch. So if it makes any, a batch of one stays one, as the user has asked."""

    def __init__(self, setup: "Setup", job: Job) -> None:
        self._setup, self._type = setup, job.settings.exploration_type

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        if len(live) > 1 and self._setup.envs.instances.draws.stream.draws:
            self._setup.drawing.add(self._type)
            raise Rerouted


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: WorkerConfig
    envs: EnvBatch
    obstacle: str | None  # why a faster kind of env could not run it
    layout: Layout
    agent: Agent
    rewards: RewardPlan
    captured_by_factory: list[object]  # what the env's factory could reach before it ran
    traits: tuple[Traits, ...]  # of its layers as they were built
    remedies: Collection[Remedy]
    remembered: dict[str, Any] = field(default_factory=dict)  # by checks, from job to job
    drawing: set[str] = field(default_factory=set)  # the exploration types for which batches of one are not joined

    def batch_size(self, job: Job) -> tuple[int, bool]:
        """The number of rows, and whether each has an env to itself."""
        is_alone = Remedy.PLAY_ALONE in self.remedies or job.settings.exploration_type in self.drawing
        return self.envs.batch_size(1 if is_alone else job.settings.batch_size)

    def why_alone(self, job: Job) -> str | None:
        """For a batch of one that has not been widened."""
        if batch_rows(self.envs.instances.first) != 1 or self.batch_size(job)[0] == job.settings.batch_size:
            return None
        cause = " under a policy that draws" if job.settings.exploration_type in self.drawing else ""
        cause = cause or ("" if self.envs.joins_batches else " that has to be stepped whole, or is in another process")
        return f"episodes run one at a time, since the env is a batch of one{cause}"

    def cap(self, job: Job) -> int | None:
        return job.settings.max_steps or (None if self.layout.has_cap else ENDLESS_STEPS)

    def loop(self, job: Job, observers: Sequence[Observer] = ()) -> EnvironmentLoop:
        """For the job's own episodes, and for any that a check plays after them."""
        envs, layout, dones, success = self.envs, self.layout, self.config.done_keys or (), self.config.success_key
        if batch_rows(envs.instances.first) == 1 and not self.agent.plays_rows_apart:
            observers = [*observers, _OwnDraws(self, job)]
        return EnvironmentLoop(
            agent=self.agent,
            envs=envs,
            rules=Rules(envs.specs, rewards=self.rewards.keys, dones=dones, success=success, cap=self.cap(job)),
            draws=envs.instances.draws,
            check_cancelled=envs.instances.check_cancelled,
            observers=observers,
            seed=job.settings.seed,
            seeds_each_row=layout.seeds_each_row,
            hides_last_observation=envs.hides_last_observation or any(layer.resets_itself for layer in layout.layers),
            keeps_accounts=layout.may_change_rewards and self.config.reward_keys is None,
            seconds=envs.instances.seconds,
        )
