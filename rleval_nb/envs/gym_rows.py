"""Ways to step raw Gymnasium envs, which give each row's observation as the env gave it."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Stream, seed_process
from rleval_nb.adapters.references import is_library
from rleval_nb.envs import infos
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.time_limits import common_limit
from rleval_nb.errors import Cancelled
from rleval_nb.normalizers.registry import kind_of

# The observations, and each row's reward, terminated and truncated.
RawStep = tuple[Any, Sequence[Any], Sequence[bool], Sequence[bool]]


class Rows(Protocol):
    infos: Sequence[Mapping[str, object]]

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Sequence[Any]: ...
    def step(self, actions: Any, live: np.ndarray) -> RawStep: ...
    def holder(self, row: int) -> tuple[object, int]: ...


def _repeated(step: Callable[[Any], Any], frames: int, action: object) -> tuple[object, ...]:
    """A GymEnv's own frame_skip."""
    total = 0
    for _ in range(frames):
        observation, reward, terminated, truncated, info = step(action)
        total = total + reward
        if terminated or truncated:
            break
    return observation, total, terminated, truncated, info


def _step_of(env: Any, frames: int) -> Callable[[Any], Any]:
    return env.step if frames == 1 else partial(_repeated, env.step, frames)


class LocalRows(Rows):
    """One env for each live row, alone or from a plain container. A finished one is not stepped again."""

    def __init__(self, instances: Instances, frames: int = 1) -> None:
        self._instances, self._stack, self._frames = instances, stacks.unwrap(instances.first), frames
        # Only Gymnasium's own normalisers run in each env.
        layers = (layer.target for stack in stacks.local_stacks(instances.first) for layer in stack.layers)
        self._freezes = any(kind_of(each) for each in layers if isinstance(each, gym.Wrapper))
        self._raw: dict[int, gym.Env[Any, Any]] = {}

    def _envs_for(self, rows: list[int]) -> dict[int, gym.Env[Any, Any]]:
        workers = stacks.local_workers(self._stack)
        envs = [workers[row] for row in rows] if len(workers) > 1 else self._instances.take(len(rows), self._freezes)
        for env in (each for each in envs if id(each) not in self._raw):
            self._raw[id(env)] = list(stacks.local_stacks(env))[-1].gym_env  # inside any batch of one
        return {row: self._raw[id(env)] for row, env in zip(rows, envs, strict=True)}

    def _begin(self, streams: Mapping[int, Stream], rows: int, limit: float | None) -> None:
        """With a ``limit``, the simulators are stepped past their wrappers."""
        envs = {row: env if limit is None else env.unwrapped for row, env in self._holders.items()}
        self._steps = [(row, _step_of(env, self._frames), streams[row]) for row, env in envs.items()]
        self._running, self._live, self._steps_left = self._steps, b"", math.inf if limit is None else limit
        self._last: list[Any] = [None] * rows  # what each row's env has returned

    def take_over(self, streams: Mapping[int, Stream], rows: int) -> None:
        """Goes on from a reset by someone else. ``streams`` are those of the live rows."""
        self._holders = self._envs_for(list(streams))
        self._begin(streams, rows, None)

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Sequence[Any]:
        rows, draws, first, streams = np.flatnonzero(live).tolist(), self._instances.draws, {}, {}
        self._holders = self._envs_for(rows)
        for row, env in self._holders.items():
            self._instances.check_cancelled()
            draws.start_env(seeds[row])
            # Gymnasium's own envs never seed torch, and watching for that is slow.
            with nullcontext() if is_library(type(env.unwrapped)) else draws.guarding_seeds():
                options = infos.with_options(self._instances.reset_options)
                first[row], streams[row] = env.reset(seed=seeds[row], **options), draws.stream
        is_ours = self._frames == 1 and not self._instances.is_borrowed
        self._begin(streams, len(live), common_limit(self._holders.values()) if is_ours else None)
        observations, self.infos = zip(*(first.get(row, first[rows[0]]) for row in range(len(live))), strict=True)
        self._last = [
            (observation, 0.0, False, False, info) for observation, info in zip(observations, self.infos, strict=True)
        ]
        return observations

    def step(self, actions: Any, live: np.ndarray) -> RawStep:
        last, draws, is_cancelled = self._last, self._instances.draws, self._instances.is_cancelled
        if (marks := live.tobytes()) != self._live:
            self._running, self._live = [each for each in self._steps if marks[each[0]]], marks
            last[:] = [each and (each[0], 0.0, False, False, each[4]) for each in last]
        for row, step, draws.stream in self._running:
            if is_cancelled():
                raise Cancelled
            last[row] = step(actions[row])
        if len(self._steps) < len(last) and not all(last):  # the rows that were never live repeat a live one
            spare = last[self._running[0][0]]
            last[:] = [each or (spare[0], 0.0, False, False, spare[4]) for each in last]
        observations, rewards, terminated, truncated, self.infos = zip(*last, strict=True)
        self._steps_left -= 1
        return observations, rewards, terminated, truncated if self._steps_left > 0 else live.tolist()

    def holder(self, row: int) -> tuple[object, int]:
        return self._holders[row], 0


def _reset_worker(env: object, options: infos.Options, seed: int | None) -> object:
    if seed is None:
        return None
    seed_process(seed)
    return stacks.unwrap(env).gym_env.reset(seed=seed, **infos.with_options(options))


def _step_worker(env: object, frames: int, action: tuple[object] | None) -> object:
    return None if action is None else _step_of(stacks.unwrap(env).gym_env, frames)(*action)


class RemoteRows(Rows):
    """The same for the workers of a container in other processes, past its own batching and resets."""

    def __init__(self, instances: Instances, frames: int = 1) -> None:
        self._env, self._stack, self._frames = instances.first, stacks.unwrap(instances.first), frames
        self._options = instances.reset_options

    def take_over(self, streams: Mapping[int, Stream], rows: int) -> None:
        self._last: dict[int, tuple[Any, Any]] = {}  # each row's observation and info

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Sequence[Any]:
        wanted = [seed if is_live else None for seed, is_live in zip(seeds, live, strict=True)]
        found: list[Any] = stacks.map_workers(self._stack, _reset_worker, self._options, each=wanted)
        observations, self.infos = zip(*(each or found[live.argmax()] for each in found), strict=True)
        self._last = dict(enumerate(zip(observations, self.infos, strict=True)))
        return observations

    def step(self, actions: Any, live: np.ndarray) -> RawStep:
        wanted = [(actions[row],) if is_live else None for row, is_live in enumerate(live)]
        found: list[Any] = stacks.map_workers(self._stack, _step_worker, self._frames, each=wanted)
        self._last |= {row: (each[0], each[4]) for row, each in enumerate(found) if each}
        idle = (self._last.get(row) or self._last[int(live.argmax())] for row in range(len(live)))
        steps = (
            each or (observation, 0.0, False, False, info)
            for each, (observation, info) in zip(found, idle, strict=True)
        )
        observations, rewards, terminated, truncated, self.infos = zip(*steps, strict=True)
        return observations, rewards, terminated, truncated

    def holder(self, row: int) -> tuple[object, int]:
        return self._env, row


def _show_last_observations(core: gym.vector.VectorEnv) -> None:
    """An env that resets in the same step gives the next episode's first observation in place of the last."""
    step, space = core.step, core.single_observation_space

    def showing(actions: np.ndarray) -> tuple[object, ...]:
        observations, *rest, info = step(actions)
        if "final_obs" in info:
            rows = zip(
                iterate(core.observation_space, observations), info["final_obs"], info["_final_obs"], strict=True
            )
            last = [final if has_ended else own for own, final, has_ended in rows]
            empty: Any = create_empty_array(space, core.num_envs)
            observations = concatenate(space, last, empty)
        return observations, *rest, info

    stacks.override(core, "step", showing)


class WholeVector:
    """A vector env that has to be stepped whole. Finished rows run on, and are ignored."""

    def __init__(self, instances: Instances) -> None:
        self._stack = stacks.unwrap(instances.first)
        self.env, self._options = self._stack.gym_env, instances.reset_options

    def take_over(self) -> None:
        if stacks.attached(self._stack.core, "_rleval_shows_last")[1]:
            _show_last_observations(self._stack.core)

    def reset(self, seeds: Sequence[int]) -> Any:
        self.take_over()
        seed = list(seeds) if self._stack.is_container else seeds[0]
        observations, self._info = self.env.reset(seed=seed, **infos.with_options(self._options))
        return observations

    def step(self, actions: object) -> RawStep:
        stepped = self.env.step(actions)
        outcome, self._info, done = stepped[:4], stepped[4], np.logical_or(*stepped[2:4])
        if done.any() and self.env.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.DISABLED:
            outcome = copy.deepcopy(outcome)  # the reset may write to these arrays
            self.env.reset(options={"reset_mask": done})
        return outcome

    def infos(self) -> Sequence[Mapping[str, object]]:
        return infos.split(self._info, self.env.num_envs)


class VectorRows(Rows):
    """A WholeVector, with its observations and actions by row."""

    def __init__(self, instances: Instances) -> None:
        self._first, self._vector = instances.first, WholeVector(instances)

    def _by_row(self, observations: object) -> list[Any]:
        self.infos = self._vector.infos()
        return list(iterate(self._vector.env.observation_space, observations))

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> list[Any]:
        return self._by_row(self._vector.reset(seeds))

    def step(self, actions: Any, live: np.ndarray) -> RawStep:
        space = self._vector.env.single_action_space
        empty: Any = create_empty_array(space, len(live))
        observations, rewards, terminated, truncated = self._vector.step(concatenate(space, actions, empty))
        return self._by_row(observations), rewards, terminated, truncated

    def holder(self, row: int) -> tuple[object, int]:
        return self._first, row
