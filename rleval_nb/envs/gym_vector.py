"""A raw Gymnasium vector env that has to be stepped whole. Finished rows run on, and are ignored."""

import copy
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs import infos
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.gym_base import Actions, GymBatch, RawStep


class GymVector(GymBatch):
    @staticmethod
    def accepts(env: object) -> bool:
        stack = stacks.unwrap(env)
        return isinstance(stack.core, gym.vector.VectorEnv) and type(stack.gym_env) is not gym.vector.SyncVectorEnv

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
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
