"""The finished episodes of TorchRL's batches, which begin and end anywhere in an episode."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.collectors import BaseCollector, Collector, MultiAsyncCollector, MultiSyncCollector

from rleval_nb.adapters.living import instances_of
from rleval_nb.adapters.tensordicts import entry
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.reward_routes import OWN, UNKNOWN, Route, read_route
from rleval_nb.records import Key, key_parts
from rleval_nb.snapshot.training import Training
from rleval_nb.training.base import EpisodeReader
from rleval_nb.training.trajectories import Frames, Lanes, Trajectories

_IDS, _MASK = ("collector", "traj_ids"), ("collector", "mask")
_ASYNC_ROUNDS = 10  # in which each worker of an asynchronous collector is sure to have sent a batch
_UNKNOWN_BATCHES = 100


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


class TorchRLBatches(EpisodeReader):
    """Takes the batches of a collector, those of ``env.rollout``, and single steps."""

    def __init__(self, training: Training | None, warn: Callable[[str], None]) -> None:
        super().__init__(training, warn)
        self.rewards = UNKNOWN
        self._keys: dict[str, list[Key]] = {}
        self._collector: Any = None
        self._lanes, self._frames = Lanes(), 0

    @staticmethod
    def accepts(batch: object) -> bool:
        return isinstance(batch, TensorDictBase)

    def _find_collector(self, frames: int) -> Any:
        """Its settings decide what a batch's flags and ids mean, so it is looked for if it was not given."""
        if self.training is not None and isinstance(self.training.source, BaseCollector):
            return self.training.source
        running = (each for each in instances_of(BaseCollector) if not vars(each).get("closed", True))
        found = [
            each
            for each in running
            if vars(each).get("_frames") and vars(each).get("requested_frames_per_batch") == frames
        ]
        return found[0] if len(found) == 1 else None

    def _route(self) -> Route | None:
        if self.training is not None:
            return self.training.reward_route()
        return read_route(self._collector.env) if isinstance(self._collector, Collector) else None

    def _sums(self, keys: Sequence[Key], rewards: list[Key], route: Route | None) -> list[Key]:
        """The entries of a RewardSum that are nearer to the task's own reward than the batch's are, or as near."""
        if route is None:
            return _named(keys, "episode_reward") if len(_named(keys, "episode_reward")) == len(rewards) else []
        found = [next(((s, state) for r, s, state in route.sums if r == key and s in keys), None) for key in rewards]
        self.rewards = route.final
        if sums := [each for each in found if each and None not in found]:
            self.rewards = next((state for _, state in sums if state != OWN), OWN)
        return [key for key, _ in sums]

    def _plan(self, batch: TensorDictBase) -> dict[str, list[Key]]:
        following = batch.get("next", None)
        keys = [unravel_key(key) for key in following.keys(True, True)] if following is not None else []
        rewards, dones = _named(keys, "reward"), _named(keys, "done")
        if not (rewards and dones):
            cure = "Pass a collector's batch or a rollout as it is."
            raise ValueError(f"tick's batch has no ('next', '{'done' if rewards else 'reward'}'). {cure}")
        mask = entry(batch, _MASK)
        if entry(batch, _IDS) is not None:
            self._collector = self._find_collector(
                batch.numel() if mask is None or not mask.is_cpu else int(mask.sum())
            )
        # MultiStep moves all other entries of "next" in time, and keeps the step's own reward under this name.
        originals = _named(keys, "original_reward")
        sums = self._sums(() if originals else keys, rewards, self._route())
        plan = {"reward": originals or rewards, "sum": sums, "done": dones, "terminated": _named(keys, "terminated")}
        counters = [key for key in _named(keys, "step_count")[:1] if not originals and entry(batch, key) is not None]
        plan = {name: list(map(_in_next, found)) for name, found in plan.items()}
        plan["count"] = [*counters, *map(_in_next, counters)]
        if entry(batch, _IDS) is None:
            seen = [key for key in keys if key not in rewards + sums and isinstance(entry(batch, key), torch.Tensor)]
            seen = [key for key in seen if batch.get(key).is_floating_point()][:1]
            return plan | {"before": seen, "after": list(map(_in_next, seen))}
        return plan | {"id": [_IDS], "mask": [] if mask is None else [_MASK]}

    def _steps_in(self, batch: TensorDictBase) -> int:
        """The length of the time dimension, which a single step of a batched env lacks."""
        env = self.training and self.training.statistics.env
        is_single = not batch.ndim or ("time" not in batch.names and batch.shape == getattr(env, "batch_size", None))
        return 1 if is_single else batch.shape[-1]

    def select(self, batch: TensorDictBase) -> dict[Any, Any]:
        self._keys = self._keys or self._plan(batch)
        selected: dict[Any, Any] = {key: entry(batch, key) for keys in self._keys.values() for key in keys}
        if any(value is None for value in selected.values()):  # it has other entries than the batch before
            self._keys = {}
            return self.select(batch)
        frames, steps = math.prod(batch.shape), batch.shape[-1] if _IDS in selected and batch.ndim else 0
        collected = vars(self._collector).get("_frames") if self._collector and _MASK not in selected else None
        has_gap, self._frames = collected is not None and collected > self._frames + frames, collected or 0
        return selected | {None: (self._keys, frames, steps or self._steps_in(batch), has_gap)}

    @cached_property
    def _trajectories(self) -> Trajectories:
        collector, patience = self._collector, 0
        if collector is None or isinstance(collector, MultiAsyncCollector):
            patience = _UNKNOWN_BATCHES if collector is None else _ASYNC_ROUNDS * collector.num_workers
        return Trajectories(patience, bool(collector and vars(collector).get("set_truncated")), self.warn)

    def _own_ids(self, ids: np.ndarray) -> np.ndarray:
        """With split_trajs, each worker's are shifted past those of the one before, by another amount in each batch."""
        collector = self._collector
        if (
            not (isinstance(collector, MultiSyncCollector) and collector.split_trajs)
            or len(ids) % collector.num_workers
        ):
            return ids
        by_worker = ids.reshape(collector.num_workers, -1)
        return (by_worker - np.concatenate([[0], by_worker.max(axis=1)[:-1] + 1])[:, None]).ravel()

    def returns(self, selected: dict[Any, Any]) -> Sequence[float]:
        keys, size, steps, has_gap = selected[None]
        if not size:
            return ()
        found = {name: [as_array(selected[key]).reshape(size, -1) for key in each] for name, each in keys.items()}
        frames = Frames(
            rewards=_mean(found["reward"]),
            done=_every(found["done"]),
            times=_times(size, steps),
            terminated=_every(found["terminated"]) if found["terminated"] else None,
            sums=_mean(found["sum"]) if found["sum"] else None,
            counts_before=found["count"][0][:, 0] if found["count"] else None,
            counts_after=found["count"][1][:, 0] if found["count"] else None,
        )
        if "id" not in found:
            ids = self._lanes.ids(frames, steps, *found["before"], *found["after"])
            return self._lanes.trajectories.returns(ids, frames)
        ids = found["id"][0][:, 0]
        if found["mask"] or ids.min() < 0:  # padding, or the frames that a preempted worker did not collect
            is_real = (ids >= 0) & found["mask"][0][:, 0] if found["mask"] else ids >= 0
            ids, frames = self._own_ids(ids[is_real]), Frames(*(None if e is None else e[is_real] for e in frames))
        workers = self._collector.num_workers if isinstance(self._collector, MultiSyncCollector) else 1
        period = 1 if found["mask"] or self._collector is None else steps if steps % workers else steps // workers
        return self._trajectories.returns(ids, frames, has_gap, period) if len(ids) else ()
