"""Checksums of plain data, which are the same in every process."""

import random
import types
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from rleval_nb.adapters.references import is_library, used_by
from rleval_nb.adapters.torch_internals import as_array

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
CONTAINERS = (list, tuple, deque, dict, set, frozenset)

_MAX_VALUES = 2**16  # of one array. A larger one is sampled evenly
_MAX_ITEMS = 256
_MAX_DEPTH = 6


def _array(values: Any) -> int | None:
    if isinstance(values, torch.Tensor):
        if is_lazy(values) or values.is_meta or values.is_nested or values.layout != torch.strided:
            return None
        try:
            if values.numel() <= _MAX_VALUES:
                sample = as_array(values)
            else:
                sample = as_array(values.detach().reshape(-1)[:: 1 + values.numel() // _MAX_VALUES])
        except TypeError:  # a dtype that NumPy lacks
            return None
    elif values.dtype.hasobject:
        return None
    else:
        sample = values if values.size <= _MAX_VALUES else values.reshape(-1)[:: 1 + values.size // _MAX_VALUES]
    return zlib.crc32(sample.tobytes(), len(values.shape))


def _parts(value: Any) -> object:
    """What stands for a value that is not data itself."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state()
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, types.FunctionType) and not is_library(value):
        data = (each for each in used_by(value) if not isinstance(each, GENERATORS) and not callable(each))
        return value.__code__, *(each for each in data if isinstance(each, (*CONTAINERS, np.ndarray, int, float, str)))
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, TensorDictBase):
        with suppress(RuntimeError):  # entries of different shapes
            return dict(value.items(True, True))
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc)
    return value.__name__ if is_named else None


def fingerprint(value: object, depth: int = _MAX_DEPTH) -> int | None:
    """None for a value that is no plain data, function or generator. Such items of a container are passed over."""
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return zlib.crc32(ascii(value).encode())
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return _array(value)
    if not depth:
        return None
    if not isinstance(value, CONTAINERS):
        return None if (parts := _parts(value)) is None else fingerprint(parts, depth)
    members = tuple(value.items() if isinstance(value, dict) else value)[:: -1 - len(value) // _MAX_ITEMS]
    found = [fingerprint(each, depth - 1) or 0 for each in members]
    is_ordered = not isinstance(value, dict | set | frozenset)
    return zlib.crc32(repr((len(value), found if is_ordered else sorted(found))).encode())


def fingerprints(values: Mapping[str, object]) -> dict[str, int]:
    return {name: found for name, value in values.items() if (found := fingerprint(value)) is not None}


def differing(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    """The names that both have, with other values."""
    return [name for name in a if name in b and a[name] != b[name]]


def checksum(tensors: Mapping[str, torch.Tensor | np.ndarray]) -> int:
    """Of weights, in whatever order they come."""
    return sum(zlib.crc32(name.encode(), _array(tensor) or 0) for name, tensor in tensors.items()) % 2**32
