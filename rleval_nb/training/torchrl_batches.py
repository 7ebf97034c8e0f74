"""The finished episodes of TorchRL's batches, which begin and end anywhere in an episode."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.collectors import BaseCollector, Collector

from rleval_nb.adapters.tensordicts import entry
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.reward_routes import OWN, UNKNOWN, Route, after_collector, read_route
from rleval_nb.records import Key, key_parts
from rleval_nb.snapshot.training import Training
from rleval_nb.training.base import EpisodeReader
from rleval_nb.training.collectors import Count, Origin, find_collector
from rleval_nb.training.trajectories import Frames

_IDS, _MASK = ("collector", "traj_ids"), ("collector", "mask")
_SMALL = 1_024  # elements of an observation, up to which it is worth comparing


def _named(keys: Sequence[Key], name: str) -> list[Key]:
    """The root's entry of that name, or else every group's."""
    return [name] if name in keys else [key for key in keys if key_parts(key)[-1] == name]


def _in_next(key: Key) -> tuple[str, ...]:
    return "next", *key_parts(key)


def _mean(parts: list[np.ndarray]) -> np.ndarray:
    """Over all agents, as for an evaluation's return."""
    return parts[0][:, 0] if len(parts) == parts[0].shape[1] == 1 else np.concatenate(parts, 1).mean(1, dtype=float)


def _every(parts: list[np.ndarray]) -> Any:
    return parts[0][:, 0] if len(parts) == parts[0].shape[1] == 1 else np.concatenate(parts, 1).all(1)


@lru_cache(maxsize=1)
def _times(size: int, steps: int) -> np.ndarray:
    return np.arange(size) % steps


def _observations(batch: TensorDictBase, keys: Sequence[Key]) -> list[Key]:
    """Those that stand on both sides of a step: the small ones, or else the smallest."""
    sizes = {}
    for key in (each for each in keys if key_parts(each)[-1] not in ("done", "terminated", "truncated")):
        with suppress(RuntimeError):  # agents of different shapes
            if isinstance(found := entry(batch, key), torch.Tensor) and found.shape == batch[_in_next(key)].shape:
                sizes[key] = found.numel() / max(1, batch.numel())
    return [key for key, size in sizes.items() if size <= _SMALL] or sorted(sizes, key=sizes.__getitem__)[:1]


class _About(NamedTuple):
    """What goes with a batch's tensors."""

    keys: dict[str, list[Key]]  # by their role
    origin: Origin
    shape: tuple[int, ...]  # with time last
    progress: Count


class TorchRLBatches(EpisodeReader):
    """Takes the batches of a collector, those of ``env.rollout``, and single steps."""

    def __init__(self, training: Training | None, warn: Callable[[str], None]) -> None:
        super().__init__(training, warn)
        self.rewards = UNKNOWN
        self._keys: dict[str, list[Key]] = {}
        self._origins: dict[bool, Origin] = {}  # by whether their batches have ids
        self._last: tuple[Callable[[], object], int] = (bool, 0)
        self._layout: tuple[bool, bool] | None = None

    @staticmethod
    def accepts(batch: object) -> bool:
        return isinstance(batch, TensorDictBase)

    def _origin(self, batch: TensorDictBase, has_ids: bool) -> Origin:
        """A collector is looked for if none was given, or if another has taken over."""
        origin, frames = self._origins.get(has_ids), math.prod(batch.shape)
        if origin is not None and not origin.has_stopped(frames):
            return origin
        given = self.training.source if self.training and isinstance(self.training.source, BaseCollector) else None
        if not has_ids:
            collector = given if origin is None and not getattr(given, "track_traj_ids", True) else None
        elif origin is None and given is not None:
            collector = given
        else:
            is_padded = (mask := entry(batch, _MASK)) is not None and mask.is_cpu
            collector = find_collector(int(mask.sum()) if is_padded else frames, origin and origin.collector)
        if origin is None or collector is not None:
            self._origins[has_ids], self._layout = Origin(collector, self.warn), None
        return self._origins[has_ids]

    def _route(self, collector: Any) -> Route | None:
        if self.training is not None:
            return after_collector(self.training.reward_route(), collector)
        return after_collector(read_route(collector.env), collector) if isinstance(collector, Collector) else None

    def _sums(self, keys: Sequence[Key], rewards: list[Key], route: Route | None) -> list[Key]:
        """The entries of a RewardSum that are nearer to the task's own reward than the batch's are, or as near."""
        if route is None:
            return _named(keys, "episode_reward") if len(_named(keys, "episode_reward")) == len(rewards) else []
        found = [next(((s, state) for r, s, state in route.sums if r == key and s in keys), None) for key in rewards]
        self.rewards = route.final
        if sums := [each for each in found if each and None not in found]:
            self.rewards = next((state for _, state in sums if state != OWN), OWN)
        return [key for key, _ in sums]

    def _plan(self, batch: TensorDictBase, collector: Any) -> dict[str, list[Key]]:
        following = batch.get("next", None)
        keys = [unravel_key(key) for key in following.keys(True, True)] if following is not None else []
        rewards, dones = _named(keys, "reward"), _named(keys, "done")
        if not (rewards and dones):
            cure = "Pass a collector's batch or a rollout as it is."
            raise ValueError(f"tick's batch has no ('next', '{'done' if rewards else 'reward'}'). {cure}")
        # MultiStep moves all other entries of "next" in time, and keeps the step's own reward under this name.
        originals = _named(keys, "original_reward")
        in_place = [] if originals else [key for key in keys if key not in rewards]
        sums = self._sums(in_place, rewards, self._route(collector))
        plan = {"reward": originals or rewards, "sum": sums, "done": dones, "terminated": _named(keys, "terminated")}
        counters = [key for key in _named(in_place, "step_count")[:1] if entry(batch, key) is not None]
        seen = _observations(batch, in_place) if entry(batch, _IDS) is None else []
        plan = {name: list(map(_in_next, found)) for name, found in (plan | {"after": seen}).items()}
        plan |= {name: [key] * (entry(batch, key) is not None) for name, key in (("id", _IDS), ("mask", _MASK))}
        return plan | {"count": [*counters, *map(_in_next, counters)], "before": seen}

    def _is_single_step(self, batch: TensorDictBase) -> bool:
        env = self.training and self.training.statistics.env
        return not batch.ndim or ("time" not in batch.names and batch.shape == getattr(env, "batch_size", None))

    def is_repeated(self, batch: TensorDictBase, step: int) -> bool:
        is_same, self._last = self._last[0]() is batch and self._last[1] == step, (weakref.ref(batch), step)
        return is_same

    def select(self, batch: TensorDictBase, step: int) -> dict[Any, Any]:
        layout = entry(batch, _IDS) is not None, entry(batch, _MASK) is not None
        origin = self._origin(batch, layout[0])
        if layout != self._layout:
            self._keys, self._layout = self._plan(batch, origin.collector), layout
        selected: dict[Any, Any] = {key: entry(batch, key) for keys in self._keys.values() for key in keys}
        if any(value is None for value in selected.values()):  # it has other entries than the batch before
            self._keys = self._plan(batch, origin.collector)
            selected = {key: entry(batch, key) for keys in self._keys.values() for key in keys}
        shape = (*batch.shape, 1) if (not layout[0] or not batch.ndim) and self._is_single_step(batch) else batch.shape
        return selected | {None: _About(self._keys, origin, shape, origin.count(math.prod(shape), step))}

    def returns(self, selected: dict[Any, Any]) -> Sequence[float]:
        keys, origin, shape, count = selected[None]
        if not (size := math.prod(shape)):
            return ()
        found = {name: [as_array(selected[key]).reshape(size, -1) for key in each] for name, each in keys.items()}
        frames = Frames(
            rewards=_mean(found["reward"]),
            done=_every(found["done"]),
            times=_times(size, steps := shape[-1]),
            terminated=_every(found["terminated"]) if found["terminated"] else None,
            sums=_mean(found["sum"]) if found["sum"] else None,
            counts_before=found["count"][0][:, 0] if found["count"] else None,
            counts_after=found["count"][1][:, 0] if found["count"] else None,
        )
        if found["id"]:
            ids = found["id"][0][:, 0]
        else:
            before, after = ([e.reshape(size // steps, steps, -1) for e in found[name]] for name in ("before", "after"))
            ids = origin.lanes.ids(frames, steps, list(zip(before, after, strict=True)))
        period = 1 if found["mask"] else origin.period(shape)
        if found["mask"] or ids.min() < 0:  # padding, or the frames that a preempted worker did not collect
            is_real = (ids >= 0) & found["mask"][0][:, 0] if found["mask"] else ids >= 0
            ids, frames = origin.own_ids(ids[is_real]), frames.only(is_real)
        return origin.returns(ids, frames, count, period) if len(ids) else ()
