"""What a snapshot holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from tensordict import TensorDictBase

from rleval_nb.adapters.states import State
from rleval_nb.adapters.weights import Weights
from rleval_nb.envs.traits import Traits
from rleval_nb.envs.vec_wrappers import Recipe
from rleval_nb.normalizers.statistics import Statistics
from rleval_nb.records import Finding, Normalizer


def _size(value: object) -> int:
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return 3 * value.to_sparse().coalesce().values().nbytes  # with its indices
    if isinstance(value, Mapping | TensorDictBase):
        return sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else int(getattr(value, "nbytes", 0))


@dataclass(frozen=True, eq=False)
class Contents:
    policy: Weights | None  # None if a policy_factory was never given weights
    statistics: tuple[Statistics, ...] = ()
    states: Mapping[str, Weights] = field(default_factory=dict)  # other entries of weights_dict
    sources: Mapping[str, str] = field(default_factory=dict)
    unreached: str | None = None
    vec_wrappers: Recipe = ()  # training's, for the evaluation env to get too
    findings: tuple[Finding, ...] = ()
    normalizers: tuple[Normalizer, ...] = ()  # those of its result that are too large for the run's records
    # For checks
    doubt: str | None = None  # why the policy may need a normaliser that the snapshot lacks
    training_layers: tuple[Traits, ...] | None = None  # in no file
    outside: Mapping[str, int] = field(default_factory=dict)  # fingerprints of what else the policy's code reads

    @property
    def size(self) -> int:
        """About as many bytes as it takes."""
        states = filter(None, (self.policy, *self.states.values()))
        return _size(
            [
                [each if isinstance(each, State) else vars(each) for each in states],
                [each.raw for each in self.statistics],
                [vars(each) for each in self.normalizers],
            ]
        )

    def as_applied(self, applied: Sequence[Statistics]) -> "Contents":
        """With exactly the statistics that an evaluation applied, addressed by key to fit any env."""
        constant = ("evaluation env", None)
        statistics = tuple(replace(each, addressed=False) for each in applied if (each.source, each.count) != constant)
        covered = {each.model_id for each in applied}
        return replace(self, statistics=statistics, states={k: v for k, v in self.states.items() if k not in covered})
