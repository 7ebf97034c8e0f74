"""TorchRL's RandomPolicy, which ignores the batch size of its input."""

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
