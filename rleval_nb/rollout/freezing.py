"""Puts one snapshot's statistics into an evaluation env, frozen, and seeds its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym

from rleval_nb.adapters import envs, vmas
from rleval_nb.adapters.normalizers import Affine, kind_of
from rleval_nb.records import Key
from rleval_nb.rollout.isolation import Draws, Stream, seed_process
from rleval_nb.snapshot.snapshot import load_states, write_statistics
from rleval_nb.snapshot.statistics import Statistics
from rleval_nb.snapshot.weights import Weights


@dataclass(frozen=True)
class Frozen:
    """Everything that one evaluation changes in an env."""

    statistics: Mapping[str, Mapping[Key, Statistics]]
    affines: Mapping[str, Mapping[Key, Affine]]
    states: Mapping[str, Weights]
    taps: Mapping[Key, str]


def _attached(target: Any, name: str) -> tuple[dict[Any, Any], bool]:
    """A dict that lives on the object until its overrides are removed, and whether it is new."""
    if new := name not in vars(target):
        envs.override(target, name, {})
    return vars(target)[name], new


def _freeze_layer(layer: envs.Layer, frozen: Frozen) -> bool:
    target = layer.target
    if (kind := kind_of(target)) is None or not kind.keys(target):
        return False
    kind.freeze(target)
    if not kind.knows(target):
        if statistics := frozen.statistics.get(layer.model_id):
            write_statistics(target, statistics)
        return True
    affines, new = _attached(target, "_rleval_affines")
    affines.clear()
    affines.update(frozen.affines.get(layer.model_id, {}))
    if new:
        kind.substitute(target, affines)
    return new


def _remember(tapped: dict[Key, Any], keys: Sequence[Key], output: Any) -> None:
    for key in keys:
        if (reward := output.get(key, None)) is not None:  # some transforms step at a reset too
            tapped[key] = reward.clone()


def install(env: Any, path: str, frozen: Frozen) -> set[str]:
    """Returns the ids of the states that found their transform."""
    stack = envs.unwrap(env, path)
    changed = False
    for layer in stack.layers:
        changed |= _freeze_layer(layer, frozen)
        if keys := [key for key, model_id in frozen.taps.items() if model_id == layer.model_id]:
            tapped, new = _attached(layer.target, "_rleval_tapped")
            if new:
                envs.before_step(layer.target, partial(_remember, tapped, keys))
    if changed:
        envs.forget_parents(stack)
    loaded = load_states(stack.layers, frozen.states)
    return loaded.union(*envs.map_workers(stack, install, stack.worker_path, frozen))


def read_tap(env: Any, path: str, model_id: str, key: Key) -> list[Any]:
    """The last reward that passed a tap: one tensor for each env that has the tapped layer."""
    stack = envs.unwrap(env, path)
    for layer in stack.layers:
        if layer.model_id == model_id:
            return [vars(layer.target)["_rleval_tapped"].get(key)]
    return [value for found in envs.map_workers(stack, read_tap, stack.worker_path, model_id, key) for value in found]


def _seed_next_reset(gym_env: Any, seed: int | list[int]) -> None:
    # TorchRL's set_seed resets the env, so its next reset would be the second one from that seed.
    seeds, new = _attached(gym_env, "_rleval_seed")
    seeds["seed"] = seed
    if new:
        reset = envs.original(gym_env, "reset")

        def seeded_reset(**kwargs: Any) -> Any:
            if seeds:
                kwargs["seed"] = seeds.pop("seed")
            return reset(**kwargs)

        envs.override(gym_env, "reset", seeded_reset)


def _seed_worker(env: Any, draws: Draws | None, seeds: Sequence[int]) -> None:
    base = envs.unwrap(env).base
    if draws is None:
        seed_process(seeds[0])
        seed_rows(env, None, seeds)
        return
    stream = Stream(seeds[0])
    with draws.using(stream):
        seed_rows(env, draws, seeds)
    if base is not None:
        envs.around_simulation(base, partial(draws.using, stream))


def seed_rows(env: Any, draws: Draws | None, seeds: Sequence[int]) -> None:
    """Makes the next reset start each row from its seed, or a batch that cannot do so from the first.

    ``draws`` is None in the worker process of a batched env, which has its generators to itself.
    """
    stack = envs.unwrap(env)
    envs.forget_autoresets(stack)
    if isinstance(stack.core, gym.vector.VectorEnv):
        _seed_next_reset(stack.gym_env, list(seeds) if stack.is_container else seeds[0])
    elif stack.is_container:
        size = len(seeds) // envs.count_workers(stack)
        shares = [seeds[start : start + size] for start in range(0, len(seeds), size)]
        envs.map_workers(stack, _seed_worker, None if stack.is_remote else draws, each=shares)
    elif stack.gym_env is not None:
        _seed_next_reset(stack.gym_env, seeds[0])
    elif draws is None:
        env.set_seed(seeds[0])
    else:
        if simulator := vmas.simulator_of(stack.base):
            vmas.isolate(simulator)
        with draws.guarding_seeds():
            env.set_seed(seeds[0])
