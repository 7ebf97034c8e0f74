"""A raw Gymnasium vector env that has to be stepped whole. Finished rows run on, and are ignored."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rleval_nb.adapters import stacks
from rleval_nb.envs import infos
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.gym_base import Actions, GymBatch, RawStep


def _show_last_observations(core: gym.vector.VectorEnv) -> None:
    """An env that resets in the same step gives the next episode's first observation in place of the last."""
    step, space = core.step, core.single_observation_space

    def showing(actions: np.ndarray) -> tuple[object, ...]:
        observations, *rest, info = step(actions)
        if "final_obs" in info:
            rows = zip(
                iterate(core.observation_space, observations), info["final_obs"], info["_final_obs"], strict=True
            )
            last = [final if has_ended else own for own, final, has_ended in rows]
            empty: Any = create_empty_array(space, core.num_envs)
            observations = concatenate(space, last, empty)
        return observations, *rest, info

    stacks.override(core, "step", showing)


class GymVector(GymBatch):
    @staticmethod
    def accepts(env: object) -> bool:
        stack = stacks.unwrap(env)
        return isinstance(stack.core, gym.vector.VectorEnv) and type(stack.gym_env) is not gym.vector.SyncVectorEnv

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        if stacks.attached(self._stack.core, "_rleval_shows_last")[1]:
            _show_last_observations(self._stack.core)
        observations, self._info = self._stack.gym_env.reset(seed=list(seeds) if self._stack.is_container else seeds[0])
        return observations

    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        env = self._stack.gym_env
        stepped = env.step(np.asarray(actions))
        outcome, self._info, done = stepped[:4], stepped[4], np.logical_or(*stepped[2:4])
        if done.any() and env.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.DISABLED:
            outcome = copy.deepcopy(outcome)  # the reset may write to these arrays
            env.reset(options={"reset_mask": done})
        return outcome

    def infos(self) -> Infos:
        return infos.split(self._info, self._stack.gym_env.num_envs)
