"""Stable-Baselines3's VecNormalize, which keeps moments as Gymnasium's wrappers do, and clips."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rleval_nb.adapters import sb3
from rleval_nb.adapters.spaces import observation_key
from rleval_nb.normalizers.base import Affine, Config, NormalizerKind, Raw
from rleval_nb.normalizers.gym_wrappers import read_moments, spread_without_prior, write_moments
from rleval_nb.records import Key

_SETTINGS = {"eps": "epsilon", "clip_obs": "clip_obs", "clip_reward": "clip_reward"}


def _moments(target: Any) -> dict[Key, Any]:
    own = vars(target)  # its __getattr__ would ask the wrappers beneath it
    found = own.get("obs_rms") if target.norm_obs else {}
    if isinstance(found, dict):
        found = {observation_key(name): found[name] for name in (target.norm_obs_keys if found else ())}
    else:
        found = {"observation": found}
    return found | ({"reward": target.ret_rms} if target.norm_reward else {})


class VecNormalizeKind(NormalizerKind[Any]):
    """The evaluation has a VecNormalize of its own, which is written to and runs itself."""

    name, types = "VecNormalize", (sb3.VecNormalize,)

    def keys(self, target: Any) -> list[tuple[Key, Key]]:
        return [(key, key) for key in _moments(target)]

    def config(self, target: Any) -> Config:
        return {name: float(getattr(target, attribute)) for name, attribute in _SETTINGS.items()}

    def is_frozen(self, target: Any) -> bool:
        return not target.training

    def freeze(self, target: Any) -> None:
        target.training = False

    def read(self, target: Any) -> dict[Key, Raw]:
        raws = {key: read_moments(moments) for key, moments in _moments(target).items()}
        if "reward" in raws:  # rewards are scaled and not shifted, so their mean is kept under another name
            raws["reward"]["unused_mean"], raws["reward"]["mean"] = raws["reward"]["mean"], np.zeros(())
        return raws

    def write(self, target: Any, raws: Mapping[Key, Raw], config: Config) -> None:
        moments = _moments(target)
        for key, raw in raws.items():
            write_moments(moments[key], {**raw, "mean": raw.get("unused_mean", raw["mean"])})
        vars(target).update({attribute: config[name] for name, attribute in _SETTINGS.items()})

    def affine(self, raw: Raw, config: Config) -> Affine:
        return Affine(raw["mean"], np.asarray(np.sqrt(raw["var"] + config["eps"])))

    def data_scale(self, raw: Raw, config: Config) -> np.ndarray | None:
        return spread_without_prior(raw)
