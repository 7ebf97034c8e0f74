"""Gymnasium's normalisers keep a plain running mean and variance, which they replace together."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.normalizers.base import Affine, Config, NormalizerKind, Raw, average, picked
from rleval_nb.records import Key

Wrapper = gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward  # or their twins for vector envs

_PRIOR_COUNT = 1e-4  # of the made-up samples, with mean 0 and variance 1, that the moments begin with


def read_moments(moments: Any) -> Raw:
    mean, var, count = moments.mean, moments.var, moments.count
    return {"mean": np.array(mean), "var": np.array(var), "count": np.array(count)}


def write_moments(moments: Any, raw: Raw) -> None:
    moments.mean, moments.var, moments.count = raw["mean"].copy(), raw["var"].copy(), float(raw["count"])


def spread_without_prior(raw: Raw) -> np.ndarray:
    prior = _PRIOR_COUNT / max(float(raw["count"]), 1) * (1 + raw["mean"].astype(float) ** 2)
    variance = raw["var"] - prior
    return np.asarray(np.sqrt(np.where(variance > 0.05 * prior, variance, 0)))


class _WrapperKind(NormalizerKind[Wrapper]):
    key: str
    attribute: str

    def keys(self, target: Wrapper) -> list[tuple[Key, Key]]:
        return [(self.key, self.key)]

    def config(self, target: Wrapper) -> Config:
        return {"eps": float(target.epsilon)}

    def is_frozen(self, target: Wrapper) -> bool:
        return not target.update_running_mean

    def freeze(self, target: Wrapper) -> None:
        target.update_running_mean = False

    def read(self, target: Wrapper) -> dict[Key, Raw]:
        return {self.key: read_moments(getattr(target, self.attribute))}

    def from_state(self, state: Mapping[str, object], key: Key) -> Raw | None:
        return picked(state, {field: field for field in ("mean", "var", "count")})

    def write(self, target: Wrapper, raws: Mapping[Key, Raw], config: Config) -> None:
        write_moments(moments := gym.wrappers.utils.RunningMeanStd(), raws[self.key])
        setattr(target, self.attribute, moments)
        target.epsilon = config["eps"]

    def count(self, raw: Raw) -> float | None:
        count = float(raw["count"])
        untouched = count < 1 and not raw["mean"].any() and (raw["var"] == 1).all()
        return 0.0 if untouched else count

    def pool(self, stacked: Raw, config: Config) -> Raw:
        counts, means = stacked["count"], stacked["mean"]
        mean = average(means, counts)
        var = average(stacked["var"] + (means - mean) ** 2, counts)
        return {"mean": mean.astype(means.dtype), "var": var.astype(means.dtype), "count": np.array(counts.sum())}


class NormalizeObservationKind(_WrapperKind):
    name = "NormalizeObservation"
    types = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
    key, attribute = "observation", "obs_rms"

    def affine(self, raw: Raw, config: Config) -> Affine:
        return Affine(raw["mean"], np.asarray(np.sqrt(raw["var"] + config["eps"])))

    def data_scale(self, raw: Raw, config: Config) -> np.ndarray | None:
        return spread_without_prior(raw)

    def run(self, target: Wrapper, values: Mapping[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        normalise = getattr(target, "observation" if isinstance(target, gym.Env) else "observations")
        return {self.key: normalise(values[self.key])}

    def substitute(self, target: Wrapper, affines: Mapping[Key, Affine]) -> None:
        def normalise(observation: np.ndarray) -> np.ndarray:
            affine = affines[self.key].as_divisor()
            return np.asarray((observation - affine.loc) / affine.scale, dtype=np.float32)

        stacks.override(target, "observation" if isinstance(target, gym.Env) else "observations", normalise)


class NormalizeRewardKind(_WrapperKind):
    name = "NormalizeReward"
    types = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
    key, attribute = "reward", "return_rms"

    def can_substitute(self, target: Wrapper) -> bool:
        return True  # whatever it does to the reward must not count

    def affine(self, raw: Raw, config: Config) -> Affine:
        return Affine(np.zeros_like(raw["mean"]), np.asarray(np.sqrt(raw["var"] + config["eps"])))

    def substitute(self, target: Wrapper, affines: Mapping[Key, Affine]) -> None:
        stacks.override(target, "step", lambda action: target.env.step(action))
