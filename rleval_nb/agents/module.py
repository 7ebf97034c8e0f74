"""A plain module, from a batch of observations to a batch of actions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rleval_nb.adapters.tensordicts import nested
from rleval_nb.adapters.torch_internals import innermost
from rleval_nb.agents.base import Context
from rleval_nb.agents.forms import GymForm, cast
from rleval_nb.agents.hints import how_to_act
from rleval_nb.agents.torch_base import TorchAgent
from rleval_nb.envs.base import BOOKKEEPING
from rleval_nb.envs.batch import Batch, Infos
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label, key_parts


def _inputs(module: nn.Module, observations: list[Key]) -> tuple[list[Key], bool]:
    """The entries that the module's arguments stand for, and whether its one argument stands for them all."""
    if isinstance(module, torch.jit.ScriptModule):
        raise EvaluationError(
            "The policy is a TorchScript module, whose arguments cannot be read. Name them: "
            "TensorDictModule(policy, in_keys=['observation'], out_keys=['action'])."
        )
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if names and all(name in observations for name in names):
        return list(names), False
    candidates = [key for key in observations if key_parts(key)[-1] not in BOOKKEEPING]
    if len(names) <= 1 and candidates:
        return candidates, len(candidates) > 1
    raise EvaluationError(f"The policy is a plain module. {_say_which(candidates)} Or use act=. {how_to_act(module)}")


def _say_which(keys: list[Key]) -> str:
    cure = "Say which it takes: TensorDictModule(policy, in_keys=[...], out_keys=['action'])."
    return f"The env gives {[key_label(key) for key in keys]}. {cure}"


class ModuleAgent(TorchAgent):
    input_form = "a tensor"

    @staticmethod
    def accepts(policy: object) -> bool:
        return isinstance(policy, nn.Module)

    def __init__(self, policy: object, context: Context) -> None:
        super().__init__(policy, context)
        observations, spaces = (
            [key for key in context.specs.observations if key != context.success_key],
            context.specs.spaces,
        )
        self._inputs, self._takes_all = _inputs(innermost(self._module), observations)
        self.reads, self._outputs = self._inputs, [action.key for action in context.specs.actions]
        self._dtype = next((p.dtype for p in self._module.parameters() if p.is_floating_point()), None)
        self._form = spaces and GymForm(spaces)
        self._gives_all = spaces is not None and (spaces.actions.is_nested or not self._outputs)
        if self._takes_all:
            self.input_form = "all its observations in one argument,"

    def advice(self, rows: int) -> str:
        return f"{super().advice(rows)} {_say_which(self._inputs) if self._takes_all else ''}".strip()

    def _arguments(self, batch: Batch) -> list[object]:
        if self._takes_all and self._form:
            return [self._form.tensors(batch, self.device, self._dtype)]
        entries = {key: cast(batch.tensor(key, self.device), self._dtype) for key in self._inputs}
        return [nested(entries)] if self._takes_all else list(entries.values())

    def _stacked(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """TorchRL takes the members of a Tuple action as one tensor."""
        actions = self.context.specs.actions
        if len(actions) != 1 or actions[0].one_hot or actions[0].shape[:1] != (len(values),):
            return values
        are_members = all(isinstance(each, torch.Tensor) and each.shape[1:] == actions[0].shape[1:] for each in values)
        return (torch.stack(values, 1),) if are_members else values

    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        arguments = self._arguments(batch)
        output = self.policy(*arguments)
        is_mapping = isinstance(output, Mapping | TensorDictBase)
        if self._form and self._gives_all and (is_mapping or len(self._outputs) != 1 or isinstance(output, tuple)):
            return self._form.put_tensors(batch, output)
        values = self._stacked(output) if isinstance(output, tuple) else (output,)
        entries = zip(self._outputs, values, strict=False)
        if is_mapping:
            entries = TensorDict(output).items(True, True)  # leaves, or a group would replace the env's own
        elif len(values) != len(self._outputs):
            raise EvaluationError(
                f"The policy returned {len(values)} values, and the env takes {len(self._outputs)}. "
                "Name them: TensorDictModule(policy, in_keys=[...], out_keys=[...]). "
                f"Or use act=. {how_to_act(innermost(self.policy), returns_several=True)}"
            )
        for key, value in entries:
            batch.put(key, value)
