"""Recognises Stable-Baselines3's objects without importing it, and reaches their private parts."""

import gc
import random
import sys
import weakref
from abc import ABC
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from rleval_nb.adapters.patches import patched

PACKAGES = ("stable_baselines3", "sb3_contrib")
EXAMPLE_ENVS = tuple(f"{name}.common.envs" for name in PACKAGES)  # some draw from NumPy's global generator
# What a model needs for training alone. Some of it is huge, and some cannot be copied.
TRAINING_PARTS = ("env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_logger")

_models: "weakref.WeakKeyDictionary[object, Callable[[], Any]]" = weakref.WeakKeyDictionary()


def is_stock(owner: object) -> bool:
    """Whether a class or a function is the library's own."""
    return str(getattr(owner, "__module__", None)).partition(".")[0] in PACKAGES


def _standing_for(name: str) -> Any:
    def is_subclass(_cls: type, other: type) -> bool:
        return any(base.__name__ == name and is_stock(base) for base in other.__mro__)

    return type(name, (ABC,), {"__subclasshook__": classmethod(is_subclass)})


# For isinstance.
BaseAlgorithm, BasePolicy = _standing_for("BaseAlgorithm"), _standing_for("BasePolicy")
VecEnv, VecEnvWrapper = _standing_for("VecEnv"), _standing_for("VecEnvWrapper")
DummyVecEnv, SubprocVecEnv = _standing_for("DummyVecEnv"), _standing_for("SubprocVecEnv")
VecNormalize = _standing_for("VecNormalize")


def model_of(policy: object) -> Any:
    """The model itself, or the one that a bare ``model.policy`` belongs to. None for anything else."""
    if not isinstance(policy, BasePolicy):
        return policy if isinstance(policy, BaseAlgorithm) else None
    if policy not in _models:  # a policy has no link to its model
        models = (each for each in gc.get_objects() if issubclass(type(each), BaseAlgorithm))
        owners = [model for model in models if vars(model).get("policy") is policy]
        _models[policy] = weakref.ref(owners[0]) if len(owners) == 1 else lambda: None
    return _models[policy]()


def is_on_policy(model: Any) -> bool:
    return hasattr(model, "rollout_buffer")


def has_lost_its_normalizer(model: Any) -> bool:
    """An on-policy model keeps an unnormalised observation only under a VecNormalize, and saves it."""
    return is_on_policy(model) and model._last_original_obs is not None and model.get_vec_normalize_env() is None


def _unless_stock(stand_in: Callable[..., object], original: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
    frame: Any = sys._getframe()
    while (module := frame.f_globals.get("__name__", "").partition(".")[0]) == "rleval_nb":
        frame = frame.f_back
    return (stand_in if module in PACKAGES else original)(*args, **kwargs)


@contextmanager
def sparing_generators() -> Iterator[None]:
    """Keeps this thread's ``make_vec_env`` and ``set_random_seed`` from the global generators."""
    with ExitStack() as patches:
        if PACKAGES[0] in sys.modules:
            private = np.random.RandomState(0)
            calls = (np.random, "randint", private), (np.random, "seed", private), (random, "seed", random.Random(0))
            for module, name, generator in calls:
                patches.enter_context(patched(module, name, partial(_unless_stock, getattr(generator, name))))
        yield


def exploring_apart() -> AbstractContextManager[None]:
    """On this thread, the ``predict`` of DQN draws from torch, which follows the episode's seed, and not from NumPy."""
    return patched(np.random, "rand", partial(_unless_stock, lambda *shape: torch.rand(shape).numpy()))


@contextmanager
def own_row(logger: Any) -> Iterator[None]:
    """Sets aside what training has recorded and not yet dumped, which belongs to another step."""
    stores = logger.name_to_value, logger.name_to_count, logger.name_to_excluded
    pending = [dict(store) for store in stores]
    for store in stores:
        store.clear()
    try:
        yield
    finally:
        for store, values in zip(stores, pending, strict=True):
            store.clear()
            store.update(values)
