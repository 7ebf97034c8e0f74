"""Small envs for each kind of Stable-Baselines3 policy, and the model's own loop."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

SMALL = {"seed": 0, "device": "cpu"}
ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 20, "buffer_size": 200, "batch_size": 8}


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=15)


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=30)


class Noise(gym.Env):
    """Shows samples of its space for ``4 + seed % 3`` steps, and pays a mix of the action and the step."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or Box(0, 10, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps, self.length = 0, 4 + (seed or 0) % 3
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.steps * float(np.sum(action)), self.steps == self.length, False, {}


def pixels():
    return Noise(Box(0, 255, (36, 36, 3), np.uint8))


def mixed():
    return Noise(Dict(image=Box(0, 255, (36, 36, 1), np.uint8), reward=Box(3, 9, (2,)), kind=Discrete(3)))


class Masked(Noise):
    """Allows only the action that the seed and the step choose, and one other."""

    def __init__(self):
        super().__init__(Box(0, 1, (3,)), Discrete(6))

    def action_masks(self):
        return np.isin(np.arange(6), [(self.steps + self.length) % 6, 2 * self.steps % 6])

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Reach(gym.Env):
    """A goal env, in which the even seeds end as a success."""

    observation_space = Dict({name: Box(-20, 20, (1,)) for name in ("observation", "achieved_goal", "desired_goal")})
    action_space = Box(-1, 1, (1,))

    def look(self):
        return {"observation": self.at.copy(), "achieved_goal": self.at.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = np.zeros(1, np.float32), self.np_random.uniform(-3, 3, 1).astype(np.float32)
        self.steps, self.is_even = 0, (seed or 0) % 2 == 0
        return self.look(), {}

    def step(self, action):
        self.at, self.steps = self.at + action, self.steps + 1
        info = {"is_success": self.is_even or self.steps < 5}
        return self.look(), float(self.compute_reward(self.at, self.goal, {})), False, self.steps == 5, info


def predicted(model, env, seeds):
    """Returns from a plain Gymnasium loop with the model's own predict."""
    returns = []
    for seed in seeds:
        (observation, _), state, total, done = env.reset(seed=seed), None, 0.0, False
        while not done:
            masks = {"action_masks": env.get_wrapper_attr("action_masks")()} if "Mask" in type(model).__name__ else {}
            action, state = model.predict(observation, state=state, deterministic=True, **masks)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + float(reward), terminated or truncated
        returns.append(total)
    return returns


def predicted_in_vec_env(model, venv, seeds, steps=None):
    """The same on a VecEnv of one env, with the returns that its Monitor reports. ``steps`` gets each step's seed."""
    returns = []
    for seed in seeds:
        venv.seed(seed)
        observations, state, starts, infos = venv.reset(), None, np.ones(1, bool), [{}]
        while "episode" not in infos[0]:
            actions, state = model.predict(observations, state=state, episode_start=starts, deterministic=True)
            observations, _, starts, infos = venv.step(actions)
            if steps is not None:
                steps.append(seed)
        returns.append(float(infos[0]["episode"]["r"]))
    return returns


def frozen_like(venv, training):
    """``venv`` under a copy of a training VecNormalize, as its own pickle makes it."""
    twin = VecNormalize.__new__(VecNormalize)
    twin.__setstate__(copy.deepcopy(training.__getstate__()))
    twin.set_venv(venv)
    twin.training = False
    return twin


def normalised_ppo(make_env=pendulum, steps=1_024, vec_env_cls=DummyVecEnv, **options):
    env = VecNormalize(make_vec_env(make_env, 2, seed=0, vec_env_cls=vec_env_cls), **options)
    return PPO("MlpPolicy", env, n_steps=256, batch_size=256, n_epochs=1, **SMALL).learn(steps)


def normalised_returns(model, seeds, make_env=pendulum):
    return predicted_in_vec_env(model, frozen_like(make_vec_env(make_env), model.get_vec_normalize_env()), seeds)
