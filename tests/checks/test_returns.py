"""The return is the task's: every reward of one whole game, and nothing else."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TransformReward, vector
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, FireResetEnv
from stable_baselines3.common.monitor import Monitor
from torchrl.envs import FrameSkipTransform, GymWrapper, RewardScaling, SerialEnv, TransformedEnv

from rleval_nb import load_run
from tests.conftest import need
from tests.helpers import (
    KINDS,
    Acting,
    Countdown,
    Native,
    Painted,
    Unknown,
    batched,
    codes,
    lengths,
    linear,
    only,
    transformed,
)

NOOP = Acting(lambda _, x: torch.zeros(len(x), dtype=torch.long))


class Arcade(gym.Env):
    """Three lives of five steps. Step ``t`` pays ``t + seed``, so a game gives ``120 + 15 * seed``."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(3)

    def __init__(self):
        self.ale, self.t, self.start, self.fired = self, 0, 0, []

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def lives(self):
        return 3 - self.t // 5

    def reset(self, *, seed=None, options=None):
        self.t, self.start = 0, 50 if seed is None else seed
        return np.float32([0]), {}

    def step(self, action):
        assert self.t < 15, "stepped after the end"
        self.t += 1
        self.fired += [self.t] * int(action == 1)
        return np.float32([self.t]), float(self.t + self.start), self.t == 15, False, {}


class EndsAtALife(gym.Wrapper):
    """As AtariPreprocessing does it: the reset begins a new game."""

    def step(self, action):
        lives = self.unwrapped.lives()
        observation, reward, terminated, *rest = self.env.step(action)
        return observation, reward, terminated or self.unwrapped.lives() < lives, *rest


class Doubled(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward, *rest


GAMES = [120, 135, 150]
LIVES = {
    "alone": lambda: EpisodicLifeEnv(Arcade()),
    "in training's stack": lambda: ClipRewardEnv(FireResetEnv(EpisodicLifeEnv(Monitor(Arcade())))),
    "inside a Monitor": lambda: Monitor(EpisodicLifeEnv(Arcade())),
    "with a reset of its own": lambda: Monitor(EndsAtALife(Arcade())),
}


@pytest.mark.parametrize("stack", LIVES)
def test_an_episode_is_a_whole_game(evaluator_for, stack):
    evaluator = evaluator_for(LIVES[stack], NOOP, num_trajectories=3, num_envs=2)
    for result in (evaluator.evaluate(), evaluator.evaluate()):
        assert (result.returns.tolist(), result.warnings) == (GAMES, [])
        assert "whole-game" in codes(result.notes) and result.terminated.all()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_whole_games_and_a_monitors_figure_in_every_kind_of_env(evaluate, kind):
    result = evaluate(partial(batched, kind, LIVES["in training's stack"]), NOOP, num_trajectories=3)
    assert (result.returns.tolist(), result.warnings) == (GAMES, [])
    assert result.provenance["checks"]["The return is the task's"] == "corrected: recorded-return, whole-game"


def test_each_life_begins_as_in_training(evaluate):
    env = FireResetEnv(EpisodicLifeEnv(Arcade()))
    evaluate(env, NOOP, num_trajectories=1)
    assert env.unwrapped.fired[:3] == [1, 7, 12]  # after a lost life, the wrapper beneath takes a step first


def test_a_game_that_the_cap_cut_short_does_not_leak_into_the_next(evaluator_for):
    evaluator = evaluator_for(LIVES["alone"], NOOP, num_trajectories=3, num_envs=1, max_steps=3)
    assert [evaluator.evaluate().returns.tolist() for _ in range(2)] == [[6, 9, 12]] * 2


def test_a_game_that_ends_while_a_life_begins(evaluator_for):
    class Brief(Arcade):
        def lives(self):
            return 2 if self.t < 14 else 15 - self.t

    evaluator = evaluator_for(lambda: EpisodicLifeEnv(Monitor(Brief())), NOOP, num_trajectories=3, num_envs=1)
    assert [evaluator.evaluate().returns.tolist() for _ in range(2)] == [GAMES] * 2


def test_a_wrapper_may_end_the_task_or_go_on_past_its_end(evaluate):
    class Goal(gym.Wrapper):
        def step(self, action):
            observation, reward, _, *rest = self.env.step(action)
            return observation, reward, observation[0] == 3, *rest

    class Soft(Arcade):
        def step(self, action):
            return *super().step(action)[:2], True, False, {}

    for inner in (Arcade, Soft):
        result = evaluate(lambda inner=inner: Goal(inner()), NOOP, num_trajectories=2)
        assert (result.returns.tolist(), result.warnings, result.notes) == ([6, 9], [], [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapper_that_changes_the_reward_without_saying_so_is_named(evaluate, kind):
    result = evaluate(partial(batched, kind, lambda: Doubled(gym.Wrapper(Arcade()))), NOOP, num_trajectories=2)
    assert result.returns.tolist() == [240, 270] and ": Doubled. " in only(result.warnings)


@pytest.mark.parametrize("base", [lambda: GymWrapper(Countdown()), Native])
def test_so_is_a_transform(evaluate, base):
    class Bonus(Unknown):
        def _step(self, acted, outcome):
            return outcome.set("reward", outcome["reward"] + 1)

    result = evaluate(lambda: TransformedEnv(base(), Bonus()), linear(), num_trajectories=3)
    assert result.returns.tolist() == [4, 6, 8] and "Bonus at env.transform[0]" in only(result.warnings)


def test_a_reward_wrapper_that_changes_nothing_raises_no_alarm(evaluate):
    def make_env():
        return transformed(RewardScaling(0, 1), env=lambda: ClipReward(Countdown(), -10, 10))

    assert evaluate(make_env, linear(), num_trajectories=2).warnings == []


def test_a_vector_reward_that_a_wrapper_makes_a_number_raises_no_alarm(evaluate):
    class TwoGoals(Countdown):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.array([reward, 2]), *rest

    result = evaluate(lambda: TransformReward(TwoGoals(), np.sum), linear(), num_trajectories=2)
    assert (result.returns.tolist(), result.warnings) == ([6, 9], [])


def test_shaping_inside_the_envs_own_statistics_is_the_task(evaluate):
    result = evaluate(lambda: RecordEpisodeStatistics(Doubled(Countdown())), linear(), num_trajectories=2)
    assert (result.returns.tolist(), result.warnings, codes(result.notes)) == ([4, 6], [], ["changed-reward"])


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: transformed(RewardScaling(0, 5), env=lambda: Doubled(RecordEpisodeStatistics(Countdown()))),
        lambda: vector.ClipReward(vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Countdown] * 2)), 0, 0.5),
    ],
    ids=["single", "vector"],
)
def test_the_recorders_figure_wins(evaluate, make_env):
    result = evaluate(make_env, linear(), num_trajectories=3)
    assert (result.returns.tolist(), result.warnings, codes(result.notes)) == (lengths(3), [], ["recorded-return"])


def test_a_replay_has_the_recorders_rewards(evaluator_for):
    need("av")
    evaluator = evaluator_for(lambda: Doubled(RecordEpisodeStatistics(Painted())), linear(), num_trajectories=2)
    replay = evaluator.replay(evaluator.evaluate(), 1)
    assert (replay.rewards.tolist(), replay.warnings) == ([1, 1, 1], [])


class Skipping(gym.Wrapper):
    def step(self, action):
        results = [self.env.step(action) for _ in range(4)]
        return results[-1][0], sum(each[1] for each in results), *results[-1][2:]


class Overrunning(Countdown):
    def step(self, action):
        self.steps += 1
        return self.observe(), float(action[0]), self.steps == lengths(1, self.start)[0], False, {}


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Skipping(Countdown()),
        lambda: transformed(FrameSkipTransform(4)),
        lambda: SerialEnv(2, lambda: transformed(FrameSkipTransform(4))),
        lambda: TransformedEnv(SerialEnv(2, lambda: GymWrapper(Overrunning())), FrameSkipTransform(4)),
    ],
    ids=["wrapper", "transform", "in workers", "around a batch"],
)
def test_frames_after_the_end_do_not_count(evaluate, make_env):
    result = evaluate(make_env, linear(), num_trajectories=5)
    assert (result.returns.tolist(), result.lengths.tolist(), result.warnings) == (lengths(5), [1, 1, 1, 2, 2], [])


@pytest.mark.parametrize("flags", [np.array([False, True]), {"a": False}])
def test_a_wrapper_may_adapt_an_env_with_another_interface(evaluate, flags):
    class Team(Countdown):
        def reset(self, seed, options):
            return super().reset(seed=seed)

        def step(self, action, *, render):
            observation, reward, ended, _, info = super().step(action)
            return observation, {"a": reward}, flags, flags, {**info, "ended": ended}

    class Joined(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed, options)

        def step(self, action):
            observation, rewards, _, _, info = self.env.step(action, render=False)
            return observation, rewards["a"], info["ended"], False, info

    result = evaluate(lambda: Joined(Team()), linear(), num_trajectories=3)
    assert (result.returns.tolist(), result.warnings, result.notes) == (lengths(3), [], [])


def test_a_wrapper_on_one_worker_only(evaluate):
    result = evaluate(lambda: gym.vector.SyncVectorEnv([Countdown, lambda: Doubled(Countdown())]), linear())
    assert "Doubled" in only(result.warnings)


def test_a_simulator_that_clips_by_itself_is_named_by_its_argument(evaluate):
    class Clipping(Countdown):
        def __init__(self, reward_clipping=True):
            super().__init__()

    spec = gym.envs.registration.EnvSpec("Clipping-v0", Clipping)
    assert "reward_clipping=True" in only(evaluate(lambda: gym.make(spec), linear()).warnings)
    assert evaluate(lambda: gym.make(spec, reward_clipping=False), linear()).warnings == []


@pytest.mark.parametrize("kind", ["SameStep", "AsyncVectorEnv"])
def test_metrics_see_each_episodes_last_observation(evaluate, kind):
    def furthest(batch):
        return {"furthest": batch["next", "observation"][..., 0].amax(1).mean()}

    result = evaluate(partial(batched, kind, Countdown), linear(), num_trajectories=2, metrics_fn=furthest)
    assert result["eval/furthest"] == 2.5


def reporting(*flags):
    """An env whose last step says ``flags[seed]`` of success, and whose other steps say None."""

    class Reporting(Countdown):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"solved": flags[self.start] if outcome[2] else None}

    return Reporting


def test_none_and_nan_are_neither_success_nor_failure(evaluate, tmp_path):
    env = reporting(True, float("nan"), np.float32(0), None, 1, np.array([np.nan]))
    result = evaluate(env, linear(), num_trajectories=6, success_key="solved", run_dir=tmp_path)
    assert "in 3 of 6 episodes" in only(result.warnings)
    run = load_run(tmp_path)
    assert run.latest["eval/success_rate"] == run.latest["eval/success_rate_at_end"] == pytest.approx(2 / 3)
    assert run.to_pandas()["succeeded"].isna().tolist() == [False, True, False, True, False, True]
    assert "67%" in repr(run) and "measured in 3 of 6" in repr(run)


def test_text_is_no_success_merely_for_being_there(evaluate):
    result = evaluate(
        reporting("True", "False", "timeout", "false"), linear(), num_trajectories=4, success_key="solved"
    )
    assert result["eval/success_rate"] == pytest.approx(1 / 3) and "in 1 of 4 episodes" in only(result.warnings)


def test_a_success_that_is_never_measured_gives_no_rate_and_keeps_the_return(evaluator_for, tmp_path):
    class Unmeasured(Native):
        def _step(self, tensordict):
            return super()._step(tensordict).set("solved", torch.full((3, 1), torch.nan))

    evaluator = evaluator_for(Unmeasured, linear(), num_trajectories=3, success_key="solved")
    result = evaluator.evaluate()
    assert result.mean == 3 and "eval/success_rate" not in result and codes(result.warnings) == ["unmeasured-success"]
    assert "not measured" in evaluator.run.to_html(tmp_path / "report.html").read_text()
    assert evaluator.run.figure("success") is not None
