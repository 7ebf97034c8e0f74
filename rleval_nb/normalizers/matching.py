"""Decides which statistics each normaliser of an env gets. It never guesses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from rleval_nb.adapters.weights import Weights
from rleval_nb.errors import EvaluationError, misfit
from rleval_nb.normalizers.registry import kind_named
from rleval_nb.normalizers.statistics import Statistics, pool_leading, read_env
from rleval_nb.records import Finding, is_reward, key_label

# An EnvCreator resets and steps its env once, which is not training.
_INCIDENTAL_SAMPLES = 2


@dataclass
class Match:
    """``applied`` has the statistics for each slot that gets any, under the slot's own id and keys."""

    applied: list[Statistics] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def _cure(slot: Statistics) -> str:
    return f"weights_dict={{'{slot.model_id}': the training normaliser}}"


def _from_training(slots: Sequence[Statistics], offers: Sequence[Statistics]) -> dict[Statistics, Statistics]:
    """Pairs the slots and offers with the same keys: in order if they are equally many, else by kind."""
    pairs: dict[Statistics, Statistics] = {}
    for slot in slots:
        for group in (attrgetter("key", "out_key"), attrgetter("key", "out_key", "kind")):
            own, theirs = ([each for each in side if group(each) == group(slot)] for side in (slots, offers))
            if len(own) == len(theirs):
                pairs.setdefault(slot, theirs[own.index(slot)])
    return pairs


def _from_module(slot: Statistics, siblings: list[Statistics], offers: list[Statistics]) -> Statistics | None:
    by_key = next((offer for offer in offers if offer.key == slot.key), None)
    if by_key or is_reward(slot.key):
        return by_key
    own, theirs = ([each for each in side if not is_reward(each.key)] for side in (siblings, offers))
    if len(own) == len(theirs) == 1:
        return theirs[0]
    raise misfit(
        slot.model_id,
        f"weights_dict['{slot.model_id}'] has no statistics for '{key_label(slot.key)}', only for "
        f"{[key_label(offer.key) for offer in offers]}. Pass a normaliser with the same keys.",
    )


def _from_state(slot: Statistics, state: Weights, training: Statistics | None, match: Match) -> Statistics | None:
    raw = kind_named(slot.kind).from_state(state.flat_state(), slot.key)
    if raw is None:
        if is_reward(slot.key):
            return None
        raise misfit(
            slot.model_id,
            f"weights_dict['{slot.model_id}'] holds no statistics for the {slot.label}. They are extra state, "
            "which TensorDict.from_module leaves out. Pass the normaliser itself, or its state_dict().",
        )
    config = training.config if training and training.kind == slot.kind else slot.config
    if config is slot.config and config:
        settings = ", ".join(f"{name}={value:g}" for name, value in config.items())
        text = f"weights_dict['{slot.model_id}'] is a state dict, which lacks the normaliser's settings, so the "
        text += f"evaluation env's were used ({settings}). Pass the normaliser itself to carry training's."
        match.findings.append(Finding("state-dict-settings", text, is_note=True))
    return replace(slot, raw=raw, config=config, source="weights_dict", frozen=False, pooled=1)


def _own(slot: Statistics, has_training: bool, unreached: str | None, match: Match) -> Statistics:
    """The slot's own statistics, where the snapshot has none for it."""
    if slot.count is not None and slot.count <= _INCIDENTAL_SAMPLES:
        reason = "Pass train_env=, the training env or collector,"
        if unreached:
            reason = f"The workers of train_env cannot be reached: {unreached}. "
            reason += "Create the evaluator before they collect and evaluate before they close,"
        elif has_training:
            reason = "No normaliser of train_env matches it without guessing. Remove it, give both the same keys,"
        raise EvaluationError(f"The evaluation env's {slot.label} has no statistics. {reason} or pass {_cure(slot)}.")
    if slot.count is not None or has_training:
        text = f"The {slot.label} got no statistics from training, so the evaluation env's own were used. "
        text += f"They need not belong to these weights. Pass train_env=, or {_cure(slot)}."
        match.findings.append(Finding("own-statistics", text))
    return slot


def _fitted(slot: Statistics, offer: Statistics) -> Statistics:
    if offer.count == 0:
        raise misfit(
            slot.model_id,
            f"The {offer.label} in {offer.source} has no statistics yet (its count is 0). Step the training env "
            "first. A collector may step a clone of your env: then pass the collector as train_env.",
        )
    offer = replace(offer, model_id=slot.model_id, key=slot.key, out_key=slot.out_key)
    if slot.raw and slot.count is not None:
        shape = next(iter(slot.raw.values())).shape
        offer = pool_leading(offer, offer.affine.loc.ndim - len(shape))
        given = offer.affine.loc.shape
        if offer.count is not None and given != shape[len(shape) - len(given) :]:
            raise misfit(
                slot.model_id,
                f"The statistics for the {slot.label} have shape {given} where {shape} is needed. "
                "Give the evaluation env the same observations as the training env.",
            )
    return offer


def _refuse_unused(offer: Statistics, slots: Sequence[Statistics]) -> None:
    candidates = [slot for slot in slots if not is_reward(slot.key)]
    cure = "Add the same normaliser to the evaluation env, or for load_into to the env that gets the statistics."
    if candidates:
        cure = (
            f"Its normalisers ({', '.join(slot.label for slot in candidates)}) cannot be matched without guessing. "
            f"Give both envs the same ones, or say which is which: {_cure(candidates[0])}."
        )
    raise EvaluationError(
        f"Training has a {offer.label} that the evaluation env lacks, so the policy would get other inputs "
        f"than it was trained on. {cure}"
    )


def _check_finite(statistics: Statistics) -> None:
    affine = statistics.affine.as_divisor()
    broken = ~(np.isfinite(affine.loc) & np.isfinite(affine.scale) & (affine.scale != 0))
    if features := np.flatnonzero(broken)[:5].tolist():
        raise misfit(
            statistics.model_id,
            f"The statistics of the {statistics.label} are not finite for feature {features}. "
            "Either training fed it a NaN, or it has too few samples, or a mean far above the spread caused "
            "float32 cancellation: then normalise in float64, or subtract the offset first.",
        )


def match_statistics(
    env: object, offers: Sequence[Statistics], states: Mapping[str, Weights], has_training: bool, unreached: str | None
) -> Match:
    """``states`` are state dicts, by model id."""
    slots = read_env(env, "env", "evaluation env").statistics  # the env's normalisers as they are
    match = Match()
    addressed = [offer for offer in offers if offer.addressed]
    training = [offer for offer in offers if not offer.addressed]
    pairs = _from_training(slots, training)
    unused = [offer for offer in training if offer not in pairs.values() and not is_reward(offer.key)]

    chosen: dict[Statistics, Statistics | None] = {}
    for slot in slots:
        if given := [offer for offer in addressed if offer.model_id == slot.model_id]:
            chosen[slot] = _from_module(slot, [s for s in slots if s.model_id == slot.model_id], given)
        elif slot.model_id in states:
            chosen[slot] = _from_state(slot, states[slot.model_id], pairs.get(slot), match)
        else:
            chosen[slot] = pairs.get(slot)
            continue
        if unused and slot not in pairs and not is_reward(slot.key):
            unused.pop(0)  # the user has said where this one goes
    ids = {slot.model_id for slot in slots}
    for offer in addressed:
        if offer.model_id not in ids and not is_reward(offer.key):
            raise misfit(
                offer.model_id,
                f"weights_dict['{offer.model_id}'] is a {offer.kind}, but the evaluation env has no normaliser "
                f"there. Its normalisers are: {sorted(ids) or 'none; add the same one'}.",
            )
    if unused:
        _refuse_unused(unused[0], slots)

    for slot, choice in chosen.items():
        if is_reward(slot.key) and kind_named(slot.kind).is_running:
            # Returns bypass it, so it needs no statistics. They are kept for display.
            if choice is not None and choice.count:
                match.applied.append(replace(choice, model_id=slot.model_id))
            continue
        applied = _own(slot, has_training, unreached, match) if choice is None else _fitted(slot, choice)
        _check_finite(applied)
        match.applied.append(applied)
        if applied.pooled > 1:
            text = f"The {applied.label} keeps separate statistics for {applied.pooled} training envs. They were "
            text += "pooled. To keep one set, put one normaliser around the batch: "
            text += "Gymnasium's from wrappers.vector, or TorchRL's with reduce_batch_dims=True."
            match.findings.append(Finding("pooled-statistics", text))
    if unreached and ids.isdisjoint([*states, *(offer.model_id for offer in addressed)]):
        text = f"The workers of train_env cannot be reached: {unreached}. If they hold a normaliser, it was not "
        text += "applied: pass it in weights_dict."
        match.findings.append(Finding("unreachable-workers", text))
    return match
