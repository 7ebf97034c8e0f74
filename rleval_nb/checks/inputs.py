"""Whether the policy was fed what it saw in training."""

from collections.abc import Iterator

import numpy as np

from rleval_nb.checks.samples import TOO_FEW_SAMPLES, StatisticsCheck, running
from rleval_nb.records import Evaluation, Finding, Normalizer

FAR_EXTREME = 20.0
FAR_MEAN = 6.0
_LEAST_PIXELS = 256
_MANY_PIXELS = 0.05


def is_image(normalizer: Normalizer) -> bool:
    """In a picture, something is bound to turn up where it has seldom or never been."""
    return normalizer.loc.ndim >= 2 and normalizer.loc.size >= _LEAST_PIXELS


class Inputs(StatisticsCheck):
    codes = ("out-of-range",)

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        for each, is_early in running(evaluation, TOO_FEW_SAMPLES):
            mean, _, low, high = np.zeros((4, 1)) if each.inputs is None else each.inputs
            extreme = np.maximum(np.abs(low), np.abs(high))
            far = (extreme > FAR_EXTREME) | (np.abs(mean) > FAR_MEAN)
            if far.any() and (not is_image(each) or np.mean(np.abs(mean) > FAR_MEAN) > _MANY_PIXELS):
                text = (
                    f"{each.naming(far)}: inputs lie far outside the training range, up to {extreme[far].max():.3g} "
                    "scales from the mean. Check that the evaluation env gives the same observations as the "
                    "training env."
                )
                yield Finding("out-of-range", text, is_note=is_early)
