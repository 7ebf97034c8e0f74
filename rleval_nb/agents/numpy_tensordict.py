"""A TorchRL module, run part by part on a batch of arrays: stock parts in NumPy, and the others as they are.

Nothing is traced, so the user's own code runs on every step, with its branches and its state.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict import nn as td
from torchrl import modules as rl

from rleval_nb.adapters import torch_internals
from rleval_nb.adapters.stacks import keys_of
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.agents.base import Context
from rleval_nb.agents.shortcuts.modules import Shortcut, is_simple_wrapper, shortcut
from rleval_nb.agents.tensordict_policy import TensorDictAgent, call
from rleval_nb.envs.batch import ArrayBatch, Batch
from rleval_nb.records import Key, key_parts

Keys = tuple[Key, ...]
# What to call, and the name of its module if it runs in torch.
Part = tuple[Callable[[ArrayBatch], None], str | None]

_SEQUENCES = (
    *(td.TensorDictSequential, td.ProbabilisticTensorDictSequential),
    *(rl.SafeSequential, rl.SafeProbabilisticTensorDictSequential, rl.ProbabilisticActor, rl.QValueActor),
)


def _members(module: td.TensorDictModuleBase) -> list[td.TensorDictModuleBase]:
    if type(module) not in _SEQUENCES or not torch_internals.is_plain(module):
        return [module]
    members = list(module.module._modules.values())
    # A probabilistic sequence has rules of its own for samplers before the last.
    early_sampler = isinstance(module, td.ProbabilisticTensorDictSequential) and any(
        isinstance(inner, td.ProbabilisticTensorDictModule) for member in members[:-1] for inner in member.modules()
    )
    in_order = not (module.partial_tolerant or module._select_before_return) and module.inplace in (None, True)
    if early_sampler or not in_order or not getattr(module, "_requires_sample", True):
        return [module]
    return [part for member in members for part in _members(member)]


class NumPyTensorDictAgent(TensorDictAgent):
    @staticmethod
    def accepts(policy: object) -> bool:
        return isinstance(policy, td.TensorDictModuleBase)

    def __init__(self, policy: object, context: Context) -> None:
        super().__init__(policy, context)
        self._programs: dict[str, list[Part]] = {}  # by exploration type
        self._parts: list[Part] = []
        self._actions = [action.key for action in context.specs.actions]

    def _whole(self, module: td.TensorDictModuleBase, batch: ArrayBatch) -> None:
        batch.apply(partial(call, module), self.device)

    def _wrapped(self, module: td.TensorDictModule, reads: Keys, writes: Keys, batch: ArrayBatch) -> None:
        """Calls what a TensorDictModule wraps."""
        if not all(key in batch for key in reads):
            return self._whole(module, batch)  # a group of entries, or an optional one
        inputs = [batch.tensor(key, self.device) for key in reads]
        output = module.module(*inputs)
        if isinstance(output, Mapping | TensorDictBase) and all(key in output for key in writes):
            output = tuple(output[key] for key in writes)
        for key, value in zip(writes, output if isinstance(output, tuple) else (output,), strict=True):
            batch[key] = torch.as_tensor(value) if isinstance(value, np.ndarray) else value

    def _short(self, module: td.TensorDictModuleBase, found: Shortcut, batch: ArrayBatch) -> None:
        # NumPy lacks bfloat16, and draws of another dtype would be other numbers.
        if found.draws and any(getattr(batch.get(key), "dtype", None) is torch.bfloat16 for key in found.reads):
            return self._whole(module, batch)
        try:
            inputs = [as_array(batch[key]) for key in found.reads]
        except KeyError as error:
            raise KeyError(f"The policy reads {error}, and the env gives {list(batch)}. Check its in_keys.") from None
        batch.update(zip(found.writes, found.function(*inputs), strict=True))

    def _in_torch(self, module: td.TensorDictModuleBase) -> Part:
        is_wrapper = is_simple_wrapper(module) and torch_internals.is_plain(module)
        if not is_wrapper or isinstance(module.module, td.TensorDictModuleBase):
            return partial(self._whole, module), getattr(module, "__name__", type(module).__name__)
        name = getattr(module.module, "__name__", type(module.module).__name__)
        return partial(self._wrapped, module, keys_of(module.in_keys), keys_of(module.out_keys)), name

    def _pruned(self) -> list[Part]:
        """Works back from the action, and leaves out the pure parts that it does not depend on."""
        available = {*self.context.specs.observations, *self._states, *self._flags}
        needed = {*self._actions, *available, *(("next", *key_parts(key)) for key in available)}
        members, parts = _members(self.policy), list[Part]()
        for position, module in reversed(list(enumerate(members))):
            found = shortcut(module, self._exploration_type, needed, available)
            # A shortcut draws on the CPU, and each device has its own generator.
            if found is None or (found.draws and self.device.type != "cpu"):
                parts.insert(0, self._in_torch(module))
                if is_simple_wrapper(module):
                    needed.update(keys_of(module.in_keys))
                else:  # it may read more than it declares
                    needed.update(key for earlier in members[:position] for key in keys_of(earlier.out_keys))
            elif found.draws or not needed.isdisjoint(found.writes):
                parts.insert(0, (partial(self._short, module, found), None))
                needed.update(found.reads)
        return parts

    def _run(self, batch: Batch) -> None:
        if not isinstance(batch, ArrayBatch) or not self.may_take_shortcuts:
            return super()._run(batch)
        if (parts := self._programs.get(self._exploration_type)) is None:
            parts = [self._in_torch(self.policy)] if self.context.keeps_steps else self._pruned()
            self._programs[self._exploration_type] = parts
        if parts is not self._parts:
            self._parts, self.slow_parts, self.took_shortcuts = parts, [name for _, name in parts if name], True
        for run, _ in parts:
            run(batch)
