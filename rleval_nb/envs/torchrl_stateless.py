"""One TorchRL env that keeps its state in the tensordict: reset for each row, then stepped as a batch."""

from collections.abc import Sequence

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import CatTensors, ClipTransform, EnvBase, RenameTransform

from rleval_nb.adapters import stacks
from rleval_nb.envs import own_state, plans, seeding
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.torchrl_base import TorchRLBatch, stack_rows

_ROW_BY_ROW = (CatTensors, ClipTransform, RenameTransform)  # without state, like those that have shortcuts


class TorchRLStateless(TorchRLBatch):
    @staticmethod
    def accepts(env: object) -> bool:
        stack = stacks.unwrap(env)
        return isinstance(env, EnvBase) and not (env.ndim or stack.base.batch_locked) and stack.gym_env is None

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        if not instances.may_step_rows_together:
            raise Unsupported("the env keeps state of its own")
        self._base = stacks.unwrap(self._env).base
        for real in (stage.real for stage in plans.stages_of(self._env) if stage.real or stage.frames > 1):
            if (
                real is None
                or type(real.layer.target) not in _ROW_BY_ROW
                or getattr(real.layer.target, "dim", -1) != -1
            ):
                raise Unsupported("a transform may keep state of its own")

    def batch_size(self, wanted: int) -> tuple[int, bool]:
        return wanted, False

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        self._rows, rows, states = len(seeds), [], []
        for seed in seeds:
            rows.append(seeding.start(self.instances, self._env, [seed]).clone())
            states.append(own_state.of(self._base))
        if any(state != states[0] for state in states):
            own_state.step_apart(self.instances)
        return stack_rows(rows)

    def infos(self) -> Infos:
        return [{}] * self._rows
