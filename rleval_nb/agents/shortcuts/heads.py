"""The action that a stock distribution gives, without the distribution and its log-probability."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrl import modules as rl

from rleval_nb.adapters.torch_internals import as_array

Options = dict[str, Any]  # of a distribution
Head = Callable[..., tuple[np.ndarray]]


def one_hot_maximum(scores: np.ndarray) -> tuple[np.ndarray]:
    return ((scores == scores.max(-1, keepdims=True)).astype(np.int64),)


def index_of_maximum(scores: np.ndarray) -> tuple[np.ndarray]:
    return (scores.argmax(-1),)


def _bound(value: object) -> np.ndarray:
    bound = as_array(torch.as_tensor(value))
    return bound.astype(np.float32) if bound.ndim == 0 else bound


def _without_repeats(values: np.ndarray) -> np.ndarray:
    """NumPy takes a 0-d array faster than a scalar, and than an array that it has to broadcast."""
    return np.array(values.flat[0] if (values == values.flat[0]).all() else values)


def _squashed(options: Options) -> Head:
    low, high = _bound(options.get("low", -1.0)), _bound(options.get("high", 1.0))
    centre, radius = _without_repeats((high + low) / 2), _without_repeats((high - low) / 2)
    is_shifted = centre.any() or centre.shape != radius.shape
    margins = {np.dtype(t): np.finfo(t).resolution * options.get("safe_tanh", True) for t in ("f2", "f4", "f8")}
    limits = {dtype: (np.array(margin - 1, dtype), np.array(1 - margin, dtype)) for dtype, margin in margins.items()}

    def squash(loc: np.ndarray) -> tuple[np.ndarray]:
        lowest, highest = limits[loc.dtype]
        action = np.minimum(np.maximum(np.tanh(loc), lowest), highest) * radius
        return (action + centre if is_shifted else action,)

    return squash


def _normal_draw(loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    noise = torch.randn(np.broadcast(loc, scale).shape, dtype=getattr(torch, loc.dtype.name))
    return loc + as_array(noise) * scale


def _categorical_draw(cls: type, name: str, options: Options) -> Head:
    def draw(scores: np.ndarray) -> tuple[np.ndarray]:
        distribution = cls(**{name: torch.from_numpy(scores.copy())}, **options)
        sample = distribution.rsample() if distribution.has_rsample else distribution.sample()
        return (as_array(sample),)

    return draw


def _normal(cls: type, options: Options, exploration: str) -> tuple[list[str], Head] | None:
    if options.get("tanh_loc") or cls not in (rl.TanhNormal, rl.IndependentNormal, torch.distributions.Normal):
        return None
    finish: Head = _squashed(options) if cls is rl.TanhNormal else lambda loc: (loc,)
    if exploration == "random":
        return ["loc", "scale"], lambda loc, scale: finish(_normal_draw(loc, scale))
    exact = ("deterministic",) if cls is rl.TanhNormal else ("deterministic", "mode", "mean")
    return (["loc"], finish) if exploration in exact else None


def translate(cls: type, given: set[str], options: Options, exploration: str) -> tuple[list[str], Head] | None:
    """Those of the ``given`` parameters that the action depends on, and the function of them. Draws are on the CPU."""
    if given == {"loc", "scale"}:
        return _normal(cls, options, exploration)
    greedy = {torch.distributions.Categorical: index_of_maximum, rl.OneHotCategorical: one_hot_maximum}.get(cls)
    if greedy is None or given not in ({"logits"}, {"probs"}):
        return None
    (name,) = given
    if exploration == "random":
        return [name], _categorical_draw(cls, name, options)
    return ([name], greedy) if exploration in ("deterministic", "mode") else None
