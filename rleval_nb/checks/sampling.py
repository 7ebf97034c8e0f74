"""Whether a policy that is evaluated as deterministic is so."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from rleval_nb.checks.base import Check
from rleval_nb.checks.state import SHARED, TITLE
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

_ROUNDING = 1e-5
_MANY_ROWS = 256  # for a policy that draws, and seldom acts on it
_MANY_SEEDS = 16


class Sampling(Check):
    codes, title, is_costly = ("sampling-policy",), TITLE, True

    def _samples(self, size: int, copies_for_rows: bool) -> bool:
        ask = self.evidence.ask
        if (first := ask(seed=1)).gap(ask(seed=2)) > _ROUNDING:
            return True
        if copies_for_rows:  # so many rows could take all memory
            return first.drew and any(first.gap(ask(seed=seed)) > _ROUNDING for seed in range(3, _MANY_SEEDS))
        with suppress(Exception):  # it may need its batch size
            rows = np.arange(_MANY_ROWS) % size
            return first.drew and ask(rows, seed=1).gap(ask(rows, seed=2)) > _ROUNDING
        return False

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        exploration = job.settings.exploration_type
        if exploration not in ("deterministic", "mode") or not setup.agent.slow_parts or setup.remembered.get(SHARED):
            return
        if self._samples(outcome.provenance["batch_size"], setup.agent.plays_rows_apart):
            yield Finding(
                "sampling-policy",
                f"The policy samples: it gives other actions for the same observations, although exploration_type is "
                f"'{exploration}'. {setup.agent.sampling_cure}, or pass exploration_type='random'.",
            )
