"""Writes a State back into the objects, containers and arrays of a policy, in place where it can."""

import copy
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from rleval_nb.adapters import weights
from rleval_nb.adapters.copies import copy_state, slot_names
from rleval_nb.adapters.states import LEAVES, SETTINGS, State, members_of
from rleval_nb.adapters.tables import is_plain
from rleval_nb.adapters.torch_internals import as_array, uncompiled
from rleval_nb.adapters.weights import Weights, join
from rleval_nb.errors import EvaluationError, listed

_ARRAYS = (np.ndarray, torch.Tensor)


def _filled(target: Any, value: Any, written: dict[int, object]) -> Any:
    """``target`` with the value in it, or a copy of the value where that cannot be done in place."""
    if id(target) in written:  # under another name, and perhaps with other values
        if (
            isinstance(target, _ARRAYS)
            and isinstance(value, _ARRAYS)
            and np.array_equal(as_array(target), as_array(value))
        ):
            return target
        target = copy_state(target) if isinstance(target, TensorDict | torch.Tensor) else copy.copy(target)
    written[id(target)], fill = target, partial(_filled, written=written)
    if isinstance(target, np.ndarray) and isinstance(value, np.ndarray):
        if (target.shape, target.dtype) == (value.shape, value.dtype) and target.flags.writeable:
            np.copyto(target, value)
            return target
    elif isinstance(target, torch.Tensor) and isinstance(value, torch.Tensor):
        fits = (target.shape, target.dtype) == (value.shape, value.dtype)
        return target.copy_(value) if fits else copy_state(value, target.device)
    elif isinstance(target, TensorDict) and isinstance(value, TensorDict):
        return target.update_(value)
    elif isinstance(target, dict) and isinstance(value, dict):
        old, new = dict(target), isinstance(target, defaultdict) and target.default_factory
        target.clear()
        for key, item in value.items():  # only the factory knows what kind of dict an inner one is
            target[key] = fill(old[key] if key in old else new() if new and isinstance(item, dict) else None, item)
        return target
    elif isinstance(target, list) and isinstance(value, list):
        target[:] = map(fill, [*target, *[None] * len(value)], value)
        return target
    elif isinstance(target, tuple) and isinstance(value, tuple) and len(target) == len(value):
        return _with_members(target, dict(enumerate(map(fill, target, value))))
    elif isinstance(value, int | float | str | bytes | np.generic | None):
        return target if type(target) is type(value) and target == value else value
    return value.copy() if type(value) is np.ndarray else copy_state(value)


def _with_members(target: Any, members: Mapping[Any, object]) -> Any:
    own = members_of(target) or {}
    changed = {name: each for name, each in members.items() if name not in own or own[name] is not each}
    if isinstance(target, tuple):
        return getattr(target, "_make", tuple)(members.values()) if changed else target
    for name, each in changed.items():
        if name in slot_names(target.__class__):
            object.__setattr__(target, name, each)
            continue
        is_child = isinstance(target, nn.Module) and name in target._modules
        (target if isinstance(target, list | dict) else target._modules if is_child else vars(target))[name] = each
    return target


class _Restorer:
    def __init__(self, state: State) -> None:
        self._state, self._seen, self._missing = state, set[int](), list[str]()
        self._values = state.attributes | ({} if state.whole is None else state.unstored)
        self._tensors, self._written = dict(state.tensors), dict[int, object]()

    def _load_module(self, module: nn.Module, path: str) -> None:
        own = {name: join(path, name) for name in weights.tensors_of(module)}
        tensors = {name: self._tensors.pop(whole) for name, whole in own.items() if whole in self._tensors}
        stored, names = self._state.extra_state, dict(weights.modules_of(module))
        extra = {name: stored[join(path, name)] for name in names if join(path, name) in stored}
        weights.load_weights(Weights(tensors, extra), module, join("policy", path))

    def _additions(self, path: str) -> Iterator[tuple[str, object]]:
        """Attributes and keys that the target has yet to get."""
        for whole in [each for each in self._values if each and each.rpartition(".")[0] == path]:
            yield whole.rpartition(".")[2], _filled(None, self._values.pop(whole), {})

    def restored(self, target: Any, path: str, is_child: bool = False) -> Any:
        if isinstance(target, SETTINGS):
            self._values.pop(path, None)
            return target
        if path in self._values:
            return _filled(target, self._values.pop(path), self._written)
        if is_plain(target, LEAVES) or path in self._state.unstored or id(target) in self._seen:
            self._missing += [path] * (weights.is_array(target) and path not in self._state.unstored)
            return target
        self._seen.add(id(target))
        if (members := members_of(inner := uncompiled(target))) is None:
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


def load_plain(given: Any, parts: Mapping[str, object]) -> dict[str, Any]:
    """``parts`` with the values that ``as_plain`` took from others like them."""
    state = State(
        given["tensors"], given["extra_state"], given["attributes"], unstored=dict.fromkeys(given["unstored"])
    )
    return vars(restore(state, types.SimpleNamespace(**parts)))


def restore(state: State, target: object) -> Any:
    """Writes the state into ``target``, and gives that, or something new if it cannot be changed in place."""
    restorer = _Restorer(state)
    with torch.no_grad():
        restored = restorer.restored(target, "")
    restorer.check()
    return restored
