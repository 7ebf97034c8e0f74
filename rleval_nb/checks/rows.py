"""Whether the action in one row of the policy's batch depends on the other rows."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from tensordict.nn import set_interaction_type

from rleval_nb.checks.base import Check, Remedied
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Remedy, Setup

_ROUNDING = 1e-5
_ROUNDING_ALONE = 2e-2  # another batch size takes other kernels, perhaps in half precision


class Rows(Check):
    codes, title, is_costly = ("mixed-rows",), "Rows are apart", True

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return outcome.provenance["batch_size"] > 1 and not setup.agent.plays_rows_apart

    def _mixes(self, size: int) -> bool:
        """The last row is watched, since it would also be the last step of a batch that is taken for a sequence."""
        ask, last = self.evidence.ask, {"with_scores": True, "rows": slice(-1, None)}
        together = ask()
        self.evidence.is_thin |= together.are_zero  # as from a last layer that starts at zero
        mixes = ask(np.full(size, size - 1)).gap(together, **last) > _ROUNDING  # type: ignore[arg-type]
        if not (mixes or together.drew):
            with suppress(Exception):  # it may need its batch size
                mixes = ask(np.array([size - 1])).gap(together, **last) > _ROUNDING_ALONE  # type: ignore[arg-type]
        return mixes and ask().gap(together, with_scores=True) <= _ROUNDING  # or it differs whatever the rows hold

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        if not setup.agent.slow_parts:  # the shortcuts work row by row
            return
        size = outcome.provenance["batch_size"]
        mixes = self._mixes(size)
        if mixes and job.settings.exploration_type == "random":  # a sampler may reject draws, and shift the others'
            with self.evidence.without_shortcuts(), set_interaction_type("deterministic", thread_local=True):
                mixes = self._mixes(size)
        text = "The policy's action for one episode depends on the other episodes in its batch"
        if mixes and self.evidence.can_play_alone():
            note = Finding("mixed-rows", f"{text}, so they are played one at a time, as with num_envs=1.", is_note=True)
            raise Remedied(Remedy.PLAY_ALONE, note)
        if mixes:
            cure = "Make it treat each row by itself. num_envs=1 helps only where it and the env can take one row."
            yield Finding("mixed-rows", f"{text}. {cure}")
