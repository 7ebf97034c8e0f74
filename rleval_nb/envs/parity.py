"""Holds what stands in for a real transform against the real one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rleval_nb.adapters import stacks
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import transforms
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.normalizers.torchrl_base import env_of
from rleval_nb.records import Key

# A shortcut's layer, the previous step or None for its inverse, and the entries that it was given.
Sample = tuple[stacks.Layer, ArrayBatch | None, Mapping[Key, Any]]


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.tobytes() == b.tobytes():
        return True
    return np.allclose(a, b, 1e-4, 1e-5, equal_nan=True) if a.dtype.kind == "f" else np.array_equal(a, b)


def agree(ours: ArrayBatch, real: ArrayBatch, rows: Sequence[int]) -> bool:
    """In their entries, shapes and dtypes, and in the values of these rows."""
    if ours.keys() != real.keys():
        return False
    pairs = [(a, b) for key in ours if (a := ours.array(key)) is not None and (b := real.array(key)) is not None]
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and (not a.ndim or _are_close(a[rows], b[rows])) for a, b in pairs
    )


def _agrees_with(ours: ArrayBatch, real: TensorDictBase, rows: np.ndarray) -> bool:
    for key in ours:
        if (value := ours.array(key)) is not None:
            other = real.get(key, None)
            if other is None or other.numel() != value[rows].size:
                return False
            if not _are_close(value[rows].ravel(), as_array(other).ravel()):
                return False
    return True


def _is_true(sample: Sample, frozen: Frozen, live: np.ndarray) -> bool:
    """The transform of a single env gets the row with the largest value."""
    layer, previous, entries = sample
    target, batch, operation = layer.target, ArrayBatch(entries), transforms.shortcut(layer, frozen)
    shape = getattr(env_of(target), "batch_size", ())
    values = np.abs(as_array(next(iter(batch.values()))).reshape(len(live), -1).astype(float))
    rows = (
        np.arange(len(live)) if shape == live.shape else np.where(live, values.max(axis=1), -1).argmax(0, keepdims=True)
    )

    def real_input(given: ArrayBatch) -> TensorDictBase:
        tensordict = given.take(rows).to_tensordict()
        return tensordict if shape else tensordict[0]

    if previous is None and operation.inverse:
        real = target._inv_call(real_input(batch))
        operation.inverse(batch)
    elif previous is not None and operation.forward and not kind_of(target):  # a normaliser has a check of its own
        real = target._step(real_input(previous), real_input(batch))
        operation.forward(previous, batch)
    else:
        return True
    return _agrees_with(batch, real, rows)


def untrue_layer(samples: Sequence[Sample], frozen: Frozen, live: np.ndarray) -> str | None:
    untrue = (sample[0] for sample in samples if not _is_true(sample, frozen, live))
    return next((f"{type(layer.target).__name__} at {layer.model_id}" for layer in untrue), None)
