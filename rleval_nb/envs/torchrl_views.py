"""A Gymnasium env behind TorchRL's wrapper, and which spaces that can take."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torchrl.envs import DoubleToFloat, EnvBase, GymWrapper, TransformedEnv
from torchrl.envs.libs.gym import _conversion_registry

from rleval_nb.envs.vec_envs import single_spaces

SIMPLE_SPACES = spaces.Box, spaces.Discrete


class SingleGymWrapper(GymWrapper):
    _is_batched = False  # to find that out, TorchRL would import Stable-Baselines3


class Sampler(gym.Env[Any, Any]):
    """Stands in for an env, of which it has just the spaces."""

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.observation_space.seed(0)
        self.action_space.seed(0)

    def reset(self, *, seed: int | None = None, options: object = None) -> Any:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        self.action = action
        return self.observation_space.sample(), 0.0, False, False, {}


def view_of(env: gym.Env[Any, Any] | gym.vector.VectorEnv) -> EnvBase:
    """With float32 observations."""
    wrapped: Any = (SingleGymWrapper if isinstance(env, gym.Env) else GymWrapper)(env, categorical_action_encoding=True)
    vars(wrapped)["close"] = lambda **_: None  # or collecting it would close an env that is not its own
    return TransformedEnv(wrapped, DoubleToFloat(), auto_unwrap=False)


def _passes_through(space: gym.Space[Any], is_action: bool, is_root: bool) -> bool:
    """Tries it, because TorchRL stacks a Tuple and squeezes an action by rules that fail in odd places."""
    other = spaces.Discrete(2)
    whole = space if is_root else spaces.Dict(action=space, other=other)
    try:
        env = Sampler(other, whole) if is_action else Sampler(whole, other)
        view, action = view_of(env), env.action_space.sample()
        given = action if isinstance(action, dict) else {"action": action}
        view.step(view.reset().update({name: torch.as_tensor(np.array(each)) for name, each in given.items()}))
        return np.array_equal(env.action["action"] if given is action else env.action, given["action"])
    except Exception:
        return False


def takes(space: Any, is_action: bool, is_root: bool = True) -> bool:
    """Whether the wrapper turns its values into tensors, and back, without fault."""
    if isinstance(space, spaces.Dict):
        is_kept = not is_action or len(space) > is_root  # it unwraps an action that has one key
        return is_kept and all(takes(each, is_action, False) for each in space.values())
    if isinstance(space, spaces.Tuple | spaces.MultiDiscrete | spaces.MultiBinary):
        return _passes_through(space, is_action, is_root)
    if isinstance(space, spaces.Sequence):
        return space.stack and not is_action and isinstance(space.feature_space, spaces.Box)
    is_registered = any(isinstance(space, cls) for cls in _conversion_registry if isinstance(cls, type))  # by the user
    return is_registered or isinstance(space, SIMPLE_SPACES) or (isinstance(space, spaces.Text) and not is_action)


def takes_env(env: object) -> bool:
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        return False  # it has, or had, VecEnv wrappers
    observations, actions = single_spaces(env)
    if isinstance(env, gym.vector.VectorEnv) and env.metadata.get("autoreset_mode") != AutoresetMode.SAME_STEP:
        parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
        return all(isinstance(each, SIMPLE_SPACES) for each in (*parts, actions))
    return takes(observations, False) and takes(actions, True)
