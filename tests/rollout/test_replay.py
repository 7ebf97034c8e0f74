"""Playing an episode again, with frames."""

import importlib.util
import io
import itertools
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv

from rleval_nb import EvaluationError
from rleval_nb.result import ReplayResult
from rleval_nb.rollout import video
from rleval_nb.run.reader import Reader
from tests.conftest import need, unavailable
from tests.helpers import Countdown, Native, Painted, gaussian_actor, linear, on_path, transformed
from tests.synthetic import SAMPLE


@pytest.fixture(autouse=True)
def _video_extra():
    need("av")


@pytest.mark.parametrize(
    "env",
    [
        Painted,
        partial(on_path, "general", env=Painted),
        lambda: SerialEnv(3, partial(transformed, env=Painted)),
        lambda: ParallelEnv(3, partial(transformed, env=Painted), mp_start_method="fork"),
    ],
    ids=["fast", "general", "serial", "parallel"],
)
@pytest.mark.parametrize("exploration", ["deterministic", "random"])
def test_a_replay_is_that_very_episode(evaluator_for, env, exploration):
    evaluator = evaluator_for(
        env, gaussian_actor(), num_trajectories=5, num_envs=3, seed=3, exploration_type=exploration
    )
    result = evaluator.evaluate()
    evaluator.evaluate(gaussian_actor())
    replay = evaluator.replay(result, 4)  # seed 7, which lasts 4 steps
    assert replay.rewards.sum() == pytest.approx(result.returns[4], rel=1e-12) and not replay.warnings
    assert replay.frames.shape == (5, 32, 48, 3)
    assert replay.frames[:, 16, 24, :2] == pytest.approx(np.array([[40 * step, 140] for step in range(5)]), abs=6)
    assert replay._repr_html_().startswith("<video") and len(evaluator.run.results) == 2
    assert replay.media_type == "video/mp4" and 'src="data:video/mp4;base64,' in replay._repr_html_()


def test_evaluations_render_nothing_and_replays_are_stored(evaluator_for, tmp_path):
    Painted.renders = 0
    evaluator = evaluator_for(Painted, linear(), num_trajectories=2, run_dir=tmp_path)
    result = evaluator.evaluate()
    assert Painted.renders == 0
    replay = evaluator.replay(result, 1)
    evaluator.evaluate()
    assert Painted.renders == 4
    stored = Reader(tmp_path).history.recordings[result.id, 1]
    assert (stored.video, stored.media_type) == (replay.video, "video/mp4")


@pytest.mark.parametrize("sample", ["run_format_1", "run_format_2"])
def test_a_stored_replay_in_webm_stays_one_when_its_run_goes_on(evaluator_for, tmp_path, sample):
    folder = shutil.copytree(SAMPLE.with_name(sample), tmp_path / "run")
    evaluator_for(Countdown, linear(), run_dir=folder).evaluate(step=40)
    replay = ReplayResult(Reader(folder).history.recordings[2, 1], set())
    assert replay.video.startswith(b"\x1a\x45\xdf\xa3") and 'src="data:video/webm;base64,' in replay._repr_html_()
    assert replay.frames[:, 16, 24, 0] == pytest.approx([0, 40, 80, 120], abs=6)


@pytest.mark.parametrize(
    ("declared", "played"),
    [(1e-9, 1), (12.5, 12.5), (np.float32(125), 125), (1e9, 240), (np.inf, 240), (0, 30), (np.nan, 30), ("fast", 30)],
)
def test_any_declared_frame_rate_gives_a_video_that_can_be_watched(evaluator_for, monkeypatch, declared, played):
    import av

    monkeypatch.setitem(Painted.metadata, "render_fps", declared)
    evaluator = evaluator_for(Painted, linear(), num_trajectories=1)
    replay = evaluator.replay(evaluator.evaluate(), 0)
    with av.open(io.BytesIO(replay.video)) as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx(np.arange(3) / played)
    assert replay._recording.frames_per_second == played


def test_a_long_episode_skips_frames_to_stay_under_the_cap(evaluator_for, monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAMES", 3)
    evaluator = evaluator_for(Painted, linear(), num_trajectories=1, seed=4)
    replay = evaluator.replay(evaluator.evaluate(), 0)
    assert len(replay.rewards) == 6 and replay.frames[:, 16, 24, 0] == pytest.approx([0, 120, 240], abs=6)


def test_a_return_that_differs_is_pointed_out(evaluator_for):
    clock = itertools.count()

    class Drifting(Painted):
        def step(self, action):
            return super().step(action + next(clock))

    evaluator = evaluator_for(Drifting, linear(), num_trajectories=1)
    with pytest.warns(RuntimeWarning, match="11 and does not match the recorded 3"):
        assert evaluator.replay(evaluator.evaluate(), 0).warnings


@pytest.mark.parametrize("env", [Countdown, Native])
def test_an_env_that_cannot_render_says_so(evaluator_for, env):
    evaluator = evaluator_for(env, linear(), num_trajectories=1)
    with pytest.raises(EvaluationError, match="cannot render"):
        evaluator.replay(evaluator.evaluate(), 0)


def test_a_snapshot_that_was_not_kept_a_wrong_index_and_a_missing_extra(evaluator_for, monkeypatch):
    evaluator = evaluator_for(Painted, linear(), num_trajectories=2, keep_best=0, keep_mb=0)
    first, second = evaluator.evaluate(), evaluator.evaluate()
    with pytest.raises(EvaluationError, match="was not kept"):
        evaluator.replay(first, 0)
    with pytest.raises(IndexError, match="from 0 to 1"):
        evaluator.replay(second, 2)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r"pip install '\.\[video\]'"):
        evaluator.replay(second, 0)


def test_a_classic_control_env_needs_no_render_mode(evaluator_for):
    need("pygame")
    evaluator = evaluator_for(lambda: GymEnv("Pendulum-v1"), gaussian_actor(), num_trajectories=2, max_steps=10)
    frames = evaluator.replay(evaluator.evaluate(), 1).frames
    assert frames.shape == (11, 500, 500, 3) and not np.array_equal(frames[0], frames[-1])


def test_a_chaotic_mujoco_episode_repeats_exactly():
    need("mujoco")
    code = """
import torch
from rleval_nb import Evaluator
torch.manual_seed(0)
policy = torch.nn.Sequential(torch.nn.Linear(17, 64), torch.nn.Tanh(), torch.nn.Linear(64, 6), torch.nn.Tanh())
policy[2].weight.data *= 10
import gymnasium as gym
make_env = lambda: gym.make("HalfCheetah-v5", width=32, height=32)
with Evaluator(make_env, policy, num_trajectories=5, max_steps=60) as evaluator:
    result = evaluator.evaluate()
    replay = evaluator.replay(result, 3)
print(sum(replay.rewards.tolist()) == result.returns[3], replay.frames.shape, replay.frames.std() > 0)
"""
    environment = {"MUJOCO_GL": "osmesa", **os.environ} if sys.platform == "linux" else None
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    if "osmesa" in done.stderr.lower() or "glGetError" in done.stderr:
        unavailable("OSMesa is not installed")
    assert done.stdout == "True (61, 32, 32, 3) True\n", done.stderr
