"""The checks, in the order of their findings."""

from rleval_nb.checks.actions import Bounds, Masked
from rleval_nb.checks.base import Check
from rleval_nb.checks.figures import Figures
from rleval_nb.checks.generators import Generators, PolicyDraws
from rleval_nb.checks.histories import OldWeights, Standstill
from rleval_nb.checks.inputs import Inputs
from rleval_nb.checks.layers import Layers
from rleval_nb.checks.repeats import Repeats
from rleval_nb.checks.returns import Returns
from rleval_nb.checks.rows import Rows
from rleval_nb.checks.samples import Samples
from rleval_nb.checks.sampling import Sampling
from rleval_nb.checks.scale import Scale
from rleval_nb.checks.shortcuts import Shortcuts
from rleval_nb.checks.state import Inherited, State
from rleval_nb.checks.success import Success
from rleval_nb.checks.terms import Terms
from rleval_nb.checks.uncaptured import Uncaptured
from rleval_nb.checks.unknown_normalizer import UnknownNormalizer
from rleval_nb.findings import CODES

# Those that disturb the policy or the env come after those that look at what the rollout left.
CHECKS: list[type[Check]] = [
    *(
        Returns,
        Success,
        Figures,
        Bounds,
        Masked,
        Layers,
        UnknownNormalizer,
        State,
        Inherited,
        PolicyDraws,
        Generators,
        Uncaptured,
        Sampling,
        Standstill,
        OldWeights,
    ),
    *(Shortcuts, Rows, Repeats, Samples, Scale, Inputs, Terms),
]


def all_codes() -> frozenset[str]:
    return CODES.union(*(check.codes for check in CHECKS))
