"""Turns the arguments of ``tick`` into points of the training curves."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakMethod

import numpy as np
import torch
from tensordict import TensorDictBase

from rleval_nb.errors import message_of
from rleval_nb.records import TRAINING_RETURN, Finding, Rewind, key_parts
from rleval_nb.run.writer import Writer
from rleval_nb.snapshot.capture import Sources
from rleval_nb.training import registry, transfers
from rleval_nb.training.base import EpisodeReader

MAX_CURVES = 256
_UNREAD = "tick could not read its batch, so the training return lacks it: "
_PLAIN = {float, int, np.float64, np.float32}


def _flat(scalars: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in scalars.items():
        name = prefix + "/".join(map(str, key_parts(key) if isinstance(key, tuple) else [key]))
        is_group = isinstance(value, Mapping | TensorDictBase)
        yield from _flat(value, f"{name}/") if is_group else [(name, value)]


def _number(value: Any) -> float | torch.Tensor:
    """The mean, if it is several. A tensor that is not on the CPU stays where it is."""
    if isinstance(value, list | tuple) and value and all(isinstance(each, torch.Tensor) for each in value):
        value = torch.cat([each.detach().flatten() for each in value])
    if isinstance(value, torch.Tensor):
        single = value.detach() if value.numel() == 1 else value.detach().float().mean()
        return single if transfers.is_elsewhere(single) else float(single)
    if (array := np.asarray(value)).dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"a {type(value).__name__} is not a number")
    return float(array.mean() if array.ndim else array)


class Tracker:
    """For the training thread. What is on a GPU is read at a later tick, once it has arrived."""

    def __init__(self, journal: Writer, sources: Sources) -> None:
        self._journal, self._sources = journal, sources
        self._names: set[str] = set()
        self._readers: dict[type, EpisodeReader] = {}  # by the batch's type
        self._arriving: deque[tuple[transfers.Transfer, Callable[[Any], None]]] = deque()
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        journal.outbox.before_flush = WeakMethod(self._wait)

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < 20:
            self._warned.add(text)
            self._journal.report(Finding("unread-training", text))

    def _collect(self, waits: bool = False) -> None:
        with self._lock:
            while self._arriving and self._arriving[0][0].is_done(waits):
                transfer, read = self._arriving.popleft()
                read(transfer.values)

    def _wait(self) -> None:
        self._collect(waits=True)

    def _when_here(self, values: Mapping[Any, Any], read: Callable[[Any], None]) -> None:
        """In order, so nothing overtakes what is still on its way."""
        if self._arriving or any(map(transfers.is_elsewhere, values.values())):
            self._arriving.append((transfers.Transfer(values), read))
        else:
            read(values)

    def rewind(self, step: int) -> None:
        """Training goes on from ``step``, so its episodes start afresh."""
        self._readers = {}
        if self._names or self._journal.history.has_training_from(step):
            self._when_here({}, lambda _: self._journal.outbox.post(Rewind(step)))

    def _admit(self, name: str) -> bool:
        if name not in self._names and len(self._names) >= MAX_CURVES:
            self._warn(f"tick has been given more than {MAX_CURVES} names, and leaves out the new ones. Use fewer.")
            return False
        self._names.add(name)
        return True

    def _add(self, step: int, numbers: Mapping[str, Any]) -> None:
        self._journal.outbox.add(step, [(name, float(value)) for name, value in numbers.items()])

    def _add_returns(self, step: int, given: Mapping[str, torch.Tensor]) -> None:
        if returns := given[TRAINING_RETURN].flatten().tolist():
            self._names.add(TRAINING_RETURN)
            self._journal.outbox.add_many(step, TRAINING_RETURN, returns)

    def add_scalars(self, step: int, scalars: Any) -> None:
        if self._arriving:
            self._collect()
        if type(scalars) is dict and not self._arriving and self._names.issuperset(scalars):
            points = [each for each in scalars.items() if type(each[1]) in _PLAIN]
            if len(points) == len(scalars):
                return self._journal.outbox.add(step, points) if points else None
        if not isinstance(scalars, Mapping | TensorDictBase):
            raise TypeError(
                f"scalars must map names to numbers, as in {{'loss': loss}}, not be a {type(scalars).__name__}."
            )
        numbers = {}
        for name, value in _flat(scalars):
            try:
                if name == TRAINING_RETURN and not isinstance(value, int | float | None):
                    episodes = torch.as_tensor(value, dtype=None if torch.is_tensor(value) else torch.float64)
                    self._when_here({name: episodes.detach()}, partial(self._add_returns, step))
                elif value is not None:
                    number = float(value) if isinstance(value, int | float) else _number(value)
                    numbers.update({name: number} if self._admit(name) else {})
            except Exception as error:
                self._warn(
                    f"scalars['{name}'] is left out of the training curves ({error}). Pass a number or a tensor."
                )
        if numbers:
            self._when_here(numbers, partial(self._add, step))

    def _read(self, step: int, reader: EpisodeReader, selected: Any) -> None:
        try:
            returns = reader.returns(selected)
        except Exception as error:
            return self._warn(_UNREAD + message_of(error))
        if returns:
            self._names.add(TRAINING_RETURN)
            self._journal.outbox.details[TRAINING_RETURN] = {"rewards": reader.rewards}
            self._journal.outbox.add_many(step, TRAINING_RETURN, returns)

    def add_batch(self, step: int, batch: object) -> None:
        if self._arriving:
            self._collect()
        if (reader := self._readers.get(type(batch))) is None or not reader.accepts(batch):
            kind = registry.kind_of(batch)
            same = (each for each in self._readers.values() if type(each) is kind)
            reader = self._readers[type(batch)] = next(same, None) or kind(self._sources.training, self._warn)
        if reader.is_repeated(batch, step):
            return None
        try:
            selected = reader.select(batch, step)
        except (RuntimeError, LookupError) as error:
            return self._warn(_UNREAD + message_of(error))
        if selected is batch:  # the user's own, which may have changed by the next tick
            self._read(step, reader, batch)
        else:
            self._when_here(selected, partial(self._read, step, reader))
