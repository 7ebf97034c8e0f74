"""Turns the arguments of a request into a snapshot."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import Compose, Transform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.weights import Weights, completed, copy_weights
from rleval_nb.agents import registry as agents
from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.normalizers.statistics import Statistics, TrainingStatistics, by_model, read_env, read_layer
from rleval_nb.records import Finding
from rleval_nb.snapshot.snapshot import Contents, Snapshot

WeightsLike: TypeAlias = nn.Module | TensorDictBase | Mapping[str, object] | Snapshot
_WEIGHT_TYPES = (nn.Module, TensorDictBase, Mapping, Snapshot, *stacks.ENV_TYPES)
_Entry = tuple[list[Statistics], dict[str, Weights]]  # of weights_dict


@dataclass(frozen=True)
class Given:
    """The weights of one request, as the user gave them."""

    policy: object = None
    others: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def from_arguments(cls, weights: object, weights_dict: Mapping[str, object] | None) -> "Given":
        if weights_dict is not None and not isinstance(weights_dict, Mapping):
            raise TypeError("weights_dict must map model ids, such as 'policy' or 'env.transform[0]', to weights.")
        others = dict(weights_dict or {})
        policy = others.pop("policy", weights)
        for name, value in {"weights": policy, **others}.items():
            is_policy = name == "weights" and (value is None or agents.has_state(value))
            if not is_policy and not isinstance(value, _WEIGHT_TYPES):
                hint = " To give a step, write step=." if isinstance(value, int) else ""
                kinds = "a module, a TensorDict, a state dict or a Snapshot"
                raise TypeError(f"{name} must be {kinds}, not a {type(value).__name__}.{hint}")
        return cls(policy, others)

    @property
    def is_live(self) -> bool:
        """Whether reading it again gives newer values."""
        return self.policy is None or agents.has_state(self.policy)


def _split_stack(model_id: str, weights: Weights) -> dict[str, Weights]:
    """Splits the state of a whole Compose into one state for each transform."""
    parts: dict[str, Weights] = {}
    for group in ("tensors", "extra_state"):
        for name, value in getattr(weights, group).items():
            found = re.fullmatch(r"transforms\.(\d+)\.?(.*)", name)
            index, rest = found.groups() if found else ("0", name)
            getattr(parts.setdefault(f"{model_id}[{index}]", Weights({})), group)[rest] = value
    return parts


def _capture_other(model_id: str, value: object) -> _Entry:
    if not isinstance(model_id, str) or not (model_id == "env" or model_id.startswith("env.")):
        raise EvaluationError(
            f"weights_dict has the unknown model id {model_id!r}. Use 'policy', or a transform of the "
            "evaluation env such as 'env.transform[0]'."
        )
    if isinstance(value, Snapshot):
        found = [each for each in value._contents.statistics if each.model_id.startswith(model_id)]
        states = {key: state for key, state in value._contents.states.items() if key.startswith(model_id)}
        if not found and not states:
            raise EvaluationError(f"The Snapshot in weights_dict has nothing for '{model_id}'. Pass it as weights=.")
        return [replace(each, source="weights_dict", addressed=True) for each in found], states
    if model_id == "env":
        if isinstance(value, stacks.ENV_TYPES):
            return read_env(value, "env", "weights_dict").statistics, {}
        model_id = "env.transform"
    whole_stack = model_id.endswith(".transform")
    if isinstance(value, Compose) or (isinstance(value, Transform) and whole_stack):
        layers = list(stacks.transform_layers(value, model_id))
    elif isinstance(value, nn.Module) or kind_of(value):
        layers = [stacks.Layer(model_id, value)]
    else:
        copied = copy_weights(value)
        return [], _split_stack(model_id, copied) if whole_stack else {model_id: copied}
    statistics = [each for layer in layers for each in read_layer(layer, "weights_dict")]
    copies = {layer.model_id: copy_weights(layer.target) for layer in layers if not kind_of(layer.target)}
    return statistics, {key: state for key, state in copies.items() if state.tensors or state.extra_state}


def _with(contents: Contents, others: Mapping[str, _Entry]) -> Contents:
    statistics = [each for found, _ in others.values() for each in found]
    states = {key: state for _, found in others.values() for key, state in found.items()}
    replaced = {each.model_id for each in statistics} | states.keys()
    kept = [each for each in contents.statistics if not each.addressed or each.model_id not in replaced]
    sources = {**contents.sources, "statistics": "weights_dict"} if others else contents.sources
    return replace(contents, statistics=(*kept, *statistics), states={**contents.states, **states}, sources=sources)


class Sources:
    """The live policy and training env, which are only ever read, and the weights and the step given last."""

    def __init__(self, policy: object, train_env: object) -> None:
        self.policy = policy if agents.has_state(policy) else None
        self._from_factory = policy is None
        self.training = None if train_env is None else TrainingStatistics(train_env)
        self.step: int | None = None
        self._last_policy: object = None  # a live one, or Weights
        self._last_others: dict[str, _Entry] = {}

    def is_training_env(self, env: object) -> bool:
        return self.training is not None and self.training.is_part_of(env)

    def step_for(self, given: Given) -> int | None:
        own = given.policy.step if isinstance(given.policy, Snapshot) else None
        return self.step if own is None else own

    def _live(self, given: Given) -> object:
        source = next((each for each in (given.policy, self.policy, self._last_policy) if each is not None), None)
        return source if agents.has_state(source) else None

    def live_module(self, given: Given) -> nn.Module | None:
        """The module that capturing ``given`` would read."""
        return source if isinstance(source := self._live(given), nn.Module) else None

    def needs_training_thread(self, given: Given) -> bool:
        """Whether no other thread can capture ``given`` whole. Only a module's updates can be watched."""
        if not isinstance(self._live(given), nn.Module | None):
            return True
        return self.training is not None and self.training.needs_training_thread

    def _policy_weights(self, source: object) -> tuple[str, Weights | None, list[Finding]]:
        label = "policy" if source is None or source is self.policy else "weights"
        if source is None:
            source = self._last_policy if self._from_factory else self.policy
            label = "the weights given last" if self._from_factory else label
        if source is None:
            return "policy_factory" if self._from_factory else label, None, []
        kind = agents.kind_of(source)
        copied = source if isinstance(source, Weights) else kind.capture(source) if kind else copy_weights(source)
        if self._from_factory:
            self._last_policy = source if kind else copied
        if isinstance(self.policy, nn.Module) and source is not self.policy:
            return label, *completed(copied, self.policy)
        return label, copied, []

    def capture(self, given: Given, step: int | None) -> Snapshot:
        others = {model_id: _capture_other(model_id, value) for model_id, value in given.others.items()}
        if isinstance(given.policy, Snapshot):
            contents = given.policy._contents
            if self._from_factory and contents.policy is not None:
                self._last_policy = contents.policy
            return Snapshot(_with(replace(contents, sources={**contents.sources, "weights": "snapshot"}), others), step)
        label, weights, findings = self._policy_weights(given.policy)
        contents = Contents(weights, sources={"weights": label})
        if self.training is None:
            last = self._last_others  # as in TorchRL, an entry of weights_dict holds until it is given again
            if stale := sorted(key for key in last if not any(map(key.startswith, others))):
                text = f"{stale} kept the values of an earlier request. Pass them each time, or pass train_env=."
                findings.append(Finding("stale-weights-dict", text))
            others = {key: last[key] for key in stale} | others
        else:
            reading, sources = self.training.read(), {"weights": label, "statistics": "train_env"}
            contents = Contents(weights, tuple(reading.statistics), sources=sources, unreached=reading.unreached)
            findings += [] if others else self.training.uncaptured()
        return Snapshot(_with(replace(contents, findings=tuple(findings)), others), step)

    def remember(self, snapshot: Snapshot) -> None:
        """Keeps the entries of weights_dict that have worked, for requests that leave them out."""
        contents = snapshot._contents
        addressed = by_model(each for each in contents.statistics if each.addressed)
        last: dict[str, _Entry] = {model_id: (list(found.values()), {}) for model_id, found in addressed.items()}
        self._last_others = last | {model_id: ([], {model_id: state}) for model_id, state in contents.states.items()}
