"""Weights and normaliser statistics from one instant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from rleval_nb.adapters import stacks
from rleval_nb.adapters.weights import Weights, check_fit
from rleval_nb.agents.registry import kind_of
from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.freezing import write_env
from rleval_nb.normalizers.matching import match_statistics
from rleval_nb.normalizers.statistics import Statistics, TrainingStatistics, by_model
from rleval_nb.records import Finding


@dataclass(frozen=True, eq=False)
class Contents:
    """What a snapshot holds."""

    policy: Weights | None  # None if a policy_factory was never given weights
    statistics: tuple[Statistics, ...] = ()
    states: Mapping[str, Weights] = field(default_factory=dict)  # other entries of weights_dict
    sources: Mapping[str, str] = field(default_factory=dict)
    unreached: str | None = None
    findings: tuple[Finding, ...] = ()

    def as_applied(self, applied: Sequence[Statistics]) -> "Contents":
        """With exactly the statistics that an evaluation applied, addressed by key to fit any env."""
        constant = ("evaluation env", None)
        statistics = tuple(replace(each, addressed=False) for each in applied if (each.source, each.count) != constant)
        covered = {each.model_id for each in applied}
        return replace(self, statistics=statistics, states={k: v for k, v in self.states.items() if k not in covered})


class Snapshot:
    """A private copy of a policy's state and of its normalisers' statistics, taken at ``step``.

    Get one from ``evaluator.snapshot()`` or ``run.snapshot(result)``.
    """

    def __init__(self, contents: Contents, step: int | None) -> None:
        self._contents = contents
        self.step = step

    def load_into(self, policy: object, env: object = None, *, freeze: bool = True) -> None:
        """Restores the weights and the statistics together.

        Args:
            policy: One with the structure of the policy that was evaluated.
            env: The env or collector whose normalisers get the statistics.
            freeze: Whether they are left frozen, as in evaluation. To train on from here, pass False.

        Raises:
            EvaluationError: The weights do not fit ``policy``, or the statistics do not fit ``env``.
        """
        contents, weights = self._contents, self._contents.policy
        if (kind := kind_of(policy)) is None and weights is not None:
            raise TypeError(f"policy must be a module, not a {type(policy).__name__}.")
        if isinstance(policy, nn.Module) and weights is not None:
            check_fit(weights, policy)
        elif isinstance(policy, nn.Module) and list(policy.parameters()):
            raise EvaluationError("This snapshot has no weights: policy_factory's own were evaluated. Call it again.")
        if env is not None:
            env = TrainingStatistics(env).env
            stacks.start_workers(stacks.unwrap(env))
            match = match_statistics(env, contents.statistics, contents.states, bool(contents.statistics), None)
            write_env(env, "env", by_model(match.applied), contents.states, freeze)
        if kind is not None and weights is not None:
            kind.load(weights, policy)

    def __repr__(self) -> str:
        contents = self._contents
        tensors = len(contents.policy.tensors) if contents.policy else 0
        return f"Snapshot(step={self.step}, tensors={tensors}, normalised keys={len(contents.statistics)})"
