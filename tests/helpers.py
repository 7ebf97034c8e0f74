"""Envs and policies whose returns are known, and plain loops to check the others against."""

import random
import re
import threading

import gymnasium as gym
import numpy as np
import torch
import torchrl.envs
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import Compose, EnvBase, GymEnv, GymWrapper, Transform, TransformedEnv, VecNormV2
from torchrl.modules import ProbabilisticActor, TanhNormal

PATIENCE = 60  # seconds before a wait counts as a hang


class Countdown(gym.Env):
    """Lasts ``2 + seed % 5`` steps, and pays the action at each. It sees (step, seed, 1)."""

    def __init__(self, dtype=np.float32):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), dtype)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.start, self.steps = 0, 0

    def observe(self):
        return np.array([self.steps, self.start, 1], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.steps = self.start + 1 if seed is None else seed, 0
        return self.observe(), {}

    def step(self, action):
        assert self.steps < length_of(self.start), "stepped after the end"
        self.steps += 1
        return self.observe(), float(action[0]), self.steps == length_of(self.start), False, {}


def length_of(seed):
    return 2 + seed % 5


def lengths(count, seed=0):
    return [length_of(seed + i) for i in range(count)]


def linear(weights=(0, 0, 0), bias=1.0):
    """On Countdown the default earns 1 at each step."""
    module = nn.Linear(len(weights), 1)
    with torch.no_grad():
        module.weight[0], module.bias[0] = torch.tensor(weights), bias
    return module


def wrapped(module, in_key="observation"):
    return TensorDictModule(module, [in_key], ["action"])


def transformed(*transforms, env=Countdown):
    return TransformedEnv(GymWrapper(env()), Compose(*transforms))


class Unknown(Transform):
    """Does nothing, as code of the user's own."""

    def __init__(self):
        super().__init__(in_keys=[], out_keys=[])


class Opaque(Compose):
    """Does nothing, but sends its env down the general path."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict


class Passing(Unknown):
    """Does nothing, for each row."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict


PATHS = ["fast", "fast env", "general"]


def forcing(path):
    return {"fast": [], "fast env": [Passing()], "general": [Opaque()]}[path]


def on_path(path, *transforms, env=Countdown):
    return transformed(*transforms, *forcing(path), env=env)


class Native(EnvBase):
    """A batched torch env. Row r lasts ``2 + r`` steps, pays the action, and gives NaN after its end."""

    def __init__(self, rows=3, names=None):
        super().__init__(batch_size=[rows])
        self.observation_spec = Composite(observation=Unbounded((rows, 3)), shape=[rows], names=names)
        self.action_spec, self.reward_spec = Unbounded((rows, 1)), Unbounded((rows, 1))
        self.ends = 2 + torch.arange(rows)[:, None]

    def _set_seed(self, seed):
        self.seeded_with = seed

    def _observe(self):
        values = torch.cat([self.steps, torch.rand(self.steps.shape), torch.ones(self.steps.shape)], -1)
        return TensorDict(observation=values.where(self.steps <= self.ends, torch.nan), batch_size=self.batch_size)

    def _reset(self, tensordict=None):
        self.steps = torch.zeros(*self.batch_size, 1)
        return self._observe()

    def _step(self, tensordict):
        self.steps = self.steps + 1
        return self._observe().update({"reward": tensordict["action"].clone(), "terminated": self.steps >= self.ends})


class Walk(EnvBase):
    """A single torch env that seeds the global generator, as TorchRL's tutorial does. Pays its draws."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((3,)))
        self.action_spec, self.reward_spec = Unbounded((1,)), Unbounded((1,))
        self.set_seed(123)

    def _set_seed(self, seed):
        self.rng = torch.manual_seed(seed)

    def _reset(self, tensordict=None):
        self.steps = 0
        return TensorDict(observation=torch.zeros(3))

    def _step(self, tensordict):
        self.steps += 1
        reward = torch.rand(1, generator=self.rng) + torch.rand(1)
        return TensorDict(observation=torch.zeros(3), reward=reward, terminated=torch.tensor([self.steps == 3]))


def walk_returns(count):
    draws = [torch.Generator().manual_seed(seed) for seed in range(count)]
    return [sum(torch.rand(1, generator=each).item() for _ in range(6)) for each in draws]


class Gate:
    """Holds each env step until the test lets it go."""

    def __init__(self):
        self.entered, self.opened, self.steps = threading.Event(), threading.Event(), 0

    def env(self):
        gate = self

        class Gated(Countdown):
            def step(self, action):
                gate.steps += 1
                gate.entered.set()
                assert gate.opened.wait(PATIENCE)
                return super().step(action)

        return Gated()

    def wait_until_entered(self):
        assert self.entered.wait(PATIENCE)


def pendulum(*transforms):
    return TransformedEnv(GymEnv("Pendulum-v1"), Compose(*transforms))


def normalised_pendulum(**options):
    return pendulum(VecNormV2(["observation"], **options))


def trained(env, steps=200):
    """The env, after its normalisers have seen some data."""
    env.set_seed(0)
    env.rollout(steps, break_when_any_done=False)
    return env


def gaussian_actor(observations=3, actions=1, **options):
    network = nn.Sequential(nn.Linear(observations, 16), nn.Tanh(), nn.Linear(16, 2 * actions), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
        **options,
    )


def plain_loop(make_env, act, seeds, max_steps=10**9):
    """Returns from Gymnasium alone. ``act`` maps a float32 tensor to an action."""
    env, returns = make_env(), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        returns.append(0.0)
        for _ in range(max_steps):
            with torch.no_grad():
                action = act(torch.as_tensor(observation, dtype=torch.float32))
            observation, reward, terminated, truncated, _ = env.step(np.asarray(action)[()])
            returns[-1] += float(reward)
            if terminated or truncated:
                break
    env.close()
    return returns


def torchrl_loop(env, policy, seeds, max_steps, key="reward"):
    """Returns from TorchRL's own rollout."""
    from torchrl.envs import ExplorationType, set_exploration_type

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rollouts = [env.rollout(max_steps, policy, auto_reset=False, tensordict=env.reset(seed=s)) for s in seeds]
    return [rollout["next", key].sum().item() for rollout in rollouts]


def frozen_pendulum_returns(vecnorm, policy, count, max_steps):
    return torchrl_loop(pendulum(vecnorm.frozen_copy()), policy, range(count), max_steps)


class Painted(Countdown):
    """Renders its step as red and its seed as green."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    renders = 0

    def render(self):
        assert self.render_mode == "rgb_array"
        Painted.renders += 1
        return np.full((32, 48, 3), [40 * self.steps, 20 * self.start % 256, 100], np.uint8)


def codes(texts):
    return [re.fullmatch(r"(?s).+ \[([a-z0-9-]+)\]", text)[1] for text in texts]


def only(texts):
    assert len(texts) == 1, texts
    return texts[0]


class Acting(nn.Module):
    """A module of the user's own, from a function of itself and the observations."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, observation):
        return self.function(self, observation)


def batched(kind, make_env, count=2):
    """The same Gymnasium env on each path, and in each kind of container."""
    if kind in PATHS:
        return on_path(kind, env=make_env)
    if kind == "raw":
        return make_env()
    if (name := kind.removesuffix(", general")) in ("SerialEnv", "ParallelEnv"):
        options = {"mp_start_method": "fork"} if name == "ParallelEnv" else {}
        inner = getattr(torchrl.envs, name)(count, lambda: GymWrapper(make_env()), **options)
        return TransformedEnv(inner, Passing() if name == kind else Opaque())
    if kind == "SyncVectorEnv":
        return gym.vector.SyncVectorEnv([make_env] * count)
    mode, context = "SameStep" if kind == "SameStep" else "NextStep", "spawn" if kind == "spawned" else "fork"
    return gym.vector.AsyncVectorEnv([make_env] * count, context=context, autoreset_mode=mode)


KINDS = [
    "raw",
    "fast env",
    "general",
    "SerialEnv",
    "ParallelEnv",
    "SerialEnv, general",
    "ParallelEnv, general",
    "SyncVectorEnv",
    "AsyncVectorEnv",
    "SameStep",
]


def generator_states():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


class Costly(Painted):
    """Pays ``gain`` times the action, plus the reset's "bonus". Step t costs t, and odd seeds end as a success."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.bonus = gain, 0.0

    def reset(self, *, seed=None, options=None):
        self.bonus = (options or {}).pop("bonus", 0.0)
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"cost": float(self.steps), "is_success": bool(terminated and self.start % 2)}
        return observation, self.gain * reward + self.bonus, terminated, truncated, info
