"""One raw Gymnasium env for each live row, alone or from a plain container. A finished one is not stepped again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.gym_base import Actions, GymBatch
from rleval_nb.envs.gym_rows import LocalRows, RawStep
from rleval_nb.envs.instances import Instances


class GymCopies(GymBatch):
    skips_finished_rows = True

    @staticmethod
    def accepts(env: object) -> bool:
        return isinstance(env, stacks.ENV_TYPES)

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        self._names = [column.name for column in self._columns if column.name is not None]
        self._rows = LocalRows(instances)

    def _by_name(self, observations: list[Any]) -> object:
        return {name: [row[name] for row in observations] for name in self._names} or observations

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        return self._by_name(self._rows.reset(seeds, live))

    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        stepped = self._rows.step(actions, live)
        return (self._by_name(stepped[0]), *stepped[1:]) if self._names else stepped

    def holder(self, row: int) -> tuple[object, int]:
        return self._rows.holder(row)

    def infos(self) -> Infos:
        return self._rows.infos
