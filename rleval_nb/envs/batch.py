"""What envs and agents hand each other: entries by key, with a row for each episode."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_leaf_nontensor, is_non_tensor

from rleval_nb.adapters.spaces import objects
from rleval_nb.adapters.tensordicts import Omitted, entry, replace, tensordict_of, watch
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key

CPU = torch.device("cpu")
Infos = Sequence[Mapping[str, object]]  # Gymnasium's, one for each row
TensorDictFunction = Callable[[TensorDictBase], TensorDictBase]


class Batch(Protocol):
    def keys(self) -> Iterable[Key]: ...
    def get(self, key: Key, /) -> Any: ...
    def put(self, key: Key, value: np.ndarray | torch.Tensor) -> None: ...

    def array(self, key: Key) -> np.ndarray | None:
        """A view with rows first. None if there is no such entry, or if it is not numbers."""

    def tensor(self, key: Key, device: torch.device = CPU) -> torch.Tensor:
        """As a torch policy gets it. Raises KeyError."""

    def shape(self, group: tuple[str, ...]) -> tuple[int, ...]:
        """The batch shape of a nested group of entries, or of the root."""

    def apply(self, function: TensorDictFunction, device: torch.device) -> None:
        """Calls a function on the entries, and takes in what it returns."""

    def to_tensordict(self) -> TensorDictBase:
        """A copy, with one batch dimension."""

    def copy(self) -> "Batch":
        """With the same arrays."""

    def clone(self) -> "Batch":
        """With copies of the arrays."""

    def take(self, rows: np.ndarray) -> "Batch":
        """A copy of these rows, which shares no array."""

    @classmethod
    def joined(cls, batches: Sequence[Any]) -> TensorDictBase:
        """The rows of one batch after those of the other, with all that the real policy writes."""


class Step(NamedTuple):
    """One step of every row. The values of rows that are not live mean nothing."""

    outcome: Batch  # the observations, rewards and flags: TorchRL's "next"
    observation: Batch  # what the agent gets next
    tapped: Mapping[Key, np.ndarray] = {}  # rewards that count in place of the outcome's


def as_tensor(value: Any, device: torch.device = CPU) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    tensor = torch.from_numpy(value.copy())  # a policy may write to its input
    return tensor if device.type == "cpu" else tensor.to(device)


def _cloned(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value.clone() if isinstance(value, torch.Tensor) else value


def _concatenated(parts: list[Any]) -> Any:
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts)
    tensors = [torch.from_numpy(part) if type(part) is np.ndarray else part for part in parts]
    return torch.cat([each.cpu() for each in tensors]) if hasattr(tensors[0], "cpu") else tensors[0]


class Omissions(NamedTuple):
    """What the real policy would have written besides, and a shortcut has not."""

    stand_ins: Mapping[Key, Omitted] = {}
    complete: Callable[["ArrayBatch"], None] = lambda _: None  # computes them, for any number of rows


class ArrayBatch(dict[Key, Any]):
    """A Batch of NumPy arrays, with "done" among them. What a torch policy writes stays a tensor."""

    omissions = Omissions()

    def put(self, key: Key, value: np.ndarray | torch.Tensor) -> None:
        self[key] = as_array(value)

    def array(self, key: Key) -> np.ndarray | None:
        value = self.get(key)
        return value if type(value) is np.ndarray else as_array(value) if isinstance(value, torch.Tensor) else None

    def tensor(self, key: Key, device: torch.device = CPU) -> torch.Tensor:
        return as_tensor(self[key], device)

    def shape(self, group: tuple[str, ...]) -> tuple[int, ...]:
        return (len(self["done"]),)

    def copy(self) -> "ArrayBatch":
        duplicate = ArrayBatch(self)
        duplicate.omissions = self.omissions
        return duplicate

    def clone(self) -> Self:
        duplicate = type(self)({key: _cloned(value) for key, value in self.items()})
        duplicate.omissions = self.omissions
        return duplicate

    def take(self, rows: np.ndarray) -> "ArrayBatch":
        return ArrayBatch({key: value[rows] if np.ndim(value) else value for key, value in self.items()})

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> TensorDictBase:
        keys = [key for key in batches[0] if all(key in batch for batch in batches)]
        whole = cls({key: _concatenated([batch[key] for batch in batches]) for key in keys})
        batches[0].omissions.complete(whole)
        return whole._tensordict(CPU)

    def _tensordict(self, device: torch.device) -> TensorDictBase:
        return TensorDict({key: as_tensor(value, device) for key, value in self.items()}, self.shape(()))

    def apply(self, function: TensorDictFunction, device: torch.device) -> None:
        entries = {key: as_tensor(value, device) for key, value in self.items()}
        if not all(isinstance(value, torch.Tensor) for value in entries.values()):  # a module has returned a group
            entries = dict(self._tensordict(device).items(True, True, is_leaf=is_leaf_nontensor))
        given = tensordict_of({**self.omissions.stand_ins, **entries}, torch.Size(self.shape(())))
        watch([given], self.omissions.stand_ins)
        output = function(given)
        self.update((key, value) for key, value in output.items(True, True) if type(value) is not Omitted)

    def to_tensordict(self) -> TensorDictBase:
        duplicate = self.copy()
        if "reward" in self:
            duplicate["reward"] = as_array(self["reward"]).astype(np.float32)  # as TorchRL's is
        return duplicate._tensordict(CPU)


def _is_numbers(value: object) -> bool:
    return not isinstance(value, np.ndarray) or value.dtype.kind in "biufc"


class SpaceBatch(ArrayBatch):
    """For any Gymnasium space. Text, graphs and the like are arrays of objects."""

    observations: Sequence[object] | None = None  # by row, exactly as the env gave them
    actions: Sequence[object] | None = None  # by row, exactly as the env is to get them

    def array(self, key: Key) -> np.ndarray | None:
        values = super().array(key)
        return values if _is_numbers(values) else None

    def tensor(self, key: Key, device: torch.device = CPU) -> Any:
        """A list, for what is not numbers."""
        return as_tensor(self[key], device) if _is_numbers(self[key]) else list(self[key])

    def copy(self) -> "SpaceBatch":
        duplicate = SpaceBatch(self)
        duplicate.observations = self.observations
        return duplicate

    def take(self, rows: np.ndarray) -> "SpaceBatch":
        taken = SpaceBatch(super().take(rows))
        taken.observations = self.observations and [copy.deepcopy(self.observations[row]) for row in rows]
        return taken

    def _tensordict(self, device: torch.device) -> TensorDictBase:
        entries = {key: self.tensor(key, device) for key in self}
        wrapped = {key: NonTensorStack(*each) for key, each in entries.items() if isinstance(each, list)}
        return TensorDict(entries | wrapped, self.shape(()))

    def apply(self, function: TensorDictFunction, device: torch.device) -> None:
        for key, value in function(self._tensordict(device)).items(True, True, is_leaf=is_leaf_nontensor):
            self[key] = objects(value.tolist()) if is_non_tensor(value) else value


class TensorDictBatch:
    """A Batch in a TorchRL env's own tensordict, which stays on the env's device."""

    def __init__(self, data: TensorDictBase, device: torch.device) -> None:
        self.data, self._device = data, device

    def keys(self) -> Iterable[Key]:
        return self.data.keys(True, True)

    def get(self, key: Key) -> Any:
        return entry(self.data, key)

    def put(self, key: Key, value: np.ndarray | torch.Tensor) -> None:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.reshape(*self.data.shape, *value.shape[1:]).copy())
        is_elsewhere = isinstance(value, torch.Tensor) and value.device != self._device
        replace(self.data, key, value.to(self._device) if is_elsewhere else value)

    def array(self, key: Key) -> np.ndarray | None:
        if not isinstance(value := entry(self.data, key), torch.Tensor):
            return None
        values, shape = as_array(value), self.data.batch_size
        return values if len(shape) == 1 else values.reshape(shape.numel(), *values.shape[len(shape) :])

    def tensor(self, key: Key, device: torch.device = CPU) -> torch.Tensor:
        return self.data[key] if device == self._device else self.data[key].to(device)

    def shape(self, group: tuple[str, ...]) -> tuple[int, ...]:
        nested = self.data.get(group, None) if group else None
        return tuple((self.data if nested is None else nested).batch_size)

    def apply(self, function: TensorDictFunction, device: torch.device) -> None:
        data = self.data if device == self._device == CPU else self.data.to(device)
        if (output := function(data)) is not data:
            data.update(output)
        self.data = data if device == self._device else data.to(self._device)

    def to_tensordict(self) -> TensorDictBase:
        return (self.data.reshape(-1) if self.data.ndim > 1 else self.data).clone()

    def copy(self) -> "TensorDictBatch":
        return TensorDictBatch(self.data.copy(), self._device)

    def clone(self) -> "TensorDictBatch":
        return TensorDictBatch(self.data.clone(), self._device)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> TensorDictBase:
        return torch.cat([each.data.reshape(-1) if each.data.ndim > 1 else each.data for each in batches])

    def take(self, rows: np.ndarray) -> "TensorDictBatch":
        taken = self.to_tensordict()[torch.as_tensor(rows)].clone()
        is_whole = self.data.ndim > 1 and len(rows) == self.data.numel()
        return TensorDictBatch(taken.reshape(self.data.shape) if is_whole else taken, self._device)
