"""The transforms that have a shortcut in NumPy. Any other runs for real.

These are in nearly every env, and a stack of them alone needs neither tensordicts nor TorchRL's reset. A shortcut holds
no part of its transform, so that it can come from another process.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from tensordict import unravel_key
from torchrl import envs as rl

from rleval_nb.adapters import stacks
from rleval_nb.adapters.stacks import key_pairs
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.normalizers.base import Affine
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Key

Function = Callable[[np.ndarray], np.ndarray]
Forward = Callable[[ArrayBatch | None, ArrayBatch], None]  # gets the last batch, or None at a reset, and the new one
Inverse = Callable[[ArrayBatch], None]

_MAX_TILED = 10_000
_DTYPES = {getattr(torch, n): np.dtype(n) for n in ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")}


class Operation(NamedTuple):
    forward: Forward | None = None
    inverse: Inverse | None = None


def _mapping(transform: rl.Transform, forward: Function, inverse: Function | None = None) -> Operation:
    outputs, inputs = key_pairs(transform), key_pairs(transform, inverse=True)

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        for key, out_key in outputs:
            if key in batch:  # a reset has no reward
                batch[out_key] = forward(batch[key])

    def undo(batch: ArrayBatch) -> None:
        for key, env_key in inputs:
            batch[env_key] = (inverse or forward)(as_array(batch[key]))

    return Operation(apply if outputs else None, undo if inputs else None)


def _tiled(affine: Affine) -> Function:
    """The same map. On a small batch, broadcasting its constants would take longer than the arithmetic."""
    by_shape: dict[tuple[int, ...], Affine] = {}

    def apply(values: np.ndarray) -> np.ndarray:
        if values.size > _MAX_TILED:
            return affine(values)
        if (tiled := by_shape.get(values.shape)) is None:
            loc, scale, _ = np.broadcast_arrays(affine.loc, affine.scale, values)
            tiled = by_shape[values.shape] = Affine(loc.copy(), scale.copy(), affine.multiplies)
        return tiled(values)

    return apply


def _normalizer(transform: rl.Transform, affines: Mapping[Key, Affine]) -> Operation:
    if type(transform) is rl.ObservationNorm:
        # One that only scales actions has no key to be matched by, and keeps its own constants.
        own = not affines and Affine(as_array(transform.loc), as_array(transform.scale), not transform.standard_normal)
        affine = own or next(iter(affines.values()))
        return _mapping(transform, _tiled(affine), affine.inverse())
    tiled = {key: _tiled(affine) for key, affine in affines.items()}
    maps = [(key, out_key, tiled.get(key)) for key, out_key in key_pairs(transform)]

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        for key, out_key, affine in maps:
            if key in batch:
                batch[out_key] = batch[key] if affine is None else affine(batch[key])

    return Operation(apply)


def _cast(transform: rl.Transform) -> Operation:
    dtype_in, dtype_out = _DTYPES[transform.dtype_in], _DTYPES[transform.dtype_out]
    return _mapping(transform, lambda x: x.astype(dtype_out), lambda x: x.astype(dtype_in))


def _reward_clipping(transform: rl.Transform) -> Operation:
    bounds = as_array(transform.clamp_min), as_array(transform.clamp_max)
    return _mapping(transform, lambda values: values.clip(*bounds))


def _reward_scaling(transform: rl.Transform) -> Operation:
    loc, scale = (as_array(torch.as_tensor(value)) for value in (transform.loc, transform.scale))
    return _mapping(transform, Affine(loc, scale, multiplies=not transform.standard_normal))


def _reward_sum(transform: rl.Transform) -> Operation:
    pairs = key_pairs(transform)

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        for key, out_key in pairs:
            if previous is None:
                batch[out_key] = np.zeros(batch["done"].shape, np.float32)
            else:
                batch[out_key] = as_array(previous[out_key]) + batch[key].astype(np.float32)

    return Operation(apply)


def _step_counter(transform: rl.Transform) -> Operation:
    key, limit, flag = transform.step_count_key, transform.max_steps, transform.truncated_key
    ends = transform.update_done

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        count = batch[key] = (
            np.zeros(batch["done"].shape, np.int64) if previous is None else as_array(previous[key]) + 1
        )
        if limit is not None:
            batch[flag] = (count >= limit) | batch[flag] if flag in batch else count >= limit
            if ends:
                batch["done"] = batch["done"] | batch[flag]

    return Operation(apply)


def _init_tracker(transform: rl.Transform) -> Operation:
    key = transform.init_key
    return Operation(lambda previous, batch: batch.put(key, np.full(batch["done"].shape, previous is None)))


def _primer(transform: rl.Transform) -> Operation:
    primers = transform.primers
    initial = {
        unravel_key(key): np.full(spec.shape[primers.ndim :], float(transform.default_value[key]), _DTYPES[spec.dtype])
        for key, spec in primers.items(True, True)
    }

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        for key, value in initial.items():
            if previous is None:
                batch[key] = np.repeat(value[None], len(batch["done"]), axis=0)
            elif key not in batch:
                batch[key] = as_array(previous[key])

    return Operation(apply)


_BUILDERS: dict[type, Callable[[rl.Transform], Operation]] = {
    rl.DoubleToFloat: _cast,
    rl.DTypeCastTransform: _cast,
    rl.InitTracker: _init_tracker,
    rl.RewardClipping: _reward_clipping,  # these two keep the return in float64
    rl.RewardScaling: _reward_scaling,
    rl.RewardSum: _reward_sum,
    rl.StepCounter: _step_counter,
    rl.TensorDictPrimer: _primer,
    rl.VecGymEnvTransform: lambda _: Operation(),  # it only undoes auto-resets, which never happen here
}


def has_shortcut(transform: rl.Transform) -> bool:
    if (kind := kind_of(transform)) is not None:
        return kind.can_substitute(transform)
    if type(transform) is rl.TensorDictPrimer:
        specs = transform.primers.items(True, True)
        is_constant = not (transform.random or transform.single_default_value or transform.call_before_env_reset)
        return is_constant and all(
            isinstance(transform.default_value[key], int | float) and spec.dtype in _DTYPES for key, spec in specs
        )
    if isinstance(transform, rl.DTypeCastTransform) and not {transform.dtype_in, transform.dtype_out} <= _DTYPES.keys():
        return False
    return type(transform) in _BUILDERS


def _narrowing(forward: Forward) -> Forward:
    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        if "reward" in batch:
            batch["reward"] = batch["reward"].astype(np.float32)
        forward(previous, batch)

    return apply


def shortcut(layer: stacks.Layer, frozen: Frozen) -> Operation:
    """With one evaluation's statistics."""
    target, affines = layer.target, frozen.affines.get(layer.model_id, {})
    forward, inverse = _normalizer(target, affines) if kind_of(target) else _BUILDERS[type(target)](target)
    # Rewards stay float64 here, but one that moves to another key may reach the policy.
    moves_reward = "reward" in (target.in_keys or ()) and target.in_keys != target.out_keys
    return Operation(
        _narrowing(forward) if forward and moves_reward and type(target) is not rl.RewardSum else forward, inverse
    )
