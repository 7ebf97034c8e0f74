"""Puts a snapshot's statistics and states into an env: frozen for one evaluation, or for good."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from rleval_nb.adapters import stacks
from rleval_nb.adapters.weights import Weights, load_weights
from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.base import Affine
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.normalizers.statistics import Statistics
from rleval_nb.records import Key, is_reward

ByModel = Mapping[str, Mapping[Key, Statistics]]


@dataclass(frozen=True)
class Frozen:
    """Everything that one evaluation changes in an env."""

    statistics: ByModel
    affines: Mapping[str, Mapping[Key, Affine]]
    states: Mapping[str, Weights]
    taps: Mapping[Key, str]  # rewards that are read just before a layer
    substitutes: bool = True  # otherwise the real normalisers of observations run


def _write_layer(layer: stacks.Layer, statistics: ByModel) -> None:
    if (kind := kind_of(layer.target)) is None or not (found := statistics.get(layer.model_id)):
        return
    first = next(iter(found.values()))
    if kind.name == first.kind:
        kind.write(layer.target, {key: each.raw for key, each in found.items()}, first.config)
    elif len(found) == 1 and (raw := kind.from_affine(first.affine)):
        kind.write(layer.target, {first.key: raw}, {})
    else:
        raise EvaluationError(
            f"The {kind.name} at {first.model_id} cannot hold the statistics of a {first.kind}. "
            "Use the same kind of normaliser as in training."
        )


def _load_states(layers: Iterable[stacks.Layer], states: Mapping[str, Weights]) -> set[str]:
    """Loads the entries of weights_dict that are for transforms other than normalisers. Returns their ids."""
    loaded = set()
    for layer in layers:
        for model_id, weights in states.items():
            if f"{model_id}.".startswith(f"{layer.model_id}.") and isinstance(layer.target, nn.Module):
                if kind_of(layer.target) is None:
                    load_weights(weights, layer.target.get_submodule(model_id[len(layer.model_id) + 1 :]), model_id)
                loaded.add(model_id)
    return loaded


def write_env(env: object, path: str, statistics: ByModel, states: Mapping[str, Weights], freeze: bool) -> None:
    """Stores them in the env's real normalisers."""
    stack = stacks.unwrap(env, path)
    for layer in stack.layers:
        _write_layer(layer, statistics)
        if freeze and (kind := kind_of(layer.target)):
            kind.freeze(layer.target)
    _load_states(stack.layers, states)
    stacks.forget_parents(stack)
    stacks.map_workers(stack, write_env, stack.worker_path, statistics, states, freeze)


def _freeze_layer(layer: stacks.Layer, frozen: Frozen) -> bool:
    """Returns whether clones of the layer are now out of date."""
    target = layer.target
    if (kind := kind_of(target)) is None or not kind.keys(target):
        return False
    is_bypassed = kind.can_substitute(target) and all(is_reward(key) for key, _ in kind.keys(target))
    if not is_bypassed:  # freezing lasts, and training may go on to use an env that it has lent
        kind.freeze(target)
    if not (is_bypassed or (frozen.substitutes and kind.can_substitute(target))):
        _write_layer(layer, frozen.statistics)
        return True
    affines, new = stacks.attached(target, "_rleval_affines")
    affines.clear()
    affines.update(frozen.affines.get(layer.model_id, {}))
    if new:
        kind.substitute(target, affines)
    return new


def real_outputs(
    layer: stacks.Layer, statistics: Mapping[Key, Statistics], series: Mapping[Key, np.ndarray]
) -> dict[Key, list[np.ndarray]]:
    """What a frozen twin of a substituted normaliser gives for each of some values."""
    kind, first = kind_of(layer.target), next(iter(statistics.values()))
    if kind is None or kind.name != first.kind or not kind.can_substitute(layer.target):
        return {}
    _write_layer(
        stacks.Layer(layer.model_id, twin := stacks.unchanged_twin(layer.target)), {layer.model_id: statistics}
    )
    kind.freeze(twin)
    outputs = [kind.run(twin, dict(zip(series, values, strict=True))) for values in zip(*series.values(), strict=True)]
    return {key: [each[key] for each in outputs] for key in outputs[0]}


def _tap(transform: object, keys: Sequence[Key]) -> None:
    """Keeps these entries of each step's output, as they are just before the transform gets them."""
    tapped, new = stacks.attached(transform, "_rleval_tapped")
    step = vars(transform).get("_rleval_step") or stacks.original(transform, "_step")

    def tapping_step(tensordict: TensorDictBase, output: TensorDictBase) -> object:
        tapped.update({key: output[key].clone() for key in keys if key in output})  # a reset has no reward
        return step(tensordict, output)

    if new:
        stacks.override(transform, "_step", tapping_step)


def install(env: object, path: str, frozen: Frozen) -> set[str]:
    """Returns the ids of the states that found their transform."""
    stack = stacks.unwrap(env, path)
    changed = False
    for layer in stack.layers:
        changed |= _freeze_layer(layer, frozen)
        if keys := [key for key, model_id in frozen.taps.items() if model_id == layer.model_id]:
            _tap(layer.target, keys)
    if changed:
        stacks.forget_parents(stack)
    loaded = _load_states(stack.layers, frozen.states)
    return loaded.union(*stacks.map_workers(stack, install, stack.worker_path, frozen))


def read_tap(env: object, path: str, model_id: str, key: Key) -> list[torch.Tensor | None]:
    """The last reward that passed a tap: one tensor for each env that has the tapped layer."""
    stack = stacks.unwrap(env, path)
    for layer in stack.layers:
        if layer.model_id == model_id:
            return [vars(layer.target)["_rleval_tapped"].get(key)]
    return [value for found in stacks.map_workers(stack, read_tap, stack.worker_path, model_id, key) for value in found]
