"""How each kind of normaliser stores its statistics, and what it does with them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict, unravel_key
from torchrl.envs import ObservationNorm, VecNorm, VecNormV2

from rleval_nb.adapters import envs
from rleval_nb.adapters.torch_draws import unredirected
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_parts

Raw = dict[str, np.ndarray]
Config = Mapping[str, Any]

_LOCK_SECONDS = 5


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


@contextmanager
def _locked(transform: Any) -> Iterator[None]:
    # Training updates the moments one after the other, under this lock.
    lock = transform.lock
    if lock is not None and not lock.acquire(timeout=_LOCK_SECONDS):
        raise EvaluationError(
            f"The lock of the {type(transform).__name__} stayed held for {_LOCK_SECONDS} s, probably since an "
            "interrupt. Call its lock.release(), or build the env again."
        )
    try:
        yield
    finally:
        if lock is not None:
            lock.release()


def _env_of(transform: Any) -> Any:
    try:
        return transform.container
    except ValueError:  # it is in a Compose that has no env
        return None


def _copy(tensor: torch.Tensor) -> np.ndarray:
    return as_array(tensor).copy()


def _average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over the first axis, in float64."""
    return np.asarray(np.average(values.astype(float), axis=0, weights=weights if weights.any() else None))


class Kind:
    """One kind of normaliser. Raw statistics are NumPy copies, and stacked ones have a new first axis."""

    name: ClassVar[str]
    types: ClassVar[tuple[type, ...]]
    running: ClassVar[bool] = True

    def keys(self, target: Any) -> list[tuple[Key, Key]]:
        return [(unravel_key(a), unravel_key(b)) for a, b in zip(target.in_keys, target.out_keys, strict=False)]

    def knows(self, target: Any) -> bool:
        """Whether ``substitute`` does all that it does. A subclass may do more."""
        return type(target) in self.types

    def config(self, target: Any) -> dict[str, Any]:
        return {"decay": float(target.decay), "eps": float(target.eps)}

    def is_frozen(self, target: Any) -> bool:
        return bool(target.frozen)

    def freeze(self, target: Any) -> None:
        target.freeze()

    def read(self, target: Any) -> dict[Key, Raw]:
        raise NotImplementedError

    def from_state(self, state: Mapping[str, Any], key: Key) -> Raw | None:
        """Finds one key's statistics in a flat mapping of state, extra state included."""
        return None

    def batch_dims(self, target: Any) -> int:
        return 0

    def write(self, target: Any, raws: Mapping[Key, Raw], config: Config) -> None:
        raise NotImplementedError

    def count(self, raw: Raw) -> float | None:
        return float(raw["count"].mean())

    def affine(self, raw: Raw, config: Config) -> Affine:
        raise NotImplementedError

    def floor(self, config: Config) -> float:
        return math.sqrt(config["eps"])

    def data_scale(self, raw: Raw, config: Config) -> np.ndarray | None:
        return None

    def pool(self, stacked: Raw, config: Config) -> Raw:
        raise NotImplementedError

    def substitute(self, target: Any, affines: Mapping[Key, Affine]) -> None:
        """Makes this one object apply ``affines``, which may change later, and pass other keys through."""
        pairs = self.keys(target)

        def process(output: Any) -> Any:
            for key, out_key in pairs:
                if (value := output.get(key, None)) is not None:
                    output.set(out_key, affines[key].on_tensor(value) if key in affines else value)
            return output

        envs.replace_processing(target, process)


def _pick(state: Mapping[str, Any], names: Mapping[str, str]) -> Raw | None:
    if not all(name in state for name in names.values()):
        return None
    return {field: _copy(torch.as_tensor(state[name])) for field, name in names.items()}


class _VecNormV2(Kind):
    """Keeps decayed averages of x (``loc``) and of x squared (``var``), both starting from zero."""

    name = "VecNormV2"
    types = (VecNormV2,)

    def read(self, target: Any) -> dict[Key, Raw]:
        if not target.stateful:
            raise EvaluationError(
                "A VecNormV2 with stateful=False keeps its statistics in the tensordict, so there is nothing "
                "to capture or freeze. Use stateful=True."
            )
        with _locked(target):
            if target._loc is None:
                return {}
            stores = {"loc": target._loc, "var": target._var, "count": target._count}
            return {
                key: {field: _copy(store.get(key)) for field, store in stores.items()} for key, _ in self.keys(target)
            }

    def from_state(self, state: Mapping[str, Any], key: Key) -> Raw | None:
        return _pick(state, {f: VecNormV2.SEP.join((f, *key_parts(key))) for f in ("loc", "var", "count")})

    def batch_dims(self, target: Any) -> int:
        if target.reduce_batch_dims or target._loc is None or (env := _env_of(target)) is None:
            return 0
        # Statistics that were loaded from elsewhere need not have this env's batch shape.
        batch = tuple(env.batch_size)
        per_env = all(v.ndim > len(batch) and v.shape[: len(batch)] == batch for v in target._loc.values(True, True))
        return len(batch) if per_env or target._loc.ndim else 0

    def write(self, target: Any, raws: Mapping[Key, Raw], config: Config) -> None:
        with _locked(target):
            for field in ("loc", "var", "count"):
                old = getattr(target, f"_{field}")
                # New tensors, because the old ones may be shared with another env.
                store = TensorDict() if old is None else old.clone()
                for key, raw in raws.items():
                    value, like = torch.tensor(raw[field]), store.get(key, None)
                    store.set(key, value if like is None else value.to(like).expand_as(like).clone())
                setattr(target, f"_{field}", store)
            target.initialized = torch.ones_like(target.initialized)
            target.decay, target.eps = config["decay"], config["eps"]

    def affine(self, raw: Raw, config: Config) -> Affine:
        # In torch and in this order, so that the policy gets the same bits as in training.
        with unredirected():
            mean, square, count = (torch.tensor(raw[field]) for field in ("loc", "var", "count"))
            mass = (1 - (count * math.log(config["decay"])).exp()).to(mean.dtype) if config["decay"] < 1 else 1
            scale = ((square - mean.pow(2)) / mass).sqrt().clamp_min(config["eps"])
            return Affine(_copy(mean / mass), _copy(scale))

    def floor(self, config: Config) -> float:
        return float(config["eps"])

    @staticmethod
    def _mass(count: np.ndarray, config: Config) -> np.ndarray:
        """The total weight that the averages have given to data so far."""
        return np.ones(count.shape) if config["decay"] == 1 else 1 - config["decay"] ** count.astype(float)

    def data_scale(self, raw: Raw, config: Config) -> np.ndarray | None:
        mass = self._mass(raw["count"], config)
        return np.asarray(np.sqrt(np.maximum(raw["var"] / mass - (raw["loc"] / mass) ** 2, 0)))

    def pool(self, stacked: Raw, config: Config) -> Raw:
        counts = stacked["count"]
        count = np.asarray(round(counts.mean()), dtype=np.int64)
        masses = np.maximum(self._mass(counts, config), 1e-300).reshape(-1, *[1] * (stacked["loc"].ndim - 1))
        pooled = {"count": count}
        for field in ("loc", "var"):
            average = _average(stacked[field] / masses, counts) * self._mass(count, config)
            pooled[field] = np.asarray(average, dtype=stacked[field].dtype)
        return pooled


class _VecNorm(Kind):
    """Keeps decayed sums of x, of x squared and of the number of samples."""

    name = "VecNorm"
    types = (VecNorm,)
    _FIELDS = ("sum", "ssq", "count")

    @staticmethod
    def _entry(key: Key, field: str) -> tuple[str, ...]:
        *parents, last = key_parts(key)
        return (*parents, f"{last}_{field}")

    def read(self, target: Any) -> dict[Key, Raw]:
        with _locked(target):
            state = {} if target._td is None else target._td.flatten_keys(VecNorm.SEP).to_dict()
            return {key: raw for key, _ in self.keys(target) if (raw := self.from_state(state, key))}

    def from_state(self, state: Mapping[str, Any], key: Key) -> Raw | None:
        return _pick(state, {field: VecNorm.SEP.join(self._entry(key, field)) for field in self._FIELDS})

    def write(self, target: Any, raws: Mapping[Key, Raw], config: Config) -> None:
        with _locked(target):
            store = TensorDict() if target._td is None else target._td.clone()
            device = getattr(_env_of(target), "device", None)
            for key, raw in raws.items():
                for field in self._FIELDS:
                    store.set(self._entry(key, field), torch.tensor(raw[field], device=device))
            target._td, target.decay, target.eps = store, config["decay"], config["eps"]

    def affine(self, raw: Raw, config: Config) -> Affine:
        total, squares, count = (torch.tensor(raw[field]) for field in self._FIELDS)
        mean, eps = total / count, config["eps"]
        spread = (squares / count - mean.pow(2)).clamp_min(eps).sqrt().clamp_min(eps)
        return Affine(_copy(mean.reshape(total.shape)), _copy(spread.reshape(total.shape)))

    def pool(self, stacked: Raw, config: Config) -> Raw:
        return {field: np.asarray(values.sum(axis=0)) for field, values in stacked.items()}


class _ObservationNorm(Kind):
    """Keeps one constant ``loc`` and ``scale`` for all its keys."""

    name = "ObservationNorm"
    types = (ObservationNorm,)
    running = False

    def config(self, target: Any) -> dict[str, Any]:
        return {}

    def is_frozen(self, target: Any) -> bool:
        return True

    def freeze(self, target: Any) -> None:
        pass

    def read(self, target: Any) -> dict[Key, Raw]:
        raw = self.from_state(dict(target.named_buffers()), "") if target.initialized else None
        return {key: raw for key, _ in self.keys(target) if raw}

    def from_state(self, state: Mapping[str, Any], key: Key) -> Raw | None:
        return _pick(state, {field: field for field in ("loc", "scale", "standard_normal")})

    def write(self, target: Any, raws: Mapping[Key, Raw], config: Config) -> None:
        device = getattr(_env_of(target), "device", None)
        for field, value in next(iter(raws.values())).items():
            setattr(target, field, torch.tensor(value, device=device))

    def count(self, raw: Raw) -> float | None:
        return None

    def affine(self, raw: Raw, config: Config) -> Affine:
        loc, scale = (array.copy() for array in np.broadcast_arrays(raw["loc"], raw["scale"]))
        return Affine(loc, scale, multiplies=not raw["standard_normal"])

    def floor(self, config: Config) -> float:
        return 0.0

    def pool(self, stacked: Raw, config: Config) -> Raw:
        return {field: np.asarray(values.mean(axis=0), values.dtype) for field, values in stacked.items()}

    def substitute(self, target: Any, affines: Mapping[Key, Affine]) -> None:
        key = self.keys(target)[0][0]
        envs.replace_value_maps(
            target, lambda x: affines[key].on_tensor(x), lambda x: affines[key].inverse().on_tensor(x)
        )


class _GymNormalizer(Kind):
    """Keeps a plain running mean and variance, which it replaces together."""

    key: ClassVar[str]
    attribute: ClassVar[str]

    def keys(self, target: Any) -> list[tuple[Key, Key]]:
        return [(self.key, self.key)]

    def config(self, target: Any) -> dict[str, Any]:
        return {"eps": float(target.epsilon)}

    def is_frozen(self, target: Any) -> bool:
        return not target.update_running_mean

    def freeze(self, target: Any) -> None:
        target.update_running_mean = False

    def read(self, target: Any) -> dict[Key, Raw]:
        moments = getattr(target, self.attribute)
        mean, var, count = moments.mean, moments.var, moments.count
        return {self.key: {"mean": np.array(mean), "var": np.array(var), "count": np.array(count)}}

    def from_state(self, state: Mapping[str, Any], key: Key) -> Raw | None:
        return _pick(state, {field: field for field in ("mean", "var", "count")})

    def write(self, target: Any, raws: Mapping[Key, Raw], config: Config) -> None:
        raw, moments = raws[self.key], gym.wrappers.utils.RunningMeanStd()
        moments.mean, moments.var, moments.count = raw["mean"].copy(), raw["var"].copy(), float(raw["count"])
        setattr(target, self.attribute, moments)
        target.epsilon = config["eps"]

    def count(self, raw: Raw) -> float | None:
        count = float(raw["count"])
        untouched = count < 1 and not raw["mean"].any() and (raw["var"] == 1).all()
        return 0.0 if untouched else count

    def pool(self, stacked: Raw, config: Config) -> Raw:
        counts, means = stacked["count"], stacked["mean"]
        mean = _average(means, counts)
        var = _average(stacked["var"] + (means - mean) ** 2, counts)
        return {"mean": mean.astype(means.dtype), "var": var.astype(means.dtype), "count": np.array(counts.sum())}


class _NormalizeObservation(_GymNormalizer):
    name = "NormalizeObservation"
    types = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
    key, attribute = "observation", "obs_rms"

    def affine(self, raw: Raw, config: Config) -> Affine:
        return Affine(raw["mean"], np.asarray(np.sqrt(raw["var"] + config["eps"])))

    def substitute(self, target: Any, affines: Mapping[Key, Affine]) -> None:
        def normalise(observation: np.ndarray) -> np.ndarray:
            affine = affines[self.key].as_divisor()
            return np.asarray((observation - affine.loc) / affine.scale, dtype=np.float32)

        envs.override(target, "observation" if isinstance(target, gym.Env) else "observations", normalise)


class _NormalizeReward(_GymNormalizer):
    name = "NormalizeReward"
    types = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
    key, attribute = "reward", "return_rms"

    def knows(self, target: Any) -> bool:
        return True  # whatever it does to the reward must not count

    def affine(self, raw: Raw, config: Config) -> Affine:
        return Affine(np.zeros_like(raw["mean"]), np.asarray(np.sqrt(raw["var"] + config["eps"])))

    def substitute(self, target: Any, affines: Mapping[Key, Affine]) -> None:
        envs.override(target, "step", target.env.step)


KINDS: dict[str, Kind] = {
    kind.name: kind
    for kind in (_VecNormV2(), _VecNorm(), _ObservationNorm(), _NormalizeObservation(), _NormalizeReward())
}


def kind_of(target: Any) -> Kind | None:
    return next((kind for kind in KINDS.values() if isinstance(target, kind.types)), None)
