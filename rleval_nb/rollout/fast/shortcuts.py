"""Stock TorchRL modules reduced to the arithmetic that a deterministic action needs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import unravel_key
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule
from torchrl import modules as rl

from rleval_nb.adapters import torch_internals
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key
from rleval_nb.rollout.fast import networks

WRAPPERS = (TensorDictModule, rl.SafeModule, rl.Actor, rl.ValueOperator)
_SAMPLERS = (ProbabilisticTensorDictModule, rl.SafeProbabilisticModule)
_EXPLORERS = (rl.EGreedyModule, rl.AdditiveGaussianModule, rl.OrnsteinUhlenbeckProcessModule)


@dataclass(frozen=True)
class Shortcut:
    """A pure function from the arrays under ``reads`` to a tuple of arrays for ``writes``."""

    reads: Sequence[Key]
    writes: Sequence[Key]
    function: Callable[..., tuple[np.ndarray, ...]]


def keys_of(keys: Sequence[Any]) -> list[Key]:
    return [unravel_key(key) for key in keys]


def is_simple_wrapper(module: Any) -> bool:
    return type(module) in WRAPPERS and torch_internals.passes_entries_by_position(module)


def _network(module: Any, needed: Collection[Key]) -> Shortcut | None:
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


def _one_hot_maximum(scores: np.ndarray) -> tuple[np.ndarray]:
    return ((scores == scores.max(-1, keepdims=True)).astype(np.int64),)


def _index_of_maximum(scores: np.ndarray) -> tuple[np.ndarray]:
    return (scores.argmax(-1),)


def _squashed(options: dict[str, Any]) -> Callable[[np.ndarray], tuple[np.ndarray]]:
    low, high = (as_array(torch.as_tensor(options.get(name, edge))) for name, edge in (("low", -1.0), ("high", 1.0)))
    centre, radius = (high + low) / 2, (high - low) / 2
    centre, radius = (np.array(x, np.float32) if x.ndim == 0 else x for x in (centre, radius))
    margins = {np.dtype(t): np.finfo(t).resolution * options.get("safe_tanh", True) for t in ("f2", "f4", "f8")}
    # As arrays, which NumPy takes faster than scalars.
    limits = {dtype: (np.array(margin - 1, dtype), np.array(1 - margin, dtype)) for dtype, margin in margins.items()}

    def squash(loc: np.ndarray) -> tuple[np.ndarray]:
        lowest, highest = limits[loc.dtype]
        return (np.minimum(np.maximum(np.tanh(loc), lowest), highest) * radius + centre,)

    return squash


def _sampler(module: Any, exploration: str) -> Shortcut | None:
    inputs = dict(zip(module.dist_keys, keys_of(module.in_keys), strict=True))
    writes, cls = keys_of(module.dist_sample_keys), module.distribution_class
    options = dict((module.distribution_kwargs or {}).items())
    if len(writes) != 1 or module.num_samples is not None or options.get("tanh_loc"):
        return None
    if inputs.keys() == {"loc", "scale"}:
        if cls is rl.TanhNormal and exploration == "deterministic":
            return Shortcut([inputs["loc"]], writes, _squashed(options))
        if cls in (torch.distributions.Normal, rl.IndependentNormal) and exploration in (
            "deterministic",
            "mode",
            "mean",
        ):
            return Shortcut([inputs["loc"]], writes, lambda loc: (loc,))
    if inputs.keys() in ({"logits"}, {"probs"}) and exploration in ("deterministic", "mode"):
        if cls is torch.distributions.Categorical:
            return Shortcut(list(inputs.values()), writes, _index_of_maximum)
        if cls is rl.OneHotCategorical:
            return Shortcut(list(inputs.values()), writes, _one_hot_maximum)
    return None


def _greedy(module: Any) -> Shortcut | None:
    choose = {"one_hot": _one_hot_maximum, "categorical": _index_of_maximum}.get(module.action_space)
    if choose is None or module.action_mask_key is not None:
        return None
    return Shortcut(keys_of([module.action_value_key]), keys_of(module.out_keys)[:1], choose)


def _recurrent(module: Any, available: Collection[Key]) -> Shortcut | None:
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


def shortcut(module: Any, exploration: str, needed: Collection[Key], available: Collection[Key]) -> Shortcut | None:
    """A shortcut that gives all of the module's outputs that are ``needed``, if there is one."""
    if not torch_internals.is_plain(module):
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
