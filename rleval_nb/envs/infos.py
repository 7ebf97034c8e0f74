"""Gymnasium's ``info``, from vector envs and from under TorchRL's wrappers."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs.batch import Infos

Options = Mapping[str, Any] | None  # of Gymnasium's reset


def split(info: Mapping[str, Any] | Infos, rows: int) -> Infos:
    """A vector env's info as one for each row. That of an episode's last step wins over the next reset's."""
    if not isinstance(info, Mapping):
        return info
    infos: list[dict[str, object]] = [{} for _ in range(rows)]
    for part in (info, info.get("final_info", {})):
        for name, values in part.items():
            if isinstance(values, np.ndarray | Mapping) and not str(name).startswith("_") and name != "final_info":
                by_row = split(values, rows) if isinstance(values, Mapping) else values
                for row in np.flatnonzero(part.get(f"_{name}", np.ones(rows))).tolist():
                    infos[row][name] = by_row[row]
    return infos


def with_options(options: Options) -> dict[str, Any]:
    """The arguments of a reset. Each gets a copy, since an env may take its options apart."""
    return {} if options is None else {"options": copy.deepcopy(options)}


def seed_and_watch(gym_env: Any, seed: int | list[int], options: Options) -> None:
    """Gives the env's next reset this seed, and keeps the info of that reset and of each step for ``read``."""
    # TorchRL's set_seed resets the env, so its next reset would be the second one from that seed.
    kept, new = stacks.attached(gym_env, "_rleval_episode")
    kept.update(seed=seed, options=options)
    if new:
        reset, step = gym_env.reset, gym_env.step

        def keeping(outcome: tuple[object, ...]) -> tuple[object, ...]:
            kept["info"] = outcome[-1]
            return outcome

        def seeded_reset(**kwargs: object) -> tuple[object, ...]:
            kwargs = {**kwargs, **with_options(None if kwargs.get("options") else kept["options"])}
            return keeping(reset(**{**kwargs, "seed": kept.pop("seed")})) if "seed" in kept else reset(**kwargs)

        stacks.override(gym_env, "reset", seeded_reset)
        stacks.override(gym_env, "step", lambda action: keeping(step(action)))


def seed_next_reset(env: Any, seed: int, options: Options) -> None:
    """The same for a TorchRL env whose ``_reset`` passes a seed on to its simulator, as PettingZoo's does."""
    kept, new = stacks.attached(env, "_rleval_next_reset")
    kept["next"], reset = {"seed": seed, **with_options(options)}, stacks.original(env, "_reset")

    def seeded_reset(*args: object, **kwargs: object) -> object:
        return reset(*args, **kwargs | kept.pop("next", {}))

    if new:
        stacks.override(env, "_reset", seeded_reset)


def action_masks(env: object) -> list[object]:
    """For each row, what the env's ``action_masks()`` gives, as sb3-contrib has envs say it."""
    stack = stacks.unwrap(env)
    if isinstance(stack.core, gym.Env):
        return [stack.gym_env.get_wrapper_attr("action_masks")()]
    return [mask for masks in stacks.map_workers(stack, action_masks) for mask in masks]


def read(env: object) -> Infos:
    """For each row of a TorchRL env. One that wraps no Gymnasium env has all it says in its entries."""
    stack = stacks.unwrap(env)
    if stack.gym_env is not None:
        info = vars(stack.gym_env)["_rleval_episode"].get("info", {})
        return split(info, stack.core.num_envs) if isinstance(stack.core, gym.vector.VectorEnv) else [info]
    found = [info for infos in stacks.map_workers(stack, read) for info in infos]
    return found or [{}] * (stacks.batch_rows(env) or 1)
