"""Whether the NumPy shortcuts give what the real policy, transforms and normalisers give."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.checks.base import Check, Remedied
from rleval_nb.checks.evidence import Spread
from rleval_nb.envs.batch import Step
from rleval_nb.normalizers.freezing import real_outputs
from rleval_nb.normalizers.statistics import Statistics, by_model
from rleval_nb.records import Finding, is_reward
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Remedy, Setup

_ROUNDING = 1e-3


def _remedied(remedy: Remedy, part: str) -> Remedied:
    text = f"The shortcut for {part} gave other values than the real one, which is used in its place. That is slower."
    return Remedied(remedy, Finding("untrue-shortcut", text, is_note=True))


def _seen(statistics: Statistics, outcome: Outcome) -> np.ndarray:
    """The lowest and the highest value of each feature that the normaliser was given."""
    moments, affine = outcome.inputs.get((statistics.model_id, statistics.key)), statistics.affine
    summary = moments.summary() if moments else None
    outputs = np.ones((2, affine.loc.size)) * [[-1], [2]] if summary is None else summary[2:]
    return affine.inverse()(outputs.reshape(2, *affine.loc.shape).astype(affine.loc.dtype))


def _untrue_normalizer(setup: Setup, outcome: Outcome) -> str | None:
    applied = by_model(each for each in outcome.statistics if not is_reward(each.key))
    layers = {layer.model_id: layer for s in stacks.local_stacks(setup.envs.instances.first) for layer in s.layers}
    for model_id in applied.keys() & layers.keys():
        found = applied[model_id]
        seen = {key: _seen(each, outcome) for key, each in found.items()}
        for key, real in real_outputs(layers[model_id], found, seen).items():
            ours = found[key].affine(seen[key])
            if not all(np.allclose(a, b, _ROUNDING, _ROUNDING) for a, b in zip(ours, real, strict=True)):
                return f"the {found[key].label}"
    return None


class Shortcuts(Check):
    codes, title, is_costly = ("untrue-shortcut",), "The shortcut is true", True

    def on_start(self, setup: Setup, job: Job) -> None:
        self._envs, self._trials = setup.envs, Spread[Callable[[], str | None]]()

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        if trial := self._envs.shortcut_trial(live):
            self._trials.add(trial)

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return bool(setup.agent.took_shortcuts or outcome.statistics or list(self._trials))

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        if Remedy.REAL_TRANSFORMS not in setup.remedies:
            untrue = _untrue_normalizer(setup, outcome) or next(filter(None, (t() for t in self._trials)), None)
            if untrue:
                raise _remedied(Remedy.REAL_TRANSFORMS, untrue)
        if setup.agent.took_shortcuts and setup.agent.may_take_shortcuts:
            ours = self.evidence.ask()
            with self.evidence.without_shortcuts():
                real = self.evidence.ask()
                if ours.gap(real) > _ROUNDING and self.evidence.ask().gap(real) <= _ROUNDING:
                    raise _remedied(Remedy.REAL_POLICY, "the policy")
        yield from ()
