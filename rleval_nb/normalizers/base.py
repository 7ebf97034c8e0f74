"""The seam for normalisers: how a kind keeps its statistics, and what it does with them."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key

Raw = dict[str, np.ndarray]  # copies of one key's statistics, as the kind keeps them
Config = Mapping[str, float]
T = TypeVar("T", contravariant=True)


@dataclass(frozen=True, eq=False)
class Affine:
    """A frozen normaliser: ``(x - loc) / scale``, or ``x * scale + loc`` if it multiplies."""

    loc: np.ndarray
    scale: np.ndarray
    multiplies: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            values = values.astype(np.float32)
        mapped = values * self.scale + self.loc if self.multiplies else (values - self.loc) / self.scale
        return mapped if mapped.dtype == values.dtype else mapped.astype(values.dtype)

    def on_tensor(self, values: torch.Tensor) -> torch.Tensor:
        dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
        return torch.as_tensor(self(as_array(values)), device=values.device, dtype=dtype)

    def inverse(self) -> "Affine":
        return Affine(self.loc, self.scale, not self.multiplies)

    def as_divisor(self) -> "Affine":
        if not self.multiplies:
            return self
        return Affine(np.asarray(-self.loc / self.scale), np.asarray(1 / self.scale))


class NormalizerKind(Protocol[T]):
    """One kind of transform or wrapper ``T``. ``keys`` pairs each key that it reads with the one that it writes::

    class CentringKind(NormalizerKind[Centring]):
        name, types = "Centring", (Centring,)
        def keys(self, target): return [("observation", "observation")]
        def read(self, target): return {"observation": {"mean": target.mean.copy(), "count": np.array(target.n)}}
        def freeze(self, target): target.learns = False
        def write(self, target, raws, config): target.mean = raws["observation"]["mean"].copy()
        def affine(self, raw, config): return Affine(raw["mean"], np.ones_like(raw["mean"]))
    """

    name: str  # stored with each snapshot, so it never changes
    types: tuple[type, ...]

    @abstractmethod
    def keys(self, target: T) -> list[tuple[Key, Key]]: ...
    @abstractmethod
    def read(self, target: T) -> dict[Key, Raw]: ...
    @abstractmethod
    def freeze(self, target: T) -> None: ...
    @abstractmethod
    def write(self, target: T, raws: Mapping[Key, Raw], config: Config) -> None: ...
    @abstractmethod
    def affine(self, raw: Raw, config: Config) -> Affine: ...

    is_running: bool = True  # False for constants
    keeps_squares: bool = False  # whether its variance is a difference of averages, which can cancel
    is_biased: bool = False  # whether the scale that it applies may be far above the data's own
    rounding: float = 1e-4  # the spread that it may find in a constant, as a share of that

    def config(self, target: T) -> Config:
        return {}

    def is_frozen(self, target: T) -> bool:
        return not self.is_running

    def count(self, raw: Raw) -> float | None:
        return float(raw["count"].mean()) if self.is_running else None

    def floor(self, config: Config) -> float:
        return config.get("eps", 0.0) ** 0.5

    def data_scale(self, raw: Raw, config: Config) -> np.ndarray | None:
        """The data's own spread, without a floor or a bias."""
        return None

    def window(self, config: Config) -> float | None:
        """The limit of a count that decays."""
        return None

    def run(self, target: T, values: Mapping[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        """What the real, frozen normaliser makes of one value for each key. Only ``substitute`` needs it."""
        return {}

    def from_state(self, state: Mapping[str, object], key: Key) -> Raw | None:
        """Finds one key's statistics in a flat state dict, extra state included."""
        return None

    def from_affine(self, affine: Affine) -> Raw | None:
        """For a kind that can hold another kind's statistics."""
        return None

    def split(self, raw: Raw, dims: int) -> list[Raw]:
        """A set for each env, of statistics whose first ``dims`` dimensions are those of a batch."""
        return [raw]

    def batch_dims(self, target: T) -> int:
        return 0

    def pool(self, stacked: Raw, config: Config) -> Raw:
        """Merges the statistics of several envs, stacked along a new first axis."""
        return {field: np.asarray(values.mean(axis=0), values.dtype) for field, values in stacked.items()}

    def can_substitute(self, target: T) -> bool:
        """Whether ``substitute`` does all that it does. A subclass may do more: it is written to, and runs itself."""
        return type(target) in self.types and type(self).substitute is not NormalizerKind.substitute

    def substitute(self, target: T, affines: Mapping[Key, Affine]) -> None:
        """Makes this one object apply ``affines``, which may change later, and pass other keys through."""
        return None


def copied(value: object) -> np.ndarray:
    return as_array(torch.as_tensor(value)).copy()


def picked(state: Mapping[str, object], names: Mapping[str, str]) -> Raw | None:
    """Each field from the entry with its name, if all are there."""
    if not all(name in state for name in names.values()):
        return None
    return {field: copied(state[name]) for field, name in names.items()}


def average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over the first axis, in float64."""
    return np.asarray(np.average(values.astype(float), axis=0, weights=weights if weights.any() else None))
