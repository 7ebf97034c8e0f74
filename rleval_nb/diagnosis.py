"""Findings about normalisers, from their statistics and from what the policy was fed."""

from collections.abc import Iterator, Sequence

import numpy as np

from rleval_nb.findings import Finding
from rleval_nb.records import Evaluation, Normalizer, is_reward, key_label

TOO_FEW_SAMPLES = 30
EARLY_SAMPLES = 1_000
FAR_EXTREME = 20.0
FAR_MEAN = 6.0
BIAS_NOTE = 2.0
BIAS_WARNING = 5.0
# Float32 keeps 7 digits of a mean square, so about 3 of a spread that is taken from it.
FLOAT32_SPREAD = 1e-3
_NAMED_FEATURES = 4


def features(normalizer: Normalizer, mask: np.ndarray) -> str:
    """Names the key and the features where the flat mask is true."""
    indices = np.flatnonzero(mask)
    names = ", ".join(normalizer.feature(index) for index in indices[:_NAMED_FEATURES])
    more = f" and {len(indices) - _NAMED_FEATURES} more" if len(indices) > _NAMED_FEATURES else ""
    noun = "feature" if len(indices) == 1 else "features"
    return f"'{key_label(normalizer.key)}' {noun} {names}{more} ({normalizer.model_id})"


def _whole(normalizer: Normalizer) -> str:
    return f"'{key_label(normalizer.key)}', all features ({normalizer.model_id})"


def _cancelled(normalizer: Normalizer) -> np.ndarray:
    """Features whose spread is too small beside their mean for float32 running moments."""
    size = np.abs(normalizer.loc.ravel().astype(float))
    if normalizer.loc.dtype != np.float32 or not normalizer.kind.startswith("VecNorm"):
        return np.zeros(size.shape, bool)
    own = (normalizer.scale if normalizer.data_scale is None else normalizer.data_scale).ravel()
    spread = own if normalizer.inputs is None else normalizer.inputs[1] * normalizer.scale.ravel()
    # Rounding in the running averages alone fakes a spread of a few percent of the mean.
    return (spread > 0) & (spread < FLOAT32_SPREAD * size) & (own < 0.05 * size)


def _scale_findings(normalizer: Normalizer, early: bool) -> Iterator[Finding]:
    scale = normalizer.scale.ravel()
    cancelled = _cancelled(normalizer)
    if cancelled.any():
        yield Finding(
            "float32-cancellation",
            f"{features(normalizer, cancelled)}: float32 cancellation. The mean is over "
            f"{1 / FLOAT32_SPREAD:.0f} times the spread, so rounding decides the scale. "
            "Normalise in float64, or subtract the offset first.",
        )
    at_floor = (scale <= normalizer.floor * 1.001) & ~cancelled
    if at_floor.any():
        yield Finding(
            "constant-feature",
            f"{features(normalizer, at_floor)}: the scale is at its floor of {normalizer.floor:.2g}. The value "
            "was constant in training, and any change in it reaches the policy hugely magnified. "
            "Drop the feature, or raise eps.",
            is_note=early,
        )
    if normalizer.data_scale is not None:
        own = normalizer.data_scale.ravel()
        varying = (own > np.maximum(normalizer.floor, FLOAT32_SPREAD * scale)) & ~cancelled
        ratio = np.divide(scale, own, out=np.zeros(own.shape), where=varying)
        if (worst := ratio.max()) > BIAS_NOTE:
            yield Finding(
                "inflated-scale",
                f"{features(normalizer, ratio > BIAS_NOTE)}: the applied scale is up to {worst:.1f} times the "
                "data's own, so the policy barely sees these values vary. VecNormV2 has this bias until it "
                "has seen a few times 1 / (1 - decay) samples; decay=1.0 avoids it.",
                is_note=early or bool(worst <= BIAS_WARNING),
            )


def _input_findings(normalizer: Normalizer, early: bool) -> Iterator[Finding]:
    if normalizer.inputs is None:
        return
    mean, _, low, high = normalizer.inputs
    extreme = np.maximum(np.abs(low), np.abs(high))
    far = (extreme > FAR_EXTREME) | (np.abs(mean) > FAR_MEAN)
    if far.any():
        yield Finding(
            "out-of-range",
            f"{features(normalizer, far)}: inputs lie far outside the training range, up to "
            f"{extreme[far].max():.3g} scales from the mean. Check that the evaluation env gives the same "
            "observations as the training env.",
            is_note=early,
        )


def _stands_still(normalizer: Normalizer, step: int, previous: Evaluation | None) -> Iterator[Finding]:
    if previous is None or step <= previous.step:
        return
    for before in previous.normalizers:
        same = (before.model_id, before.key, before.count) == (normalizer.model_id, normalizer.key, normalizer.count)
        if same and np.array_equal(before.loc, normalizer.loc):
            cure = (
                "It is frozen in training."
                if normalizer.frozen_in_training
                else "A collector may be updating a clone of it: pass the collector as train_env."
            )
            yield Finding(
                "static-statistics",
                f"{_whole(normalizer)}: the statistics stand still while training advances. "
                f"The count has stayed at {normalizer.count:,.0f}. {cure}",
                is_note=normalizer.frozen_in_training,
            )


def diagnose(normalizers: Sequence[Normalizer], step: int, previous: Evaluation | None) -> list[Finding]:
    """``previous`` is the evaluation before this one, if both have real training steps."""
    findings: list[Finding] = []
    for normalizer in normalizers:
        # Constants make no claim about the data, and rewards do not reach the return through these.
        if normalizer.count is None or is_reward(normalizer.key):
            continue
        early = normalizer.count < EARLY_SAMPLES
        if early:
            findings.append(
                Finding(
                    "few-samples",
                    f"{_whole(normalizer)}: too few samples ({normalizer.count:,.0f}) for settled statistics. "
                    "Expect them to move as training collects more.",
                    is_note=normalizer.count >= TOO_FEW_SAMPLES,
                )
            )
        if normalizer.count >= TOO_FEW_SAMPLES:
            findings += _scale_findings(normalizer, early)
            findings += _input_findings(normalizer, early)
        findings += _stands_still(normalizer, step, previous)
    return findings
