"""A TorchRL module, run part by part on a batch of arrays: stock parts in NumPy, and the others as they are.

Nothing is traced, so the user's own code runs on every step, with its branches and its state.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict import nn as td
from torchrl import modules as rl

from rleval_nb.adapters import torch_internals
from rleval_nb.adapters.stacks import keys_of
from rleval_nb.adapters.tensordicts import Omitted
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.agents.base import Context
from rleval_nb.agents.shortcuts.modules import Shortcut, is_simple_wrapper, shortcut
from rleval_nb.agents.tensordict_policy import TensorDictAgent, call
from rleval_nb.envs.batch import ArrayBatch, Batch, Omissions
from rleval_nb.errors import Rerouted
from rleval_nb.records import Key, key_parts

Keys = tuple[Key, ...]
# What to call, and the name of its module if it runs in torch.
Part = tuple[Callable[[ArrayBatch], None], str | None]
_Omission = tuple[td.TensorDictModuleBase, set[Key]]  # a module, and those of its outputs that are left out

_IGNORED = "_"  # among a module's out_keys
_SEQUENCES = (
    *(td.TensorDictSequential, td.ProbabilisticTensorDictSequential),
    *(rl.SafeSequential, rl.SafeProbabilisticTensorDictSequential, rl.ProbabilisticActor, rl.QValueActor),
)


class _Program(NamedTuple):
    parts: list[Part]
    omissions: Omissions


def _can_wait(found: Shortcut, reads: set[Key], later: set[Key]) -> bool:
    """Whether the module would give the same after the episode, from what the step has left in the batch."""
    return not found.draws and reads.isdisjoint({*later, *found.writes})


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
        self._programs: dict[str, _Program] = {}  # by exploration type
        self._program: _Program | None = None
        self._wanted: set[Key] = set()  # outputs that someone's code has used without declaring them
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
            if key != _IGNORED:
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
        batch.pop(_IGNORED, None)

    def _in_torch(self, module: td.TensorDictModuleBase) -> Part:
        is_wrapper = is_simple_wrapper(module) and torch_internals.is_plain(module)
        if not is_wrapper or isinstance(module.module, td.TensorDictModuleBase):
            return partial(self._whole, module), getattr(module, "__name__", type(module).__name__)
        name = getattr(module.module, "__name__", type(module.module).__name__)
        return partial(self._wrapped, module, keys_of(module.in_keys), keys_of(module.out_keys)), name

    def _insist(self, key: Key) -> NoReturn:
        self._wanted.add(key)
        self._programs.clear()
        raise Rerouted

    def _omissions(self, omitted: Sequence[_Omission]) -> Omissions:
        def complete(batch: ArrayBatch) -> None:
            for module, keys in omitted:
                real = ArrayBatch({key: batch[key] for key in (*keys_of(module.in_keys), "done") if key in batch})
                self._whole(module, real)
                batch.update({key: real[key] for key in keys if key in real})

        stand_ins = {key: Omitted.calling(partial(self._insist, key)) for _, keys in omitted for key in keys}
        return Omissions(stand_ins, complete)

    def _pruned(self) -> _Program:
        """Works back from the action, and leaves out the pure parts that it does not depend on."""
        available = {*self.context.specs.observations, *self._states, *self._flags}
        needed = {*self._actions, *self._wanted, *available, *(("next", *key_parts(key)) for key in available)}
        members, parts, omitted = _members(self.policy), list[Part](), list[_Omission]()
        later: set[Key] = set()  # what the members after this one write
        for module in reversed(members):
            reads, writes = set(keys_of(module.in_keys)), set(keys_of(module.out_keys)) - {_IGNORED}
            found = shortcut(module, self._exploration_type, needed, available)
            if self.context.keeps_steps and found and not _can_wait(found, reads, later):
                needed |= writes
                found = shortcut(module, self._exploration_type, needed, available)
            # A shortcut draws on the CPU, and each device has its own generator.
            if found is None or (found.draws and self.device.type != "cpu"):
                parts.insert(0, self._in_torch(module))
                needed |= reads
                later |= writes
            elif found.draws or not needed.isdisjoint(found.writes):
                parts.insert(0, (partial(self._short, module, found), None))
                omitted.insert(0, (module, writes - reads - later - set(found.writes)))
                needed.update(found.reads)
                later.update(found.writes)
            elif found.writes:
                omitted.insert(0, (module, writes - later))
        return _Program(parts, self._omissions([each for each in omitted if each[1]]))

    def _run(self, batch: Batch) -> None:
        if not isinstance(batch, ArrayBatch) or not self.may_take_shortcuts:
            return super()._run(batch)
        if (program := self._programs.get(self._exploration_type)) is None:
            program = self._programs[self._exploration_type] = self._pruned()
        if program is not self._program:
            self._program, self.took_shortcuts = program, True
            self.slow_parts = [name for _, name in program.parts if name]
        batch.omissions = program.omissions
        for run, _ in program.parts:
            run(batch)
