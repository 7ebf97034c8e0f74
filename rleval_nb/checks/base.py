"""The seam for checks: observations in, findings out."""

from collections.abc import Iterable
from typing import Protocol

from rleval_nb.checks.evidence import Evidence
from rleval_nb.records import Evaluation, Finding
from rleval_nb.rollout.episodes import Observer
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Remedy, Setup


class Remedied(Exception):
    """Raised by ``on_rollout`` if the job has a right number when it is played another way, from now on."""

    def __init__(self, remedy: Remedy, note: Finding) -> None:
        self.remedy, self.note = remedy, note


class Check(Observer, Protocol):
    """Overrides the hooks that it needs. A new instance sees each job, and one instance sees all results::

    class Idle(Check):
        codes, moved = ("idle-policy",), False
        def on_action(self, batch, live): self.moved |= batch.array("action")[live].any()
        def on_rollout(self, setup, job, outcome):
            if not self.moved: yield Finding("idle-policy", "Every action was 0. Check the weights.")
    """

    codes: tuple[str, ...]
    title: str = ""  # what it shows to be so, for "How it was measured". Several checks may share one
    is_costly: bool = False  # then it sees only some jobs, and its findings stand until the next of those
    evidence: Evidence = NotImplemented  # given to a costly one

    def watches_steps(self) -> bool:
        return any(getattr(type(self), name) is not hook for name, hook in vars(Observer).items() if name[:3] == "on_")

    def on_setup(self, setup: Setup) -> Iterable[Finding]:
        """In the worker, once. Its findings go with every evaluation."""
        return ()

    def on_start(self, setup: Setup, job: Job) -> None:
        """In the worker, before the job's episodes."""
        return None

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterable[Finding]:
        """In the worker, after its share of the episodes. ``setup.loop(job)`` plays more, from the same snapshot."""
        return ()

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        """Whether there is anything for ``on_rollout`` to check."""
        return True

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterable[Finding]:
        """On the engine's thread. ``previous`` is an evaluation before it, if both have real training steps."""
        return ()
