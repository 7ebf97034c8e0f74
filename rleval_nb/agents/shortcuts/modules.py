"""Stock TorchRL modules reduced to the arithmetic that the action needs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictModuleBase
from torchrl import modules as rl

from rleval_nb.adapters import torch_internals
from rleval_nb.adapters.stacks import keys_of
from rleval_nb.agents.shortcuts import heads, networks
from rleval_nb.records import Key

_WRAPPERS = (TensorDictModule, rl.SafeModule, rl.Actor, rl.ValueOperator)
_SAMPLERS = (ProbabilisticTensorDictModule, rl.SafeProbabilisticModule)
_EXPLORERS = (rl.EGreedyModule, rl.AdditiveGaussianModule, rl.OrnsteinUhlenbeckProcessModule)


@dataclass(frozen=True)
class Shortcut:
    """A function from the arrays under ``reads`` to a tuple of arrays for ``writes``. Pure, unless it ``draws``."""

    reads: Sequence[Key]
    writes: Sequence[Key]
    function: Callable[..., tuple[np.ndarray, ...]]
    draws: bool = False


def is_simple_wrapper(module: TensorDictModuleBase) -> bool:
    """Whether it just calls its module on its in_keys, and stores the out_keys."""
    if type(module) not in _WRAPPERS:
        return False
    return module._kwargs is None and module.method is None and module.inplace is True and not module.method_kwargs


def _network(module: TensorDictModuleBase, needed: Collection[Key]) -> Shortcut | None:
    reads, writes = keys_of(module.in_keys), keys_of(module.out_keys)
    location_only = len(writes) == 2 and writes[1] not in needed
    joins = type(module.module) is rl.MLP
    if (len(reads) != 1 and not joins) or (len(writes) != 1 and not location_only):
        return None
    if (network := networks.translate(module.module, location_only)) is None:
        return None
    if len(reads) == 1:
        return Shortcut(reads, writes[:1], lambda x: (network(x),))
    return Shortcut(reads, writes[:1], lambda *xs: (network(np.concatenate(xs, -1)),))


def _sampler(module: TensorDictModuleBase, exploration: str) -> Shortcut | None:
    inputs = dict(zip(module.dist_keys, keys_of(module.in_keys), strict=True))
    writes, options = keys_of(module.dist_sample_keys), dict((module.distribution_kwargs or {}).items())
    if len(writes) != 1 or module.num_samples is not None:
        return None
    if (head := heads.translate(module.distribution_class, set(inputs), options, exploration)) is None:
        return None
    names, function = head
    return Shortcut([inputs[name] for name in names], writes, function, draws=exploration == "random")


def _greedy(module: TensorDictModuleBase) -> Shortcut | None:
    choose = {"one_hot": heads.one_hot_maximum, "categorical": heads.index_of_maximum}.get(module.action_space)
    if choose is None or module.action_mask_key is not None:
        return None
    return Shortcut(keys_of([module.action_value_key]), keys_of(module.out_keys)[:1], choose)


def _recurrent(module: TensorDictModuleBase, available: Collection[Key]) -> Shortcut | None:
    reads = keys_of(module.in_keys)
    cell = networks.recurrent_cell(module.lstm if type(module) is rl.LSTMModule else module.gru)
    if cell is None or module.recurrent_mode or not all(key in available for key in reads[1:]):
        return None

    def step(x: np.ndarray, *rest: np.ndarray) -> tuple[np.ndarray, ...]:
        *states, is_init = rest
        if is_init.any():
            states = [np.where(is_init[..., None], 0, state) for state in states]
        return cell(x, *states)

    return Shortcut(reads, keys_of(module.out_keys), step)


def shortcut(
    module: TensorDictModuleBase, exploration: str, needed: Collection[Key], available: Collection[Key]
) -> Shortcut | None:
    """A shortcut that gives all of the module's outputs that are ``needed``, if there is one."""
    if not isinstance(module, TensorDictModuleBase) or not torch_internals.is_plain(module):
        return None
    found = None
    if type(module) in _EXPLORERS and exploration != "random":
        return Shortcut([], [], lambda: ())
    if is_simple_wrapper(module):
        found = _network(module, needed)
    elif type(module) in _SAMPLERS:
        found = _sampler(module, exploration)
    elif type(module) is rl.QValueModule:
        found = _greedy(module)
    elif type(module) in (rl.LSTMModule, rl.GRUModule):
        found = _recurrent(module, available)
    if found is None:
        return None
    dropped = set(keys_of(module.out_keys)) - {*found.writes, *found.reads}
    return found if dropped.isdisjoint(needed) else None
