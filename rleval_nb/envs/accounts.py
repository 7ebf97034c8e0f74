"""Keeps an account of each episode's rewards at every layer that may change them, wherever the env lives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from tensordict import TensorDictBase

from rleval_nb.adapters import stacks
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import recorders
from rleval_nb.envs.games import Account, Game, Paid, passes_rewards
from rleval_nb.records import Key

_METERS = "_rleval_meters"


class _BatchMeter:
    """Sums the rewards that leave a vector env, one of its wrappers, or a TorchRL env, for each row."""

    def __init__(self, target: Any, keys: Sequence[Key] | None = None) -> None:
        self._target, self._keys = target, keys or ()
        name = "step" if keys is None else "_step"
        step = getattr(target, name)
        stacks.override(target, name, lambda action: self._add(step(action)))
        self.open()

    def open(self) -> None:
        self.totals: Any = np.zeros(1)
        self.sizes: Any = np.zeros(1)

    def _rewards(self, result: Any) -> np.ndarray:
        if not isinstance(result, TensorDictBase):
            return np.asarray(result[1], float)
        found, rows = [result.get(key, None) for key in self._keys], result.numel()
        if any(each is None for each in found):
            return np.full(rows, np.nan)
        return np.concatenate([as_array(each).reshape(rows, -1) for each in found], 1, dtype=float).mean(1)

    def _add(self, result: Any) -> Any:
        rewards = self._rewards(result)
        rewards = rewards.ravel() if rewards.size == len(rewards) else np.full(len(rewards), np.nan)
        self.totals, self.sizes = self.totals + rewards, self.sizes + np.abs(rewards)
        return result

    def extend(self, accounts: list[Account]) -> list[Account]:
        name, records = type(self._target).__name__, recorders.sums_returns(self._target)
        declares = isinstance(self._target, gym.vector.VectorRewardWrapper)
        accounts = accounts or [Account((), 0.0)] * len(self.totals)
        totals, sizes = (np.broadcast_to(each, len(accounts)).tolist() for each in (self.totals, self.sizes))
        return [
            replace(a, paid=(*a.paid, Paid(name, t, declares, t if records else None)), size=max(a.size, size))
            for a, t, size in zip(accounts, totals, sizes, strict=True)
        ]


def install(stack: stacks.Stack, keys: Sequence[Key]) -> None:
    """``keys`` are the rewards that count."""
    meters, new = stacks.attached(stack.core, _METERS)
    if not new:
        return
    if isinstance(stack.core, gym.Env):
        meters["game"] = Game(stack)
    elif isinstance(stack.core, gym.vector.VectorEnv):
        wrappers = [each.target for each in stack.layers if isinstance(each.target, gym.vector.VectorWrapper)]
        watched = [each for each in wrappers if recorders.sums_returns(each) or not passes_rewards(each)]
        meters["batch"] = [_BatchMeter(each) for each in ([] if stack.is_container else [stack.core]) + watched]
    elif not stack.is_container and stack.base is not None:
        meters["batch"] = [_BatchMeter(stack.base, keys)]


def open_all(env: object) -> list[Account]:
    """Call it after the reset. Nothing has been paid yet, so it gives no accounts."""
    stack = stacks.unwrap(env)
    meters = vars(stack.core).get(_METERS, {})
    for meter in filter(None, (meters.get("game"), *meters.get("batch", ()))):
        meter.open()
    stacks.map_workers(stack, open_all)
    return []


def read(env: object) -> list[Account]:
    """One for each row."""
    stack = stacks.unwrap(env)
    meters = vars(stack.core).get(_METERS, {})
    if "game" in meters:
        return [meters["game"].account()]
    accounts = [account for found in stacks.map_workers(stack, read) for account in found]
    for meter in meters.get("batch", ()):
        accounts = meter.extend(accounts)
    return accounts


def began_life(env: object) -> list[bool]:
    """For each row, whether its wrappers have been reset for a new life since this was last asked."""
    stack = stacks.unwrap(env)
    if (game := vars(stack.core).get(_METERS, {}).get("game")) is not None:
        began, game.began_life = game.began_life, False
        return [began]
    return [each for found in stacks.map_workers(stack, began_life) for each in found]
