"""Runs a policy on a table of arrays, part by part. Parts without a shortcut run as they are.

Nothing is traced, so the user's own code runs on every step, with its branches and its state.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torchrl import modules as rl

from rleval_nb.adapters import torch_internals
from rleval_nb.adapters.torch_draws import unredirected
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key
from rleval_nb.rollout.actor import Actor
from rleval_nb.rollout.batch import check_policy_output
from rleval_nb.rollout.fast import networks, shortcuts
from rleval_nb.rollout.fast.lanes import Table
from rleval_nb.rollout.fast.shortcuts import Shortcut, keys_of
from rleval_nb.rollout.isolation import Stream
from rleval_nb.rollout.stage import Stage

Part = Callable[[Table], None]

_SEQUENCES = (
    *(TensorDictSequential, ProbabilisticTensorDictSequential),
    *(rl.SafeSequential, rl.SafeProbabilisticTensorDictSequential, rl.ProbabilisticActor, rl.QValueActor),
)


def as_tensor(value: Any, device: torch.device) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    with unredirected():
        tensor = torch.from_numpy(value.copy())  # a policy may write to its input
        return tensor if device.type == "cpu" else tensor.to(device)


def as_tensordict(table: Table, device: torch.device) -> TensorDictBase:
    return TensorDict({key: as_tensor(value, device) for key, value in table.items()}, [len(table["done"])])


def _parts_of(module: Any) -> list[Any]:
    if type(module) not in _SEQUENCES or not torch_internals.is_plain(module):
        return [module]
    members = [child for _, child in torch_internals.children(module.module)]
    # A probabilistic sequence has rules of its own for samplers before the last.
    early_sampler = isinstance(module, ProbabilisticTensorDictSequential) and any(
        isinstance(inner, ProbabilisticTensorDictModule) for member in members[:-1] for inner in member.modules()
    )
    if early_sampler or not torch_internals.runs_children_in_order(module):
        return [module]
    return [part for member in members for part in _parts_of(member)]


def _through_tensordict(module: Any, device: torch.device) -> Part:
    def run(table: Table) -> None:
        tensordict = as_tensordict(table, device)
        output = module(tensordict)
        check_policy_output(output)
        table.update((tensordict if output is None else output).items(True, True))

    return run


def _direct(module: Any, actor: Actor) -> Part:
    """Calls what a TensorDictModule wraps."""
    inner, reads, writes = module.module, keys_of(module.in_keys), keys_of(module.out_keys)
    device = actor.device
    whole = _through_tensordict(module, device)

    def run(table: Table) -> None:
        if not all(key in table for key in reads):
            return whole(table)  # a group of entries, or an optional one
        inputs = [as_tensor(table[key], device) for key in reads]
        with actor.sparing():
            output = inner(*inputs)
        if isinstance(output, Mapping | TensorDictBase) and all(key in output for key in writes):
            output = tuple(output[key] for key in writes)
        for key, value in zip(writes, output if isinstance(output, tuple) else (output,), strict=True):
            table[key] = torch.as_tensor(value) if isinstance(value, np.ndarray) else value

    return run


def _short(found: Shortcut) -> Part:
    reads, writes, function = found.reads, found.writes, found.function

    def run(table: Table) -> None:
        try:
            inputs = [as_array(table[key]) for key in reads]
        except KeyError as error:
            raise KeyError(f"The policy reads {error}, and the env gives {list(table)}. Check its in_keys.") from None
        table.update(zip(writes, function(*inputs), strict=True))

    return run


def _drawing(module: Any, found: Shortcut, device: torch.device) -> Part:
    """NumPy lacks bfloat16, and draws of another dtype would be other numbers."""
    short, whole = _short(found), _through_tensordict(module, device)

    def run(table: Table) -> None:
        narrow = any(getattr(table.get(key), "dtype", None) is torch.bfloat16 for key in found.reads)
        (whole if narrow else short)(table)

    return run


class Program:
    """The policy for one kind of job. ``slow_parts`` names the modules that have no shortcut."""

    def __init__(self, stage: Stage, exploration: str, available: Collection[Key], needed: Collection[Key]) -> None:
        actor = stage.actor
        self._actor, self._draws = actor, stage.draws
        self._parts: list[Part] = []
        self.slow_parts: list[str] = []
        self._outputs = [action.key for action in stage.actions]
        if not actor.takes_tensordict:
            self._plain(stage)
        elif stage.keeps_steps:
            self._add(actor.policy, None)  # metrics_fn may read any output
        else:
            self._prune(_parts_of(actor.policy), exploration, available, set(needed))
        self._unverified = not self.slow_parts and actor.takes_tensordict

    def _plain(self, stage: Stage) -> None:
        device, dtype = self._actor.device, stage.dtype
        policy = self._actor.policy
        network = networks.translate(policy) if len(stage.plain_inputs) == len(self._outputs) == 1 else None
        if network is None or dtype is None:
            self.slow_parts.append(type(policy).__name__)
            self._parts.append(lambda table: table.update(stage.call_plain(lambda key: as_tensor(table[key], device))))
        else:
            wanted = as_array(torch.empty(0, dtype=dtype)).dtype
            convert = lambda x: (network(x.astype(wanted, copy=False)),)  # noqa: E731
            self._parts.append(_short(Shortcut(stage.plain_inputs, self._outputs, convert)))

    def _add(self, module: Any, found: Shortcut | None) -> None:
        if found is not None:
            self._parts.insert(0, _drawing(module, found, self._actor.device) if found.draws else _short(found))
        elif (
            shortcuts.is_simple_wrapper(module)
            and torch_internals.is_plain(module)
            and not isinstance(module.module, TensorDictModuleBase)
        ):
            self.slow_parts.insert(0, getattr(module.module, "__name__", type(module.module).__name__))
            self._parts.insert(0, _direct(module, self._actor))
        else:
            self.slow_parts.insert(0, getattr(module, "__name__", type(module).__name__))
            self._parts.insert(0, _through_tensordict(module, self._actor.device))

    def _prune(self, modules: list[Any], exploration: str, available: Collection[Key], needed: set[Key]) -> None:
        """Works back from the action, and leaves out the pure parts that it does not depend on."""
        for position, module in reversed(list(enumerate(modules))):
            known = isinstance(module, TensorDictModuleBase)
            found = shortcuts.shortcut(module, exploration, needed, available) if known else None
            # A shortcut draws on the CPU, and each device has its own generator.
            if found is None or (found.draws and self._actor.device.type != "cpu"):
                self._add(module, None)
                if shortcuts.is_simple_wrapper(module):
                    needed.update(keys_of(module.in_keys))
                else:  # it may read more than it declares
                    needed.update(key for earlier in modules[:position] for key in keys_of(earlier.out_keys))
            elif found.draws or not needed.isdisjoint(found.writes):
                self._add(module, found)
                needed.update(found.reads)

    def run(self, table: Table) -> None:
        if self._unverified:
            self._verify(table)
        for part in self._parts:
            part(table)

    def _trial(self, parts: list[Part], table: Table) -> list[np.ndarray]:
        table = dict(table)
        with self._draws.using(Stream(0)):
            for part in parts:
                part(table)
        return [as_array(table[key]).ravel() for key in self._outputs if key in table]

    def _verify(self, table: Table) -> None:
        """Compares the first call with TorchRL's own, in case a later version computes something else."""
        eager = [_through_tensordict(self._actor.policy, self._actor.device)]
        pairs = zip(self._trial(self._parts, table), self._trial(eager, table), strict=False)
        if not all(np.allclose(ours, expected, 1e-3, 1e-3, equal_nan=True) for ours, expected in pairs):
            self._parts, self.slow_parts = eager, [type(self._actor.policy).__name__]
        self._unverified = False
