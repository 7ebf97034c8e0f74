"""Whether a normaliser has seen enough data, and goes on seeing more."""

from collections.abc import Iterator

import numpy as np

from rleval_nb.checks.base import Check
from rleval_nb.records import Evaluation, Finding, Normalizer, is_reward
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

TOO_FEW_SAMPLES = 30
EARLY_SAMPLES = 1_000
_FULL = 0.95  # of the limit of a count that decays


def running(evaluation: Evaluation, least: float = 0) -> Iterator[tuple[Normalizer, bool]]:
    """Each running normaliser of observations with at least so many samples, and whether it is still early."""
    for each in evaluation.normalizers:
        # Constants make no claim about the data, and rewards do not reach the return through these.
        if each.count is not None and not is_reward(each.key):
            is_full = each.window is not None and each.count >= _FULL * each.window
            if is_full or each.count >= least:
                yield each, not is_full and each.count < EARLY_SAMPLES


class StatisticsCheck(Check):
    title = "The statistics are sound"

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return bool(outcome.statistics)


class Samples(StatisticsCheck):
    codes = ("few-samples", "static-statistics", "own-statistics", "pooled-statistics", "stale-weights-dict")

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        earlier = previous.normalizers if previous and evaluation.step > previous.step else ()
        for each, is_early in running(evaluation):
            if is_early:
                text = f"{each.naming()}: too few samples ({each.count:,.0f}) for settled statistics."
                text += " Expect them to move as training collects more."
                yield Finding("few-samples", text, is_note=(each.count or 0) >= TOO_FEW_SAMPLES)
            same = (b for b in earlier if (b.model_id, b.key, b.count) == (each.model_id, each.key, each.count))
            if any(np.array_equal(before.summary().loc, each.summary().loc) for before in same):
                cure = "A collector may be updating a clone of it: pass the collector as train_env."
                if evaluation.provenance["weights"] != "policy":
                    cure += " If these are old checkpoints, each was scored with the statistics of now."
                text = f"{each.naming()}: the statistics stand still while training advances. The count has stayed at "
                text += f"{each.count:,.0f}. {'It is frozen in training.' if each.frozen_in_training else cure}"
                yield Finding("static-statistics", text, is_note=each.frozen_in_training)
