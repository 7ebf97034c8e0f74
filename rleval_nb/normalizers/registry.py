"""The kinds of normaliser."""

from typing import Any

from rleval_nb.normalizers.base import NormalizerKind
from rleval_nb.normalizers.gym_wrappers import NormalizeObservationKind, NormalizeRewardKind
from rleval_nb.normalizers.observation_norm import ObservationNormKind
from rleval_nb.normalizers.vec_normalize import VecNormalizeKind
from rleval_nb.normalizers.vecnorm import VecNormKind
from rleval_nb.normalizers.vecnorm_v2 import VecNormV2Kind

KINDS: list[NormalizerKind[Any]] = [
    VecNormV2Kind(),
    VecNormKind(),
    ObservationNormKind(),
    NormalizeObservationKind(),
    NormalizeRewardKind(),
    VecNormalizeKind(),
]


def kind_of(target: object) -> NormalizerKind[Any] | None:
    return next((kind for kind in KINDS if isinstance(target, kind.types)), None)


def kind_named(name: str) -> NormalizerKind[Any]:
    return next(kind for kind in KINDS if kind.name == name)
