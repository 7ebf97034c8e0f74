"""Finds the data that a policy's code reads and no snapshot holds: globals, closures, lists, settings objects."""

import dis
import inspect
import types
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from rleval_nb.adapters.fingerprints import CONTAINERS, fingerprints
from rleval_nb.adapters.references import is_library, is_library_module
from rleval_nb.adapters.weights import Weights, modules_of

OWN = "policy"  # begins the name of whatever is reached through the policy's own attributes

Path = tuple[Any, ...]  # a variable, then attributes, and keys in tuples of one
_TABLES = (*CONTAINERS, np.ndarray, torch.Tensor)
_DATA = (*_TABLES, np.generic, bool, int, float, str, types.NoneType)
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "setdefault", "pop", "popleft", "clear", "insert"}
_MUTATORS |= {"zero_", "fill_", "copy_", "fill"}
_MISSING = object()


def _path_at(instructions: list[dis.Instruction], index: int) -> tuple[Path, list[dis.Instruction]]:
    """The path that begins at a variable, and the instructions that follow it."""
    name = instructions[index].argval
    path: Path = (name[-1] if isinstance(name, tuple) else name,)
    while True:
        following = instructions[index + 1 : index + 3]
        names = [each.opname for each in following]
        if names[0] in ("LOAD_ATTR", "LOAD_METHOD"):
            path, index = (*path, following[0].argval), index + 1
        elif names[0] == "LOAD_CONST" and (names[1:] == ["BINARY_SUBSCR"] or following[-1].argrepr == "[]"):
            path, index = (*path, (following[0].argval,)), index + 2
        else:
            return path, following


@lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> tuple[frozenset[Path], frozenset[Path]]:
    """Those that the code reads, and those that it writes."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    read, written = set[Path](), set[Path]()
    for index, instruction in enumerate(instructions[:-1]):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add((instruction.argval,))
        elif instruction.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            path, following = _path_at(instructions, index)
            if following[0].opname == "STORE_ATTR":
                written.add((*path, following[0].argval))
            elif following[-1].opname == "STORE_SUBSCR" and following[0].opname.startswith("LOAD_"):
                written.add(path)
            elif len(path) > 1 and path[-1] in _MUTATORS:
                written.add(path[:-1])
            else:
                read.add(path)
    for inner in (_paths(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        read, written = read | inner[0], written | inner[1]
    return frozenset(read), frozenset(written)


def attributes_by_method(owner: Any) -> dict[str, set[str]]:
    """For each of the user's methods but ``__init__``, the attributes that it assigns or changes in place."""
    return _attributes_by_method(owner.__class__)


@lru_cache(maxsize=256)
def _attributes_by_method(cls: type) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for name, method in (item for base in cls.__mro__ if not is_library(base) for item in vars(base).items()):
        if name != "__init__" and isinstance(method, types.FunctionType):
            code = inspect.unwrap(method).__code__
            own = (path for path in _paths(code)[1] if len(path) > 1 and path[:1] == code.co_varnames[:1])
            found.setdefault(name, set()).update(path[1] for path in own)
    return found


def _member(owner: Any, part: Any) -> object:
    """Without running any code. A module's own parameters, buffers and children are not found."""
    if isinstance(part, tuple):
        return dict.get(owner, part[0], _MISSING) if isinstance(owner, dict) else _MISSING
    return _MISSING if isinstance(owner, _DATA) else inspect.getattr_static(owner, part, _MISSING)


class _Walk:
    def __init__(self) -> None:
        self.read: dict[str, object] = {}
        self.written: set[str] = set()
        self.objects: dict[str, object] = {}  # plain ones, which are handed on whole
        self.names: set[str] = set()  # all attributes that the code mentions
        self._seen: set[tuple[int, int]] = set()

    def _variables(self, function: types.FunctionType, owner: object, name: str) -> dict[str, tuple[str, object]]:
        code, found = function.__code__, dict[str, tuple[str, object]]()
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                found[variable] = (f"{function.__name__}'s {variable}", cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for variable, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
            found[variable] = (f"{function.__name__}'s {variable}", value)
        if owner is not None and code.co_argcount:
            found[code.co_varnames[0]] = (name, owner)
        return found

    def _follow(self, path: Path, name: str, value: object) -> tuple[str, object, object, str]:
        """As far as it leads: the name, the value, and the owner of that with its name."""
        owner, owners_name = None, name
        for part in path[1:]:
            if is_library_module(value) or (member := _member(value, part)) is _MISSING:
                return name, value if isinstance(value, _DATA) else _MISSING, owner, owners_name
            owner, owners_name, value = value, name, member
            name += f"[{part[0]!r}]" if isinstance(part, tuple) else f".{part}"
        return name, value, owner, owners_name

    def _function(self, function: types.FunctionType, owner: object, name: str) -> None:
        if is_library(function) or (key := (id(function), id(owner))) in self._seen:
            return
        self._seen.add(key)
        variables, code = self._variables(function, owner, name), function.__code__
        self.names.update(code.co_names)
        for base in type(owner).__mro__ if "super" in code.co_names else ():
            self.call(vars(base).get(function.__name__), name, owner)
        for paths, is_written in zip(_paths(code), (False, True), strict=True):
            for path in paths:
                is_global = path[0] not in (*code.co_varnames, *code.co_cellvars) and path[0] in function.__globals__
                if start := variables.get(path[0]) or (is_global and (path[0], function.__globals__[path[0]])):
                    found, value, holder, holders_name = self._follow(path, *start)
                    if is_written and not isinstance(value, types.FunctionType):
                        self.written.add(found)
                    elif isinstance(value, _DATA):
                        self.read[found] = value
                    elif isinstance(value, types.FunctionType | property):
                        is_method = holder is not None and path[-1] not in getattr(holder, "__dict__", {})
                        self.call(getattr(value, "fget", value), holders_name, holder if is_method else None)
                    elif not isinstance(value, nn.Module):
                        self.objects[found] = value
                        self.call(value, found)

    def call(self, target: Any, name: str, owner: object = None) -> None:
        if isinstance(target, types.MethodType):  # with an owner, it is another object's method that gets the policy
            self.call(target.__func__, name if owner is None else type(target.__self__).__name__, target.__self__)
        elif isinstance(target, staticmethod):
            self.call(target.__func__, name)
        elif isinstance(target, partial):
            self.call(target.func, name if owner is None else "partial")
            for key, value in (*enumerate(target.args), *target.keywords.items()):
                if not isinstance(value, nn.Module):
                    label = f"{getattr(target.func, '__name__', name)}'s argument {key}"
                    (self.read if isinstance(value, _DATA) else self.objects)[label] = value
        elif isinstance(target, types.FunctionType):
            self._function(inspect.unwrap(target), owner, name)
        elif callable(target) and not isinstance(target, type) and not is_library(type(target)):
            entry = "forward" if isinstance(target, nn.Module) else "__call__"
            self.call(
                inspect.getattr_static(type(target), entry, None),
                name if owner is None else type(target).__name__,
                target,
            )


def _entries(policy: object) -> Iterator[tuple[object, str]]:
    if not isinstance(policy, nn.Module):
        yield policy, OWN
    for prefix, module in modules_of(policy) if isinstance(policy, nn.Module) else ():
        name = f"{OWN}.{prefix}".rstrip(".")
        if not is_library(type(module)):
            yield module, name
        for attribute in ("module", "func"):  # where tensordict's modules keep a function
            if attribute in vars(module):
                yield vars(module)[attribute], f"{name}.{attribute}"


def _walk(policy: object) -> _Walk:
    walk = _Walk()
    for target, name in _entries(policy):
        walk.call(target, name)
    for name, value in walk.objects.items():
        if not callable(value) and not isinstance(value, types.ModuleType):
            members = getattr(value, "__dict__", {})
            walk.read |= {
                f"{name}.{k}": members[k] for k in walk.names & members.keys() if isinstance(members[k], _DATA)
            }
    return walk


def outside_writes(policy: object) -> set[str]:
    """The names of what the policy's code both changes and reads."""
    walk = _walk(policy)
    return walk.written & walk.read.keys()


def outside_state(policy: object, weights: Weights | None = None, only_tables: bool = False) -> dict[str, int]:
    """Fingerprints by name. What the code itself writes to is its memory or its output, and is left out."""
    walk = _walk(policy)
    left_out = walk.written | {f"{OWN}.{name}" for name in (weights.attributes if weights else ())}
    # Any attribute of a module may be among its extra state.
    extra = tuple(f"{OWN}.{name}".rstrip(".") + "." for name in (weights.extra_state if weights else ()))
    read = {k: value for k, value in walk.read.items() if not (k.endswith(".training") or k.startswith(extra))}
    kinds = _TABLES if only_tables else _DATA
    return fingerprints({k: value for k, value in read.items() if k not in left_out and isinstance(value, kinds)})
