"""Notices that the notebook's variable for the policy has got another object, as when its cell is run again."""

import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from rleval_nb.adapters.copies import parts_of
from rleval_nb.adapters.tables import ATOMS
from rleval_nb.records import Finding

_Path = tuple[str, ...]  # a variable, and perhaps attributes or keys
_MAX_DEPTH = 4  # as in trainer.agent.networks.actor
_MAX_MEMBERS = 1_000

_watching: "weakref.WeakSet[Variables]" = weakref.WeakSet()


def _namespace() -> Mapping[str, Any]:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "user_ns", {})


def _members(owner: object) -> dict[Any, Any]:
    """Its attributes or its items, without running a property."""
    own: Any = owner
    if not issubclass(type(owner), dict):
        own = {}
        if not issubclass(type(owner), type | ModuleType | FunctionType):
            with suppress(Exception):  # it has none, or is a proxy
                own = object.__getattribute__(owner, "__dict__")
        own = {**own, **own.get("_modules", {})} if issubclass(type(owner), nn.Module) else own
    return dict(dict.items(own)) if isinstance(own, dict) and len(own) <= _MAX_MEMBERS else {}


def _parameters(value: object) -> list[nn.Parameter]:
    return [each for each in parts_of(value) if isinstance(each, nn.Parameter)]


def _given_paths(policy: object) -> dict[_Path, object]:
    """Those that begin with a name in the statement that makes the evaluator, which leaves mere aliases out."""
    variables = _namespace()
    codes = [frame.f_code for frame, _ in walk_stack(None) if frame.f_globals is variables]
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    level: list[tuple[_Path, object]] = [((name,), variables[name]) for name in sorted(names & variables.keys())]
    parts = policy.values() if isinstance(policy, dict) else policy if isinstance(policy, tuple | list) else ()
    is_written_out = not any(each is policy for _, each in level) and len(parts) <= _MAX_MEMBERS
    wanted = {id(policy), *(id(each) for each in parts if is_written_out and type(each) not in ATOMS)}
    for _ in range(_MAX_DEPTH):
        if found := {path: each for path, each in level if id(each) in wanted}:
            return found
        level = [((*path, key), each) for path, owner in level for key, each in _members(owner).items() if key in names]
    return {}


def _inner_paths(policy: object) -> dict[_Path, object]:
    """The variables of a network that the policy only wraps."""
    if not isinstance(policy, nn.Module) or not (count := len(list(policy.parameters()))):
        return {}
    whole = {id(each) for each in policy.modules() if each is not policy and len(list(each.parameters())) == count}
    return {(name,): each for name, each in list(_namespace().items()) if id(each) in whole and name[0] != "_"}


def _family(value: object) -> str:
    """By name, because the cell that defines the class may have run again too."""
    own = [each for each in type(value).__mro__ if each.__module__ not in ("builtins", "abc", "typing")]
    return (own or [type(value)])[-1].__name__


def _holds(outer: object, inner: object) -> bool:
    """As a compiled module holds the original."""
    own = set(map(id, _parameters(inner)))
    return own <= set(map(id, _parameters(outer))) if own else any(each is inner for each in parts_of(outer))


def _shapes(value: object) -> list[object]:
    return [None if is_lazy(each) else each.shape for each in _parameters(value)]


class Variables:
    """The variables that held a policy when its evaluator was made. Outside IPython there are none."""

    def __init__(self, policy: object) -> None:
        self._policy = policy
        self._given = _given_paths(policy) if policy is not None and _namespace() else {}
        self._paths = _inner_paths(policy) | self._given
        _watching.add(self)

    def rebound(self, is_click: bool) -> Finding | None:
        """A newer evaluator of the new policy, as in a sweep, is no cause for a warning. A click here still is."""
        for path, old in self._paths.items():
            new = _namespace().get(path[0])
            for name in path[1:]:
                new = _members(new).get(name)
            if new is old or _family(new) != _family(old) or _holds(new, old):
                continue
            if path not in self._given and _shapes(new) != _shapes(old):  # the name now serves for a critic
                continue
            is_watched = any(_holds(each._policy, new) for each in list(_watching) if each is not self)
            if is_click or not is_watched:
                text = "was given another object, while the evaluator watches and scores the earlier one."
                cure = "display the newer evaluator" if is_watched else "create the evaluator again"
                return Finding("stale-policy", f"'{'.'.join(path)}' {text} If you have not yet, {cure}.")
        return None
