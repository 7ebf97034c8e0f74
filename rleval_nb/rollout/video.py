"""Renders one episode, and encodes each frame as it comes."""

import io
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fractions import Fraction

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.envs import accounts, vmas
from rleval_nb.envs.base import EnvBatch
from rleval_nb.envs.batch import Batch, Step
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import Recording
from rleval_nb.rollout.episodes import Episode, Observer, headline

MAX_FRAMES = 1_000
MAX_SIDE = 640
_DEFAULT_RATE = 30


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
        self._file = io.BytesIO()
        self._encode: Callable[[np.ndarray], None] | None = None
        self._close: Callable[[], None] = lambda: None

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
        if frame is None or frame.ndim not in (2, 3):
            raise EvaluationError(
                "This env cannot render. A replay needs a Gymnasium env with 'rgb_array' among its render modes, "
                "or an env with a 'pixels' observation."
            )
        self._rate = (rate or _DEFAULT_RATE) / self._stride
        return _as_rgb(frame)

    def _open(self, frame: np.ndarray) -> Callable[[np.ndarray], None]:
        import av

        container = self._cleanup.enter_context(av.open(self._file, "w", format="webm"))
        options = {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0", "g": "30"}
        stream = container.add_stream("libvpx-vp9", Fraction(self._rate).limit_denominator(1000), options)
        shrink = min(1, MAX_SIDE / max(frame.shape[:2]))
        stream.height, stream.width = (max(2, int(side * shrink)) for side in frame.shape[:2])
        stream.pix_fmt, stream.thread_count = "yuv420p", 1

        def close() -> None:
            container.mux(stream.encode())
            container.close()

        self._close = close
        return lambda image: container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        self._rewards.append(headline(rewards, self._row))
        if self._envs.instances.metered is not None:
            account = self._envs.by_row([self._row], accounts.read).get(self._row)
            self._figures += [account.recorder.recorded or 0.0] if account and account.recorder else []

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        steps = len(self._rewards)
        if steps % self._stride == 0 and steps < MAX_FRAMES * self._stride:
            frame = self._frame(batch)
            self._encode = self._encode or self._open(frame)
            self._encode(frame)

    def finish(self, episode: Episode) -> Recording:
        self._close()
        video = self._file.getvalue()
        rewards = np.diff([0.0, *self._figures]) if episode.is_recorded else np.array(self._rewards)
        return Recording(video=video, rewards=rewards, frames_per_second=self._rate, steps_per_frame=self._stride)
