"""Describes an evaluation env as plain data, wherever its layers live."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from tensordict import unravel_key
from torchrl.envs import (
    AutoResetTransform,
    CatTensors,
    DTypeCastTransform,
    FrameSkipTransform,
    ObservationNorm,
    RenameTransform,
    RewardSum,
    StepCounter,
    Transform,
)

from rleval_nb.adapters import envs
from rleval_nb.adapters.normalizers import kind_of
from rleval_nb.records import Key

_GYM_REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
# Gymnasium adds these itself, and they change nothing.
_UNLISTED = {"PassiveEnvChecker", "OrderEnforcing"}
_NAMED_SETTINGS = ("max_steps", "_max_episode_steps", "clamp_min", "clamp_max", "low", "high", "frame_skip")


@dataclass(frozen=True)
class LayerInfo:
    model_id: str
    name: str
    role: str  # "running" (normaliser), "sum", "skip" (of frames), "carrier" (moves values unchanged) or "other"
    in_keys: tuple[Key, ...] = ()
    out_keys: tuple[Key, ...] = ()
    substitutable: bool = False  # a normaliser whose whole behaviour we know
    moves: dict[Key, tuple[Key, int | None]] = field(default_factory=dict)  # to a key, at an offset
    cap: int | None = None
    is_gym_wrapper: bool = False
    resets_itself: bool = False


@dataclass(frozen=True)
class Layout:
    name: str
    layers: tuple[LayerInfo, ...]  # innermost first
    seeds_each_row: bool

    @property
    def has_cap(self) -> bool:
        return any(layer.cap is not None for layer in self.layers)

    @property
    def description(self) -> str:
        return " > ".join([self.name, *(layer.name for layer in self.layers if layer.name not in _UNLISTED)])


def _keys(keys: Any) -> tuple[Key, ...]:
    return tuple(unravel_key(key) for key in keys or ())


def _moves(transform: Any) -> dict[Key, tuple[Key, int | None]]:
    if isinstance(transform, RenameTransform):
        return {a: (b, None) for a, b in zip(_keys(transform.in_keys), _keys(transform.out_keys), strict=True)}
    moves: dict[Key, tuple[Key, int | None]] = {}
    if isinstance(transform, CatTensors) and transform.dim == -1:
        spec, offset = transform.parent.observation_spec, 0
        for key in _keys(transform.in_keys):
            if key not in spec.keys(True) or spec[key].ndim == spec.ndim:
                break
            moves[key] = (unravel_key(transform.out_keys[0]), offset)
            offset += spec[key].shape[-1]
    return moves


def _name(target: Any) -> str:
    names = _NAMED_SETTINGS + (("loc", "scale") if type(target).__name__ == "RewardScaling" else ())
    own = {**vars(target), **dict(target.named_buffers(recurse=False) if isinstance(target, Transform) else ())}
    values = [own[name] for name in (*names, "min_reward", "max_reward") if own.get(name) is not None]
    shown = [f"{float(v):g}" for v in values if isinstance(v, int | float) or getattr(v, "ndim", None) == 0]
    return type(target).__name__ + (f"({', '.join(shown)})" if shown else "")


def _describe_layer(layer: envs.Layer) -> LayerInfo:
    target, model_id, name = layer.target, layer.model_id, _name(layer.target)
    is_gym_wrapper = not isinstance(target, Transform)
    if kind := kind_of(target):
        pairs = kind.keys(target)
        in_keys, out_keys = tuple(a for a, _ in pairs), tuple(b for _, b in pairs)
        known = kind.knows(target)
        role = "running" if kind.running else "other"
        return LayerInfo(model_id, name, role, in_keys, out_keys, known, is_gym_wrapper=is_gym_wrapper)
    if is_gym_wrapper:
        keys = ("reward",) if isinstance(target, _GYM_REWARD_WRAPPERS) else ()
        cap = vars(target).get("_max_episode_steps")
        return LayerInfo(model_id, name, "other", keys, keys, cap=cap, is_gym_wrapper=True)
    if isinstance(target, StepCounter):
        return LayerInfo(model_id, name, "carrier", cap=target.max_steps if target.update_done else None)
    role = "other"
    if isinstance(target, RewardSum):
        role = "sum"
    elif isinstance(target, FrameSkipTransform):
        role = "skip"
    elif isinstance(target, DTypeCastTransform | RenameTransform | CatTensors):
        role = "carrier"
    in_keys, out_keys, resets = _keys(target.in_keys), _keys(target.out_keys), isinstance(target, AutoResetTransform)
    return LayerInfo(model_id, name, role, in_keys, out_keys, moves=_moves(target), resets_itself=resets)


def _core_name(core: Any) -> str:
    spec = vars(core).get("spec")
    if isinstance(spec, gym.envs.registration.EnvSpec):
        plain = {k: v for k, v in spec.kwargs.items() if isinstance(v, int | float | str) and k != "render_mode"}
        return spec.id + (f"({', '.join(f'{k}={v!r}' for k, v in sorted(plain.items()))})" if plain else "")
    scenario = vars(core).get("scenario_name") or vars(core).get("env_name")
    return type(core).__name__ + (f"({scenario})" if isinstance(scenario, str) else "")


def describe(env: Any, path: str = "env") -> Layout:
    """Also starts the workers of batched envs."""
    stack = envs.unwrap(env, path)
    envs.start_workers(stack)
    for layer in stack.layers:
        if isinstance(layer.target, ObservationNorm) and not layer.target.initialized:
            envs.replace_value_maps(layer.target, lambda x: x, lambda x: x)  # or reading the specs would raise
    if stack.base is not None:
        env.output_spec  # noqa: B018  (transforms work out their keys when the specs are first read)
    layers = tuple(_describe_layer(layer) for layer in stack.layers)
    if stack.is_container:
        inner = envs.map_workers(stack, describe, stack.worker_path)
        names = " + ".join(dict.fromkeys(each.name for each in inner))
        return Layout(names, inner[0].layers + layers, all(each.seeds_each_row for each in inner))
    batched = isinstance(stack.core, gym.vector.VectorEnv) or (
        stack.base is not None and stack.base.batch_size.numel() > 1
    )
    return Layout(_core_name(stack.core), layers, not batched)


def follow(layout: Layout, model_id: str, key: Key) -> tuple[Key, int | None] | None:
    """Where the output ``key`` of a layer is by the time the policy reads it. None if it is normalised again."""
    position = [layer.model_id for layer in layout.layers].index(model_id)
    offset = None
    for layer in layout.layers[position + 1 :]:
        if layer.substitutable and key in layer.out_keys:
            return None
        if key in layer.moves:
            key, shift = layer.moves[key]
            offset = offset if shift is None else (offset or 0) + shift
    return key, offset
