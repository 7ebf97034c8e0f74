"""Describes an evaluation env as plain data, wherever its layers live."""

import inspect
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
from torchrl import envs as rl

from rleval_nb.adapters import sb3, stacks
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.stacks import key_pairs, keys_of
from rleval_nb.envs import games, recorders, vec_wrappers
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Key, is_reward

_CARRIERS = (rl.DTypeCastTransform, rl.RenameTransform, rl.CatTensors)
_ROLES = {"sum": rl.RewardSum, "skip": rl.FrameSkipTransform, "carrier": _CARRIERS}
_GYM_REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
# Gymnasium adds these itself, and they change nothing.
_UNLISTED = {"PassiveEnvChecker", "OrderEnforcing"}
_SWITCHES = ("reward_clipping", "reward_clip", "clip_reward", "clip_rewards", "episodic_life", "terminal_on_life_loss")
_NAMED_SETTINGS = ("max_steps", "_max_episode_steps", "clamp_min", "clamp_max", "low", "high", "frame_skip")


@dataclass(frozen=True)
class LayerInfo:
    model_id: str
    name: str
    _: KW_ONLY
    role: str  # "running" (normaliser), "sum", "skip" (of frames), "carrier" (moves values unchanged) or "other"
    in_keys: tuple[Key, ...] = ()
    out_keys: tuple[Key, ...] = ()
    substitutable: bool = False  # a normaliser whose whole behaviour we know
    moves: dict[Key, tuple[Key, int | None]] = field(default_factory=dict)  # to a key, at an offset
    cap: int | None = None
    is_gym_wrapper: bool = False
    resets_itself: bool = False
    is_own: bool = False  # the user's code
    passes_rewards: bool = True  # whether it is known to
    records: bool = False
    dumps: bool = False


@dataclass(frozen=True)
class Layout:
    name: str
    layers: tuple[LayerInfo, ...]  # innermost first
    seeds_each_row: bool
    has_mask_method: bool = False
    has_odd_worker: bool = False  # any but the first whose layers may change rewards
    switches: tuple[str, ...] = ()  # the simulator's own, which clip rewards or end an episode at a lost life

    @property
    def has_cap(self) -> bool:
        return any(layer.cap is not None for layer in self.layers)

    @property
    def has_recorder(self) -> bool:
        return any(layer.records or layer.dumps for layer in self.layers)

    @property
    def may_change_rewards(self) -> bool:
        return self.has_odd_worker or not all(layer.passes_rewards for layer in self.layers)

    @property
    def description(self) -> str:
        return " > ".join([self.name, *(layer.name for layer in self.layers if layer.name not in _UNLISTED)])


def _moves(transform: rl.Transform) -> dict[Key, tuple[Key, int | None]]:
    if isinstance(transform, rl.RenameTransform):
        return {a: (b, None) for a, b in key_pairs(transform)}
    moves: dict[Key, tuple[Key, int | None]] = {}
    if isinstance(transform, rl.CatTensors) and transform.dim == -1:
        spec, offset = transform.parent.observation_spec, 0
        for key in keys_of(transform.in_keys):
            if key not in spec.keys(True) or spec[key].ndim == spec.ndim:
                break
            moves[key] = (keys_of(transform.out_keys)[0], offset)
            offset += spec[key].shape[-1]
    return moves


def _name(target: object) -> str:
    names = _NAMED_SETTINGS + (("loc", "scale") if type(target).__name__ == "RewardScaling" else ())
    own = {**vars(target), **dict(target.named_buffers(recurse=False) if isinstance(target, rl.Transform) else ())}
    values = [own[name] for name in (*names, "min_reward", "max_reward") if own.get(name) is not None]
    shown = [f"{float(v):g}" for v in values if isinstance(v, int | float) or getattr(v, "ndim", None) == 0]
    return type(target).__name__ + (f"({', '.join(shown)})" if shown else "")


def _passes_rewards(target: Any) -> bool:
    if not isinstance(target, rl.Transform):
        return isinstance(target, sb3.VecEnvWrapper) or games.passes_rewards(target)
    if (kind := kind_of(target)) and kind.is_running and kind.can_substitute(target):
        return True
    writes = any(map(is_reward, keys_of(target.out_keys))) and not isinstance(target, rl.DTypeCastTransform)
    return is_library(type(target)) and not (writes or isinstance(target, rl.FrameSkipTransform))


def _describe_layer(layer: stacks.Layer) -> LayerInfo:
    target = layer.target
    info = partial(LayerInfo, layer.model_id, _name(target), is_gym_wrapper=not isinstance(target, rl.Transform))
    info = partial(info, is_own=not is_library(type(target)), passes_rewards=_passes_rewards(target))
    info = partial(info, records=recorders.is_recording_wrapper(target), dumps=recorders.has_dump(target))
    if kind := kind_of(target):
        in_keys, out_keys = (tuple(pair[side] for pair in kind.keys(target)) for side in (0, 1))
        role = "running" if kind.is_running else "other"
        return info(role=role, in_keys=in_keys, out_keys=out_keys, substitutable=kind.can_substitute(target))
    if isinstance(target, sb3.VecEnvWrapper):
        return info(role="other", moves=vec_wrappers.moves_of(target))
    if not isinstance(target, rl.Transform):
        keys = ("reward",) if isinstance(target, _GYM_REWARD_WRAPPERS) else ()
        return info(role="other", in_keys=keys, out_keys=keys, cap=vars(target).get("_max_episode_steps"))
    if isinstance(target, rl.StepCounter):
        return info(role="carrier", cap=target.max_steps if target.update_done else None)
    role = next((role for role, types in _ROLES.items() if isinstance(target, types)), "other")
    info = partial(info, in_keys=keys_of(target.in_keys), out_keys=keys_of(target.out_keys), moves=_moves(target))
    return info(role=role, resets_itself=isinstance(target, rl.AutoResetTransform))


def _core_name(core: object) -> str:
    spec = vars(core).get("spec")
    if isinstance(spec, gym.envs.registration.EnvSpec):
        plain = {k: v for k, v in spec.kwargs.items() if isinstance(v, int | float | str) and k != "render_mode"}
        return spec.id + (f"({', '.join(f'{k}={v!r}' for k, v in sorted(plain.items()))})" if plain else "")
    scenario = vars(core).get("scenario_name") or vars(core).get("env_name")
    return type(core).__name__ + (f"({scenario})" if isinstance(scenario, str) else "")


def _switches(core: object) -> tuple[str, ...]:
    """Nothing can be observed beneath the simulator, so these go by the arguments that it was built with."""
    given = {name.lstrip("_"): value for name, value in vars(core).items()}
    if isinstance(spec := given.get("spec"), gym.envs.registration.EnvSpec):
        with suppress(ValueError):  # a class without a signature
            given = {name: each.default for name, each in inspect.signature(type(core)).parameters.items()} | given
        given |= spec.kwargs
    return tuple(name for name in _SWITCHES if given.get(name) is True)


def describe(env: Any, path: str = "env") -> Layout:
    """Also starts the workers of batched envs."""
    stack = stacks.unwrap(env, path)
    stacks.start_workers(stack)
    for layer in stack.layers:
        if isinstance(layer.target, rl.ObservationNorm) and not layer.target.initialized:
            for name in ("_apply_transform", "_inv_apply_transform"):  # or reading the specs would raise
                stacks.override(layer.target, name, lambda values: values)
    if stack.base is not None:
        env.output_spec  # noqa: B018  (transforms work out their keys when the specs are first read)
    layers = tuple(_describe_layer(layer) for layer in stack.layers)
    if stack.is_container:
        inner = stacks.map_workers(stack, describe, stack.worker_path)
        names = " + ".join(dict.fromkeys(each.name for each in inner))
        seeds_each_row, masks = (
            all(getattr(each, name) for each in inner) for name in ("seeds_each_row", "has_mask_method")
        )
        is_odd = any(each.may_change_rewards for each in inner)
        return Layout(names, inner[0].layers + layers, seeds_each_row, masks, is_odd, inner[0].switches)
    batched = isinstance(stack.core, gym.vector.VectorEnv) or (stacks.batch_rows(stack.base) or 1) > 1
    has_masks = isinstance(stack.core, gym.Env) and stack.gym_env.has_wrapper_attr("action_masks")
    return Layout(_core_name(stack.core), layers, not batched, has_masks, switches=_switches(stack.core))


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
