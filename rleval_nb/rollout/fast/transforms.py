"""The transforms that the fast path knows, as operations on tables of NumPy arrays."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import unravel_key
from torchrl import envs as rl

from rleval_nb.adapters import envs
from rleval_nb.adapters.normalizers import Affine, kind_of
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key
from rleval_nb.rollout.fast.lanes import Table

_MAX_TILED = 10_000
_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")
}


def _nothing(*_: Table | None) -> None:
    pass


@dataclass(frozen=True)
class Operation:
    forward: Callable[[Any, Table], None]  # gets the policy's last table, or None at a reset, and the new one
    inverse: Callable[[Table], None] | None = None


def _pairs(sources: Any, targets: Any) -> list[tuple[Key, Key]]:
    return [(unravel_key(a), unravel_key(b)) for a, b in zip(sources or (), targets or (), strict=True)]


def _mapping(transform: Any, forward: Callable[[Any], Any], inverse: Callable[[Any], Any] | None = None) -> Operation:
    outputs = _pairs(transform.in_keys, transform.out_keys)
    inputs = _pairs(transform.out_keys_inv, transform.in_keys_inv)

    def apply(previous: Table | None, table: Table) -> None:
        for key, out_key in outputs:
            if previous is not None or key in table:  # a reset has no reward
                table[out_key] = forward(table[key])

    def undo(table: Table) -> None:
        for key, env_key in inputs:
            table[env_key] = (inverse or forward)(as_array(table[key]))

    return Operation(apply, undo if inputs else None)


def _tiled(affine: Affine) -> Callable[[np.ndarray], np.ndarray]:
    """The same map. On a small batch, broadcasting its constants would take longer than the arithmetic."""

    @cache
    def for_shape(shape: tuple[int, ...]) -> Affine:
        if math.prod(shape) > _MAX_TILED:
            return affine
        loc, scale, _ = np.broadcast_arrays(affine.loc, affine.scale, np.empty(shape))
        return Affine(loc.copy(), scale.copy(), affine.multiplies)

    return lambda values: for_shape(values.shape)(values)


def _normalizer(transform: Any, affines: Mapping[Key, Affine]) -> Operation:
    if type(transform) is rl.ObservationNorm:
        # One that only scales actions has no key to be matched by, and keeps its own constants.
        own = not affines and Affine(as_array(transform.loc), as_array(transform.scale), not transform.standard_normal)
        affine = own or next(iter(affines.values()))
        return _mapping(transform, _tiled(affine), affine.inverse())
    tiled = {key: _tiled(affine) for key, affine in affines.items()}
    maps = [(key, out_key, tiled.get(key)) for key, out_key in _pairs(transform.in_keys, transform.out_keys)]

    def apply(previous: Table | None, table: Table) -> None:
        for key, out_key, affine in maps:
            if key in table:
                table[out_key] = table[key] if affine is None else affine(table[key])

    return Operation(apply)


def _cast(transform: Any) -> Operation:
    dtype_in, dtype_out = _DTYPES[transform.dtype_in], _DTYPES[transform.dtype_out]
    return _mapping(transform, lambda x: x.astype(dtype_out), lambda x: x.astype(dtype_in))


def _clamp(low: Any, high: Any) -> Callable[[np.ndarray], np.ndarray]:
    low, high = (None if bound is None else as_array(bound) for bound in (low, high))

    def clamp(values: np.ndarray) -> np.ndarray:
        values = values if low is None else np.maximum(values, low)
        return values if high is None else np.minimum(values, high)

    return clamp


def _reward_scaling(transform: Any) -> Operation:
    loc, scale = (as_array(torch.as_tensor(value)) for value in (transform.loc, transform.scale))
    return _mapping(transform, Affine(loc, scale, multiplies=not transform.standard_normal))


def _reward_sum(transform: Any) -> Operation:
    pairs = _pairs(transform.in_keys, transform.out_keys)

    def apply(previous: Table | None, table: Table) -> None:
        for key, out_key in pairs:
            if previous is None:
                table[out_key] = np.zeros(table["done"].shape, np.float32)
            else:
                table[out_key] = as_array(previous[out_key]) + table[key].astype(np.float32)

    return Operation(apply)


def _step_counter(transform: Any) -> Operation:
    key, limit, flag = transform.step_count_key, transform.max_steps, transform.truncated_key

    def apply(previous: Table | None, table: Table) -> None:
        counts = table[key] = (
            np.zeros(table["done"].shape, np.int64) if previous is None else as_array(previous[key]) + 1
        )
        # All rows start together, so one count speaks for them all.
        if limit is not None and counts[0, 0] >= limit:
            table[flag] = np.ones_like(table["done"])
            if transform.update_done:
                table["done"] = table[flag]
        elif limit is not None and flag not in table:
            table[flag] = np.zeros_like(table["done"])

    return Operation(apply)


def _init_tracker(transform: Any) -> Operation:
    key = transform.init_key

    def apply(previous: Table | None, table: Table) -> None:
        table[key] = (np.ones if previous is None else np.zeros)(table["done"].shape, bool)

    return Operation(apply)


def _primer(transform: Any) -> Operation:
    primers = transform.primers
    initial = {
        unravel_key(key): np.full(spec.shape[primers.ndim :], float(transform.default_value[key]), _DTYPES[spec.dtype])
        for key, spec in primers.items(True, True)
    }

    def apply(previous: Table | None, table: Table) -> None:
        for key, value in initial.items():
            if previous is None:
                table[key] = np.repeat(value[None], len(table["done"]), axis=0)
            elif key not in table:
                table[key] = as_array(previous[key])

    return Operation(apply)


def _rename(transform: Any) -> Operation:
    def mover(pairs: list[tuple[Key, Key]]) -> Callable[[Table], None]:
        def move(table: Table) -> None:
            for old, new in pairs:
                if old in table:
                    table[new] = table[old] if transform.create_copy else table.pop(old)

        return move

    forward = mover(_pairs(transform.in_keys, transform.out_keys))
    return Operation(lambda _, table: forward(table), mover(_pairs(transform.out_keys_inv, transform.in_keys_inv)))


def _concatenate(transform: Any) -> Operation:
    keys, out_key = [unravel_key(key) for key in transform.in_keys], unravel_key(transform.out_keys[0])
    deleted = [key for key in keys if key != out_key] if envs.deletes_inputs(transform) else []

    def apply(previous: Table | None, table: Table) -> None:
        parts = [table[key] for key in keys]
        # In torch, integers never widen a float.
        floats = [part.dtype for part in parts if part.dtype.kind == "f"]
        table[out_key] = np.concatenate(parts, axis=-1, dtype=np.result_type(*floats) if floats else None)
        for key in deleted:
            del table[key]

    return Operation(apply)


_BUILDERS: dict[type, Callable[[Any], Operation]] = {
    rl.CatTensors: _concatenate,
    rl.ClipTransform: lambda t: _mapping(t, _clamp(t.low, t.high)),
    rl.DoubleToFloat: _cast,
    rl.DTypeCastTransform: _cast,
    rl.InitTracker: _init_tracker,
    rl.RenameTransform: _rename,
    rl.RewardClipping: lambda t: _mapping(t, _clamp(t.clamp_min, t.clamp_max)),
    rl.RewardScaling: _reward_scaling,
    rl.RewardSum: _reward_sum,
    rl.StepCounter: _step_counter,
    rl.TensorDictPrimer: _primer,
    rl.VecGymEnvTransform: lambda _: Operation(_nothing),  # it only undoes auto-resets, which never happen here
}
_FLAGS = {"done", "terminated", "truncated"}


def obstacle(transform: Any) -> str | None:
    """Why the transform needs the general path, if it does."""
    cls, kind = type(transform), kind_of(transform)
    if cls not in _BUILDERS and (kind is None or cls not in kind.types):
        return "is not among the transforms that the fast path knows"
    if cls is rl.TensorDictPrimer:
        constant = not (transform.random or transform.single_default_value or transform.call_before_env_reset)
        specs = list(transform.primers.items(True, True))
        if not constant or not all(isinstance(transform.default_value[k], int | float) for k, _ in specs):
            return "has random or computed values"
        return None if all(spec.dtype in _DTYPES for _, spec in specs) else "has a dtype that NumPy lacks"
    if cls is rl.CatTensors and (transform.dim != -1 or transform.unsqueeze_if_oor or not transform.in_keys):
        return "does more than join named entries along their last dimension"
    if isinstance(transform, rl.DTypeCastTransform) and not {transform.dtype_in, transform.dtype_out} <= _DTYPES.keys():
        return "has a dtype that NumPy lacks"
    if cls is rl.RenameTransform and _FLAGS.intersection(transform.in_keys):
        return "renames a done flag"
    return None


def _narrow_reward(previous: Table | None, table: Table) -> None:
    if "reward" in table:
        table["reward"] = table["reward"].astype(np.float32)


def operations(transform: Any, affines: Mapping[Key, Affine]) -> list[Operation]:
    found = _normalizer(transform, affines) if kind_of(transform) else _BUILDERS[type(transform)](transform)
    # Rewards stay float64 here, but one that moves to another key may reach the policy.
    moves_reward = "reward" in (transform.in_keys or ()) and transform.in_keys != transform.out_keys
    return [Operation(_narrow_reward), found] if moves_reward and type(transform) is not rl.RewardSum else [found]


def tap(key: Key, into: Table) -> Operation:
    def remember(previous: Table | None, table: Table) -> None:
        if previous is not None:
            into[key] = table[key]

    return Operation(remember)
