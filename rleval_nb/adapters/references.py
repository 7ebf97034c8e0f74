"""Finds what user code refers to, without running it."""

import dis
import functools
import inspect
import random
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict.nn import CudaGraphModule
from torch import nn

from rleval_nb.adapters import sb3

_LIBRARIES = frozenset(
    {"torch", "tensordict", "torchrl", "gymnasium", "numpy", "scipy", "mujoco", "vmas", "rleval_nb"}
    | set(sb3.PACKAGES)
    | (sys.stdlib_module_names - {"__main__"})
)
_LIMIT = 20_000  # objects visited, so that a reference to a huge structure stays cheap
_MISSING = object()
CALLS = frozenset({"forward", "__call__"})
ENTRY_POINTS = frozenset(
    {"forward", "__call__", "step", "reset", "_step", "_reset", "_set_seed", "_call", "_apply_transform"}
    | {"_inv_call", "_inv_apply_transform", "observation", "action", "reward"}
)


def is_library(owner: object) -> bool:
    """Whether a class or function comes from Python or from a library that we know."""
    module = str(getattr(owner, "__module__", None))
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(sb3.EXAMPLE_ENVS)


def is_library_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    return [(each.opname, each.argval) for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def may_use_first_argument(method: object) -> bool:
    """The one after ``self``."""
    code = getattr(method, "__code__", None)
    if code is None or code.co_argcount < 2 or "locals" in code.co_names:
        return True
    mentions = (name if isinstance(name, tuple) else (name,) for _, name in instructions(code))
    return any(code.co_varnames[1] in names for names in mentions)


def _globals_used(code: types.CodeType, namespace: dict[str, object]) -> Iterator[object]:
    """The globals that the code loads, following attributes of modules as in ``np.random.rand``."""
    value: object = _MISSING
    for operation, name in instructions(code):
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, types.ModuleType):
            value = vars(value).get(name, _MISSING)
        else:
            value = namespace.get(name, _MISSING) if operation == "LOAD_GLOBAL" else _MISSING
        if value is not _MISSING:
            yield value
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_used(constant, namespace)


def used_by(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    if not is_library(function):
        yield from _globals_used(function.__code__, function.__globals__)


def _methods(cls: type, names: frozenset[str]) -> Iterator[object]:
    """The user-defined methods with these names, and those that they mention in turn."""
    defined = [(n, m) for base in cls.__mro__ if not is_library(base) for n, m in vars(base).items()]
    wanted, seen = set(names), set[str]()
    while pending := wanted - seen:
        seen |= pending
        for name, member in defined:
            function = getattr(member, "__func__", None) or getattr(member, "fget", None) or member
            if name in pending and isinstance(function, types.FunctionType):
                wanted.update(inspect.unwrap(function).__code__.co_names)
                yield function


def names_in(items: Iterable[object]) -> frozenset[str]:
    """The attributes and globals that the user's functions among them mention."""
    functions = (each for each in items if isinstance(each, types.FunctionType) and not is_library(each))
    return frozenset(name for each in functions for name in inspect.unwrap(each).__code__.co_names)


def names_behind(cls: type, method: str) -> frozenset[str]:
    return names_in(_methods(cls, frozenset({method})))


def _neighbours(item: Any, methods: frozenset[str]) -> Iterator[object]:
    if isinstance(item, types.FunctionType):
        yield from used_by(item)
    elif isinstance(item, types.MethodType):
        yield from (item.__self__, item.__func__)
    elif isinstance(item, functools.partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, CudaGraphModule):
        yield item.module
    elif isinstance(item, sb3.BaseAlgorithm):
        yield vars(item).get("policy")
    elif type(item) in (list, tuple, set, frozenset):
        yield from item
    elif isinstance(item, dict):
        yield from (item.default_factory if isinstance(item, defaultdict) else None, *list(item.values()))
    elif isinstance(item, type | types.ModuleType | torch.Tensor):
        return
    elif isinstance(item, nn.Module | types.SimpleNamespace) or not is_library(type(item)):
        yield from list(getattr(item, "__dict__", {}).values())
        yield from _methods(type(item), methods)


def is_installed(item: object) -> bool:
    """Whether it is a function or an object of any package, and no network. Those can lead to all of a process."""
    module = sys.modules.get(
        str(getattr(item if isinstance(item, types.FunctionType) else type(item), "__module__", ""))
    )
    return not isinstance(item, (nn.Module, sb3.BaseAlgorithm)) and "-packages" in str(getattr(module, "__file__", ""))


def global_generator(item: object) -> str | None:
    """Its name, if it is a function that uses the global generator of NumPy or of Python."""
    if not callable(item) or isinstance(item, torch.nn.Module):
        return None
    owner, name = getattr(item, "__self__", None), getattr(item, "__name__", "")
    if item is np.random.seed or owner is getattr(np.random.rand, "__self__", ...):
        return f"np.random.{name}"
    return f"random.{name}" if owner is getattr(random.random, "__self__", ...) else None


def trainable(items: Iterable[object]) -> set[int]:
    return {id(item) for item in items if isinstance(item, nn.Parameter) and item.requires_grad}


def reachable(
    root: object, methods: frozenset[str] = CALLS, stop: Callable[[object], bool] | None = None
) -> list[object]:
    """Everything within reach of ``root`` through attributes, closures, and the globals of ``methods``."""
    found = {id(root): root}
    queue = [root]
    for item in queue:
        for neighbour in () if stop and stop(item) else _neighbours(item, methods):
            plain = neighbour is None or type(neighbour) in (bool, int, float, str)
            if not plain and id(neighbour) not in found and len(found) < _LIMIT:
                found[id(neighbour)] = neighbour
                queue.append(neighbour)
    return queue
