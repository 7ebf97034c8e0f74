"""Notices that the notebook's variable for the policy has got another object, as when its cell is run again."""

import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from rleval_nb.adapters.copies import parts_of
from rleval_nb.records import Finding

_Path = tuple[str, ...]  # a variable, and perhaps attributes
_MAX_DEPTH = 3  # as in agent.networks.actor

_watching: "weakref.WeakSet[Variables]" = weakref.WeakSet()


def _namespace() -> Mapping[str, Any]:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "user_ns", {})


def _attributes(owner: object) -> dict[str, Any]:
    """Without running a property, or any other code of the user's."""
    if not issubclass(type(owner), type | ModuleType | FunctionType):
        with suppress(AttributeError):
            own = object.__getattribute__(owner, "__dict__")
            return {**own, **own.get("_modules", {})}
    return {}


def _public(values: Mapping[str, Any], path: _Path = ()) -> Iterator[tuple[_Path, object]]:
    return (((*path, name), each) for name, each in list(values.items()) if not str(name).startswith("_"))


def _parameters(value: object) -> set[int]:
    return {id(each) for each in parts_of(value) if isinstance(each, nn.Parameter)}


def _paths_to(policy: object) -> dict[_Path, object]:
    """Its own names if it has any, and otherwise those of what it was put together from."""
    level = variables = list(_public(_namespace()))
    for depth in range(1, _MAX_DEPTH + 1):
        if found := {path: each for path, each in level if each is policy}:
            return found
        if depth < _MAX_DEPTH:
            level = [entry for path, each in level for entry in _public(_attributes(each), path)]
    members = policy.values() if isinstance(policy, dict) else policy if isinstance(policy, tuple | list) else ()
    wanted = {id(each) for each in members if not isinstance(each, int | float | str | None)}
    if isinstance(policy, nn.Module) and (count := len(list(policy.parameters()))):
        wanted = {id(each) for each in policy.modules() if len(list(each.parameters())) == count}
    return {path: each for path, each in variables if id(each) in wanted}


def _family(value: object) -> str:
    """By name, because the cell that defines the class may have run again too."""
    own = [each for each in type(value).__mro__ if each.__module__ not in ("builtins", "abc", "typing")]
    return (own or [type(value)])[-1].__name__


def _holds(outer: object, inner: object) -> bool:
    """As a compiled module holds the original."""
    own = _parameters(inner)
    return own <= _parameters(outer) if own else any(each is inner for each in parts_of(outer))


class Variables:
    """The variables that held a policy when its evaluator was made. Outside IPython there are none."""

    def __init__(self, policy: object) -> None:
        self._policy = policy
        self._paths = _paths_to(policy) if policy is not None and _namespace() else {}
        _watching.add(self)

    def rebound(self, is_click: bool) -> Finding | None:
        """A newer evaluator of the new policy, as in a sweep, is no cause for a warning. A click here still is."""
        for path, old in self._paths.items():
            new = _namespace().get(path[0])
            for name in path[1:]:
                new = _attributes(new).get(name)
            if new is old or _family(new) != _family(old) or _holds(new, old):
                continue
            is_watched = any(_holds(each._policy, new) for each in list(_watching) if each is not self)
            if is_click or not is_watched:
                text = f"'{'.'.join(path)}' now holds another object than this evaluator watches, so scores are of "
                cure = "Display the newer evaluator." if is_watched else "Create the evaluator again."
                return Finding("stale-policy", f"{text}the earlier policy. {cure}")
        return None
