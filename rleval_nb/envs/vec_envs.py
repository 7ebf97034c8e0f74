"""Turns an evaluation env into one that has training's VecEnv wrappers, around envs that can be stepped singly."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from rleval_nb.adapters import sb3, stacks
from rleval_nb.envs import vec_wrappers
from rleval_nb.envs.vec_wrappers import Recipe
from rleval_nb.errors import EvaluationError


class CustomVecEnv(gym.vector.VectorEnv[Any, Any, Any]):
    """A VecEnv that has no single envs to give, behind Gymnasium's interface."""

    def __init__(self, venv: Any) -> None:
        self.venv, self.num_envs, self.env_name = venv, venv.num_envs, type(venv).__name__
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = batch_space(venv.observation_space, venv.num_envs)
        self.action_space = batch_space(venv.action_space, venv.num_envs)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def reset(self, *, seed: int | None = None, options: object = None) -> Any:
        self.venv.seed(seed)
        if options is not None:
            self.venv.set_options(options)
        return self.venv.reset(), list(getattr(self.venv, "reset_infos", [{}] * self.num_envs))

    def step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.venv.step(actions)
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in infos]) & np.asarray(dones, bool)
        return observations, rewards, np.asarray(dones, bool) & ~truncated, truncated, list(infos)


def single_spaces(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """Of one row's observations and actions."""
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


class _Holder(stacks.Holder):
    """As much of a VecEnv as wrappers need to be built on. Nothing steps it."""

    num_envs = 1

    def __init__(self, held: Any, owner: Any) -> None:
        self.held, self.close = held, owner.close
        # VecNormalize writes to the Dict space beneath it.
        self.observation_space, self.action_space = copy.deepcopy(single_spaces(held))

    def get_attr(self, name: str, indices: object = None) -> list[None]:
        return [None]


def core_of(env: Any) -> Any:
    """What is beneath any VecEnv wrappers. Unlike those, it can be copied."""
    return stacks.unwrap(env).core if isinstance(env, sb3.VecEnv) else env


def _steppable(core: Any) -> Any:
    if not isinstance(core, sb3.VecEnv):
        return core
    is_stock = all(sb3.is_stock(getattr(type(core), name)) for name in ("step", "step_async", "step_wait", "reset"))
    if not (is_stock and isinstance(core, stacks.CONTAINER_TYPES)):
        return CustomVecEnv(core)
    # A factory of one env can be called for each episode, so that they run side by side.
    return core.envs[0] if isinstance(core, sb3.DummyVecEnv) and core.num_envs == 1 else core


def following(env: Any, core: Any, training: Recipe) -> Any:
    """``core`` is that of ``env``, or a copy of it. The wrappers of ``env`` are read, and never run or changed."""
    if not (training or isinstance(env, sb3.VecEnv)):
        return core
    if not isinstance(core, (gym.Env, gym.vector.VectorEnv, sb3.VecEnv)):
        raise EvaluationError(
            f"Training has {', '.join(name for name, _ in training)}, which cannot be put on a {type(env).__name__}. "
            "Pass a Gymnasium id, or a function that builds a Gymnasium env or a VecEnv."
        )
    holder = _Holder(_steppable(core), env if core is core_of(env) else core)
    return vec_wrappers.wrap(holder, vec_wrappers.wrappers_of(env), training)
