"""Holds the fast path's NumPy transforms against the real ones, on one step."""

from collections.abc import Sequence

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import VecGymEnvTransform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.envs.transforms import Transforms
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.normalizers.torchrl_base import env_of


def _agree(ours: ArrayBatch, real: TensorDictBase, rows: np.ndarray) -> bool:
    for key in ours:
        if (value := ours.array(key)) is not None:
            other = real.get(key, None)
            if other is None or other.numel() != value[rows].size:
                return False
            a, b = value[rows].ravel(), as_array(other).ravel()
            if a.tobytes() != b.tobytes() and not np.allclose(a, b, 1e-4, 1e-5, equal_nan=True):
                return False
    return True


def untrue_layer(
    layers: Sequence[stacks.Layer], frozen: Frozen, acted: ArrayBatch, raw: ArrayBatch, live: np.ndarray
) -> str | None:
    """``raw`` is the step's outcome before any transform. Those of a single env get the row with the largest value."""
    values = next(iter(raw.values()))
    row = int(np.argmax(np.where(live, np.abs(values.reshape(len(live), -1).astype(float)).max(axis=1), -1)))
    outcome, action = raw.copy(), acted.copy()

    def real_input(batch: ArrayBatch, rows: np.ndarray, is_batched: bool) -> TensorDictBase:
        tensordict = batch.take(rows).to_tensordict()
        return tensordict if is_batched else tensordict[0]

    for inverts, layer in [*((False, each) for each in layers), *((True, each) for each in reversed(layers))]:
        target, ours = layer.target, Transforms([layer], frozen)
        if isinstance(target, VecGymEnvTransform) or (inverts and not target.in_keys_inv):
            continue
        if not inverts and kind_of(target):  # it runs our affine map too, and has a check of its own
            ours.forward(acted, outcome)
            continue
        is_batched = bool(getattr(env_of(target), "ndim", 0))
        rows = np.arange(len(live)) if is_batched else np.array([row])
        if inverts:
            real = target._inv_call(real_input(action, rows, is_batched))
            result = action = ours.inverse(action)
        else:
            real = target._step(real_input(acted, rows, is_batched), real_input(outcome, rows, is_batched))
            ours.forward(acted, result := outcome)
        if not _agree(result, real, rows):
            return f"{type(target).__name__} at {layer.model_id}"
    return None
