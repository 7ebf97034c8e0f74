"""Deep copies of whatever acts: networks, tables, and objects that hold both."""

import copy
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rleval_nb.adapters import sb3, torch_internals
from rleval_nb.adapters.draws import unredirected

DICTS = (dict, defaultdict, OrderedDict, Counter)
CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
_NUMBERS = {np.dtype(code).type for code in "?bhilqBHILQefd"}
_ATOMS = frozenset({types.NoneType, bool, int, float, str, bytes, *_NUMBERS})
_TABLE = 64  # items, from which a container is worth a faster copy than deepcopy's


def _are_plain(items: Collection[Any], leaves: tuple[type, ...]) -> bool:
    """Goes by the set of types, because a table may have a million items."""
    if (kinds := set(map(type, items))) <= _ATOMS:
        return True
    if kinds <= {tuple, list}:
        return _are_plain(list(chain.from_iterable(items)), leaves)
    if kinds == {np.ndarray}:
        return {each.dtype.type for each in items} <= _NUMBERS
    return all(is_plain(each, leaves) for each in items)


def is_plain(value: Any, leaves: tuple[type, ...] = (torch.Tensor, nn.Parameter)) -> bool:
    """Whether it is made of numbers, text, arrays and ``leaves``, in lists, tuples and dicts."""
    if (kind := type(value)) is np.ndarray:
        return value.dtype.type in _NUMBERS
    if kind in DICTS:
        return _are_plain(value, ()) and _are_plain(value.values(), leaves)
    return _are_plain(value, leaves) if kind in (list, tuple) else kind in _ATOMS or kind in leaves


def _is_table(value: Any) -> bool:
    return type(value) in (list, *DICTS) and len(value) >= _TABLE and is_plain(value, ())


def _copy_table(value: Any) -> Any:
    if (kind := type(value)) in _ATOMS:
        return value
    if kind in (list, tuple):
        return kind(map(_copy_table, value))
    duplicate = value.copy()
    if kind is not np.ndarray and not set(map(type, value.values())) <= _ATOMS:
        for key, item in value.items():
            duplicate[key] = _copy_table(item)
    return duplicate


def _table_size(table: Any) -> int:
    items = table.items() if isinstance(table, dict) else table
    first = next(iter(items))
    return len(table) * sum(map(size_of, first if isinstance(table, dict) else [first]))


def _children(value: Any) -> Iterable[object]:
    if isinstance(value, (*CODE, torch.Tensor, np.ndarray, torch.optim.Optimizer)):
        return ()
    if isinstance(value, types.MethodType):
        return [value.__self__]
    own = dict(getattr(value, "__dict__", ()))
    if isinstance(value, sb3.BaseAlgorithm):
        return [each for name, each in own.items() if name not in sb3.TRAINING_PARTS]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    is_container = isinstance(value, list | tuple | set | frozenset | deque)
    return *(value.values() if isinstance(value, dict) else value if is_container else ()), *own.values()


def _walk(root: object) -> tuple[list[Any], list[Any]]:
    """The objects that a copy holds, outermost first, and apart from them the tables."""
    queue, tables, seen = [root], [], {id(root)}
    for item in queue:
        if _is_table(item):
            tables.append(item)
            continue
        for child in _children(item):
            if type(child) not in _ATOMS and id(child) not in seen:
                seen.add(id(child))
                queue.append(child)
    return queue, tables


def parts_of(root: object) -> list[Any]:
    return _walk(root)[0]


def size_of(root: object) -> int:
    """About as many bytes as it takes."""
    parts, tables = _walk(root)
    arrays = (each for each in parts if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return sum(map(sys.getsizeof, parts)) + sum(each.nbytes for each in arrays) + sum(map(_table_size, tables))


def eager_copy(root: object, originals: Sequence[Any], memo: dict[int, Any]) -> Any:
    """Without graphs, compiled or data-parallel wrappers. ``originals`` are its parts, outermost first."""
    for item in originals:
        if isinstance(item, torch.Tensor) and not item.is_leaf:  # such as weight_norm's product
            memo.setdefault(id(item), item.detach().clone())
        elif isinstance(item, nn.SyncBatchNorm):  # it uses its group only in training
            memo[id(item.process_group)] = None
    for item in reversed(originals):
        if isinstance(item, torch_internals.PARALLEL):
            memo[id(item)] = torch_internals.Alone(copy.deepcopy(item.module, memo))
        elif (inner := torch_internals.uncompiled(item)) is not item and not isinstance(item, types.MethodType):
            memo[id(item)] = copy.deepcopy(inner, memo)
    return copy.deepcopy(root, memo)


def _copy_tensor(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    duplicate = tensor.detach().to(device or tensor.device, copy=True)
    return nn.Parameter(duplicate, requires_grad=False) if isinstance(tensor, nn.Parameter) else duplicate


def copy_state(state: object, device: torch.device | None = None) -> Any:
    """A copy to act with: in eval mode, and without gradients, optimisers, or a model's env and buffers."""
    originals, tables = _walk(state)
    memo: dict[int, Any] = {id(table): _copy_table(table) for table in tables}
    with unredirected():
        for item in originals:
            if type(item) in (torch.Tensor, nn.Parameter) and not is_lazy(item):
                memo[id(item)] = _copy_tensor(item, device)
            elif isinstance(item, torch.optim.Optimizer):
                memo[id(item)] = None
            elif isinstance(item, types.ModuleType):
                memo[id(item)] = item
            elif isinstance(item, sb3.BaseAlgorithm):
                memo |= {id(vars(item).get(name)): None for name in sb3.TRAINING_PARTS}
        duplicate = eager_copy(state, originals, memo)
        modules = [each for item in originals if isinstance(each := memo.get(id(item)), nn.Module)]
        inner = {id(child) for module in modules for child in module._modules.values()}
        for module in (each for each in modules if id(each) not in inner):
            torch_internals.stand_alone(module)
            module.eval()
    return duplicate
