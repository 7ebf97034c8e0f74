"""One env with batch dimensions of its own, through TorchRL."""

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from rleval_nb.adapters import stacks
from rleval_nb.envs import infos
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.torchrl_base import TorchRLBatch


def _spare_reshaped(env: EnvBase) -> None:
    """A container fills the rows that it skips from its input, and fails where a transform has changed the shape."""
    container = stacks.unwrap(env).core
    if stacks.attached(container, "_rleval_spares")[1]:
        step, outer, inner = container._step, env.full_observation_spec, container.full_observation_spec
        keys = [
            key for key in inner.keys(True, True) if key in outer.keys(True) and outer[key].shape != inner[key].shape
        ]
        if keys:
            stacks.override(container, "_step", lambda data: step(data.exclude(*keys)))


class TorchRLBatched(TorchRLBatch):
    @staticmethod
    def accepts(env: object) -> bool:
        return stacks.batch_rows(env) is not None

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        core = stacks.unwrap(self._env).core
        self._skips_rows = isinstance(core, SerialEnv | ParallelEnv) and self._env.ndim == 1
        self.hides_last_observation = isinstance(core, gym.vector.VectorEnv)

    def _step(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        if self._skips_rows and not live.all():
            acted.set("_step", torch.tensor(live, device=self._env.device))
            _spare_reshaped(self._env)
        outcome, following = super()._step(acted, live)
        following.pop("_step", None)
        # Other envs are left to run on: one that ignored a partial reset would spoil the live rows.
        return outcome, self._env.maybe_reset(following) if self.hides_last_observation else following

    def infos(self) -> Infos:
        return infos.read(self._env)
