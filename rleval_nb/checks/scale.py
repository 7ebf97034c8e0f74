"""Whether the scale that a normaliser applies is the data's own."""

from collections.abc import Iterator

import numpy as np

from rleval_nb.checks.base import Check
from rleval_nb.checks.samples import TOO_FEW_SAMPLES, running
from rleval_nb.normalizers.registry import kind_named
from rleval_nb.records import Evaluation, Finding, Normalizer

BIAS_NOTE = 2.0
BIAS_WARNING = 5.0
# Float32 keeps 7 digits of a mean square, so about 3 of a spread that is taken from it.
FLOAT32_SPREAD = 1e-3


def _cancelled(normalizer: Normalizer) -> np.ndarray:
    """Features whose spread is too small beside their mean for float32 running moments."""
    size = np.abs(normalizer.loc.ravel().astype(float))
    if normalizer.loc.dtype != np.float32 or not kind_named(normalizer.kind).keeps_squares:
        return np.zeros(size.shape, bool)
    own = (normalizer.scale if normalizer.data_scale is None else normalizer.data_scale).ravel()
    spread = own if normalizer.inputs is None else normalizer.inputs[1] * normalizer.scale.ravel()
    # Rounding in the running averages alone fakes a spread of a few percent of the mean.
    return (spread > 0) & (spread < FLOAT32_SPREAD * size) & (own < 0.05 * size)


class Scale(Check):
    codes = ("float32-cancellation", "constant-feature", "inflated-scale")

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        for each, is_early in running(evaluation, TOO_FEW_SAMPLES):
            scale, cancelled = each.scale.ravel(), _cancelled(each)
            if cancelled.any():
                text = (
                    f"{each.naming(cancelled)}: float32 cancellation. The mean is over {1 / FLOAT32_SPREAD:.0f} times "
                    "the spread, so rounding decides the scale. Normalise in float64, or subtract the offset first."
                )
                yield Finding("float32-cancellation", text)
            if (at_floor := (scale <= each.floor * 1.001) & ~cancelled).any():
                text = (
                    f"{each.naming(at_floor)}: the scale is at its floor of {each.floor:.2g}. The value was constant "
                    "in training, and any change in it reaches the policy hugely magnified. "
                    "Drop the feature, or raise eps."
                )
                yield Finding("constant-feature", text, is_note=is_early)
            own = scale if each.data_scale is None else each.data_scale.ravel()
            varying = (own > np.maximum(each.floor, FLOAT32_SPREAD * scale)) & ~cancelled
            ratio = np.divide(scale, own, out=np.zeros(own.shape), where=varying)
            if (worst := ratio.max()) > BIAS_NOTE:
                text = (
                    f"{each.naming(ratio > BIAS_NOTE)}: the applied scale is up to {worst:.1f} times the data's own, "
                    "so the policy barely sees these values vary. VecNormV2 has this bias until it has seen a few "
                    "times 1 / (1 - decay) samples; decay=1.0 avoids it."
                )
                yield Finding("inflated-scale", text, is_note=is_early or bool(worst <= BIAS_WARNING))
