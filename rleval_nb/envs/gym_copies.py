"""One raw Gymnasium env for each live row, alone or from a container. A finished one is not stepped again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs import info_readers
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch, Infos
from rleval_nb.envs.gym_base import Actions, GymBatch
from rleval_nb.envs.gym_rows import LocalRows, RawStep, RemoteRows
from rleval_nb.envs.gym_vector import GymVector
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.pipeline_base import Seat


class GymCopies(GymBatch):
    skips_finished_rows = True

    @staticmethod
    def accepts(env: object) -> bool:
        return isinstance(env, stacks.ENV_TYPES)

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        self._names = [column.name for column in self._source.columns if column.name is not None]
        stack = stacks.unwrap(instances.first)
        if GymVector.accepts(instances.first):
            raise Unsupported("the vector env has to be stepped whole")
        if self._source.reads_infos and stack.is_remote:
            raise Unsupported("an info_dict_reader runs in the worker processes")
        if self._source.reads_infos:
            self._let_torchrl_reset()
        self._rows = (RemoteRows if stack.is_remote else LocalRows)(instances, self._source.frames)

    def _by_name(self, observations: Sequence[Any]) -> object:
        return {name: [row[name] for row in observations] for name in self._names} or observations

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        return self._by_name(self._rows.reset(seeds, live))

    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        stepped = self._rows.step(actions, live)
        return (self._by_name(stepped[0]), *stepped[1:]) if self._names else stepped

    def _take_over(self, seats: Mapping[int, Seat], rows: int) -> None:
        self._rows.take_over({row: seat.stream for row, seat in seats.items()}, rows)
        if self._source.reads_infos:
            self._readers = info_readers.Readers({row: stacks.unwrap(seat.env).base for row, seat in seats.items()})

    def _simulate(self, acted: ArrayBatch, live: np.ndarray) -> ArrayBatch:
        outcome = super()._simulate(acted, live)
        if self._source.reads_infos:
            self._readers.run(self._rows.infos, outcome, live.nonzero()[0].tolist())
        return outcome

    def holder(self, row: int) -> tuple[object, int]:
        return self._rows.holder(row)

    def _raw_infos(self) -> Infos:
        return self._rows.infos
