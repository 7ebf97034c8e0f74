"""The entries of weights_dict besides the policy: copying them, and holding them until they are given again."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import nn
from torchrl.envs import Compose, Transform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.weights import Weights, copy_weights
from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.normalizers.statistics import Statistics, by_model, read_env, read_layer
from rleval_nb.snapshot.contents import Contents
from rleval_nb.snapshot.snapshot import Snapshot

Entry = tuple[list[Statistics], dict[str, Weights]]


def _split_stack(model_id: str, weights: Weights) -> dict[str, Weights]:
    """Splits the state of a whole Compose into one state for each transform."""
    parts: dict[str, Weights] = {}
    for group in ("tensors", "extra_state"):
        for name, value in getattr(weights, group).items():
            found = re.fullmatch(r"transforms\.(\d+)\.?(.*)", name)
            index, rest = found.groups() if found else ("0", name)
            getattr(parts.setdefault(f"{model_id}[{index}]", Weights({})), group)[rest] = value
    return parts


def capture_entry(model_id: str, value: object) -> Entry:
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


def with_entries(contents: Contents, others: Mapping[str, Entry]) -> Contents:
    statistics = [each for found, _ in others.values() for each in found]
    states = {key: state for _, found in others.values() for key, state in found.items()}
    replaced = {each.model_id for each in statistics} | states.keys()
    kept = [each for each in contents.statistics if not each.addressed or each.model_id not in replaced]
    sources = {**contents.sources, "statistics": "weights_dict"} if others else contents.sources
    return replace(contents, statistics=(*kept, *statistics), states={**contents.states, **states}, sources=sources)


def _entries_of(contents: Contents) -> dict[str, Entry]:
    """One for each transform, however they were given."""
    addressed = by_model(each for each in contents.statistics if each.addressed)
    entries: dict[str, Entry] = {model_id: (list(found.values()), {}) for model_id, found in addressed.items()}
    return entries | {model_id: ([], {model_id: state}) for model_id, state in contents.states.items()}


class LastEntries:
    """As in TorchRL, an entry holds until it is given again. One that did not fit gives way to the last that did."""

    def __init__(self) -> None:
        self._given: dict[str, Entry] = {}
        # The engine's thread swaps these two, and only the caller's the one above.
        self._fitting: dict[str, Entry] = {}
        self._unfit: dict[str, Entry] = {}

    def update(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Gives the earlier ones that still hold."""
        fitting, unfit = self._fitting, self._unfit
        held = {key: fitting.get(key) if unfit.get(key) == entry else entry for key, entry in self._given.items()}
        stale = {key: entry for key, entry in held.items() if entry and not any(map(key.startswith, entries))}
        self._given = stale | _entries_of(with_entries(Contents(None), entries))
        return stale

    def did_fit(self, contents: Contents) -> None:
        self._fitting = self._fitting | _entries_of(contents)

    def did_not_fit(self, contents: Contents, blamed: str) -> None:
        self._unfit = self._unfit | {key: each for key, each in _entries_of(contents).items() if key.startswith(blamed)}
