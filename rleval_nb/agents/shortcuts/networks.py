"""Stock networks as NumPy functions, which skip torch's overhead for each call.

Only exact stock classes are translated, and they have no branches and no state. The functions read
the modules' own storage, so they follow the weights that are loaded later.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor
from torch import nn
from torchrl.modules import MLP

from rleval_nb.adapters.torch_internals import as_array, is_plain

Function = Callable[[np.ndarray], np.ndarray]

# NumPy spreads more multiplications than this over every core, whatever torch.set_num_threads says.
_MAX_PRODUCT = 2**18


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5


def fits(module: nn.Module) -> bool:
    return all(p.device.type == "cpu" and p.dtype in (torch.float32, torch.float64) for p in module.parameters())


def linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Function:
    matrix, offset = as_array(weight).T, None if bias is None else as_array(bias)
    dtype, (features, outputs) = matrix.dtype, matrix.shape

    def apply(x: np.ndarray) -> np.ndarray:
        if x.dtype != dtype or x.shape[-1] != features:
            # As torch would, but with the cure.
            raise TypeError(
                f"A layer takes {features} features of {dtype} and got {x.shape[-1]} of {x.dtype}. Give "
                "the evaluation env the same transforms as the training env, such as DoubleToFloat."
            )
        if x.size * outputs > _MAX_PRODUCT:
            return nn.functional.linear(torch.from_numpy(x.copy()), weight, bias).numpy()
        y = x.dot(matrix)
        if offset is not None:
            y += offset
        return y

    return apply


def _layer_norm(module: nn.LayerNorm) -> Function | None:
    if len(module.normalized_shape) != 1:
        return None
    weight = 1 if module.weight is None else as_array(module.weight)
    bias = 0 if module.bias is None else as_array(module.bias)

    def apply(x: np.ndarray) -> np.ndarray:
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + module.eps) * weight + bias

    return apply


_LAYERS: dict[type, Callable[[Any], Function | None]] = {
    nn.Linear: lambda m: linear(m.weight, m.bias),
    nn.LayerNorm: _layer_norm,
    nn.Tanh: lambda _: np.tanh,
    nn.ReLU: lambda _: lambda x: np.maximum(x, 0),
    nn.LeakyReLU: lambda m: lambda x: np.where(x > 0, x, x * m.negative_slope),
    nn.ELU: lambda m: lambda x: np.where(x > 0, x, m.alpha * np.expm1(x)),
    nn.Sigmoid: lambda _: sigmoid,
    nn.SiLU: lambda _: lambda x: x * sigmoid(x),
    nn.Identity: lambda _: lambda x: x,
    nn.Dropout: lambda m: None if m.training else lambda x: x,
}
# The location of a normal distribution, without its scale.
_LOCATIONS: dict[type, Function] = {
    NormalParamExtractor: lambda x: x[..., : (x.shape[-1] + 1) // 2],
    AddStateIndependentNormalScale: lambda x: x,
}


def _leaves(module: nn.Module) -> list[nn.Module]:
    flat_output = type(module) is MLP and isinstance(module.out_features, int)
    if (type(module) is nn.Sequential or flat_output) and is_plain(module):
        return [leaf for child in module._modules.values() if child is not None for leaf in _leaves(child)]
    return [module]


def translate(module: object, first_of_two: bool = False) -> Function | None:
    """The network as a function, or None. With ``first_of_two``, it gives a normal's location only."""
    leaves = _leaves(module) if isinstance(module, nn.Module) and fits(module) else []
    if not leaves or not all(map(is_plain, leaves)):
        return None
    found = [_LAYERS[type(leaf)](leaf) if type(leaf) in _LAYERS else None for leaf in leaves]
    if first_of_two:
        found[-1] = _LOCATIONS.get(type(leaves[-1]))
    if len(functions := list(filter(None, found))) < len(found):
        return None

    def network(x: np.ndarray) -> np.ndarray:
        for function in functions:
            x = function(x)
        return x

    return network


def recurrent_cell(rnn: nn.LSTM | nn.GRU) -> Callable[..., tuple[np.ndarray, ...]] | None:
    """One step, from ``(input, *states)`` to ``(output, *states)``. States are (row, layer, feature)."""
    if type(rnn) not in (nn.LSTM, nn.GRU) or rnn.bidirectional or rnn.proj_size or not (fits(rnn) and is_plain(rnn)):
        return None
    size = rnn.hidden_size
    layers = [
        [linear(getattr(rnn, f"weight_{part}_l{i}"), getattr(rnn, f"bias_{part}_l{i}", None)) for part in ("ih", "hh")]
        for i in range(rnn.num_layers)
    ]

    def lstm(x: np.ndarray, hidden: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, ...]:
        hidden, cell = hidden.copy(), cell.copy()
        for i, (from_input, from_hidden) in enumerate(layers):
            gates = from_input(x) + from_hidden(hidden[:, i])
            opened = sigmoid(gates)
            candidate = np.tanh(gates[:, 2 * size : 3 * size])
            cell[:, i] = opened[:, size : 2 * size] * cell[:, i] + opened[:, :size] * candidate
            x = hidden[:, i] = opened[:, 3 * size :] * np.tanh(cell[:, i])
        return x, hidden, cell

    def gru(x: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        hidden = hidden.copy()
        for i, (from_input, from_hidden) in enumerate(layers):
            a, b = from_input(x), from_hidden(hidden[:, i])
            opened = sigmoid(a[:, : 2 * size] + b[:, : 2 * size])
            candidate = np.tanh(a[:, 2 * size :] + opened[:, :size] * b[:, 2 * size :])
            x = hidden[:, i] = candidate + opened[:, size:] * (hidden[:, i] - candidate)
        return x, hidden

    return lstm if type(rnn) is nn.LSTM else gru
