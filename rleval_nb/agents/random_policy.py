"""TorchRL's RandomPolicy, which ignores the batch size of its input."""

import numpy as np
from torchrl.modules import RandomPolicy

from rleval_nb.agents.tensordict_policy import TensorDictAgent
from rleval_nb.envs.batch import Batch


class RandomAgent(TensorDictAgent):
    @staticmethod
    def accepts(policy: object) -> bool:
        return type(policy) is RandomPolicy

    def _run(self, batch: Batch) -> None:
        spec = self.context.env.full_action_spec_unbatched
        batch.apply(lambda tensordict: tensordict.update(spec.rand(tensordict.shape)), self.device)
        for action in self.context.specs.actions:  # TorchRL's specs count from 0
            if not action.one_hot and np.any(action.start):
                batch.put(action.key, np.asarray(batch.array(action.key)) + action.start)
