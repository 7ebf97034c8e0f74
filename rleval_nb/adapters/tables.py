"""Plain data, and tables of it that are too long to handle item by item."""

import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

DICTS = (dict, defaultdict, OrderedDict, Counter)
_NUMBERS = {np.dtype(code).type for code in "?bhilqBHILQefd"}
ATOMS = frozenset({types.NoneType, bool, int, float, str, bytes, *_NUMBERS})
_HOLDERS = (list, tuple, dict, TensorDict)
_TABLE = 64  # items, from which a container is worth a faster copy than deepcopy's


def _are_plain(items: Collection[Any], leaves: tuple[type, ...]) -> bool:
    """Goes by the set of types, because a table may have a million items."""
    if (kinds := set(map(type, items))) <= ATOMS:
        return True
    if kinds <= {tuple, list}:
        return _are_plain(list(chain.from_iterable(items)), leaves)
    if kinds == {np.ndarray}:
        return {dtype.type for dtype in set(map(attrgetter("dtype"), items))} <= _NUMBERS
    return all(is_plain(each, leaves) for each in items)


def is_plain(value: Any, leaves: tuple[type, ...] = (torch.Tensor, nn.Parameter)) -> bool:
    """Whether it is made of numbers, text, arrays and ``leaves``, in lists, tuples and dicts."""
    if (kind := type(value)) is np.ndarray:
        return value.dtype.type in _NUMBERS
    if kind in DICTS:
        return _are_plain(value, ()) and _are_plain(value.values(), leaves)
    return _are_plain(value, leaves) if kind in (list, tuple) else kind in ATOMS or kind in leaves


def is_table(value: Any) -> bool:
    return type(value) in (list, *DICTS) and len(value) >= _TABLE and is_plain(value, ())


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, (dict, TensorDict)) else container


def _with_values(table: Any, values: Any) -> Any:
    duplicate = table.copy()
    dict.update(duplicate, zip(table, values, strict=True))  # a Counter's own would add
    return duplicate


def copy_table(value: Any) -> Any:
    if (kind := type(value)) in ATOMS:
        return value
    if kind is np.ndarray:
        return value.copy()
    items = _items(value)
    if (kinds := set(map(type, items))) <= ATOMS:
        return value if kind is tuple else value.copy()
    is_flat = kinds == {np.ndarray} or (kinds == {list} and set(map(type, chain.from_iterable(items))) <= ATOMS)
    copies = map(methodcaller("copy") if is_flat else copy_table, items)
    return _with_values(value, copies) if kind in DICTS else kind(copies)


def stacked(items: Collection[Any]) -> np.ndarray | None:
    """None unless they are a table's worth of arrays of one shape and dtype."""
    if len(items) < _TABLE:
        return None
    are_like = set(map(type, items)) == {np.ndarray} and len(set(map(attrgetter("shape", "dtype"), items))) == 1
    return np.array(list(items)) if are_like else None


def copier_of(table: Any) -> Callable[[], Any]:
    """For one copy after another. Each takes over the arrays of the one before, which is far faster."""
    if not isinstance(table, dict) or (values := stacked(table.values())) is None or values.ndim < 2:
        return lambda: copy_table(table)
    working = values.copy()
    views = _with_values(table, working)

    def refilled() -> Any:
        np.copyto(working, values)
        return views.copy()

    return refilled


def numbers_in(value: object) -> Iterator[Any]:
    """All those of plain data, in few arrays and tensors, level by level."""
    items = [value]
    while items:
        yield np.array([each for each in items if isinstance(each, int | float | np.number)], float)
        arrays = [each for each in items if isinstance(each, np.ndarray)]
        yield from [np.concatenate(arrays, axis=None)] if len(arrays) >= _TABLE else arrays
        others = [each for each in items if type(each) is not np.ndarray and type(each) not in ATOMS]
        yield from (each for each in others if isinstance(each, torch.Tensor) and each.layout == torch.strided)
        items = list(chain.from_iterable(_items(each) for each in others if isinstance(each, _HOLDERS)))
