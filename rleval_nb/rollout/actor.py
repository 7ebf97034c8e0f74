"""A worker's own policy: building it, loading each snapshot, and carrying its memory between steps."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import TensorDictPrimer
from torchrl.modules import RandomPolicy
from torchrl.modules.utils import get_primers_from_module

from rleval_nb.adapters import envs, torch_draws, torch_internals
from rleval_nb.errors import EvaluationError
from rleval_nb.findings import Finding
from rleval_nb.records import Key, key_parts
from rleval_nb.rollout.job import WorkerConfig
from rleval_nb.snapshot import references, weights
from rleval_nb.snapshot.policy_copy import copy_apart
from rleval_nb.snapshot.weights import Weights


def _from_factory(factory: Callable[[Any], Any], env: Any, findings: list[Finding]) -> Any:
    held = references.reachable(factory)
    policy = factory(env)
    if not callable(policy):
        raise EvaluationError(f"policy_factory returned a {type(policy).__name__}. Return a module or a callable.")
    if isinstance(policy, nn.Module):
        loaded = (*policy.modules(), *weights.tensors_of(policy).values(), *weights.attribute_owners(policy).values())
        if not {id(item) for item in held}.isdisjoint(map(id, loaded)):
            return copy_apart(policy)  # it handed out something live, which loading would overwrite
    if references.trainable(held) & references.trainable(references.reachable(policy)):
        findings.append(
            Finding(
                "uncaptured-state",
                "policy_factory's policy uses a trainable module from outside, which no snapshot holds. "
                "Build a new module in the factory, and pass the live one as the weights.",
            )
        )
    if not isinstance(policy, nn.Module):
        return policy
    policy = torch_internals.uncompiled(policy)
    torch_internals.strip_compilation(policy)
    return policy


def _takes_tensordict(policy: Any) -> bool:
    if isinstance(policy, TensorDictModuleBase) or not isinstance(policy, nn.Module) or hasattr(policy, "in_keys"):
        return True
    if isinstance(policy, torch.jit.ScriptModule):
        raise EvaluationError(
            "The policy is a TorchScript module, whose arguments cannot be read. Name them: "
            "TensorDictModule(policy, in_keys=['observation'], out_keys=['action'])."
        )
    code = getattr(type(policy).forward, "__code__", None)
    if code is None or code.co_argcount < 2:
        return False
    name = code.co_varnames[1]
    return name in ("td", "tensordict") or "TensorDict" in str(type(policy).forward.__annotations__.get(name))


class Actor:
    """Holds the worker's policy, in eval mode."""

    def __init__(self, config: WorkerConfig, env: Callable[[], Any]) -> None:
        factory = config.policy_factory
        self.findings: list[Finding] = []
        self.policy = copy_apart(config.policy) if factory is None else _from_factory(factory, env(), self.findings)
        if type(self.policy) is RandomPolicy:  # it ignores the batch size of its input
            spec = env().full_action_spec_unbatched
            self.policy = lambda tensordict: tensordict.update(spec.rand(tensordict.shape))
        elif factory is None and weights.is_helper(self.policy):
            text = "The policy is an object whose arrays no snapshot holds, so they never change. Make it an nn.Module."
            self.findings.append(Finding("uncaptured-state", text))
        self.module = self.policy if isinstance(self.policy, nn.Module) else None
        self.takes_tensordict = _takes_tensordict(self.policy)
        self._from_factory = factory is not None
        self._fresh: Weights | None = None
        self._initial: Weights | None = None
        self._attributes: dict[str, Any] = {}
        self._has_user_code = False
        if self.module is not None:
            if config.device is not None:
                self.module.to(config.device)
            self.module.eval()
            torch_draws.drop_own_generators(self.module)
            self._attributes = weights.attributes_of(self.module)
            self._has_user_code = not all(references.is_library(type(m)) for m in self.module.modules())
        modules = [] if self.module is None else list(self.module.modules())
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            text = (
                "The policy has a TorchScript module, whose plain attributes no snapshot holds, so they never change. "
                "If training changes any, register them as buffers."
            )
            self.findings.append(Finding("uncaptured-attribute", text))
        self.sparing = torch_draws.sparing_for([*modules, *references.reachable(self.policy)])
        self.device = torch.device(config.device) if config.device else weights.device_of(self.policy)
        self.in_keys: list[Key] = [unravel_key(key) for key in getattr(self.policy, "in_keys", None) or ()]

    @property
    def dtype(self) -> torch.dtype | None:
        parameters = () if self.module is None else self.module.parameters()
        return next((p.dtype for p in parameters if p.is_floating_point()), None)

    def load(self, given: Weights | None) -> list[Finding]:
        if self.module is None:
            if given is not None and given.tensors:
                raise EvaluationError("The policy is a plain callable, which cannot take weights. Use an nn.Module.")
            return []
        findings = []
        if given is None:
            if self._initial is None and self._fresh is not None:
                raise EvaluationError("The snapshot has no weights. Pass the weights that it should be scored with.")
            given = self._initial = self._initial or weights.copy_weights(self.module)
            if given.tensors:
                findings.append(
                    Finding("no-weights", "No weights have been given, so policy_factory's own were evaluated.")
                )
        elif lacking := weights.missing_extra_state(given, self.module):
            names = ", ".join(f"'{name or 'policy'}'" for name in lacking)
            findings.append(
                Finding(
                    "missing-extra-state",
                    f"The weights lack the extra state of {names}, so the worker's policy kept its own.",
                )
            )
        attributes = {**self._attributes, **given.attributes}
        if self._from_factory:
            attributes, differences = weights.adopt_attributes(self._attributes, given.attributes)
            findings += differences
        self._fresh = replace(given, attributes=attributes)
        weights.load_weights(self._fresh, self.module)
        self._refuse_nan()
        return findings

    def _refuse_nan(self) -> None:
        # An argmax would turn NaN into a plausible action.
        assert self.module is not None
        with torch_draws.unredirected():
            for name, parameter in self.module.named_parameters():
                if parameter.is_floating_point() and parameter.sum().isnan() and parameter.isnan().any():
                    raise EvaluationError(
                        f"The weight '{name}' holds NaN, so there is no finite 'action' for episode 0 at step 0 "
                        "or any other. Training has diverged: go back to an earlier snapshot."
                    )

    def start_round(self) -> None:
        """Undoes whatever the user's own modules did to themselves in the last round."""
        if self._has_user_code and self.module is not None and self._fresh is not None:
            weights.load_weights(self._fresh, self.module)

    def finish(self) -> None:
        self._fresh = self._fresh and Weights({})  # holds no snapshot between evaluations


def _initial_value(primer: TensorDictPrimer, key: Key, spec: Any) -> torch.Tensor:
    if primer.random:
        return spec.rand()
    default = primer.default_value if primer.single_default_value else primer.default_value[key]
    return default() if callable(default) else spec.zero() + default


class Memory:
    """Does the work of the InitTracker and the primers that a recurrent policy needs and the env lacks."""

    def __init__(self, actor: Actor, env_keys: Collection[Key]) -> None:
        found = None if actor.module is None else get_primers_from_module(actor.module, warn=False)
        primers = [] if found is None else [layer.target for layer in envs.transform_layers(found, "")]
        self._states = [
            (primer, unravel_key(key), spec)
            for primer in primers
            if isinstance(primer, TensorDictPrimer)
            for key, spec in primer.primers.items(True, True)
            if unravel_key(key) not in env_keys
        ]
        self._flags = [key for key in actor.in_keys if key_parts(key)[-1] == "is_init" and key not in env_keys]
        self.keys: list[Key] = [*(key for _, key, _ in self._states), *self._flags]

    def initial(self, shape_at: Callable[[tuple[str, ...]], tuple[int, ...]]) -> dict[Key, torch.Tensor]:
        """``shape_at`` gives the batch shape of a nested group, or of the root."""
        values = {flag: torch.ones(*shape_at(key_parts(flag)[:-1]), 1, dtype=torch.bool) for flag in self._flags}
        for primer, key, spec in self._states:
            value = _initial_value(primer, key, spec)
            values[key] = value.expand(*shape_at(key_parts(key)[:-1]), *value.shape).clone()
        return values

    def following(self, get: Callable[[Key], Any]) -> dict[Key, Any]:
        """The values for the next step, given the policy's output."""
        values = {flag: get(flag) & False for flag in self._flags}
        for _, key, _ in self._states:
            written = get(("next", *key_parts(key)))
            values[key] = get(key) if written is None else written
        return values


def batch_shape(tensordict: TensorDictBase, group: tuple[str, ...]) -> tuple[int, ...]:
    nested = tensordict.get(group, None) if group else None
    return tuple((tensordict if nested is None else nested).batch_size)
