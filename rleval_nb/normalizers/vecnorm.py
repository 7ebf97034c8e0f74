"""VecNorm keeps decayed sums of x, of x squared and of the number of samples."""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.envs import VecNorm

from rleval_nb.normalizers.base import Affine, Config, Raw, copied, picked
from rleval_nb.normalizers.torchrl_base import TransformKind, env_of, locked
from rleval_nb.records import Key, key_parts


class VecNormKind(TransformKind):
    name, types, keeps_squares = "VecNorm", (VecNorm,), True
    rounding = 0.03
    _FIELDS = ("sum", "ssq", "count")

    @staticmethod
    def _entry(key: Key, field: str) -> tuple[str, ...]:
        *parents, last = key_parts(key)
        return (*parents, f"{last}_{field}")

    def read(self, target: VecNorm) -> dict[Key, Raw]:
        with locked(target):
            state = {} if target._td is None else target._td.flatten_keys(VecNorm.SEP).to_dict()
            return {key: raw for key, _ in self.keys(target) if (raw := self.from_state(state, key))}

    def from_state(self, state: Mapping[str, object], key: Key) -> Raw | None:
        return picked(state, {field: VecNorm.SEP.join(self._entry(key, field)) for field in self._FIELDS})

    def write(self, target: VecNorm, raws: Mapping[Key, Raw], config: Config) -> None:
        with locked(target):
            store = TensorDict() if target._td is None else target._td.clone()
            device = getattr(env_of(target), "device", None)
            for key, raw in raws.items():
                for field in self._FIELDS:
                    store.set(self._entry(key, field), torch.tensor(raw[field], device=device))
            target._td, target.decay, target.eps = store, config["decay"], config["eps"]

    def affine(self, raw: Raw, config: Config) -> Affine:
        total, squares, count = (torch.tensor(raw[field]) for field in self._FIELDS)
        mean, eps = total / count, config["eps"]
        spread = (squares / count - mean.pow(2)).clamp_min(eps).sqrt().clamp_min(eps)
        return Affine(copied(mean.reshape(total.shape)), copied(spread.reshape(total.shape)))

    def data_scale(self, raw: Raw, config: Config) -> np.ndarray | None:
        total, squares, count = (raw[field].astype(float) for field in self._FIELDS)
        return np.asarray(np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))).reshape(total.shape)

    def window(self, config: Config) -> float | None:
        return 1 / (1 - config["decay"]) if config["decay"] < 1 else None

    def pool(self, stacked: Raw, config: Config) -> Raw:
        return {field: np.asarray(values.sum(axis=0)) for field, values in stacked.items()}
