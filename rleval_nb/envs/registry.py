"""The kinds of env, the fastest first."""

from rleval_nb.envs.base import EnvBatch, Unsupported
from rleval_nb.envs.gym_copies import GymCopies
from rleval_nb.envs.gym_spaces import GymSpaces
from rleval_nb.envs.gym_vector import GymVector
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.torchrl_batched import TorchRLBatched
from rleval_nb.envs.torchrl_copies import TorchRLCopies
from rleval_nb.envs.torchrl_rows import TorchRLRows
from rleval_nb.envs.torchrl_stateless import TorchRLStateless
from rleval_nb.errors import EvaluationError

KINDS: list[type[EnvBatch]] = [
    GymSpaces,
    GymVector,
    GymCopies,
    TorchRLStateless,
    TorchRLRows,
    TorchRLBatched,
    TorchRLCopies,
]


def is_env(env: object) -> bool:
    return any(kind.accepts(env) for kind in KINDS)


def open_batch(instances: Instances) -> tuple[EnvBatch, str | None]:
    """The first kind that can run the envs, and why an earlier one could not."""
    reason = None
    for kind in KINDS:
        try:
            if kind.suits(instances):
                return kind(instances), reason
        except Unsupported as unsupported:
            reason = reason or str(unsupported)
    raise EvaluationError(f"This env cannot be evaluated: {reason}.")
