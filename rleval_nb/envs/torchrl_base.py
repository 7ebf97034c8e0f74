"""What the kinds share that step real TorchRL envs with their real transforms: the general path."""

from collections.abc import Sequence

import numpy as np
from tensordict import LazyStackedTensorDict, TensorDictBase
from torchrl.envs import EnvBase

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import seeding, timers
from rleval_nb.envs.base import EnvBatch, Specs
from rleval_nb.envs.batch import CPU, Batch, Step, TensorDictBatch
from rleval_nb.envs.instances import Instances
from rleval_nb.normalizers.freezing import read_tap


def stack_rows(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    return LazyStackedTensorDict.maybe_dense_stack(list(rows))


class TorchRLBatch(EnvBatch):
    def __init__(self, instances: Instances) -> None:
        self.instances, self.specs = instances, Specs.of(instances.view)
        self._env, self._device = instances.as_torchrl(instances.first), instances.view.device or CPU

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        return seeding.start(self.instances, self._env, seeds)

    def _step(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the step's "next" entry, and the agent's following input."""
        stepped = self._env.step(acted)
        return stepped.get("next"), self._env.step_mdp(stepped)

    def _holders(self, live: np.ndarray) -> Sequence[EnvBase | None]:
        """The envs that hold the rows, in their order. None stands for a row that has none."""
        return [self._env]

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        batch = TensorDictBatch(self._reset(seeds, live), self._device)
        for env in self._holders(live):
            timers.install(env, self.instances.seconds)
        return batch

    def step(self, batch: Batch, live: np.ndarray) -> Step:
        assert isinstance(batch, TensorDictBatch)
        outcome, following = self._step(batch.data, live)
        tapped = {}
        for key, model_id in self.instances.frozen.taps.items():
            found = (read_tap(env, "env", model_id, key) if env is not None else [None] for env in self._holders(live))
            parts = [None if part is None else as_array(part).ravel() for parts in found for part in parts]
            blank = np.zeros(max(part.size for part in parts if part is not None))
            tapped[key] = np.concatenate([blank if part is None else part for part in parts]).reshape(len(live), -1)
        return Step(TensorDictBatch(outcome, self._device), TensorDictBatch(following, self._device), tapped)
