"""ObservationNorm keeps one constant ``loc`` and ``scale`` for all its keys."""

from collections.abc import Mapping

import numpy as np
import torch
from torchrl.envs import ObservationNorm

from rleval_nb.adapters import stacks
from rleval_nb.normalizers.base import Affine, Config, Raw, picked
from rleval_nb.normalizers.torchrl_base import TransformKind, env_of
from rleval_nb.records import Key


class ObservationNormKind(TransformKind):
    name, types, is_running = "ObservationNorm", (ObservationNorm,), False

    def read(self, target: ObservationNorm) -> dict[Key, Raw]:
        raw = self.from_state(dict(target.named_buffers()), "") if target.initialized else None
        return {key: raw for key, _ in self.keys(target) if raw}

    def from_state(self, state: Mapping[str, object], key: Key) -> Raw | None:
        return picked(state, {field: field for field in ("loc", "scale", "standard_normal")})

    def write(self, target: ObservationNorm, raws: Mapping[Key, Raw], config: Config) -> None:
        device = getattr(env_of(target), "device", None)
        for field, value in next(iter(raws.values())).items():
            setattr(target, field, torch.tensor(value, device=device))

    def affine(self, raw: Raw, config: Config) -> Affine:
        loc, scale = (array.copy() for array in np.broadcast_arrays(raw["loc"], raw["scale"]))
        return Affine(loc, scale, multiplies=not raw["standard_normal"])

    def from_affine(self, affine: Affine) -> Raw | None:
        return {"loc": affine.loc, "scale": affine.scale, "standard_normal": np.array(True)}

    def substitute(self, target: ObservationNorm, affines: Mapping[Key, Affine]) -> None:
        key = self.keys(target)[0][0]
        stacks.override(target, "_apply_transform", lambda values: affines[key].on_tensor(values))
        stacks.override(target, "_inv_apply_transform", lambda values: affines[key].inverse().on_tensor(values))
