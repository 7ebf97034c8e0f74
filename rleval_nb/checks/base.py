"""The seam for checks: observations in, findings out."""

from collections.abc import Iterable
from typing import Protocol

from rleval_nb.records import Evaluation, Finding
from rleval_nb.rollout.episodes import Observer
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup


class Check(Observer, Protocol):
    """Overrides the hooks that it needs. Only the steps and ``on_rollout`` of one job share an instance::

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
        """In the worker, after its share of the episodes. ``setup.loop(job)`` plays more, from the same snapshot."""
        return ()

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterable[Finding]:
        """On the engine's thread. ``previous`` is an evaluation before it, if both have real training steps."""
        return ()
