"""One unbatched TorchRL env for each live row. The other rows repeat an input, to keep the batch's shape."""

from collections.abc import Sequence

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Stream
from rleval_nb.envs import infos, seeding
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.torchrl_base import TorchRLBatch, stack_rows


class TorchRLCopies(TorchRLBatch):
    skips_finished_rows = True

    @staticmethod
    def accepts(env: object) -> bool:
        return isinstance(env, stacks.ENV_TYPES)

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        rows, instances = np.flatnonzero(live).tolist(), self.instances
        self._envs = dict(zip(rows, map(instances.as_torchrl, instances.take(len(rows))), strict=True))
        self._streams: dict[int, Stream] = {}
        self._outcomes: list[TensorDictBase | None] = [None] * len(live)
        inputs = {}
        for row, env in self._envs.items():
            inputs[row], self._streams[row] = seeding.start(instances, env, [seeds[row]]), instances.draws.stream
        return stack_rows([inputs.get(row, inputs[rows[0]]) for row in range(len(live))])

    def _step(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        inputs, rows = acted.unbind(0), np.flatnonzero(live).tolist()
        for row in rows:
            self.instances.check_cancelled()
            self.instances.draws.stream = self._streams[row]
            self._outcomes[row] = self._envs[row].step(inputs[row]).get("next")
        outcome = stack_rows([self._outcomes[rows[0]] if each is None else each for each in self._outcomes])
        return outcome, self._envs[rows[0]].step_mdp(acted.copy().set("next", outcome))

    def _holders(self, live: np.ndarray) -> Sequence[EnvBase | None]:
        return [self._envs[row] if is_live else None for row, is_live in enumerate(live)]

    def holder(self, row: int) -> tuple[object, int]:
        return self._envs[row], 0

    def infos(self) -> Infos:
        return [infos.read(self._envs[row])[0] if row in self._envs else {} for row in range(len(self._outcomes))]
