"""The state that ``act`` gets, as weights: a whole copy, and by dotted name the parts that a file can hold."""

import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from rleval_nb.adapters import sb3, stacks, weights
from rleval_nb.adapters.copies import CODE, DICTS, copy_state, is_plain, size_of
from rleval_nb.adapters.draws import unredirected
from rleval_nb.adapters.fingerprints import GENERATORS
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.torch_internals import MODULE_INTERNALS, uncompiled
from rleval_nb.adapters.weights import Weights, join
from rleval_nb.errors import EvaluationError, listed, message_of

Skeleton = Mapping[str, object]  # by name, the objects and containers that a file's values are put back into

# Training does not teach these anything. Generators are seeded afresh for each episode.
_SETTINGS = (gym.Space, torch.device, torch.dtype, np.dtype, torch.optim.Optimizer, *GENERATORS)
_LEAVES = (torch.Tensor, nn.Parameter, TensorDict)
_IS_PYTHON_CLASS = 1 << 9


@dataclass(frozen=True, eq=False)
class State(Weights):
    """``attributes`` are all its plain values, or under "" the state itself if that is one."""

    whole: object = None  # which the other fields are views of. No file has it
    unstored: dict[str, object] = field(default_factory=dict)  # the other parts. From a file, each is None

    @cached_property
    def nbytes(self) -> int:
        return size_of((self.tensors, self.attributes) if self.whole is None else self.whole)


def _members(value: Any) -> dict[Any, Any] | None:
    """None for what cannot be taken apart."""
    if isinstance(value, sb3.BaseAlgorithm):
        return {"policy": value.policy}
    if isinstance(value, nn.Module):
        own = {} if is_library(type(value)) else vars(value)
        names = [name for name, each in own.items() if name not in MODULE_INTERNALS and not isinstance(each, CODE)]
        return dict(value._modules.items()) | {name: own[name] for name in names}
    if type(value) in DICTS or isinstance(value, list | tuple):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    is_python = all(base.__flags__ & _IS_PYTHON_CLASS for base in type(value).__mro__[:-1])
    if (is_python or type(value) is types.SimpleNamespace) and not isinstance(value, stacks.ENV_TYPES):
        return dict(vars(value)) if hasattr(value, "__dict__") and not hasattr(value, "_value_") else None
    return None


def _shape_of(value: object, members: Mapping[object, object]) -> object:
    if isinstance(value, dict):
        return frozenset(name for name, each in members.items() if not is_plain(each, _LEAVES))
    return len(members) if isinstance(value, list | tuple) else type(value).__name__


class _Parts:
    """Takes a copy apart. What is not in ``known`` has no place in the evaluator's own copy, to go back to."""

    def __init__(self, whole: object, known: Skeleton | None) -> None:
        self.state, self.skeleton = State({}, whole=whole), dict[str, object]()
        self._known, self._seen = known, set[int]()
        self._add(whole, "", False)

    def _add(self, value: Any, path: str, is_child: bool) -> None:
        if isinstance(value, _SETTINGS) or (is_child and value is None):
            return
        if is_plain(value, _LEAVES):
            self.state.attributes[path] = value
            return
        if id(value) in self._seen and (is_child or not isinstance(value, nn.Module)):
            return
        self._seen.add(id(value))
        if (members := _members(value)) is not None:
            self.skeleton[path] = _shape_of(value, members)
        if members is None or (self._known is not None and self._known.get(path) != self.skeleton[path]):
            self.state.unstored[path] = value
            return
        if isinstance(value, nn.Module) and not is_child:
            self.state.tensors.update({join(path, name): each for name, each in weights.tensors_of(value).items()})
            self.state.extra_state.update({join(path, n): each for n, each in weights.extra_state_of(value).items()})
        children = value._modules if isinstance(value, nn.Module) else ()
        for name, member in members.items():
            if name in children or id(member) not in self._seen:
                self._add(member, join(path, str(name)), name in children)


def _uncopyable(value: object, path: str, depth: int = 8) -> str:
    for name, member in (_members(value) or {}).items() if depth else ():
        try:
            copy_state(member)
        except Exception:
            return _uncopyable(member, join(path, str(name)), depth - 1)
    return f"'{path}' (a {type(value).__name__})"


def copy_or_refuse(state: object) -> Any:
    try:
        return copy_state(state)
    except Exception as error:
        raise EvaluationError(
            f"The policy cannot be copied for act: {_uncopyable(state, 'policy')} raised {message_of(error)}. "
            "Pass just what act needs as the policy, such as the network, or a tuple of networks and tables."
        ) from error


def skeleton_of(duplicate: object) -> Skeleton:
    return _Parts(duplicate, None).skeleton


def parts_by_name(duplicate: object, known: Skeleton | None = None) -> State:
    return _Parts(duplicate, known).state


def _filled(target: Any, value: Any) -> Any:
    """``target`` with the value in it, or a copy of the value where that cannot be done in place."""
    if isinstance(target, np.ndarray) and isinstance(value, np.ndarray):
        if (target.shape, target.dtype) == (value.shape, value.dtype) and target.flags.writeable:
            np.copyto(target, value)
            return target
    elif isinstance(target, torch.Tensor) and isinstance(value, torch.Tensor):
        return target.copy_(value) if target.shape == value.shape else copy_state(value, target.device)
    elif isinstance(target, TensorDict) and isinstance(value, TensorDict):
        return target.update_(value)
    elif isinstance(target, dict) and isinstance(value, dict):
        old, new = dict(target), isinstance(target, defaultdict) and target.default_factory
        target.clear()
        for key, item in value.items():  # only the factory knows what kind of dict an inner one is
            target[key] = _filled(old[key] if key in old else new() if new and isinstance(item, dict) else None, item)
        return target
    elif isinstance(target, list) and isinstance(value, list):
        target[:] = map(_filled, [*target, *[None] * len(value)], value)
        return target
    elif isinstance(target, tuple) and isinstance(value, tuple) and len(target) == len(value):
        return _with_members(target, dict(enumerate(map(_filled, target, value))))
    elif isinstance(value, int | float | str | bytes | np.generic | None):
        return target if type(target) is type(value) and target == value else value
    return value.copy() if type(value) is np.ndarray else copy_state(value)


def _with_members(target: Any, members: Mapping[Any, object]) -> Any:
    own = _members(target) or {}
    changed = {name: each for name, each in members.items() if name not in own or own[name] is not each}
    if isinstance(target, tuple):
        return getattr(target, "_make", tuple)(members.values()) if changed else target
    for name, each in changed.items():
        is_child = isinstance(target, nn.Module) and name in target._modules
        (target if isinstance(target, list | dict) else target._modules if is_child else vars(target))[name] = each
    return target


class _Restorer:
    def __init__(self, state: State) -> None:
        self._state, self._seen, self._missing = state, set[int](), list[str]()
        self._values = state.attributes | ({} if state.whole is None else state.unstored)
        self._tensors = dict(state.tensors)

    def _load_module(self, module: nn.Module, path: str) -> None:
        own = {name: join(path, name) for name in weights.tensors_of(module)}
        tensors = {name: self._tensors.pop(whole) for name, whole in own.items() if whole in self._tensors}
        stored, names = self._state.extra_state, dict(weights.modules_of(module))
        extra = {name: stored[join(path, name)] for name in names if join(path, name) in stored}
        weights.load_weights(Weights(tensors, extra), module, join("policy", path))

    def _additions(self, path: str) -> Iterator[tuple[str, object]]:
        """Attributes and keys that the target has yet to get."""
        for whole in [each for each in self._values if each and each.rpartition(".")[0] == path]:
            yield whole.rpartition(".")[2], _filled(None, self._values.pop(whole))

    def restored(self, target: Any, path: str, is_child: bool = False) -> Any:
        if isinstance(target, _SETTINGS):
            self._values.pop(path, None)
            return target
        if path in self._values:
            return _filled(target, self._values.pop(path))
        if is_plain(target, _LEAVES) or path in self._state.unstored or id(target) in self._seen:
            self._missing += [path] * (weights.is_array(target) and path not in self._state.unstored)
            return target
        self._seen.add(id(target))
        if (members := _members(inner := uncompiled(target))) is None:
            return target
        if isinstance(inner, nn.Module) and not is_child:
            self._load_module(inner, path)
        children = inner._modules if isinstance(inner, nn.Module) else ()
        members = {n: self.restored(each, join(path, str(n)), n in children) for n, each in members.items()}
        found = _with_members(inner, members | ({} if isinstance(inner, list | tuple) else dict(self._additions(path))))
        return target if found is inner else found

    def check(self) -> None:
        unexpected = [join("policy", name) for name in (*self._tensors, *self._values)]
        problems = [f"unexpected {listed(unexpected)}"] * bool(unexpected)
        problems += [f"missing {listed([join('policy', name) for name in self._missing])}"] * bool(self._missing)
        if problems:
            cure = "Pass a policy with the structure of the one that was evaluated."
            raise EvaluationError(f"The snapshot does not fit the policy: {'; '.join(problems)}. {cure}")


def restore(state: State, target: object) -> Any:
    """Writes the state into ``target``, and gives that, or something new if it cannot be changed in place."""
    restorer = _Restorer(state)
    with torch.no_grad(), unredirected():
        restored = restorer.restored(target, "")
    restorer.check()
    return restored
