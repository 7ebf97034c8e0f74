"""Prepares an evaluation env, so that its layers keep to the rules of an episode."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import MultiOneHot, OneHot
from torchrl.envs import FrameSkipTransform, GymWrapper

from rleval_nb.adapters import stacks
from rleval_nb.envs import accounts
from rleval_nb.records import Key


def _skip_frames(skip: FrameSkipTransform, acted: TensorDictBase, outcome: TensorDictBase) -> TensorDictBase:
    """TorchRL's own goes on stepping and summing after the end."""
    parent, shape = skip.parent, outcome.shape
    key = parent.reward_key
    reward = outcome.get(key)
    for _ in range(skip.frame_skip - 1):
        flags = [outcome[name].reshape(*shape, -1).all(-1) for name in ("done", "terminated") if name in outcome]
        ended = torch.stack(flags).any(0) if flags else torch.zeros(shape, dtype=torch.bool)
        if ended.all():
            break
        following = parent._step(acted)
        if ended.any():
            following = following.where(~ended, outcome)
            following.get(key)[ended] = 0
        outcome, reward = following, reward + following.get(key)
    return outcome.set(key, reward)


def first_action(env: object) -> np.ndarray | int:
    """Where a discrete action space begins. TorchRL's specs forget it."""
    stack = stacks.unwrap(env)
    if stack.gym_env is None:
        return next(iter(stacks.map_workers(stack, first_action)), 0)
    space = getattr(stack.gym_env, "single_action_space", None) or stack.gym_env.action_space
    start = np.asarray(getattr(space, "start", 0))
    return start if start.ndim else int(start)


def _count_from_start(base: GymWrapper) -> None:
    if np.any(start := first_action(base)) and isinstance(base.action_spec, OneHot | MultiOneHot):
        read = stacks.original(base, "read_action")
        stacks.override(base, "read_action", lambda action: np.add(read(action), start))


def install(env: object, metered: Sequence[Key] | None) -> None:
    """``metered`` are the rewards to keep accounts of, where any layer may change them."""
    stack = stacks.unwrap(env)
    if metered is not None:
        accounts.install(stack, metered)
    for target in (layer.target for layer in stack.layers):
        if isinstance(target, FrameSkipTransform) and type(target)._step is FrameSkipTransform._step:
            stacks.override(target, "_step", partial(_skip_frames, target))
    if isinstance(stack.base, GymWrapper):
        _count_from_start(stack.base)
    stacks.map_workers(stack, install, metered)
