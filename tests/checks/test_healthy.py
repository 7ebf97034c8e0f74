"""Set-ups as users write them, on which no check may warn. TorchRL's are in recipes.py, and Gymnasium's here."""

from collections import deque
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import nn

from rleval_nb import Evaluator
from tests.checks.recipes import RECIPES, Setup
from tests.conftest import need
from tests.helpers import PATIENCE


def mlp(env):
    observations, actions = env.single_observation_space, env.single_action_space
    outputs = actions.n if isinstance(actions, gym.spaces.Discrete) else actions.shape[0]
    return nn.Sequential(nn.Linear(observations.shape[0], 16), nn.Tanh(), nn.Linear(16, outputs))


def as_input(observations):
    return torch.as_tensor(observations, dtype=torch.float32 if observations.dtype.kind == "f" else None)


def reinforce(env, policy, steps, rounds):
    """A plain policy-gradient loop on a vector env. The policy gives scores, or the mean of a Gaussian."""
    optimiser, (observations, _) = torch.optim.Adam(policy.parameters(), 1e-2), env.reset(seed=0)
    discrete = isinstance(env.single_action_space, gym.spaces.Discrete)

    def distribution(inputs):
        if discrete:
            return torch.distributions.Categorical(logits=policy(inputs))
        return torch.distributions.Independent(torch.distributions.Normal(policy(inputs), 0.5), 1)

    for index in range(1, rounds + 1):
        rows = []
        for _ in range(steps):
            inputs = as_input(observations)
            with torch.no_grad():
                actions = distribution(inputs).sample()
            if not discrete:
                actions = actions.clamp(*map(torch.as_tensor, (env.action_space.low, env.action_space.high)))
            observations, rewards, *_ = env.step(actions.numpy())
            rows.append((inputs, actions, torch.as_tensor(rewards)))
        inputs, actions, rewards = map(torch.cat, zip(*rows, strict=True))
        optimiser.zero_grad()
        (-(distribution(inputs).log_prob(actions) * (rewards - 0.1)).mean()).backward()
        optimiser.step()
        yield index * steps * env.num_envs


def plain(make_env, env=None, make_policy=mlp, steps=30, rounds=3):
    """Trains on ``env``, or else on four of the evaluation's envs."""
    env = env or SyncVectorEnv([make_env] * 4)
    policy = make_policy(env)
    return Setup(make_env, policy, env, reinforce(env, policy, steps, rounds))


def pendulum():
    return gym.make("Pendulum-v1")


def cartpole():
    return gym.make("CartPole-v1")


def clip(values):
    return np.clip(values, -10, 10)


def cleanrl(name):
    """CleanRL's continuous PPO stack, with its default of one env."""
    need("mujoco")

    def make_env():
        env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gym.make(name)))
        env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
        env = wrappers.TransformObservation(env, clip, env.observation_space)
        return wrappers.TransformReward(wrappers.NormalizeReward(env, gamma=0.99), clip)

    return plain(make_env, SyncVectorEnv([make_env]), steps=1_024, rounds=2)


def vector_wrappers():
    env = wrappers.vector.ClipAction(wrappers.vector.RecordEpisodeStatistics(gym.make_vec("Pendulum-v1", 8)))
    env = wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))
    env = wrappers.vector.ClipReward(env, -10, 10)
    return plain(lambda: wrappers.NormalizeObservation(wrappers.ClipAction(pendulum())), env, steps=128)


def async_vector():
    env = wrappers.vector.NormalizeObservation(AsyncVectorEnv([cartpole] * 2, context="fork"))
    return plain(lambda: wrappers.NormalizeObservation(cartpole()), env, steps=512, rounds=2)


def monitored():
    need("stable_baselines3")
    from stable_baselines3.common.monitor import Monitor

    env = SyncVectorEnv([lambda rank=rank: Monitor(cartpole(), filename=str(rank)) for rank in range(2)])
    return plain(lambda: Monitor(cartpole()), env)


def rescaled_action():
    def make_env():
        return wrappers.RescaleAction(pendulum(), np.float32(-1), np.float32(1))

    return plain(make_env, make_policy=lambda env: mlp(env).append(nn.Tanh()))


def stacked_frames():
    return plain(lambda: wrappers.FlattenObservation(wrappers.FrameStackObservation(cartpole(), 4)))


def time_aware():
    return plain(lambda: wrappers.TimeAwareObservation(cartpole(), normalize_time=True))


class PositionsOnly(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.kept, space = np.array([0, 2]), env.observation_space
        self.observation_space = gym.spaces.Box(space.low[self.kept], space.high[self.kept])

    def observation(self, observation):
        return observation[self.kept]


class Repeat(gym.Wrapper):
    def __init__(self, env, times):
        super().__init__(env)
        self.times = times

    def step(self, action):
        total = 0.0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class History(gym.Wrapper):
    def __init__(self, env, length):
        super().__init__(env)
        self.frames, space = deque(maxlen=length), env.observation_space
        self.observation_space = gym.spaces.Box(np.tile(space.low, length), np.tile(space.high, length))

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.frames.extend([observation] * self.frames.maxlen)
        return np.concatenate(self.frames), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.frames.append(observation)
        return np.concatenate(self.frames), *rest


class Tally(gym.Wrapper):
    """Keeps training's returns and its count of steps."""

    def __init__(self, env):
        super().__init__(env)
        self.returns, self.current, self.total_steps, self.uses = [], 0.0, 0, np.zeros(env.action_space.n)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.current, self.total_steps = self.current + reward, self.total_steps + 1
        self.uses[action] += 1
        if terminated or truncated:
            self.returns.append(self.current)
            self.current = 0.0
        return observation, reward, terminated, truncated, info


class SpeedBonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 100 * abs(float(observation[1])), *rest


def own_observation_wrapper():
    return plain(lambda: PositionsOnly(cartpole()))


def own_frame_skip():
    return plain(lambda: Repeat(wrappers.RecordEpisodeStatistics(cartpole()), 3))


def own_frame_stack():
    return plain(lambda: History(cartpole(), 3))


def logging_in_training():
    return plain("CartPole-v1", SyncVectorEnv([lambda: Tally(cartpole())] * 4))


def shaping_in_training():
    """Until the car reaches the flag, the true return is the same in every episode."""
    return plain("MountainCar-v0", SyncVectorEnv([lambda: SpeedBonus(gym.make("MountainCar-v0"))] * 4))


class Table(nn.Module):
    def __init__(self, states, actions):
        super().__init__()
        self.values = nn.Parameter(torch.zeros(states, actions))

    def forward(self, state):
        return self.values[state.long()]


def q_learning(name):
    """On a single env. Taxi's info has an action mask, which the table ignores."""
    env, generator = gym.make(name), np.random.default_rng(0)
    table = Table(env.observation_space.n, env.action_space.n)

    def training():
        values, (state, _) = table.values.detach().numpy(), env.reset(seed=0)
        values[:] = 1  # optimism, so that the table moves before the first reward
        for step in range(1, 901):
            action = generator.integers(env.action_space.n) if generator.random() < 0.3 else values[state].argmax()
            after, reward, terminated, truncated, _ = env.step(action)
            values[state, action] += 0.5 * (
                reward + 0.95 * values[after].max() * (not terminated) - values[state, action]
            )
            state = env.reset()[0] if terminated or truncated else after
            if step % 300 == 0:
                yield step

    return Setup(name, table, env, training())


SPREAD, TORQUE = np.array([1, 1, 8], np.float32), torch.tensor([2.0])


class Regularised(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.LayerNorm(16))
        self.head = nn.Linear(16, 1)

    def forward(self, observation):
        return TORQUE * self.head(self.body(observation / torch.from_numpy(SPREAD))).tanh()


class RunningScale(nn.Module):
    """Learns the mean and the variance of its input, in training mode only."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, batch):
        if self.training:
            self.count += len(batch)
            share, shift = len(batch) / self.count, batch.mean(0) - self.mean
            self.mean += share * shift
            self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * batch.var(0, correction=0))
        return (batch - self.mean) / (self.variance + 1e-4).sqrt()


def hand_written_module():
    return plain(pendulum, make_policy=lambda _: Regularised())


def normaliser_in_the_policy():
    return plain(cartpole, make_policy=lambda env: nn.Sequential(RunningScale(4), mlp(env)))


def unbounded_mean():
    """A Gaussian's mean may leave the action space, and Pendulum clips it itself."""

    def make_policy(env):
        policy = mlp(env)
        nn.init.orthogonal_(policy[-1].weight, 3.0)
        return policy

    return plain(pendulum, make_policy=make_policy)


STACKS = [
    vector_wrappers,
    async_vector,
    monitored,
    rescaled_action,
    stacked_frames,
    time_aware,
    own_observation_wrapper,
    own_frame_skip,
    own_frame_stack,
    logging_in_training,
    shaping_in_training,
    hand_written_module,
    normaliser_in_the_policy,
    unbounded_mean,
]
SETUPS = {
    **RECIPES,
    "cleanrl_hopper": partial(cleanrl, "Hopper-v5"),
    "cleanrl_ant": partial(cleanrl, "Ant-v5"),
    "taxi": partial(q_learning, "Taxi-v4"),
    "frozen_lake": partial(q_learning, "FrozenLake-v1"),
    **{make.__name__: make for make in STACKS},
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_healthy_setup_gives_no_warning(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the set-ups that write logs
    setup, steps, weights = SETUPS[name](), [], []
    options = {"num_trajectories": 3, "max_steps": 30, "every": 1, "busy_policy": "queue", **setup.options}
    with ExitStack() as stack:
        stack.callback(getattr(setup.train_env, "shutdown", None) or setup.train_env.close)
        evaluator = stack.enter_context(Evaluator(setup.env, setup.policy, train_env=setup.train_env, **options))
        for step in setup.training:
            (evaluator.evaluate if setup.blocking else evaluator.tick)(step=step)
            steps.append(step)
            weights.append(torch.cat([each.detach().flatten() for each in setup.policy.parameters()]))
        evaluator.wait(PATIENCE)

    results = evaluator.run.results
    assert not evaluator.run.failures, evaluator.run.failures[0].traceback
    assert [result.step for result in results] == steps
    assert not torch.equal(weights[-2], weights[-1]), "the set-up does not train"
    assert [(result.step, text) for result in results for text in result.warnings] == []
    assert [text for result in results for text in result.notes if text.endswith("[check-failed]")] == []
