"""What a worker has built, which stays the same from job to job."""

from collections.abc import Sequence
from dataclasses import dataclass

from rleval_nb.agents.base import Agent
from rleval_nb.envs.base import EnvBatch
from rleval_nb.envs.layout import Layout
from rleval_nb.envs.rewards import RewardPlan
from rleval_nb.rollout.episodes import EnvironmentLoop, Observer
from rleval_nb.rollout.job import Job, WorkerConfig
from rleval_nb.rollout.rules import Rules

ENDLESS_STEPS = 10_000  # the cap where nothing else gives one


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: WorkerConfig
    envs: EnvBatch
    layout: Layout
    agent: Agent
    rewards: RewardPlan
    captured_by_factory: list[object]  # what the env's factory could reach before it ran

    def cap(self, job: Job) -> int | None:
        return job.settings.max_steps or (None if self.layout.has_cap else ENDLESS_STEPS)

    def loop(self, job: Job, observers: Sequence[Observer] = ()) -> EnvironmentLoop:
        """For the job's own episodes, and for any that a check plays after them."""
        envs, layout, dones, success = self.envs, self.layout, self.config.done_keys or (), self.config.success_key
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
        )
