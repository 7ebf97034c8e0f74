"""What the kinds share whose policy is torch code. The worker's copy runs uncompiled and in eval mode."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import set_composite_lp_aggregate
from torch import nn

from rleval_nb.adapters import draws, torch_internals, weights
from rleval_nb.adapters.fingerprints import differing, fingerprints
from rleval_nb.adapters.weights import Weights
from rleval_nb.agents.base import Agent, Context
from rleval_nb.agents.copying import copy_apart
from rleval_nb.agents.memory import Memory
from rleval_nb.envs.batch import Batch
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Finding


def refuse_nan(module: nn.Module) -> None:
    # An argmax would turn NaN into a plausible action.
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.sum().isnan() and parameter.isnan().any():
            raise EvaluationError(
                f"The weight '{name}' holds NaN, so there is no finite 'action' for episode 0 at step 0 "
                "or any other. Training has diverged: go back to an earlier snapshot."
            )


class TorchAgent(Agent):
    capture = staticmethod(weights.copy_weights)

    @staticmethod
    def load(given: Weights, policy: Any) -> None:
        weights.load_weights(given, policy)

    @staticmethod
    def copy(policy: Any) -> object:
        return copy_apart(policy)

    @staticmethod
    def check_fit(given: Weights, policy: object) -> None:
        if not isinstance(policy, nn.Module):
            raise TypeError(f"policy must be a module or a model, not a {type(policy).__name__}.")
        weights.check_fit(given, policy)

    @classmethod
    def template(cls, policy: object) -> object:
        return copy_apart(policy, hollow=cls.has_state(torch_internals.uncompiled(policy)))

    @staticmethod
    def has_state(policy: object) -> bool:
        return isinstance(policy, nn.Module)

    def __init__(self, policy: object, context: Context) -> None:
        super().__init__(policy, context)
        self._module = policy if isinstance(policy, nn.Module) else nn.Module()
        (self._module if context.device is None else self._module.to(context.device)).eval()
        draws.drop_own_generators(self._module)
        self._attributes = weights.attributes_of(self._module)
        self._memory_at_start = Memory(policy, context.shared)
        self._aggregates = torch_internals.log_prob_aggregation(self._module)
        self._fresh: Weights | None = None
        self._initial: Weights | None = None
        self._is_untouched = True
        self.device = torch.device(context.device) if context.device else weights.device_of(self._module)
        self.slow_parts = [getattr(policy, "__name__", type(policy).__name__)]

    def _load(self, given: Weights | None) -> list[Finding]:
        findings, module = list[Finding](), self._module
        if given is None:
            if self._initial is None and not self._is_untouched:
                raise EvaluationError("The snapshot has no weights. Pass the weights that it should be scored with.")
            given = self._initial = self._initial or weights.copy_weights(module)
            text = "No weights have been given, so policy_factory's own were evaluated."
            findings += [Finding("no-weights", text)] if given.tensors else []
        elif names := weights.missing_extra_state(given, module):
            text = f"The weights lack the extra state of {names}, so the worker's policy kept its own."
            findings.append(Finding("missing-extra-state", text))
        attributes, differences = {**self._attributes, **given.attributes}, list[Finding]()
        if self.context.from_factory:
            attributes, differences = weights.adopt_attributes(self._attributes, given.attributes)
        self._fresh, self._is_untouched = replace(given, attributes=attributes), False
        self.load(self._fresh, module)
        refuse_nan(module)
        return findings + differences

    @contextmanager
    def playing(self, weights: Weights | None, exploration_type: str) -> Iterator[list[Finding]]:
        if self._module is not self.policy and weights is not None and weights.tensors:
            raise EvaluationError("The policy is a plain callable, which cannot take weights. Use an nn.Module.")
        self._exploration_type, aggregates = exploration_type, self._aggregates
        try:
            with nullcontext() if aggregates is None else set_composite_lp_aggregate(aggregates, thread_local=True):
                yield self._load(weights) if self._module is self.policy else []
        finally:
            self._fresh = None  # holds no snapshot between evaluations

    def start(self, batch: Batch) -> None:
        if self._memory_at_start:  # the user's own code, which may have changed the policy in the last round
            self._memory_at_start.restore()
            if self._fresh is not None:
                self.load(self._fresh, self._module)
            self._memory_at_start.clear()

    def cleared(self) -> Collection[str]:
        return self._memory_at_start.cleared

    def state(self) -> Mapping[str, object]:
        return self._memory_at_start.state() | weights.tensors_of(self._module) if self._memory_at_start else {}

    def learnt(self) -> Collection[str]:
        return weights.saved_names(self._module)

    def inherited(self) -> Collection[str]:
        given = {} if self._fresh is None else self._fresh.attributes
        return [name for name in given if name not in self._attributes] + differing(
            fingerprints(given), fingerprints(self._attributes)
        )
