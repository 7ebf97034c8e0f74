"""The seam for checks: observations in, findings out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from rleval_nb.agents.base import Agent
from rleval_nb.envs.base import EnvBatch
from rleval_nb.envs.layout import Layout
from rleval_nb.envs.rewards import RewardPlan
from rleval_nb.records import Evaluation, Finding
from rleval_nb.rollout.episodes import Observer
from rleval_nb.rollout.job import Job, Outcome, WorkerConfig

ENDLESS_STEPS = 10_000  # the cap where nothing else gives one


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a worker has built, which stays the same from job to job."""

    config: WorkerConfig
    envs: EnvBatch
    layout: Layout
    agent: Agent
    rewards: RewardPlan
    captured_by_factory: list[object]  # what the env's factory could reach before it ran

    def cap(self, job: Job) -> int | None:
        return job.settings.max_steps or (None if self.layout.has_cap else ENDLESS_STEPS)


class Check(Observer, Protocol):
    """Overrides the hooks that it needs. An instance sees one set-up, one rollout with its steps, or one result::

    class Idle(Check):
        codes, moved = ("idle-policy",), False
        def on_action(self, batch, live): self.moved |= batch.array("action")[live].any()
        def on_rollout(self, setup, job, outcome):
            if not self.moved: yield Finding("idle-policy", "Every action was 0. Check the weights.")
    """

    codes: tuple[str, ...]

    def watches_steps(self) -> bool:
        return any(getattr(type(self), name) is not hook for name, hook in vars(Observer).items() if name[:3] == "on_")

    def on_setup(self, setup: Setup) -> Iterable[Finding]:
        """In the worker, once. Its findings go with every evaluation."""
        return ()

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterable[Finding]:
        """In the worker, after its share of the episodes."""
        return ()

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterable[Finding]:
        """On the engine's thread. ``previous`` is the evaluation before, if both have real training steps."""
        return ()
