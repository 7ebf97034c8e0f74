"""The checks, in the order of their findings."""

from rleval_nb.checks.base import Check
from rleval_nb.checks.generators import Generators
from rleval_nb.checks.inputs import Inputs
from rleval_nb.checks.samples import Samples
from rleval_nb.checks.scale import Scale
from rleval_nb.checks.terms import Terms
from rleval_nb.checks.uncaptured import Uncaptured
from rleval_nb.findings import CODES

CHECKS: list[type[Check]] = [Uncaptured, Generators, Terms, Samples, Scale, Inputs]


def all_codes() -> frozenset[str]:
    return CODES.union(*(check.codes for check in CHECKS))
