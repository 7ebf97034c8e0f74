"""Runs a real TorchRL transform on a batch of arrays: each row's own, or one twin of them all.

A stock transform gets a twin, which has to give what the rows' own give. The user's code is never asked to.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import ismethod
from types import FunctionType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy
from torchrl import envs as rl

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Stream
from rleval_nb.adapters.references import is_library, may_use_first_argument
from rleval_nb.adapters.torch_internals import MODULE_INTERNALS
from rleval_nb.envs import recorders, rowwise
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.parity import agree
from rleval_nb.envs.transforms import Operation
from rleval_nb.errors import Rerouted

_THOROUGH_CALLS = 3  # on trial, these are compared for every row, and the later ones for the first and the last
_SETTINGS = (bool, int, float, str, torch.Tensor)
Call = Callable[[Any, Any, TensorDictBase], TensorDictBase]  # of a transform, the previous step or None, and its input


@dataclass
class Round:
    """What the transforms of one round share."""

    instances: Instances
    live: np.ndarray
    skips_rows: bool  # whether the env has to be told which rows are live, should a transform step it
    running: "RealTransform | None" = None


class _Outline:
    """Stands for a twin's parent env. It tells what all rows have in common, and fails on any other question."""

    def __init__(self, transform: rl.Transform) -> None:
        self._transform = transform

    def __getattr__(self, name: str) -> Any:
        if name not in ("device", "input_spec", "state_spec", "reward_keys", "done_keys"):
            raise AttributeError(name)
        return getattr(self._transform.parent, name)


def _values(transform: rl.Transform) -> dict[str, Any]:
    own = {name: value for name, value in vars(transform).items() if name not in MODULE_INTERNALS}
    return {name: value for name, value in (own | transform._buffers).items() if not is_lazy(value)}


def _is_foreign_call(value: object) -> bool:
    """A closure may hold one row's env."""
    is_plain = isinstance(value, FunctionType) and value.__closure__ is None
    return callable(value) and not (is_plain and value.__module__.startswith(("torchrl.", "torch.cuda")))


def is_stock(transform: rl.Transform) -> bool:
    """Whether TorchRL's code is all that it runs."""
    values = _values(stacks.unchanged_twin(transform))
    calls = any(_is_foreign_call(value) for name, value in values.items() if name not in ("_container", "_parent"))
    return is_library(type(transform)) and not (calls or transform._modules)


def overrides(transform: rl.Transform, *names: str, base: type = rl.Transform) -> bool:
    return any(getattr(stacks.original(transform, n), "__func__", None) is not getattr(base, n) for n in names)


def _versions(transform: rl.Transform) -> dict[str, tuple[torch.Tensor, int]]:
    return {name: (value, value._version) for name, value in _values(transform).items() if type(value) is torch.Tensor}


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return bool(a == b) or (a != a and b != b)


def settings_of(transform: rl.Transform) -> dict[str, Any]:
    return {name: value for name, value in _values(transform).items() if isinstance(value, _SETTINGS)}


def are_set_alike(a: rl.Transform, b: rl.Transform, state: Collection[str] = ()) -> bool:
    """In the settings that both have, other than ``state``."""
    ours, theirs = settings_of(a), settings_of(b)
    return type(a) is type(b) and all(
        _is_same(ours[name], theirs[name]) for name in (ours.keys() & theirs) - set(state)
    )


def _step(transform: rl.Transform, previous: TensorDictBase | None, outcome: TensorDictBase) -> TensorDictBase:
    return transform._step(previous, outcome)


class RealTransform:
    """``shape`` is the batch shape of the env that it belongs to. One that ``is_alone`` is in no Compose."""

    def __init__(self, layer: stacks.Layer, shape: torch.Size, device: torch.device | None, is_alone: bool) -> None:
        target = layer.target
        self.layer, self._shape, self._device = layer, shape, device
        self._invert = "inv" if is_alone and overrides(target, "inv") else "_inv_call"
        step = stacks.original(target, "_step")
        self._reads_previous = not ismethod(step) or may_use_first_argument(step.__func__)
        steps = bool(target.in_keys) or overrides(target, "_step", "_call")
        inverts = bool(target.in_keys_inv) or overrides(target, self._invert)
        inverts &= type(target) is not rl.CatFrames or target.as_inverse  # which is for replay buffers
        self.operation = Operation(self._forward if steps else None, self._inverse if inverts else None)
        self._calls_per_step, self.label, self._is_whole = steps + inverts, stacks.label_of(target), False
        self._may_batch = is_stock(target) and not recorders.has_dump(target)
        self._state: set[str] = set()  # the tensors that a reset writes to
        self._tried: set[int] = set()  # batch sizes
        self._twin: rl.Transform | None = None

    @property
    def runs_by_row(self) -> bool:
        return not self._may_batch and not self._is_whole and self._calls_per_step > 0

    def before_reset(self, layers: Mapping[int, Sequence[stacks.Layer]], rows: int) -> None:
        """``layers`` are those of each env, by its first row."""
        own = {
            row: each.target for row, found in layers.items() for each in found if each.model_id == self.layer.model_id
        }
        if len(own) < len(layers) or any(type(each) is not type(self.layer.target) for each in own.values()):
            raise Unsupported("the factory's envs differ in their transforms")
        self._own, self._twin, self._is_whole = own, None, bool(self._shape) and self._shape[0] == rows
        self._before = _versions(next(iter(own.values()))) if self._may_batch else {}

    def start(self, shared: Round, streams: Mapping[int, Stream]) -> None:
        """After the reset, which each row's own has done."""
        self._round, rows, first = shared, len(shared.live), next(iter(self._own.values()))
        self._streams, self._draws = streams, shared.instances.draws
        if not self._may_batch or self._is_whole or rows == 1:
            return
        for name, (value, version) in _versions(first).items():
            if name not in self._before or self._before[name][0] is not value or self._before[name][1] != version:
                self._state.add(name)
        self._on_trial = sorted(self._own) if rows not in self._tried else []
        self._calls, self._scratch = 0, Stream(0)
        try:
            self._twin = self._twin_of(first, rows)
        except (RuntimeError, KeyError):  # their state differs in form
            self._twin = None
        self._may_batch = self._twin is not None

    def _twin_of(self, first: rl.Transform, rows: int) -> rl.Transform | None:
        """It has no env, so one that steps or reads its own fails, and is run by row."""
        twin, found = stacks.unchanged_twin(first), {row: _values(each) for row, each in self._own.items()}
        vars(twin).update(_container=None, _parent=_Outline(first))
        own, axis = next(iter(found.values())), int(isinstance(first, rl.TimeMaxPool))
        for name in self._state:
            parts = [found.get(row, own)[name] for row in range(rows)]
            setattr(twin, name, (torch.cat if self._shape else torch.stack)(parts, axis))
        compared = self._own.values() if self._on_trial else ()
        return twin if all(are_set_alike(first, each, self._state) for each in compared) else None

    def keep_in_step(self) -> None:
        """Something has stepped the real env, through the rows' own, whose state is behind the twin's."""
        if self._twin is not None and self._state:
            self._may_batch = False
            raise Rerouted

    def _run_whole(self, transform: rl.Transform, call: Call, previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        given = rowwise.Whole(batch, self._device)
        before = None if previous is None else rowwise.Whole(previous, self._device).data
        if before is not None and self._is_whole and self._round.skips_rows and not self._round.live.all():
            before.set("_step", torch.tensor(self._round.live))
        given.take_back(call(transform, before, given.data))

    def _run_rows(self, rows: Sequence[int], call: Call, previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        shape, device, own = self._shape, self._device, self._own
        draws, streams, check_cancelled = self._draws, self._streams, self._round.instances.check_cancelled
        given, outputs = rowwise.Rows(batch, rows, shape, device), []
        before: Sequence[Any] = (
            [None] * len(rows) if previous is None else rowwise.Rows(previous, rows, shape, device).data
        )
        with draws.using(draws.stream):
            for row, earlier, data in zip(rows, before, given.data, strict=True):
                check_cancelled()
                draws.stream = streams[row]
                outputs.append(call(own[row], earlier, data))
        given.take_back(outputs)

    def _twin_works(self, call: Call, previous: ArrayBatch | None, batch: ArrayBatch) -> bool:
        try:
            with self._draws.using(self._scratch):
                self._run_whole(self._twin, call, previous, batch)
        except Exception:
            return False
        return not self._scratch.draws  # each row has a stream of its own

    def _run_twin(self, call: Call, previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        rows, real = [row for row in self._on_trial if self._round.live[row]], batch
        if rows:
            self._run_rows(rows, call, previous and previous.clone(), real := batch.clone())
        if not (self._twin_works(call, previous, batch) and (not rows or agree(batch, real, rows))):
            self._may_batch, self._twin = False, None
            if len(rows) < np.count_nonzero(self._round.live):
                raise Rerouted
            batch.clear()
            batch.update(real)
        elif self._on_trial:
            self._calls += 1
            if self._calls >= _THOROUGH_CALLS * self._calls_per_step:
                del self._on_trial[1:-1]
                self._tried.update([len(self._round.live)] if len(rows) > 1 else [])

    def _run(self, call: Call, previous: ArrayBatch | None, batch: ArrayBatch) -> None:
        shared, start = self._round, time.perf_counter()
        shared.running = self
        if self._twin is not None:
            self._run_twin(call, previous, batch)
        elif self._is_whole:
            with self._draws.using(self._streams[0]):
                self._run_whole(self._own[0], call, previous, batch)
        else:
            self._run_rows(shared.live.nonzero()[0].tolist(), call, previous, batch)
        shared.running = None
        shared.instances.seconds[self.label] += time.perf_counter() - start

    def _forward(self, previous: ArrayBatch | None, outcome: ArrayBatch) -> None:
        self._run(_step, previous if self._reads_previous else None, outcome)

    def _inverse(self, acted: ArrayBatch) -> None:
        self._run(lambda transform, _, data: getattr(transform, self._invert)(data), None, acted)
