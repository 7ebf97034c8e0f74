"""The state of one module: copying it out of any container, and loading it back."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.parameter import is_lazy

from rleval_nb.adapters import torch_internals
from rleval_nb.adapters.references import is_library
from rleval_nb.errors import EvaluationError, listed
from rleval_nb.records import Finding

# What state dicts and TorchRL's WeightStrategy call a module's extra state.
_EXTRA_STATE = ("_extra_state", "__extra_state__")
_TENSORDICT_METADATA = ("__batch_size", "__device")
_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class Weights:
    """Private CPU copies, by dotted name. Nothing writes to them after they are made."""

    tensors: dict[str, torch.Tensor]
    extra_state: dict[str, object] = field(default_factory=dict)  # by module name
    attributes: dict[str, object] = field(default_factory=dict)  # plain values on the user's own modules

    def numbers(self) -> Mapping[str, torch.Tensor | np.ndarray]:
        """What training changes."""
        return self.tensors

    def flat_state(self) -> dict[str, object]:
        """The tensors together with the entries of the root module's extra state."""
        extra = self.extra_state.get("")
        return {**self.tensors, **(extra if isinstance(extra, Mapping) else {})}


def join(prefix: str, name: str) -> str:
    if name == torch_internals.COMPILED_PREFIX:
        return prefix
    return f"{prefix}.{name}" if prefix and name else prefix or name


def modules_of(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Named as in the state dict of the uncompiled module."""
    found = [(prefix, module := torch_internals.uncompiled(module))]
    for name, child in list(module._modules.items()):  # unlike named_children, this repeats a child that is used twice
        found += () if child is None else modules_of(child, join(prefix, name))
    return found


def _slots(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Name, tensor and whether a state dict holds it, for each parameter and buffer."""
    for prefix, owner in modules_of(module):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield join(prefix, name), tensor, name not in owner._non_persistent_buffers_set


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor, _ in _slots(module)}


def saved_names(module: nn.Module) -> list[str]:
    return [name for name, _, saved in _slots(module) if saved]


def _with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    return {n: each for n, each in modules_of(module) if type(each).get_extra_state is not nn.Module.get_extra_state}


def _copy_value(value: Any, device: torch.device | str = "cpu") -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, TensorDictBase):
        return value.detach().to(device).clone()
    if type(value) in (list, tuple):
        return type(value)(_copy_value(item, device) for item in value)
    return {k: _copy_value(item, device) for k, item in value.items()} if type(value) is dict else copy.deepcopy(value)


def _copy_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if is_lazy(tensor):
        raise EvaluationError(f"The weight '{name}' is still lazy. Call the policy once on an observation first.")
    if tensor.is_meta:
        raise EvaluationError(f"The weight '{name}' is on the meta device. Pass the real values as weights=.")
    return tensor.detach().to("cpu", copy=True)


def extra_state_of(module: nn.Module, skip: Iterable[str] = ()) -> dict[str, object]:
    return {n: _copy_value(each.get_extra_state()) for n, each in _with_extra_state(module).items() if n not in skip}


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray | np.number):
        return value.dtype.kind in "biuf"
    return type(value) is torch.Tensor and value.is_leaf


def is_helper(value: object) -> bool:
    """A plain object that holds arrays, such as a running mean."""
    if isinstance(value, nn.Module | type | ModuleType | gym.Env | gym.vector.VectorEnv):
        return False
    known = isinstance(value, SimpleNamespace | gym.wrappers.utils.RunningMeanStd)
    return (known or not is_library(type(value))) and any(map(is_array, getattr(value, "__dict__", {}).values()))


def attribute_owners(module: nn.Module) -> dict[str, object]:
    """The user's own modules, and their helpers."""
    own = {prefix: owner for prefix, owner in modules_of(module) if not is_library(type(owner))}
    members = [(join(at, name), value) for at, owner in own.items() for name, value in list(vars(owner).items())]
    return own | {name: value for name, value in members if is_helper(value)}


def attributes_of(module: nn.Module) -> dict[str, object]:
    """State that no state dict holds, such as a temperature that the training loop anneals."""
    return {
        join(prefix, name): _copy_value(value)
        for prefix, owner in attribute_owners(module).items()
        for name, value in list(vars(owner).items())
        if not (hasattr(nn.Module, name) or name in nn.Module.__annotations__)
        and (type(value) in _SCALARS or is_array(value))
    }


def adopt_attributes(
    own: Mapping[str, object], offered: Mapping[str, object]
) -> tuple[dict[str, object], list[Finding]]:
    """Takes the arrays of another module. A number that differs may be state, or a setting for evaluation."""
    numbers = [name for name, value in offered.items() if type(value) in (int, float)]
    differing = [name for name in numbers if type(own.get(name)) in (int, float) and own[name] != offered[name]]
    text = f"The weights have other values for {listed(differing)}, and the evaluator's policy kept its own. "
    text += "If they are learnt or scheduled, register them as buffers."
    arrays = {name: value for name, value in offered.items() if is_array(value)}
    return {**own, **arrays}, [Finding("uncaptured-attribute", text)] if differing else []


def _flatten(container: Mapping[str, Any], prefix: str, into: Weights) -> None:
    for key, value in container.items():
        *parents, last = str(key).split(".")
        owner = reduce(join, parents, prefix)
        name = join(owner, last)
        if last in _EXTRA_STATE:
            as_tensordict = last == "__extra_state__" and isinstance(value, TensorDictBase)
            into.extra_state[owner] = _copy_value(value.to_dict() if as_tensordict else value)
        elif isinstance(value, torch.Tensor):
            into.tensors[name] = _copy_tensor(name, value)
        elif isinstance(value, Mapping | TensorDictBase):
            _flatten(value, name, into)
        elif isinstance(value, np.ndarray | np.number | int | float):
            into.tensors[name] = torch.tensor(np.asarray(value))
        elif last not in _TENSORDICT_METADATA:
            raise EvaluationError(f"The weights' entry '{name}' is a {type(value).__name__}. Pass tensors only.")


def copy_weights(source: nn.Module | TensorDictBase | Mapping[str, object]) -> Weights:
    if isinstance(source, nn.Module) and not isinstance(source, TensorDictBase):
        tensors = {name: _copy_tensor(name, tensor) for name, tensor in tensors_of(source).items()}
        return Weights(tensors, extra_state_of(source), attributes_of(source))
    weights = Weights({})
    _flatten(source, "", weights)
    return weights


def completed(weights: Weights, module: nn.Module) -> tuple[Weights, list[Finding]]:
    """Adds from the live policy what other weights lack: non-persistent buffers, extra state and attributes."""
    unsaved = {n: _copy_value(t) for n, t, saved in _slots(module) if not saved and n not in weights.tensors}
    attributes, findings = adopt_attributes(attributes_of(module), weights.attributes)
    if lacking := extra_state_of(module, skip=weights.extra_state):
        names, cure = missing_extra_state(weights, module), "Pass the module itself, or its state_dict(), to carry it."
        text = f"The weights lack the extra state of {names}, so it was taken from `policy`. {cure}"
        findings.insert(0, Finding("missing-extra-state", text))
    return Weights(weights.tensors | unsaved, weights.extra_state | lacking, attributes), findings


def check_fit(weights: Weights, module: nn.Module, model_id: str = "policy") -> dict[str, torch.Tensor]:
    """Returns the module's own tensors."""
    slots = {name: (tensor, saved) for name, tensor, saved in _slots(module)}
    problems = []
    if missing := [name for name, (_, saved) in slots.items() if saved and name not in weights.tensors]:
        problems.append(f"missing {listed(missing)}")
    unexpected = [name for name in weights.tensors if name not in slots]
    unexpected += [join(name, "_extra_state") for name in weights.extra_state if name not in _with_extra_state(module)]
    if unexpected:
        problems.append(f"unexpected {listed(unexpected)}")
    for name, (slot, _) in slots.items():
        given = weights.tensors.get(name)
        if given is not None and not is_lazy(slot) and given.shape != slot.shape:
            problems.append(f"'{name}' has shape {tuple(given.shape)} where {tuple(slot.shape)} is needed")
    if problems:
        raise EvaluationError(
            f"The weights do not fit '{model_id}': {'; '.join(problems[:6])}. Pass the weights of a module "
            "with the same structure, such as the actor itself and not its loss or an inner network."
        )
    return {name: tensor for name, (tensor, _) in slots.items()}


def missing_extra_state(weights: Weights, module: nn.Module) -> str:
    return ", ".join(f"'{name or 'policy'}'" for name in _with_extra_state(module) if name not in weights.extra_state)


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def load_weights(weights: Weights, module: nn.Module, model_id: str = "policy") -> None:
    """Loads everything, or raises before anything has changed."""
    slots, modules, device = check_fit(weights, module, model_id), dict(modules_of(module)), device_of(module)
    with torch.no_grad():
        for name, slot in slots.items():
            if (given := weights.tensors.get(name)) is not None:
                if is_lazy(slot):
                    slot.materialize(given.shape)
                slot.copy_(given)
    for owner in modules.values():
        torch_internals.finish_lazy(owner)
    owners = attribute_owners(module) if weights.attributes else {}
    for name, value in weights.attributes.items():
        prefix, _, attribute = name.rpartition(".")
        if prefix in owners:
            vars(owners[prefix])[attribute] = _copy_value(value, device)
    for name, state in weights.extra_state.items():
        modules[name].set_extra_state(_copy_value(state, device))
