"""Copies a policy so that nothing done to the copy can reach the original."""

import types
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch import nn
from torchrl.objectives import LossModule

from rleval_nb.adapters import references, torch_internals, weights
from rleval_nb.adapters.copies import eager_copy
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import Finding

_LARGE = 2**18  # elements
_HARMLESS_IN_HOOKS = (
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type),
    *(bool, int, float, str, tuple, types.NoneType),
)


def refuse(reason: str) -> NoReturn:
    raise EvaluationError(
        f"The policy cannot be copied apart from the original: {reason}. Pass policy_factory=, a function "
        "from the env to a new policy, and give the weights to evaluate() or trigger_eval(). "
        "For a method from one observation to an action, write: Evaluator(env, act=agent.method)"
    )


def shared_hook(module: nn.Module, own: Collection[int] = ()) -> str | None:
    """A hook may change the output, so it cannot be dropped. It may also record what training does."""
    for hook in torch_internals.forward_hooks(module):
        used = references.used_by(hook) if isinstance(hook, types.FunctionType) else ()
        is_apart = all(isinstance(item, _HARMLESS_IN_HOOKS) or id(item) in own for item in used)
        if not (references.is_library(hook) or is_apart):
            return f"the forward hook {hook.__name__} on its {type(module).__name__} shares state with training"
    return None


def _hollows(policy: object) -> dict[int, object]:
    """Stand-ins for the large parameters, which take no memory until they are copied."""
    parameters = policy.parameters() if isinstance(policy, nn.Module) else ()
    dense = (each for each in parameters if type(each) is nn.Parameter and each.layout == torch.strided)
    large = (each for each in dense if each.numel() >= _LARGE and each.is_contiguous() and each.is_floating_point())
    return {id(each): nn.Parameter(each.new_zeros(()).expand(each.shape), each.requires_grad) for each in large}


def check_apart(policy: object, duplicate: object, originals: list[object] | None = None) -> None:
    """Refuses a copy that shares a module, a weight or a hook's state with ``policy``, which reaches ``originals``."""
    own = {id(parameter) for parameter in duplicate.parameters()} if isinstance(duplicate, nn.Module) else set()
    live = {id(buffer) for buffer in policy.buffers()} if isinstance(policy, nn.Module) else set()
    live |= {
        id(each) for each in originals or references.reachable(policy) if isinstance(each, nn.Module | nn.Parameter)
    }
    for item in references.reachable(duplicate):
        if id(item) in live:
            refuse(f"the copy still uses the original's {type(item).__name__}, through a function or a global")
        if isinstance(item, nn.Parameter) and id(item) not in own:
            refuse("it has weights that .parameters() does not list, as TensorDictModule(net.forward) has")
        if torch_internals.uncompiled(item) is not item:
            refuse("it calls a compiled function that training shares")
        if isinstance(item, nn.Module) and (reason := shared_hook(item)):
            refuse(reason)


def copy_apart(policy: object, hollow: bool = False) -> object:
    """An eager copy that shares no module or weight with ``policy``."""
    policy = torch_internals.uncompiled(policy)
    if isinstance(policy, LossModule):
        raise TypeError("policy is a loss module. Pass the actor inside it, such as loss.actor_network.")
    originals = references.reachable(policy)
    try:
        duplicate = eager_copy(policy, originals, _hollows(policy) if hollow else {})
    except Exception as error:
        refuse(f"copying it raised {message_of(error)}")
    if isinstance(duplicate, nn.Module):
        torch_internals.stand_alone(duplicate)
        for parameter in duplicate.parameters():
            parameter.grad = None
    check_apart(policy, duplicate, originals)
    return duplicate


def from_factory(factory: Callable[[Any], object], env: object, held: list[object]) -> tuple[object, list[Finding]]:
    """A policy that is the worker's own, whatever the factory hands out. ``held`` is what that could reach."""
    policy = torch_internals.uncompiled(factory(env))
    if isinstance(policy, nn.Module):
        loaded = (*policy.modules(), *weights.tensors_of(policy).values(), *weights.attribute_owners(policy).values())
        if not {id(item) for item in held}.isdisjoint(map(id, loaded)):
            return copy_apart(policy), []  # it handed out something live, which loading would overwrite
        if any(isinstance(module, torch_internals.PARALLEL) for module in policy.modules()):
            return copy_apart(policy), []
        torch_internals.stand_alone(policy)
    text = "policy_factory's policy uses a trainable module from outside, which no snapshot holds. "
    text += "Build a new module in the factory, and pass the live one as the weights."
    shares = references.trainable(held) & references.trainable(references.reachable(policy))
    return policy, [Finding("uncaptured-state", text)] if shares else []
