"""VecNormV2 keeps decayed averages of x (``loc``) and of x squared (``var``), both starting from zero."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.envs import VecNormV2

from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.base import Affine, Config, Raw, average, copied, picked
from rleval_nb.normalizers.torchrl_base import TransformKind, env_of, locked
from rleval_nb.records import Key, key_parts


class VecNormV2Kind(TransformKind):
    name, types, keeps_squares = "VecNormV2", (VecNormV2,), True
    is_biased, rounding = True, 0.01

    def read(self, target: VecNormV2) -> dict[Key, Raw]:
        if not target.stateful:
            raise EvaluationError(
                "A VecNormV2 with stateful=False keeps its statistics in the tensordict, so there is nothing "
                "to capture or freeze. Use stateful=True."
            )
        with locked(target):
            if target._loc is None:
                return {}
            stores = {"loc": target._loc, "var": target._var, "count": target._count}
            return {key: {name: copied(each.get(key)) for name, each in stores.items()} for key, _ in self.keys(target)}

    def from_state(self, state: Mapping[str, object], key: Key) -> Raw | None:
        return picked(state, {f: VecNormV2.SEP.join((f, *key_parts(key))) for f in ("loc", "var", "count")})

    def batch_dims(self, target: VecNormV2) -> int:
        if target.reduce_batch_dims or target._loc is None or (env := env_of(target)) is None:
            return 0
        # Statistics that were loaded from elsewhere need not have this env's batch shape.
        batch = tuple(env.batch_size)
        per_env = all(v.ndim > len(batch) and v.shape[: len(batch)] == batch for v in target._loc.values(True, True))
        return len(batch) if per_env or target._loc.ndim else 0

    def split(self, raw: Raw, dims: int) -> list[Raw]:
        locs, squares = (raw[name].reshape(-1, *raw[name].shape[dims:]) for name in ("loc", "var"))
        count = np.asarray(raw["count"].max())
        return [{"loc": np.array(a), "var": np.array(b), "count": count} for a, b in zip(locs, squares, strict=True)]

    def write(self, target: VecNormV2, raws: Mapping[Key, Raw], config: Config) -> None:
        with locked(target):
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
        mean, square, count = (torch.tensor(raw[field]) for field in ("loc", "var", "count"))
        mass = (1 - (count * math.log(config["decay"])).exp()).to(mean.dtype) if config["decay"] < 1 else 1
        scale = ((square - mean.pow(2)) / mass).sqrt().clamp_min(config["eps"])
        return Affine(copied(mean / mass), copied(scale))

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
            mean = average(stacked[field] / masses, counts) * self._mass(count, config)
            pooled[field] = np.asarray(mean, dtype=stacked[field].dtype)
        return pooled
