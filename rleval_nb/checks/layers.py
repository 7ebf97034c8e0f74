"""Whether the evaluation env treats observations and actions as the training env does."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

import numpy as np

from rleval_nb.adapters.fingerprints import differing
from rleval_nb.adapters.source import ANY_KEY
from rleval_nb.checks.base import Check
from rleval_nb.envs.batch import Batch
from rleval_nb.envs.traits import Traits, has_state, read_traits
from rleval_nb.errors import listed
from rleval_nb.records import Finding, Key, key_parts
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

_MOVING = "attributes that move"  # in Setup.remembered
_CURE = "Give both envs the same layers, or mute this if the difference is meant."


def _overlap(a: Collection[Key], b: Collection[Key]) -> bool:
    if ANY_KEY in a or ANY_KEY in b:
        return bool(a and b)
    return any(key_parts(x)[-1] in key_parts(y) or key_parts(y)[-1] in key_parts(x) for x in a for y in b)


def _effects(layers: Sequence[Traits], reads: Sequence[Key]) -> dict[int, str]:
    """By the layer's id, what it changes of all that the policy gets or gives."""
    needed, found = set(reads or [ANY_KEY]), {}
    for layer in reversed(layers):
        if _overlap(layer.writes, needed):
            needed |= layer.reads
            found[id(layer)] = "observations"
        elif layer.changes_actions:
            found[id(layer)] = "actions"
    return found


def _paired(training: Sequence[Traits], own: Sequence[Traits], effects: Collection[int]) -> list[tuple[Traits, Traits]]:
    """By name and in order, those with an effect first."""
    free, pairs = sorted(own, key=lambda each: id(each) not in effects), []
    for layer in sorted(training, key=lambda each: id(each) not in effects):
        if (twin := next((each for each in free if each.name == layer.name), None)) is not None:
            free = [each for each in free if each is not twin]
            pairs.append((layer, twin))
    return pairs


def _only_in_training(layer: Traits, effect: str | None) -> Iterator[Finding]:
    text = f"train_env has {layer.name} at {layer.model_id}, which the evaluation env lacks."
    if effect:
        yield Finding("missing-layer", f"{text} It changes the {effect}. {_CURE}")
    elif layer.has_tensors and not (layer.reads or layer.writes):
        text = f"train_env has state in {layer.name} at {layer.model_id}, which the evaluation env lacks."
        yield Finding(
            "uncaptured-transform", f"{text} If the policy depends on it, add it, and pass it in weights_dict."
        )
    elif layer.is_opaque or layer.state:
        doubt = "Its source does not tell what it does" if layer.is_opaque else "It has state of its own"
        yield Finding("missing-layer", f"{text} {doubt}, and nothing shows that it changes the task.", is_note=True)


def _shown(name: str, training: Traits, own: Traits) -> str:
    theirs, ours = training.settings[name][1], own.settings[name][1]
    return f"{name} is {ours} here and {theirs} there" if theirs and ours else f"{name} differs"


class Layers(Check):
    codes = ("missing-layer", "different-layer", "uncaptured-transform", "unreachable-workers")
    title = "The env is training's"

    def on_start(self, setup: Setup, job: Job) -> None:
        self._env, self._looks = setup.envs.instances.first, list[Sequence[Traits]]()
        self._watches = job.contents.training_layers is not None and has_state(setup.traits)

    def watches_steps(self) -> bool:
        return self._watches

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        if not self._looks:
            self._looks.append(read_traits(self._env) or ())

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return job.contents.training_layers is not None

    def _own_layers(self, setup: Setup) -> tuple[Sequence[Traits], set[tuple[str, str]]]:
        """As they are now, and those of their attributes that evaluation has ever been seen to change."""
        now = (read_traits(self._env) or ()) if self._watches else setup.traits
        moving = setup.remembered.setdefault(_MOVING, set())
        for look in (setup.traits, *self._looks) if self._watches else ():
            for before, after in zip(look, now, strict=True):
                names = differing(before.state, after.state) + differing(before.settings, after.settings)
                moving.update((after.model_id, name) for name in (*names, *after.state.keys() - before.state.keys()))
        return now, moving

    def _differences(self, theirs: Traits, ours: Traits, moving: Collection[tuple[str, str]]) -> Iterator[Finding]:
        settings, state = (
            [name for name in differing(a, b) if (ours.model_id, name) not in moving]
            for a, b in ((theirs.settings, ours.settings), (theirs.state, ours.state))
        )
        where = f"{ours.name} at {ours.model_id}"
        if settings:
            text = f"{where} is not as in train_env: {', '.join(_shown(name, theirs, ours) for name in settings)}."
            yield Finding("different-layer", f"{text} {_CURE}")
        elif state:
            text = f"{where} has other state than in train_env, in {listed(state)}, which no snapshot holds. Use a "
            text += "supported normaliser, or keep it in a transform's buffers and pass that in weights_dict."
            yield Finding("uncaptured-transform", text)

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        training, (own, moving) = job.contents.training_layers or (), self._own_layers(setup)
        effects = _effects(training, setup.agent.reads) | _effects(own, setup.agent.reads)
        pairs = _paired(training, own, effects)
        paired = {id(layer) for pair in pairs for layer in pair}
        for layer in (each for each in training if id(each) not in paired and not each.is_normalizer):
            yield from _only_in_training(layer, effects.get(id(layer)))
        for layer in (each for each in own if id(each) not in paired and not each.is_normalizer):
            if (effect := effects.get(id(layer))) and not (effect == "actions" and layer.name.startswith("Clip")):
                text = f"The evaluation env has {layer.name} at {layer.model_id}, which train_env lacks."
                yield Finding("different-layer", f"{text} It changes the {effect}. {_CURE}")
        pairs = [pair for pair in pairs if any(id(layer) in effects for layer in pair)]
        for theirs, ours in pairs:
            if not any(f"{given}.".startswith(f"{ours.model_id}.") for given in job.contents.states):
                yield from self._differences(theirs, ours, moving)
        places = {id(layer): place for side in (training, own) for place, layer in enumerate(side)}
        for (a, own_a), (b, own_b) in combinations(pairs, 2):
            interact = _overlap(a.writes, b.writes) or (a.changes_actions and b.changes_actions)
            if interact and (places[id(a)] < places[id(b)]) != (places[id(own_a)] < places[id(own_b)]):
                text = f"The evaluation env has {own_a.name} and {own_b.name} in another order than train_env."
                yield Finding("different-layer", f"{text} {_CURE}")
