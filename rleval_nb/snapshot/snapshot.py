"""Weights and normaliser statistics from one instant."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from rleval_nb.adapters import envs
from rleval_nb.adapters.normalizers import kind_of
from rleval_nb.errors import EvaluationError
from rleval_nb.findings import Finding
from rleval_nb.records import Key
from rleval_nb.snapshot.matching import match_statistics
from rleval_nb.snapshot.statistics import Statistics, TrainingStatistics, read_env
from rleval_nb.snapshot.weights import Weights, check_fit, load_weights


@dataclass(frozen=True, eq=False)
class Contents:
    """What a snapshot holds."""

    policy: Weights | None  # None if a policy_factory was never given weights
    statistics: tuple[Statistics, ...] = ()
    states: Mapping[str, Weights] = field(default_factory=dict)  # other entries of weights_dict
    sources: Mapping[str, str] = field(default_factory=dict)
    unreached: str | None = None
    findings: tuple[Finding, ...] = ()

    def as_applied(self, applied: Sequence[Statistics]) -> "Contents":
        """With exactly the statistics that an evaluation applied, addressed by key to fit any env."""
        constant = ("evaluation env", None)
        statistics = tuple(replace(each, addressed=False) for each in applied if (each.source, each.count) != constant)
        covered = {each.model_id for each in applied}
        return replace(self, statistics=statistics, states={k: v for k, v in self.states.items() if k not in covered})


def by_model(statistics: Iterable[Statistics]) -> dict[str, dict[Key, Statistics]]:
    grouped: dict[str, dict[Key, Statistics]] = defaultdict(dict)
    for each in statistics:
        grouped[each.model_id][each.key] = each
    return dict(grouped)


def write_statistics(target: Any, statistics: Mapping[Key, Statistics]) -> None:
    """Stores statistics in a real normaliser."""
    kind, first = kind_of(target), next(iter(statistics.values()))
    assert kind is not None
    if kind.name == first.kind:
        kind.write(target, {key: each.raw for key, each in statistics.items()}, first.config)
    elif kind.name == "ObservationNorm" and len(statistics) == 1:
        affine = first.affine
        raw = {"loc": affine.loc, "scale": affine.scale, "standard_normal": np.array(True)}
        kind.write(target, {first.key: raw}, {})
    else:
        raise EvaluationError(
            f"The {kind.name} at {first.model_id} cannot hold the statistics of a {first.kind}. "
            "Use the same kind of normaliser as in training."
        )


def load_states(layers: Iterable[envs.Layer], states: Mapping[str, Weights]) -> set[str]:
    """Loads the entries of weights_dict that are for transforms other than normalisers. Returns their ids."""
    loaded = set()
    for layer in layers:
        for model_id, weights in states.items():
            inside = model_id.startswith(f"{layer.model_id}.")
            if (inside or model_id == layer.model_id) and isinstance(layer.target, nn.Module):
                if kind_of(layer.target) is None:
                    module = layer.target.get_submodule(model_id[len(layer.model_id) + 1 :])
                    load_weights(weights, module, model_id)
                loaded.add(model_id)
    return loaded


def _write_env(env: Any, path: str, statistics: list[Statistics], states: Mapping[str, Weights], freeze: bool) -> None:
    stack = envs.unwrap(env, path)
    grouped = by_model(statistics)
    for layer in stack.layers:
        if layer.model_id in grouped:
            write_statistics(layer.target, grouped[layer.model_id])
        if freeze and (kind := kind_of(layer.target)):
            kind.freeze(layer.target)
    load_states(stack.layers, states)
    envs.forget_parents(stack)
    envs.map_workers(stack, _write_env, stack.worker_path, statistics, states, freeze)


class Snapshot:
    """A private copy of a policy's state and of its normalisers' statistics, taken at ``step``.

    Get one from ``evaluator.snapshot()`` or ``run.snapshot(result)``.
    """

    def __init__(self, contents: Contents, step: int | None) -> None:
        self._contents = contents
        self.step = step

    def load_into(self, policy: nn.Module, env: Any = None, *, freeze: bool = True) -> None:
        """Restores the weights into ``policy`` and the statistics into the normalisers of ``env``.

        The normalisers are left frozen, as in evaluation. To train on from here, pass ``freeze=False``.
        """
        contents = self._contents
        if contents.policy is not None:
            check_fit(contents.policy, policy)
        elif isinstance(policy, nn.Module) and list(policy.parameters()):
            raise EvaluationError("This snapshot has no weights: policy_factory's own were evaluated. Call it again.")
        if env is not None:
            env = TrainingStatistics(env).env
            envs.start_workers(envs.unwrap(env))
            slots = read_env(env, "env", "evaluation env").statistics
            match = match_statistics(slots, contents.statistics, contents.states, bool(contents.statistics))
            _write_env(env, "env", match.applied, contents.states, freeze)
        if contents.policy is not None:
            load_weights(contents.policy, policy)

    def __repr__(self) -> str:
        contents = self._contents
        tensors = len(contents.policy.tensors) if contents.policy else 0
        return f"Snapshot(step={self.step}, tensors={tensors}, normalised keys={len(contents.statistics)})"
