"""Lends a batch of arrays to code that takes tensordicts, whole or row by row, and takes back what that writes."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.adapters.tensordicts import Omitted, tensordict_of, watch
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.records import Key, key_label, key_parts

_COLUMNS = ("reward", "done", "terminated", "truncated")  # TorchRL brings these into shape by itself
_ARRAYS, _TENSOR = (np.ndarray, torch.Tensor), {torch.Tensor}


def _tensors(batch: ArrayBatch) -> dict[Key, torch.Tensor]:
    """They share the arrays' memory, so that writing in place has the effect that it has in TorchRL."""
    return {
        key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value.cpu()
        for key, value in batch.items()
        if isinstance(value, _ARRAYS) and value.ndim
    }


def _entries(data: Any) -> Mapping[Key, torch.Tensor]:
    if type(data) is not TensorDict:
        raise Unsupported(f"a step gives a {type(data).__name__}")
    if set(map(type, data._tensordict.values())) == _TENSOR:
        return data._tensordict
    found: dict[Key, torch.Tensor] = {}
    for name, value in data._tensordict.items():
        if not isinstance(value, torch.Tensor):
            if getattr(value, "batch_size", None) != data.batch_size or type(value) is not TensorDict:
                raise Unsupported(f"'{name}' is neither a tensor nor a plain group of tensors")
            found |= {(name, *key_parts(key)): each for key, each in _entries(value).items()}
        elif type(value) is not Omitted:
            found[name] = value
    return found


def _array(key: Key, values: torch.Tensor) -> np.ndarray:
    if not values.is_cpu or values.dtype is torch.bfloat16:
        raise Unsupported(f"'{key_label(key)}' is not on the CPU, or has a dtype that NumPy lacks")
    array = as_array(values)
    return array.reshape(len(array), -1) if array.ndim != 2 and key in _COLUMNS else array


def _joined(key: Key, values: Sequence[torch.Tensor], shape: torch.Size) -> np.ndarray:
    try:
        return _array(key, (torch.cat if shape else torch.stack)(list(values)))
    except RuntimeError:
        raise Unsupported(f"'{key_label(key)}' differs in shape between episodes") from None


def _for_every_row(outputs: Mapping[int, object], rows: int) -> list[Mapping[Key, torch.Tensor]]:
    """A row that has none repeats another's."""
    found = {row: _entries(each) for row, each in outputs.items()}
    first = next(iter(found.values()))
    if any(each.keys() != first.keys() for each in found.values()):
        raise Unsupported("the episodes differ in their entries")
    return [found.get(row, first) for row in range(rows)]


def gather(outputs: Mapping[int, object], rows: int, shape: torch.Size) -> ArrayBatch:
    """One batch from tensordicts by row, whose ``shape`` is () or (1,)."""
    found = _for_every_row(outputs, rows)
    return ArrayBatch({key: _joined(key, [each[key] for each in found], shape) for key in found[0]})


def from_tensordict(data: TensorDictBase) -> ArrayBatch:
    return ArrayBatch({key: _array(key, value) for key, value in _entries(data).items()})


class Whole:
    """A batch as one tensordict."""

    def __init__(self, batch: ArrayBatch, device: torch.device | None) -> None:
        self._batch, self._given = batch, _tensors(batch)
        more = batch.omissions.stand_ins
        self.data = tensordict_of({**more, **self._given}, torch.Size(batch.shape(())), device)
        watch([self.data], more)

    def take_back(self, output: object) -> None:
        found, batch, given = _entries(output), self._batch, self._given
        for key in given.keys() - found.keys():
            del batch[key]
        for key, value in found.items():
            if value is not given.get(key):
                batch[key] = _array(key, value)


class Rows:
    """A batch as a tensordict for each of some rows, whose ``shape`` is () or (1,)."""

    def __init__(self, batch: ArrayBatch, rows: Sequence[int], shape: torch.Size, device: torch.device | None) -> None:
        self._batch, self._rows, self._shape, self._count = batch, rows, shape, batch.shape(())[0]
        self._given = {key: (each[:, None] if shape else each).unbind() for key, each in _tensors(batch).items()}
        keys, values = list(self._given), list(zip(*self._given.values(), strict=True))
        more = {key: each for key, each in batch.omissions.stand_ins.items() if key not in batch}
        is_flat = all(type(key) is str for key in (*keys, *more))
        self.data = [
            tensordict_of(dict(zip(keys, values[row], strict=True)) | more, shape, device, is_flat) for row in rows
        ]
        watch(self.data, more)

    def take_back(self, outputs: Sequence[Any]) -> None:
        found, batch = _for_every_row(dict(zip(self._rows, outputs, strict=True)), self._count), self._batch
        for key in self._given.keys() - found[0].keys():
            del batch[key]
        rows = None if len(self._rows) == self._count else self._rows
        for key in found[0]:
            values, given = [each[key] for each in found], self._given.get(key)
            if given is None or not all(
                map(is_, values, given) if rows is None else (values[r] is given[r] for r in rows)
            ):
                batch[key] = _joined(key, values, self._shape)
