"""Steps a simulator directly where only ``gym.make``'s wrappers stand above it. They cost a tenth of a cheap step."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit


def _limit(env: gym.Env[Any, Any]) -> float | None:
    limit = float("inf")
    while isinstance(env, gym.Wrapper):
        has_checked = type(env) is PassiveEnvChecker and env.checked_step
        if "step" in vars(env) or not (has_checked or type(env) in (TimeLimit, OrderEnforcing)):
            return None
        limit, env = min(limit, vars(env).get("_max_episode_steps", limit)), env.env
    return limit


def common_limit(envs: Collection[gym.Env[Any, Any]]) -> float | None:
    """The step at which all their wrappers truncate, if that is all that those do."""
    limits = set(map(_limit, envs))
    return limits.pop() if len(limits) == 1 else None
