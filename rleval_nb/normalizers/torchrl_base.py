"""What TorchRL's normalisers have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase, Transform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.base import Affine, Config, NormalizerKind
from rleval_nb.records import Key

_LOCK_SECONDS = 5


@contextmanager
def locked(transform: Transform) -> Iterator[None]:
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


def env_of(transform: Transform) -> EnvBase | None:
    try:
        return transform.container
    except ValueError:  # it is in a Compose that has no env
        return None


class TransformKind(NormalizerKind[Transform]):
    def keys(self, target: Transform) -> list[tuple[Key, Key]]:
        return stacks.key_pairs(target)

    def config(self, target: Transform) -> Config:
        return {"decay": float(target.decay), "eps": float(target.eps)} if self.is_running else {}

    def is_frozen(self, target: Transform) -> bool:
        return not self.is_running or bool(target.frozen)

    def freeze(self, target: Transform) -> None:
        if self.is_running:
            target.freeze()

    def run(self, target: Transform, values: Mapping[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        pairs = [pair for pair in self.keys(target) if pair[0] in values]
        target.in_keys, target.out_keys = ([pair[side] for pair in pairs] for side in (0, 1))
        target.set_missing_tolerance(True)
        output = target._step(TensorDict(), TensorDict({key: torch.tensor(value) for key, value in values.items()}))
        return {key: as_array(output[out_key]) for key, out_key in pairs}

    def substitute(self, target: Transform, affines: Mapping[Key, Affine]) -> None:
        pairs = self.keys(target)

        def process(output: TensorDictBase) -> TensorDictBase:
            for key, out_key in pairs:
                if (value := output.get(key, None)) is not None:
                    output.set(out_key, affines[key].on_tensor(value) if key in affines else value)
            return output

        for name in ("_step", "_rleval_step", "_reset"):
            stacks.override(target, name, lambda _, output: process(output))
        stacks.override(target, "_call", process)
