"""A plain module, from a batch of observations to a batch of actions."""

import inspect
from collections.abc import Callable, Mapping

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rleval_nb.adapters.torch_internals import innermost
from rleval_nb.agents.base import Context
from rleval_nb.agents.torch_base import TorchAgent
from rleval_nb.envs.base import BOOKKEEPING
from rleval_nb.envs.batch import Batch, Infos
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label, key_parts


def _inputs(module: nn.Module, observations: list[Key]) -> list[Key]:
    """The entries that the module's arguments stand for."""
    if isinstance(module, torch.jit.ScriptModule):
        raise EvaluationError(
            "The policy is a TorchScript module, whose arguments cannot be read. Name them: "
            "TensorDictModule(policy, in_keys=['observation'], out_keys=['action'])."
        )
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if names and all(name in observations for name in names):
        return list(names)
    candidates = [key for key in observations if key_parts(key)[-1] not in BOOKKEEPING]
    if len(names) <= 1 and len(candidates) == 1:
        return candidates
    raise EvaluationError(
        f"The policy is a plain module, and the env gives {[key_label(key) for key in candidates]}. Say which "
        "it takes: TensorDictModule(policy, in_keys=[...], out_keys=['action'])."
    )


class ModuleAgent(TorchAgent):
    input_form = "a tensor"

    @staticmethod
    def accepts(policy: object) -> bool:
        return isinstance(policy, nn.Module)

    def __init__(self, policy: object, context: Context) -> None:
        super().__init__(policy, context)
        observations = [key for key in context.specs.observations if key != context.success_key]
        self.reads = self._inputs = _inputs(innermost(self._module), observations)
        self._outputs = [action.key for action in context.specs.actions]
        self._dtype = next((p.dtype for p in self._module.parameters() if p.is_floating_point()), None)

    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        inputs, dtype = [batch.tensor(key, self.device) for key in self._inputs], self._dtype
        inputs = [x.to(dtype) if dtype and x.is_floating_point() and x.dtype != dtype else x for x in inputs]
        with self._sparing():
            output = self.policy(*inputs)
        values = output if isinstance(output, tuple) else (output,)
        entries = zip(self._outputs, values, strict=False)
        if isinstance(output, Mapping | TensorDictBase):
            entries = TensorDict(output).items(True, True)  # leaves, or a group would replace the env's own
        elif len(values) != len(self._outputs):
            raise EvaluationError(
                f"The policy returned {len(values)} values, and the env takes {len(self._outputs)}. "
                "Name them: TensorDictModule(policy, in_keys=[...], out_keys=[...])."
            )
        for key, value in entries:
            batch.put(key, value)
