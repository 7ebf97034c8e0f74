"""Whether each action was inside its space, and allowed by any mask."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.checks.base import Check
from rleval_nb.envs import infos
from rleval_nb.envs.base import ActionSpec
from rleval_nb.envs.batch import Batch
from rleval_nb.records import Finding, as_key, key_label, key_parts
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

TITLE = "The action is legal"
_CHUNK = 256  # steps that are reduced together
_MASK = "action_mask"
Masks = Callable[[Batch, np.ndarray], Sequence[object] | np.ndarray | None]  # one for each row


class _Extremes:
    """Keeps each step as bytes, which is several times faster than anything that NumPy could do with it."""

    def __init__(self, spec: ActionSpec) -> None:
        self.spec, self.actions, self.lives = spec, list[bytes](), list[bytes]()
        self.dtype: np.dtype[np.generic] | None = None
        self.count = self.outside = 0
        self.worst = 0.0

    def reduce(self) -> None:
        if not self.actions or self.spec.bounds is None:
            return
        values, (low, high) = np.frombuffer(b"".join(self.actions), self.dtype), self.spec.bounds
        live = np.frombuffer(b"".join(self.lives), bool)
        self.actions, self.lives, self.count = [], [], self.count + int(np.count_nonzero(live))
        if not self.spec.one_hot and values.min() >= low.max() and values.max() <= high.min():
            return
        values = self.spec.decode(values.reshape(-1, *self.spec.shape)[live])
        is_outside = np.maximum(low - values, values - high) > 1e-6 * np.maximum(np.abs(values), 1)
        self.outside += int(is_outside.reshape(len(values), -1).any(axis=1).sum())
        self.worst = max(self.worst, float(np.abs(values[is_outside]).max(initial=0)))


class Bounds(Check):
    codes, title = ("action-outside",), TITLE

    def on_start(self, setup: Setup, job: Job) -> None:
        self._watched = [_Extremes(spec) for spec in setup.envs.specs.actions if spec.bounds is not None]

    def watches_steps(self) -> bool:
        return bool(self._watched)

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        for each in self._watched:
            values: Any = batch.array(each.spec.key)
            if values.dtype is not each.dtype or len(each.actions) >= _CHUNK:
                each.reduce()
                each.dtype = values.dtype
            each.actions.append(values.tobytes())
            each.lives.append(live.tobytes())

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        for each in self._watched:
            each.reduce()
            if each.outside and each.spec.bounds:
                low, high = each.spec.bounds[0].min(), each.spec.bounds[1].max()
                text = f"'{key_label(each.spec.key)}' was outside the action space, {low:g} to {high:g}, in "
                text += f"{each.outside:,} of {each.count:,} steps, as far as {each.worst:.3g} in size. "
                if each.spec.is_discrete:
                    yield Finding(
                        "action-outside", f"{text}Return scores, or an action counted from the space's start."
                    )
                else:  # most such envs clip for themselves, as they do in training
                    text += "The env got it as it was. If training clips actions, clip them in the policy too."
                    yield Finding("action-outside", text, is_note=True)


def _is_allowed(mask: object, chosen: np.ndarray, choices: int) -> bool | None:
    """For one row, with an index for each agent. None if the mask is not one for these choices."""
    if (flags := np.asarray(as_array(mask))).size != chosen.size * choices:
        return None
    flags = flags.reshape(chosen.size, choices).astype(bool)
    return bool((flags[np.arange(chosen.size), chosen.ravel().clip(0, choices - 1)] | ~flags.any(axis=1)).all())


class Masked(Check):
    """A mask is looked for at the first two steps: among the entries, in the info, and in ``action_masks()``."""

    codes, title = ("masked-action",), TITLE

    def on_start(self, setup: Setup, job: Job) -> None:
        self._envs, self._has_method = setup.envs, setup.layout.has_mask_method
        self._specs = [spec for spec in setup.envs.specs.actions if spec.choices]
        self._sources: dict[int, Masks] = {}
        self._steps = self._masked = self._looks = 0

    def watches_steps(self) -> bool:
        return bool(self._specs)

    def _from_infos(self, batch: Batch, live: np.ndarray) -> Sequence[object]:
        return [info.get(_MASK) if isinstance(info, Mapping) else None for info in self._envs.infos()]

    def _from_method(self, batch: Batch, live: np.ndarray) -> Sequence[object]:
        found = self._envs.by_row(np.flatnonzero(live).tolist(), infos.action_masks)
        return [found.get(row) for row in range(len(live))]

    def _find(self, spec: ActionSpec, batch: Batch, live: np.ndarray) -> Masks | None:
        key = as_key([*key_parts(spec.key)[:-1], _MASK])
        sources: list[Masks] = [partial(lambda key, batch, _: batch.array(key), key), self._from_infos]
        for source in [*sources, self._from_method] if self._has_method else sources:
            if (masks := source(batch, live)) is not None and any(each is not None for each in masks):
                return source
        return None

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        if self._looks < 2:
            self._looks += 1
            found = ((index, self._find(spec, batch, live)) for index, spec in enumerate(self._specs))
            self._sources |= {index: source for index, source in found if source}
        for index, source in self._sources.items():
            spec, masks = self._specs[index], source(batch, live)
            chosen = spec.decode(batch.array(spec.key)).astype(int) - spec.start  # type: ignore[arg-type]
            for row in np.flatnonzero(live).tolist():
                if (
                    masks is not None
                    and (allowed := _is_allowed(masks[row], chosen[row], spec.choices or 0)) is not None
                ):
                    self._steps, self._masked = self._steps + 1, self._masked + (not allowed)

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        if self._masked:
            text = f"The action was one that the env's mask rules out in {self._masked:,} of {self._steps:,} steps. "
            text += "The env got it as it was. If training applies the mask, apply it in the policy too."
            yield Finding("masked-action", text, is_note=True)
