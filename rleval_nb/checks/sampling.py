"""Whether a policy that is evaluated as deterministic is so."""

from collections.abc import Iterator

from rleval_nb.checks.base import Check
from rleval_nb.checks.state import TITLE
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

_ROUNDING = 1e-5


class Sampling(Check):
    codes, title, is_costly = ("sampling-policy",), TITLE, True

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        exploration, ask = job.settings.exploration_type, self.evidence.ask
        if exploration not in ("deterministic", "mode") or not setup.agent.slow_parts:
            return
        # A generator of its own is put back with the rest of its state, so it shows only if that is left out.
        if ask(seed=1).gap(ask(seed=2, afresh=not setup.remembered.get("own generators"))) > _ROUNDING:
            yield Finding(
                "sampling-policy",
                f"The policy samples: it gives other actions for the same observations, although exploration_type is "
                f"'{exploration}'. Make it return its mode in eval mode, or pass exploration_type='random'.",
            )
