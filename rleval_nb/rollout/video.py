"""Renders one episode, and encodes each frame as it comes."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Real

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs import accounts, vmas
from rleval_nb.envs.base import EnvBatch
from rleval_nb.envs.batch import Batch, Step
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.movies import MEDIA_TYPE, Movie
from rleval_nb.records import Recording
from rleval_nb.rollout.episodes import Episode, Observer, headline

MAX_FRAMES = 1_000
_DEFAULT_RATE = 30
_SLOWEST, _FASTEST = 1.0, 240.0  # frames a second. Beyond those, a video seems stuck or is over at once


def _simulator_frame(env: object, row: int) -> tuple[np.ndarray | None, float | None]:
    """A frame of one row and the env's steps per second. The env renders for this one call only."""
    stack = stacks.unwrap(env)
    if stack.is_container:
        count = stacks.count_workers(stack)
        wanted = [0 if worker == row else -1 for worker in range(count)]
        return stacks.map_workers(stack, _simulator_frame, each=wanted)[row] if 0 <= row < count else (None, None)
    if row < 0:
        return None, None
    if simulator := vmas.simulator_of(stack.base):
        return simulator.render(mode="rgb_array", env_index=row), None
    core = stack.core
    if not isinstance(core, gym.Env) or "rgb_array" not in core.metadata.get("render_modes", ()):
        return None, None
    mode, core.render_mode = core.render_mode, "rgb_array"
    try:
        return np.asarray(core.render()), core.metadata.get("render_fps")
    finally:
        core.render_mode = mode


def _as_rgb(frame: np.ndarray) -> np.ndarray:
    if frame.ndim == 3 and frame.shape[0] in (1, 3) and frame.shape[-1] not in (1, 3, 4):
        frame = frame.transpose(1, 2, 0)
    if frame.dtype != np.uint8:
        frame = (frame * 255 if frame.max() <= 1 else frame).clip(0, 255).astype(np.uint8)
    frame = frame.reshape(*frame.shape[:2], -1)
    return np.ascontiguousarray(frame[..., :3] if frame.shape[-1] >= 3 else frame[..., :1].repeat(3, axis=-1))


class Camera(Observer):
    """Watches the one live row of a replay. An episode too long for MAX_FRAMES has frames skipped evenly."""

    def __init__(self, envs: EnvBatch, row: int, length: int, cleanup: ExitStack) -> None:
        self._envs, self._env, self._row, self._cleanup = envs, envs.instances.first, row, cleanup
        self._figures: list[float] = []  # a recorder's running sum
        self._stride = math.ceil((length + 1) / MAX_FRAMES)
        self._rewards: list[float] = []
        self._rate = float(_DEFAULT_RATE)
        self._movie: Movie | None = None

    def _frame(self, batch: Batch) -> np.ndarray:
        try:
            frame, rate = _simulator_frame(self._env, self._row % (stacks.batch_rows(self._env) or 1))
        except Exception as error:
            raise EvaluationError(
                f"The env could not render ({message_of(error)}). MuJoCo on a machine without a screen needs "
                "MUJOCO_GL=egl or MUJOCO_GL=osmesa, set before it is imported."
            ) from error
        if frame is None and (pixels := batch.array("pixels")) is not None:
            frame = pixels[self._row]
        if frame is None or frame.ndim not in (2, 3) or not frame.size:
            raise EvaluationError(
                "This env cannot render. A replay needs a Gymnasium env with 'rgb_array' among its render modes, "
                "or an env with a 'pixels' observation."
            )
        if self._movie is None:
            steps_per_second = float(rate) if isinstance(rate, Real) and float(rate) > 0 else _DEFAULT_RATE
            self._rate = min(max(steps_per_second / self._stride, _SLOWEST), _FASTEST)
        return _as_rgb(frame)

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        self._rewards.append(headline(rewards, self._row))
        if self._envs.instances.metered is not None:
            account = self._envs.by_row([self._row], accounts.read).get(self._row)
            self._figures += [account.recorder.recorded or 0.0] if account and account.recorder else []

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        steps = len(self._rewards)
        if steps % self._stride == 0 and steps < MAX_FRAMES * self._stride:
            frame = self._frame(batch)
            self._movie = self._movie or Movie(frame.shape[0], frame.shape[1], self._rate, self._cleanup)
            self._movie.add(frame)

    def finish(self, episode: Episode) -> Recording:
        assert self._movie is not None
        rewards = np.diff([0.0, *self._figures]) if episode.is_recorded else np.array(self._rewards)
        return Recording(self._movie.finish(), rewards, self._rate, self._stride, media_type=MEDIA_TYPE)
