"""One raw Gymnasium env for each live row, alone or from a plain container. A finished one is not stepped again."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
from torchrl.envs import Transform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.references import is_library
from rleval_nb.envs.batch import Infos
from rleval_nb.envs.gym_base import Actions, GymBatch, RawStep
from rleval_nb.envs.instances import Instances
from rleval_nb.errors import Cancelled
from rleval_nb.normalizers.registry import kind_of


class GymCopies(GymBatch):
    @staticmethod
    def accepts(env: object) -> bool:
        return isinstance(env, stacks.ENV_TYPES)

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        self._names = [column.name for column in self._columns if column.name is not None]
        # Only Gymnasium's own normalisers run in each env.
        wrappers = [each.target for each in self._stack.layers if not isinstance(each.target, Transform)]
        self._freezes = any(map(kind_of, wrappers))
        self._raw: dict[int, gym.Env[Any, Any]] = {}

    def _envs_for(self, rows: list[int]) -> list[gym.Env[Any, Any]]:
        workers = stacks.local_workers(self._stack)
        envs = [workers[row] for row in rows] if workers else self.instances.take(len(rows), self._freezes)
        self._raw |= {id(env): stacks.unwrap(env).gym_env for env in envs if id(env) not in self._raw}
        return [self._raw[id(env)] for env in envs]

    def _by_name(self) -> object:
        return {name: [row[name] for row in self._observations] for name in self._names} or self._observations

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> object:
        rows, draws, first = np.flatnonzero(live).tolist(), self.instances.draws, {}
        self._infos: list[Mapping[str, object]] = [{}] * len(live)
        self._running, self._holders = [], dict(zip(rows, self._envs_for(rows), strict=True))
        for row, env in self._holders.items():
            self.instances.check_cancelled()
            draws.start_env(seeds[row])
            # Gymnasium's own envs never seed torch, and watching for that is slow.
            with nullcontext() if is_library(type(env.unwrapped)) else draws.guarding_seeds():
                first[row], self._infos[row] = env.reset(seed=seeds[row])
            self._running.append((row, env.step, draws.stream))
        self._observations = [first.get(row, first[rows[0]]) for row in range(len(live))]
        return self._by_name()

    def _step(self, actions: Actions, live: np.ndarray) -> RawStep:
        if len(self._running) != np.count_nonzero(live):
            self._running = [each for each in self._running if live[each[0]]]
        observations, infos = self._observations, self._infos
        draws, is_cancelled = self.instances.draws, self.instances.is_cancelled
        rewards: list[Any] = [0.0] * len(live)
        terminated, truncated = [False] * len(live), [False] * len(live)
        for row, step, draws.stream in self._running:
            if is_cancelled():
                raise Cancelled
            observations[row], rewards[row], terminated[row], truncated[row], infos[row] = step(actions[row])
        return self._by_name(), rewards, terminated, truncated

    def holder(self, row: int) -> tuple[object, int]:
        return self._holders[row], 0

    def infos(self) -> Infos:
        return self._infos
