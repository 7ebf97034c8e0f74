"""What the evaluator needs from a back end."""

from collections.abc import Callable
from typing import Protocol

from rleval_nb.rollout.job import Job, OnEpisode, Outcome


class Worker(Protocol):
    """Used by one thread, from ``start`` to ``close``."""

    def start(self) -> None:
        """Does ahead of time what the first job would otherwise wait for."""

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        """Raises Cancelled soon after ``is_cancelled()``. The next job works after any exception."""

    def close(self) -> None: ...
