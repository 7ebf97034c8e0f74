"""Steps raw Gymnasium envs, and collects their outputs in arrays with rows first."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rleval_nb.errors import Cancelled
from rleval_nb.records import Key
from rleval_nb.rollout.isolation import Stream
from rleval_nb.rollout.stage import Stage
from rleval_nb.snapshot.references import is_library

Table = dict[Key, Any]


@dataclass(frozen=True)
class Column:
    """One observation entry, as TorchRL would present it."""

    key: Key
    name: str | None  # in a Dict observation
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    one_hot: int = 0


def _scalars(values: Any, dtype: type) -> np.ndarray:
    try:
        return np.array(values, dtype).reshape(len(values), 1)
    except ValueError:  # some envs give arrays of one element
        return np.array([[np.asarray(value).item()] for value in values], dtype)


def _table(columns: Sequence[Column], observations: Any, terminated: Sequence[Any], truncated: Sequence[Any]) -> Table:
    """``observations`` has rows first, inside the names of a Dict space if there is one."""
    table: Table = {}
    for column in columns:
        values = observations if column.name is None else observations[column.name]
        if column.one_hot:
            table[column.key] = np.eye(column.one_hot, dtype=column.dtype)[np.array(values)]
        else:
            array = np.array(values, column.dtype)
            table[column.key] = array if array.shape[1:] == column.shape else array.reshape(-1, *column.shape)
    if any(terminated) or any(truncated):
        table["terminated"], table["truncated"] = _scalars(terminated, bool), _scalars(truncated, bool)
        table["done"] = table["terminated"] | table["truncated"]
    else:
        table["terminated"] = table["truncated"] = table["done"] = np.zeros((len(terminated), 1), bool)
    return table


class Lanes:
    """Separate envs, one for each live row. A finished one is not stepped again."""

    def __init__(self, columns: Sequence[Column], envs_for: Callable[[list[int]], list[Any]], stage: Stage) -> None:
        self._columns, self._envs_for, self._stage, self._draws = columns, envs_for, stage, stage.draws
        self._names = [column.name for column in columns if column.name is not None]
        self._lanes: dict[int, tuple[int, Callable[[Any], Any], Stream]] = {}
        self._observations: list[Any] = []
        self.infos: list[Mapping[str, Any]] = []

    def _table(self, terminated: list[bool], truncated: list[bool]) -> Table:
        rows = self._observations
        observations = {name: [row[name] for row in rows] for name in self._names} if self._names else rows
        return _table(self._columns, observations, terminated, truncated)

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Table:
        rows = np.flatnonzero(live).tolist()
        first: dict[int, Any] = {}
        self._lanes = {}
        for row, env in zip(rows, self._envs_for(rows), strict=True):
            self._stage.check_cancelled()
            self._draws.stream = stream = Stream(seeds[row])
            self._draws.seed_globals(seeds[row])
            # Gymnasium's own envs never seed torch, and watching for that is slow.
            with nullcontext() if is_library(type(env.unwrapped)) else self._draws.guarding_seeds():
                first[row] = env.reset(seed=seeds[row])[0]
            self._lanes[row] = (row, env.step, stream)
        self._observations = [first.get(row, first[rows[0]]) for row in range(len(live))]
        self.infos = [{}] * len(live)
        return self._table([False] * len(live), [False] * len(live))

    def step(self, actions: Any, live: np.ndarray) -> Table:
        width = len(live)
        if len(self._lanes) != np.count_nonzero(live):
            self._lanes = {row: lane for row, lane in self._lanes.items() if live[row]}
        observations, infos, draws, is_cancelled = self._observations, self.infos, self._draws, self._stage.is_cancelled
        rewards, terminated, truncated = [0.0] * width, [False] * width, [False] * width
        for row, step, draws.stream in self._lanes.values():
            if is_cancelled():
                raise Cancelled
            observations[row], rewards[row], terminated[row], truncated[row], infos[row] = step(actions[row])
        table = self._table(terminated, truncated)
        table["reward"] = _scalars(rewards, float)
        return table


class VectorLanes:
    """A Gymnasium vector env. Finished rows run on, and are ignored."""

    def __init__(self, columns: Sequence[Column], env: Any, seeds_each_row: bool, stage: Stage) -> None:
        self._columns, self._env, self._seeds_each_row = columns, env, seeds_each_row
        self._stage, self._draws = stage, stage.draws
        self._stream = Stream(0)
        self._info: Mapping[str, Any] = {}

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Table:
        self._draws.stream = self._stream = Stream(seeds[0])
        self._draws.seed_globals(seeds[0])
        observations, _ = self._env.reset(seed=list(seeds) if self._seeds_each_row else seeds[0])
        return _table(self._columns, observations, [False] * len(live), [False] * len(live))

    def step(self, actions: Any, live: np.ndarray) -> Table:
        self._stage.check_cancelled()
        self._draws.stream = self._stream
        observations, rewards, terminated, truncated, self._info = self._env.step(np.asarray(actions))
        table = _table(self._columns, observations, terminated, truncated)
        table["reward"] = _scalars(rewards, float)
        done = table["done"][:, 0]
        if done.any() and self._env.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.DISABLED:
            self._env.reset(options={"reset_mask": done.copy()})
        return table

    @property
    def infos(self) -> list[Mapping[str, Any]]:
        merged: list[Any] = [{} for _ in range(self._env.num_envs)]
        for info in (self._info, self._info.get("final_info", {})):
            for name, values in info.items():
                if isinstance(values, np.ndarray) and not name.startswith("_"):
                    for row in np.flatnonzero(info.get(f"_{name}", np.ones(len(merged)))):
                        merged[row][name] = values[row]
        return merged
