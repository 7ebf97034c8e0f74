"""Turns the arguments of a request into a snapshot."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensordict import TensorDictBase
from torch import nn

from rleval_nb.adapters import stacks
from rleval_nb.adapters.copies import parts_of
from rleval_nb.adapters.torch_internals import uncompiled
from rleval_nb.adapters.weights import Weights, completed, copy_weights
from rleval_nb.agents import registry as agents
from rleval_nb.agents.acting import Acting
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Finding, is_reward
from rleval_nb.snapshot.contents import Contents
from rleval_nb.snapshot.entries import Entry, LastEntries, capture_entry, with_entries
from rleval_nb.snapshot.rewinds import Rewinds
from rleval_nb.snapshot.snapshot import Snapshot
from rleval_nb.snapshot.training import Training
from rleval_nb.snapshot.variables import Variables

WeightsLike: TypeAlias = object  # a policy, a TensorDict, a state dict or a Snapshot
_WEIGHT_TYPES = (nn.Module, TensorDictBase, Mapping, Snapshot, *stacks.ENV_TYPES)


@dataclass(frozen=True)
class Given:
    """The weights of one request, as the user gave them."""

    policy: object = None
    others: Mapping[str, object] = field(default_factory=dict)
    is_click: bool = False

    @classmethod
    def from_arguments(
        cls, weights: object, weights_dict: Mapping[str, object] | None, acting: Acting | None
    ) -> "Given":
        if weights_dict is not None and not isinstance(weights_dict, Mapping):
            raise TypeError("weights_dict must map model ids, such as 'policy' or 'env.transform[0]', to weights.")
        others = dict(weights_dict or {})
        policy = uncompiled(others.pop("policy", weights))
        if acting is not None and not isinstance(policy, Snapshot | None):
            policy = acting.given(policy)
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

    def entries(self) -> dict[str, Entry]:
        return {model_id: capture_entry(model_id, value) for model_id, value in self.others.items()}


class Sources:
    """The live policy and training env, which are only ever read, and the weights and the step given last."""

    def __init__(self, policy: object, train_env: object) -> None:
        self._code = uncompiled(policy)
        self.policy = self._code if agents.has_state(policy) else None
        self._variables = Variables(policy.state if isinstance(policy, Acting) else policy)
        self._from_factory, self._train_env = policy is None, train_env
        self._training: Training | None = None
        self._training_for(None)
        self.step: int | None = None
        self.rewinds = Rewinds()
        self.last_entries = LastEntries()
        self._last_policy: object = None  # a live one, Weights or a Snapshot

    def given(self, weights: object, weights_dict: Mapping[str, object] | None) -> Given:
        return Given.from_arguments(weights, weights_dict, self._code if isinstance(self._code, Acting) else None)

    def apart(self) -> "Sources":
        """For weights that later requests are not to fall back on, such as a checkpoint's."""
        other = copy.copy(self)
        other.last_entries = copy.copy(self.last_entries)
        return other

    def follow(self, model: Any) -> None:
        """Makes sure that snapshots follow the training of this Stable-Baselines3 model."""
        if self._from_factory:
            self._last_policy = model
            return
        own = self.policy.state if isinstance(self.policy, Acting) else self.policy
        if set(map(id, parts_of(own))).isdisjoint(map(id, model.policy.parameters())):
            raise ValueError("This callback's evaluator watches another policy. Create an Evaluator for this model.")

    def _training_for(self, policy: object) -> Training | None:
        """A model that is given has an env of its own, and the evaluator's may have got another."""
        sources = (self._train_env, *map(agents.training_env, (policy, self.policy)))
        if (source := next((each for each in sources if each is not None), None)) is None:
            return None
        if self._training is None or self._training.source is not source:
            self._training = Training(source)
        return self._training

    @property
    def has_train_env(self) -> bool:
        return self._train_env is not None

    @property
    def training(self) -> Training | None:
        return self._training_for(self._last_policy if agents.has_state(self._last_policy) else None)

    def is_training_env(self, env: object) -> bool:
        return self._training is not None and self._training.statistics.is_part_of(env)

    def _outside(self, given: Given, weights: Weights | None) -> dict[str, int]:
        code = self._live(given) if self._from_factory else self._code
        with suppress(Exception):
            return kind.outside(code, weights) if (kind := agents.kind_of(code)) else {}
        return {}

    def _doubt(self, live: object, training: Training | None) -> str | None:
        policy = self.policy if live is None else live
        return kind.normalizer_doubt(policy, training is not None) if (kind := agents.kind_of(policy)) else None

    def _borrowed_statistics(self, live: object, contents: Contents) -> list[Finding]:
        is_loaded = live is not None and self._train_env is None and agents.training_env(live) is None
        text = "The given model has no env, so it was scored with the normaliser statistics that the evaluator's model "
        text += "has now. Load it with its own, as in load(path, env=VecNormalize.load(statistics_path, venv))."
        normalizes = any(not is_reward(each.key) for each in contents.statistics)
        return [Finding("newer-statistics", text)] if is_loaded and normalizes else []

    def step_for(self, given: Given) -> int | None:
        own = given.policy.step if isinstance(given.policy, Snapshot) else None
        return self.step if own is None else own

    def is_old(self, given: Given) -> bool:
        """Whether its weights are a Snapshot's, which say nothing of where training is."""
        return isinstance(self._last_policy if given.policy is None else given.policy, Snapshot)

    def _live(self, given: Given) -> object:
        source = next((each for each in (given.policy, self.policy, self._last_policy) if each is not None), None)
        return source if agents.has_state(source) else None

    def live_module(self, given: Given) -> nn.Module | None:
        """The module that capturing ``given`` would read."""
        return source if isinstance(source := self._live(given), nn.Module) else None

    def rebound(self, given: Given) -> Finding | None:
        """Says so if ``given`` stands for a policy that the notebook has replaced."""
        return self._variables.rebound(given.is_click) if given.policy is None else None

    def needs_training_thread(self, given: Given) -> bool:
        """Whether no other thread can capture ``given`` whole. Only a module's updates can be watched."""
        if not isinstance(self._live(given), nn.Module | None):
            return True
        return self._training is not None and self._training.statistics.needs_training_thread

    def _policy_weights(self, source: object) -> tuple[str, Weights | None, list[Finding]]:
        is_own = isinstance(source, Acting) and source.state is getattr(self.policy, "state", None)
        label = "policy" if source is None or source is self.policy or is_own else "weights"
        if source is None:
            source = self._last_policy if self._from_factory else self.policy
            label = "the weights given last" if self._from_factory else label
        if source is None:
            return "policy_factory" if self._from_factory else label, None, []
        if isinstance(source, Snapshot):
            return label, source._contents.policy, []
        if self._from_factory:
            self._last_policy = source  # lets go of the last copy, before the next is made
        kind = agents.kind_of(source)
        copied = source if isinstance(source, Weights) else kind.capture(source) if kind else copy_weights(source)
        if self._from_factory and not kind:
            self._last_policy = copied
        if isinstance(self.policy, nn.Module) and source is not self.policy:
            return label, *completed(copied, self.policy)
        return label, copied, []

    def _contents_of(self, snapshot: Snapshot) -> Contents:
        contents = snapshot._contents
        if contents.policy is None and isinstance(self.policy, nn.Module) and list(self.policy.parameters()):
            raise EvaluationError("The snapshot has no weights. Pass the weights that it should be scored with.")
        if self._from_factory and contents.policy is not None and not agents.has_state(self._last_policy):
            self._last_policy = snapshot
        return replace(contents, sources={**contents.sources, "weights": "snapshot"}, normalizers=())

    def capture(self, given: Given, step: int | None) -> Snapshot:
        others = given.entries()
        stale = self.last_entries.update(others)
        if isinstance(given.policy, Snapshot):
            return Snapshot(with_entries(self._contents_of(given.policy), others), step)
        label, weights, findings = self._policy_weights(given.policy)
        findings += filter(None, [self.rebound(given)])
        contents, live = Contents(weights, sources={"weights": label}), self._live(given)
        if (training := self._training_for(live)) is not None:
            contents = training.added_to(contents)
            findings += [] if others else self._borrowed_statistics(live, contents)
        elif stale:
            text = f"{sorted(stale)} kept the values of an earlier request. Pass them each time, or pass train_env=."
            findings.append(Finding("stale-weights-dict", text))
            others = stale | others
        contents = replace(contents, outside=self._outside(given, weights), doubt=self._doubt(live, training))
        return Snapshot(with_entries(replace(contents, findings=tuple(findings)), others), step)

    def remember(self, given: Given) -> None:
        """For a request that was turned away: what it gave still holds for the next."""
        with suppress(Exception):  # there is no evaluation to fail
            self.last_entries.update(given.entries())
            if self._from_factory and agents.has_state(given.policy):
                self._last_policy = given.policy
