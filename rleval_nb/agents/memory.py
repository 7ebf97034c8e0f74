"""Puts back whatever acting has changed in a policy's attributes, such as a queue of planned actions."""

import copy
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from rleval_nb.adapters import stacks, weights
from rleval_nb.adapters.draws import unredirected
from rleval_nb.adapters.references import is_library

_INTERNAL = {*vars(nn.Module()), "_compiled_call_impl", "_initialize_hook", "_load_hook"}


def _objects_in(value: object) -> Iterator[object]:
    """The user's own objects behind a callable."""
    if isinstance(value, types.MethodType):
        yield from _objects_in(value.__self__)
    elif isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _objects_in(part)
    elif hasattr(value, "__dict__") and not (is_library(type(value)) or isinstance(value, type | nn.Module)):
        yield value


def _owners(policy: object) -> dict[str, object]:
    if not isinstance(policy, nn.Module):
        return dict(zip([""], _objects_in(policy), strict=False))
    owners: dict[str, object] = {}
    for prefix, module in weights.modules_of(policy):
        if not is_library(type(module)):
            owners[prefix] = module
        for name, value in vars(module).items() if prefix not in owners else ():
            owners |= {f"{prefix}.{name}".lstrip("."): each for each in _objects_in(value) if callable(value)}
    return owners


class Memory:
    """``shared`` are objects that the policy did not get a copy of. They stay as they are."""

    def __init__(self, policy: object, shared: Iterable[object]) -> None:
        self._policy, outside = policy, list(shared)
        self._owners = {name: each for name, each in _owners(policy).items() if not any(each is o for o in outside)}
        values = [value for owner in self._owners.values() for value in self._attributes(owner).values()]
        unchanged = (value for value in values if isinstance(value, (nn.Module, *stacks.ENV_TYPES)))
        self._kept = [*outside, *self._owners.values(), *unchanged]
        for value in values:
            with suppress(Exception):
                self._copy(value)
                continue
            self._kept.append(value)  # such as a lock or a file
        self._initial = self._copy({name: self._attributes(owner) for name, owner in self._owners.items()})

    def __bool__(self) -> bool:
        return bool(self._owners)

    @staticmethod
    def _attributes(owner: object) -> dict[str, object]:
        return {k: v for k, v in vars(owner).items() if not (k in _INTERNAL and isinstance(owner, nn.Module))}

    def _copy(self, value: Any) -> Any:
        policy = self._policy
        parts = (*policy.modules(), *weights.tensors_of(policy).values()) if isinstance(policy, nn.Module) else ()
        with unredirected():
            return copy.deepcopy(value, {id(each): each for each in (*self._kept, *parts)})

    def restore(self) -> None:
        for name, initial in self._copy(self._initial).items() if self._owners else ():
            state = vars(owner := self._owners[name])
            for attribute in self._attributes(owner):
                del state[attribute]
            registered = {*state.get("_modules", ()), *state.get("_parameters", ()), *state.get("_buffers", ())}
            state.update({key: value for key, value in initial.items() if key not in registered})

    def state(self) -> dict[str, object]:
        """The attributes as they are now, and those of the user's own objects among them, by dotted name."""
        found = {f"{at}.{k}".lstrip("."): v for at, o in self._owners.items() for k, v in self._attributes(o).items()}
        for name, value in list(found.items()):
            if weights.is_helper(value) or any(each is value for each in _objects_in(value)):
                found |= {f"{name}.{inner}": each for inner, each in vars(value).items()}
        return found
