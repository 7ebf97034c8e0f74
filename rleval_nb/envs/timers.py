"""Times the transforms of an env that TorchRL itself steps."""

import time
from collections.abc import Callable, MutableMapping
from functools import partial

from tensordict import TensorDictBase
from torchrl.envs import Compose, FrameSkipTransform, Transform

from rleval_nb.adapters import stacks
from rleval_nb.envs.real_transforms import overrides

Seconds = MutableMapping[str, float]


def _timed(
    seconds: Seconds, transform: Transform, method: Callable[..., TensorDictBase], *data: object
) -> TensorDictBase:
    start, output = time.perf_counter(), method(*data)
    if not isinstance(transform, Compose | FrameSkipTransform):  # whose time is that of others
        seconds[stacks.label_of(transform)] += time.perf_counter() - start
    return output


def _step(seconds: Seconds, compose: Compose, previous: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
    for each in compose.transforms:
        data = _timed(seconds, each, each._step, previous, data)
    return data


def _invert(seconds: Seconds, compose: Compose, data: TensorDictBase) -> TensorDictBase:
    for each in reversed(compose.transforms):
        data = _timed(seconds, each, each._inv_call, data)
    return data


def install(env: object, seconds: Seconds) -> None:
    """A Compose times its members, since clones of those would take an override along."""
    for level, _ in stacks.levels(env):
        if not stacks.attached(transform := level.transform, "_rleval_timed")[1]:
            continue
        if isinstance(transform, Compose) and not overrides(transform, "_step", "_inv_call", base=Compose):
            stacks.override(transform, "_step", partial(_step, seconds, transform))
            stacks.override(transform, "_inv_call", partial(_invert, seconds, transform))
        elif not isinstance(transform, Compose):
            for name in ("_step", "_inv_call"):
                stacks.override(transform, name, partial(_timed, seconds, transform, getattr(transform, name)))
    for worker in stacks.local_workers(stacks.unwrap(env)):
        install(worker, seconds)
