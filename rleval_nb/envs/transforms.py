"""The transforms that the fast path knows, as operations on a batch of NumPy arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from tensordict import unravel_key
from torchrl import envs as rl

from rleval_nb.adapters import stacks
from rleval_nb.adapters.stacks import key_pairs
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.normalizers.base import Affine
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Key

Function = Callable[[np.ndarray], np.ndarray]
Forward = Callable[[ArrayBatch | None, ArrayBatch], None]  # gets the last batch, or None at a reset, and the new one

_MAX_TILED = 10_000
_DTYPES = {getattr(torch, n): np.dtype(n) for n in ("float16", "float32", "float64", "int32", "int64", "uint8", "bool")}


class Operation(NamedTuple):
    forward: Forward
    inverse: Callable[[ArrayBatch], None] | None = None


def _mapping(transform: rl.Transform, forward: Function, inverse: Function | None = None) -> Operation:
    outputs, inputs = key_pairs(transform), key_pairs(transform, inverse=True)

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        for key, out_key in outputs:
            if previous is not None or key in batch:  # a reset has no reward
                batch[out_key] = forward(batch[key])

    def undo(batch: ArrayBatch) -> None:
        for key, env_key in inputs:
            batch[env_key] = (inverse or forward)(as_array(batch[key]))

    return Operation(apply, undo if inputs else None)


def _tiled(affine: Affine) -> Function:
    """The same map. On a small batch, broadcasting its constants would take longer than the arithmetic."""

    @cache
    def for_shape(shape: tuple[int, ...]) -> Affine:
        if math.prod(shape) > _MAX_TILED:
            return affine
        loc, scale, _ = np.broadcast_arrays(affine.loc, affine.scale, np.empty(shape))
        return Affine(loc.copy(), scale.copy(), affine.multiplies)

    return lambda values: for_shape(values.shape)(values)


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


def _clip(transform: rl.Transform, low: torch.Tensor | None, high: torch.Tensor | None) -> Operation:
    bounds = as_array(low), as_array(high)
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

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        batch[key] = np.zeros(batch["done"].shape, np.int64) if previous is None else as_array(previous[key]) + 1
        # All rows start together, so one count speaks for them all.
        if limit is not None and batch[key][0, 0] >= limit:
            batch[flag] = np.ones_like(batch["done"])
            if transform.update_done:
                batch["done"] = batch[flag]
        elif limit is not None and flag not in batch:
            batch[flag] = np.zeros_like(batch["done"])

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


def _rename(transform: rl.Transform) -> Operation:
    def move(pairs: list[tuple[Key, Key]], batch: ArrayBatch) -> None:
        for old, new in pairs:
            if old in batch:
                batch[new] = batch[old] if transform.create_copy else batch.pop(old)

    forward, back = (
        key_pairs(transform),
        key_pairs(transform, inverse=True),
    )
    return Operation(lambda _, batch: move(forward, batch), partial(move, back))


def _concatenate(transform: rl.Transform) -> Operation:
    keys, out_key = [unravel_key(key) for key in transform.in_keys], unravel_key(transform.out_keys[0])
    deleted = [key for key in keys if key != out_key] if transform._del_keys else []

    def apply(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        parts = [batch[key] for key in keys]
        # In torch, integers never widen a float.
        floats = [part.dtype for part in parts if part.dtype.kind == "f"]
        batch[out_key] = np.concatenate(parts, axis=-1, dtype=np.result_type(*floats) if floats else None)
        for key in deleted:
            del batch[key]

    return Operation(apply)


_BUILDERS: dict[type, Callable[[rl.Transform], Operation]] = {
    rl.CatTensors: _concatenate,
    rl.ClipTransform: lambda t: _clip(t, t.low, t.high),
    rl.DoubleToFloat: _cast,
    rl.DTypeCastTransform: _cast,
    rl.InitTracker: _init_tracker,
    rl.RenameTransform: _rename,
    rl.RewardClipping: lambda t: _clip(t, t.clamp_min, t.clamp_max),
    rl.RewardScaling: _reward_scaling,
    rl.RewardSum: _reward_sum,
    rl.StepCounter: _step_counter,
    rl.TensorDictPrimer: _primer,
    rl.VecGymEnvTransform: lambda _: Operation(lambda *_: None),  # it only undoes auto-resets, which never happen here
}
_FLAGS = {"done", "terminated", "truncated"}


def _obstacle(transform: rl.Transform) -> str | None:
    """Why the transform needs the general path, if it does."""
    cls, kind = type(transform), kind_of(transform)
    if cls not in _BUILDERS and (kind is None or not kind.can_substitute(transform)):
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


def known_layers(env: rl.EnvBase, path: str = "env") -> list[stacks.Layer]:
    """The env's transforms. Raises Unsupported unless all are known."""
    layers = [layer for layer in stacks.unwrap(env, path).layers if isinstance(layer.target, rl.Transform)]
    while isinstance(env, rl.TransformedEnv):
        if type(env) is not rl.TransformedEnv:
            raise Unsupported(f"{type(env).__name__} is a subclass of TransformedEnv")
        env = env.base_env
    for layer in layers:
        if reason := _obstacle(layer.target):
            raise Unsupported(f"{type(layer.target).__name__} at {layer.model_id} {reason}")
    return layers


def _narrow_reward(previous: ArrayBatch | None, batch: ArrayBatch) -> None:
    if "reward" in batch:
        batch["reward"] = batch["reward"].astype(np.float32)


class Transforms:
    """A stack of known layers, with one evaluation's statistics."""

    def __init__(self, layers: Sequence[stacks.Layer], frozen: Frozen) -> None:
        self.tapped: dict[Key, np.ndarray] = {}
        self._forwards: list[Forward] = []
        self._inverses: list[Callable[[ArrayBatch], None]] = []
        for layer in layers:
            target, affines = layer.target, frozen.affines.get(layer.model_id, {})
            self._forwards += [partial(self._tap, key) for key, at in frozen.taps.items() if at == layer.model_id]
            # Rewards stay float64 here, but one that moves to another key may reach the policy.
            moves_reward = "reward" in (target.in_keys or ()) and target.in_keys != target.out_keys
            self._forwards += [_narrow_reward] if moves_reward and type(target) is not rl.RewardSum else []
            forward, inverse = _normalizer(target, affines) if kind_of(target) else _BUILDERS[type(target)](target)
            self._forwards.append(forward)
            self._inverses[:0] = [inverse] if inverse else []

    def _tap(self, key: Key, previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        if previous is not None:
            self.tapped[key] = batch[key].reshape(len(batch[key]), -1)

    def forward(self, previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        for operation in self._forwards:
            operation(previous, batch)

    def inverse(self, batch: ArrayBatch) -> ArrayBatch:
        batch = ArrayBatch(batch) if self._inverses else batch
        for operation in self._inverses:
            operation(batch)
        return batch
