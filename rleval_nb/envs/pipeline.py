"""An env's transforms as one series of operations on a batch of arrays, around a step of what is beneath them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.envs.parity import Sample
from rleval_nb.envs.real_transforms import RealTransform
from rleval_nb.envs.transforms import Forward, Inverse, Operation
from rleval_nb.records import Key

Simulate = Callable[[ArrayBatch, np.ndarray], ArrayBatch]  # from the actions and the live rows to the outcome


class Stage(NamedTuple):
    """One transform, and how it is run."""

    model_id: str
    level: str  # names its TransformedEnv, all of whose transforms see the same previous step
    layer: stacks.Layer | None = None  # if a shortcut stands for it, and it is in this process
    real: RealTransform | None = None
    frames: int = 1  # of a frame skip, for which the stages beneath it are run again
    operation: Operation = Operation()


class _Program(NamedTuple):
    inverses: list[tuple[str, list[Inverse]]]  # by level, outermost first
    forwards: list[tuple[str, Forward, stacks.Layer | None]]  # each with its level, and with a shortcut's layer


class Pipeline:
    """For one round. It keeps the order of TransformedEnv: all inverses, the step, and then each ``_step``.

    With ``is_wide``, rewards come as float64. Real transforms get them as float32, as they do in TorchRL.
    """

    def __init__(self, stages: Sequence[Stage], taps: Mapping[Key, str], simulate: Simulate, is_wide: bool) -> None:
        self._taps, self._simulate = taps, simulate
        self._narrows_at = next((stage for stage in stages if stage.real and is_wide), None)
        self._live = np.zeros(0, bool)  # the rows that the last call of simulate stepped
        self._wide: np.ndarray | None = None
        self.tapped: dict[Key, np.ndarray] = {}  # the rewards that count in place of the last outcome's
        self.samples: list[Sample] = []  # what the shortcuts were given in the last step
        self._all = self._program(stages)

    def _program(self, stages: Sequence[Stage]) -> _Program:
        inverses: dict[str, list[Inverse]] = {}
        forwards: list[tuple[str, Forward, stacks.Layer | None]] = []
        for index, stage in enumerate(stages):
            (forward, inverse), level, layer = stage.operation, stage.level, stage.layer
            before: list[Forward] = [partial(self._tap, key) for key, at in self._taps.items() if at == stage.model_id]
            before += [self._narrow] if stage is self._narrows_at else []
            before += [partial(self._skip, stage.frames, self._program(stages[:index]))] if stage.frames > 1 else []
            forwards += [(level, each, None) for each in before] + ([(level, forward, layer)] if forward else [])
            own = inverses.setdefault(level, [])
            own[:0] = [partial(self._sampled, layer, inverse) if layer else inverse] if inverse else []
        return _Program(list(inverses.items())[::-1], forwards)

    def _sampled(self, layer: stacks.Layer, inverse: Inverse, acted: ArrayBatch) -> None:
        self.samples.append((layer, None, dict(acted)))
        inverse(acted)

    def _narrow(self, previous: ArrayBatch | None, outcome: ArrayBatch) -> None:
        if (wide := outcome.get("reward")) is not None:
            self._wide, outcome["reward"] = wide, wide.astype(np.float32)

    def _tap(self, key: Key, previous: ArrayBatch | None, outcome: ArrayBatch) -> None:
        if previous is not None:
            values, wide = outcome[key].reshape(len(self._live), -1), self._wide
            if wide is None or wide.shape != values.shape:
                self.tapped[key] = values.copy()
            else:  # row by row, or an episode's bits would depend on the others
                self.tapped[key] = np.where(wide.astype(np.float32) == values, wide, values)

    def _skip(self, frames: int, beneath: _Program, previous: ArrayBatch | None, outcome: ArrayBatch) -> None:
        """Unlike TorchRL's own, it stops at an episode's end."""
        if previous is None:
            return
        live = self._live
        for _ in range(frames - 1):
            going = live & ~(outcome["done"] | outcome.get("terminated", False))[:, 0]
            if not (count := np.count_nonzero(going)):
                break
            following, self._live = self._run(beneath, previous, going), live
            following["reward"] = outcome["reward"] + following["reward"]
            if count < np.count_nonzero(live):
                for key, values in following.items():
                    following[key] = np.where(going.reshape(-1, *[1] * (values.ndim - 1)), values, outcome[key])
            outcome.update(following)

    def _run(self, program: _Program, acted: ArrayBatch, live: np.ndarray) -> ArrayBatch:
        given, samples = {}, self.samples
        for level, inverses in program.inverses:
            acted = given[level] = acted.copy() if inverses else acted
            for inverse in inverses:
                inverse(acted)
        if "_step" in acted:
            raise Unsupported("a transform leaves steps out")
        outcome, self._live = self._simulate(acted, live), live
        for key in acted:
            if type(key) is tuple and key[0] == "next":
                outcome.setdefault(key[1] if len(key) == 2 else key[1:], as_array(acted[key]))
        for level, forward, layer in program.forwards:
            if layer is not None:
                samples.append((layer, given[level], dict(outcome)))
            forward(given[level], outcome)
        return outcome

    def reset(self, batch: ArrayBatch) -> None:
        """Only where no stage is real."""
        for _, forward, _ in self._all.forwards:
            forward(None, batch)

    def step(self, acted: ArrayBatch, live: np.ndarray) -> ArrayBatch:
        self.samples, self._wide = [], None
        outcome = self._run(self._all, acted, live)
        if self._wide is not None and "reward" in outcome and "reward" not in self._taps:
            self._tap("reward", acted, outcome)
        return outcome
