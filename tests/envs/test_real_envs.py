"""Envs that people really use. On each, episode i starts from seed + i."""

import zlib
from collections import defaultdict

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.wrappers import ImgObsWrapper
from pettingzoo.sisl import pursuit_v6
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper

from tests.helpers import Acting, codes
from tests.sb3.helpers import SMALL, predicted, predicted_in_vec_env

gym.register_envs(ale_py)
SEED, SEEDS = 11, range(11, 14)
OPTIONS = {"seed": SEED, "num_trajectories": len(SEEDS)}


def by_hand(env, act, seeds=SEEDS):
    """The returns, and the lengths."""
    episodes = []
    for seed in seeds:
        (observation, info), rewards, done = env.reset(seed=seed), [], False
        while not done:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            rewards, done = [*rewards, float(reward)], terminated or truncated
        episodes.append((pytest.approx(sum(rewards)), len(rewards)))
    return episodes


def episodes_of(result):
    assert result.warnings == [] and result.seeds.tolist() == list(range(SEED, SEED + len(result.seeds)))
    return list(zip(result.returns.tolist(), result.lengths.tolist(), strict=True))


def hashed(values, choices):
    """An action that any change in the observation is likely to change."""
    return zlib.crc32(np.ascontiguousarray(values).tobytes()) % choices


class Hashing(PPO):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        frames = observation if observation.shape[1] == 4 else observation.transpose(0, 3, 1, 2)
        return np.array([hashed(each, 4) for each in frames]), state


@pytest.mark.parametrize("algorithm", [PPO, Hashing])
def test_atari_through_make_atari_env_plays_whole_games_as_the_models_own_loop(evaluate, algorithm):
    def breakout():
        return make_atari_env("BreakoutNoFrameskip-v4", env_kwargs={"max_episode_steps": 2_400})

    model = algorithm("CnnPolicy", VecFrameStack(breakout(), 4), n_steps=8, batch_size=8, **SMALL)
    result = evaluate(breakout, model, seed=SEED, num_trajectories=2)
    # A new env for each game: after a lost life, a seeded reset would go on with the last.
    steps, seeds = [], SEEDS[:2]
    expected = [predicted_in_vec_env(model, VecFrameStack(breakout(), 4), [seed], steps)[0] for seed in seeds]
    assert episodes_of(result) == list(zip(expected, map(steps.count, seeds), strict=True))
    assert "whole-game" in codes(result.notes)


def test_atari_with_gymnasiums_wrappers(evaluate):
    def make():
        env = gym.wrappers.AtariPreprocessing(gym.make("ALE/SpaceInvaders-v5", frameskip=1))
        return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(env, 4), 150)

    expected = by_hand(make(), lambda frames, _: hashed(frames, 6), SEEDS[:2])
    module = Acting(lambda self, rows: torch.tensor([hashed(frames.numpy(), 6) for frames in rows]))
    assert episodes_of(evaluate(make, module, seed=SEED, num_trajectories=2)) == expected
    assert expected[0] != expected[1]


def test_minigrid_with_its_mission(evaluate):
    def make():
        return gym.make("MiniGrid-Empty-Random-5x5-v0")

    def act(observation, info=None):
        assert observation["mission"] == "get to the green goal square"
        return 1 if observation["image"][3, 5, 0] == 2 else 2  # it turns at a wall

    expected = by_hand(make(), act)
    assert episodes_of(evaluate(make, act=act, **OPTIONS)) == expected and len({n for _, n in expected}) > 1
    module = Acting(lambda self, images: torch.where(images[:, 3, 5, 0] == 2, 1, 2))
    assert episodes_of(evaluate(lambda: ImgObsWrapper(make()), module, **OPTIONS)) == expected
    assert episodes_of(evaluate(make, TensorDictModule(module, ["image"], ["action"]), **OPTIONS)) == expected


def test_blackjack_with_a_table_and_with_a_module(evaluate):
    table = defaultdict(lambda: np.array([1, 0]), {(n, d, 0): np.array([0, 1]) for n in range(17) for d in range(11)})
    expected = by_hand(gym.make("Blackjack-v1"), lambda o, _: int(o[0] < 17 and not o[2]), range(SEED, SEED + 40))
    options = {"seed": SEED, "num_trajectories": 40}
    assert episodes_of(evaluate("Blackjack-v1", table, act=lambda q, o: q[o].argmax(), **options)) == expected
    module = Acting(lambda self, o: ((o[0] < 17) & (o[2] == 0)).long())
    assert episodes_of(evaluate("Blackjack-v1", module, **options)) == expected and len(table) == 187


def test_taxi_with_its_action_mask(evaluate):
    table = np.random.default_rng(0).normal(size=(500, 6))

    def act(table, state, info):
        return np.where(info["action_mask"], table[state], -np.inf).argmax()

    def masked():
        return ActionMasker(
            gym.make("Taxi-v4", max_episode_steps=20), lambda env: env.unwrapped.action_mask(env.unwrapped.s)
        )

    result = evaluate("Taxi-v4", table, act=act, **OPTIONS)
    assert episodes_of(result) == by_hand(gym.make("Taxi-v4"), lambda s, info: act(table, s, info)) and not result.notes
    assert codes(evaluate("Taxi-v4", table, act=lambda q, s: q[s].argmax(), **OPTIONS).notes) == ["masked-action"]
    model = MaskablePPO("MlpPolicy", masked(), **SMALL)
    result = evaluate(masked, model, **OPTIONS)
    assert result.returns.tolist() == [-20] * 3 and result.warnings == result.notes == []


@pytest.mark.parametrize("way", ["module", "act"])
def test_a_pettingzoo_task_through_torchrl(evaluate, way):
    def pursuit():
        return pursuit_v6.parallel_env(
            max_cycles=12, x_size=8, y_size=8, n_evaders=6, n_pursuers=3, shared_reward=False
        )

    def choose(observations):
        return (observations[..., 1:] * torch.arange(7.0)[:, None, None]).sum((-1, -2, -3)).long() % 5

    expected, env = [], pursuit()
    for seed in SEEDS:
        observations, totals = env.reset(seed=seed)[0], np.zeros(3)
        while env.agents:
            actions = {agent: int(choose(torch.as_tensor(each))) for agent, each in observations.items()}
            observations, rewards, *_ = env.step(actions)
            totals += list(rewards.values())
        expected.append(totals)
    module = TensorDictModule(choose, [("pursuer", "observation")], [("pursuer", "action")])
    policy = {"policy": module} if way == "module" else {"act": lambda td: choose(td["pursuer", "observation"])}
    result = evaluate(lambda: PettingZooWrapper(pursuit(), categorical_actions=True), **policy, **OPTIONS)
    np.testing.assert_allclose(result.agent_returns["pursuer"], expected, atol=1e-5)
    assert result.warnings == [] and len({each.sum() for each in expected}) == 3


class TwoObjectives(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, np.array([reward, -np.abs(action).sum()]), *rest


@pytest.mark.parametrize("way", ["module", "act", "model"])
def test_a_vector_reward_that_a_wrapper_makes_scalar(evaluate, way):
    def vector():
        return TwoObjectives(gym.make("Pendulum-v1", max_episode_steps=10))

    def make():
        return gym.wrappers.TransformReward(vector(), lambda rewards: rewards @ [0.25, 2.0])

    model = PPO("MlpPolicy", make(), **SMALL)
    policy = {
        "module": {"policy": Acting(lambda self, o: o[:, :1])},
        "act": {"act": lambda o: o[:1]},
        "model": {"policy": model},
    }[way]
    result = evaluate(make, **policy, **OPTIONS)
    expected = (
        predicted(model, make(), SEEDS) if way == "model" else [r for r, _ in by_hand(make(), lambda o, _: o[:1])]
    )
    assert (
        result.returns.tolist() == (pytest.approx(expected) if way == "model" else expected) and result.warnings == []
    )
    assert way != "act" or "vector-reward" in codes(evaluate(vector, **policy, **OPTIONS).warnings)
