"""A raw Gymnasium vector env that has to be stepped whole. Finished rows run on, and are ignored."""

from collections.abc import Mapping, Sequence

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.gym_base import Actions, GymBatch
from rleval_nb.envs.gym_rows import RawStep, WholeVector
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.pipeline_base import Seat


class GymVector(GymBatch):
    @staticmethod
    def accepts(env: object) -> bool:
        stack = stacks.unwrap(env)
        return isinstance(stack.core, gym.vector.VectorEnv) and type(stack.gym_env) is not gym.vector.SyncVectorEnv

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        self._vector, self.joins_batches = WholeVector(instances), False

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        return self._vector.reset(seeds)

    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        return self._vector.step(np.asarray(actions))

    def _take_over(self, seats: Mapping[int, Seat], rows: int) -> None:
        self._vector.take_over()

    def _raw_infos(self) -> Infos:
        return self._vector.infos()
