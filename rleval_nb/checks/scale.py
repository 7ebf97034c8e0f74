"""Whether the scale that a normaliser applies is the data's own."""

from collections.abc import Iterator

import numpy as np

from rleval_nb.checks.inputs import FAR_EXTREME, is_image
from rleval_nb.checks.samples import TOO_FEW_SAMPLES, StatisticsCheck, running
from rleval_nb.normalizers.registry import kind_named
from rleval_nb.records import Evaluation, Finding, Normalizer

BIAS_NOTE = 2.0
BIAS_WARNING = 5.0
# Float32 keeps 7 digits of a mean square, so about 3 of a spread that is taken from it.
FLOAT32_SPREAD = 1e-3
_NO_SPREAD = 1e-6
_MANY = 1 / 3  # of the features


def _cancelled(normalizer: Normalizer) -> np.ndarray:
    """Features whose spread is too small beside their mean for float32 running moments."""
    size = np.abs(normalizer.loc.ravel().astype(float))
    if normalizer.loc.dtype != np.float32 or not kind_named(normalizer.kind).keeps_squares:
        return np.zeros(size.shape, bool)
    own = (normalizer.scale if normalizer.data_scale is None else normalizer.data_scale).ravel()
    spread = own if normalizer.inputs is None else normalizer.inputs[1] * normalizer.scale.ravel()
    # Rounding in the running averages alone fakes a spread of a few percent of the mean.
    return (spread > 0) & (spread < FLOAT32_SPREAD * size) & (own < 0.05 * size)


def _constant(normalizer: Normalizer) -> tuple[np.ndarray, np.ndarray]:
    """The features that were constant in training, and those of them that evaluation gave other values."""
    loc, scale = normalizer.loc.ravel().astype(float), normalizer.scale.ravel()
    own = scale if normalizer.data_scale is None else normalizer.data_scale.ravel()
    noise = kind_named(normalizer.kind).rounding * np.abs(loc) + _NO_SPREAD
    constant = own <= noise
    if normalizer.inputs is None or is_image(normalizer):
        return constant, np.zeros_like(constant)
    low, high = normalizer.inputs[2:]
    is_fixed, extreme = low == high, np.maximum(np.abs(low), np.abs(high))
    # A real spread can be as small as rounding's. Then evaluation shows one of about that size.
    constant &= is_fixed | (own <= _NO_SPREAD) | (normalizer.inputs[1] * scale > 10 * noise)
    is_elsewhere = (low * high > 0) & (
        np.minimum(np.abs(low), np.abs(high)) * scale > np.maximum(3 * own, 1e-3 * np.abs(loc) + _NO_SPREAD)
    )
    is_wide = (np.abs(loc) > _NO_SPREAD) & ~is_fixed
    return constant, constant & (is_elsewhere | is_wide | (extreme > FAR_EXTREME))


class Scale(StatisticsCheck):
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
            constant, changed = (mask & ~cancelled for mask in _constant(each))
            if changed.any():
                text = (
                    f"{each.naming(changed)}: constant in training, and not the same in evaluation. The policy has "
                    "never seen it change, and a scale near its floor magnifies that. Give both envs the same value, "
                    "or vary it in training."
                )
                yield Finding("constant-feature", text, is_note=is_early)
            if (constant & ~changed).any():
                text = f"{each.naming(constant & ~changed)}: constant in training, so the scale is only its floor "
                yield Finding("constant-feature", f"{text}or rounding, and the policy learns nothing from it.", True)
            own = scale if each.data_scale is None else each.data_scale.ravel()
            varying = (own > np.maximum(each.floor, FLOAT32_SPREAD * scale)) & ~(cancelled | constant)
            ratio = np.divide(scale, own, out=np.zeros(own.shape), where=varying)
            if (worst := ratio.max()) > BIAS_NOTE and kind_named(each.kind).is_biased:
                text = (
                    f"{each.naming(ratio > BIAS_NOTE)}: the applied scale is up to {worst:.1f} times the data's own, "
                    "so the policy barely sees these values vary. VecNormV2 has this bias until it has seen a few "
                    "times 1 / (1 - decay) samples; decay=1.0 avoids it."
                )
                yield Finding("inflated-scale", text, is_note=is_early or bool(np.mean(ratio > BIAS_WARNING) < _MANY))
