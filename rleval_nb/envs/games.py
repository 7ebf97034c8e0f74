"""Watches the wrappers of one Gymnasium env: what each pays, and that an episode is one whole game and no more."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import vector, wrappers

from rleval_nb.adapters import stacks
from rleval_nb.envs import lives, recorders
from rleval_nb.normalizers.registry import kind_of

StepResult = tuple[Any, Any, bool, bool, Any]

_PASSING_STEPS = {
    cls.step
    for cls in (
        *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper),
        *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
        *(vector.VectorWrapper, vector.VectorObservationWrapper, vector.VectorActionWrapper),
    )
}


def passes_rewards(wrapper: object) -> bool:
    """Whether its code is known to leave rewards and the number of steps alone. Normalisers are bypassed."""
    if kind_of(wrapper) or recorders.is_recording_wrapper(wrapper):
        return True
    return getattr(stacks.original(wrapper, "step"), "__func__", None) in _PASSING_STEPS


@dataclass(frozen=True)
class Paid:
    """The sum of an episode's rewards as they left one layer. NaN where they were not numbers."""

    name: str
    total: float
    is_reward_wrapper: bool = False
    recorded: float | None = None  # a recorder's own figure, which includes what was paid during the reset


@dataclass(frozen=True)
class Account:
    """Who paid what in one episode, innermost first."""

    paid: tuple[Paid, ...]
    size: float  # the sum of the rewards' sizes, which bounds their rounding
    life_wrapper: str | None = None  # one that would have ended it at a lost life

    @property
    def recorder(self) -> Paid | None:
        return next((each for each in self.paid if each.recorded is not None and math.isfinite(each.recorded)), None)

    def differ(self, a: float, b: float) -> bool:
        return abs(a - b) > 1e-6 * max(self.size, abs(a), abs(b))

    def changers(self) -> list[Paid]:
        """The layers that changed the sum, up to any recorder."""
        counted = self.paid[: self.paid.index(self.recorder) + 1] if self.recorder else self.paid
        return [outer for inner, outer in pairwise(counted) if self.differ(inner.total, outer.total)]


def _number(reward: Any) -> float:
    if isinstance(reward, float | int | np.number):
        return float(reward)
    return float(np.asarray(reward).item()) if reward is not None and np.size(reward) == 1 else math.nan


class _GameOver(BaseException):
    """Stops a reset that was only meant to begin the next life."""


class _Meter:
    """Stands just above one layer. ``inner`` is the meter just beneath it, for a layer that may do anything."""

    def __init__(self, target: Any, inner: "_Meter | None", game: "Game") -> None:
        self.target, self.inner, self._game = target, inner, game
        self.own_step: Callable[[Any], StepResult] = target.step
        self._own_reset: Callable[..., Any] = target.reset
        self.total = self.size = 0.0
        self.last: StepResult | None = None
        self.has_outer = self.is_sealed = self.is_held = self.was_reset = False
        self.goes_on: bool | None = None  # whether its reset goes on with the game, after an ending of its own
        if inner is not None:
            inner.has_outer = True
        stacks.override(target, "step", self.step)
        stacks.override(target, "reset", self.reset)

    @property
    def has_ended(self) -> bool:
        return self.last is not None and bool(self.last[2] or self.last[3])

    def step(self, action: object) -> StepResult:
        if self.is_sealed and self.last is not None:  # the layer above skips frames, and has not looked at the flags
            return self.last[0], 0.0, *self.last[2:]
        if self.inner is not None:
            self.inner.is_sealed = False
        self.last = result = self.own_step(action)
        reward = _number(result[1])
        self.total, self.size = self.total + reward, self.size + abs(reward)
        if result[2] or result[3]:
            if self.inner is not None and not (result[3] or self.inner.has_ended):
                self.last = result = self._game.ended_early(self, result)
            self.is_sealed = self.has_outer and self.has_ended
        return result

    def reset(self, **options: object) -> Any:
        if self.is_held:
            raise _GameOver
        self.is_sealed, self.was_reset, self.last = False, True, None
        result = self._own_reset(**options)
        if self._game.is_opening:
            self.total = 0.0
        return result


class Game:
    def __init__(self, stack: stacks.Stack) -> None:
        chain = [stack.core, *(layer.target for layer in stack.layers if isinstance(layer.target, gym.Wrapper))]
        is_free = [index > 0 and not passes_rewards(target) for index, target in enumerate(chain)]
        self._meters: list[_Meter] = []
        for index, target in enumerate(chain):
            if index in (0, len(chain) - 1) or any(is_free[index : index + 2]) or recorders.sums_returns(target):
                self._meters.append(_Meter(target, self._meters[-1] if is_free[index] else None, self))
        self._core, self._top, self.is_opening = stack.core, self._meters[-1], False
        self._lives: int | None = None
        self._ender: _Meter | None = None
        self.open()
        stacks.override(stack.gym_env, "step", self._step)
        stacks.override(stack.gym_env, "reset", self._reset)

    def open(self) -> None:
        """Begins the account, after the reset."""
        self._carried = [each.total for each in self._meters]
        self._closed: Account | None = None
        self._life_wrapper: str | None = None
        self.is_opening = False
        for meter in self._meters:
            meter.total = meter.size = 0.0

    def account(self) -> Account:
        """Up to now, or to the end of the episode if the env has reset itself since."""
        paid = [
            Paid(
                type(each.target).__name__,
                each.total,
                isinstance(each.target, gym.RewardWrapper),
                carried + each.total if recorders.sums_returns(each.target) else None,
            )
            for each, carried in zip(self._meters, self._carried, strict=True)
        ]
        size = max((each.size for each in self._meters if math.isfinite(each.size)), default=0.0)
        return self._closed or Account(tuple(paid), size, self._life_wrapper)

    def ended_early(self, meter: _Meter, result: StepResult) -> StepResult:
        """A wrapper has ended the episode by itself. That stands, unless only a life was lost."""
        if meter.goes_on is None:
            meter.goes_on = lives.reset_goes_on(meter.target)
        left = lives.lives_left(self._core, result[4])
        if meter.goes_on:
            self._ender = meter
        elif left and self._lives and left < self._lives:  # its reset would begin a new game
            self._life_wrapper = type(meter.target).__name__
            return result[0], result[1], False, False, result[4]
        return result

    def _next_life(self, ender: _Meter, result: StepResult) -> StepResult:
        """Resets all the wrappers, as training does: one of them may have to press a key to go on."""
        position, before = self._meters.index(ender), [each.total for each in self._meters]
        beneath, observation, info = self._meters[position - 1], result[0], {}
        beneath.is_held = True
        try:
            observation, info = self._top.reset()
        except _GameOver:
            pass
        finally:
            beneath.is_held = False
        paid = beneath.total - before[position - 1]
        for meter, total in zip(self._meters[position:], before[position:], strict=True):
            meter.total = total + paid
        self._life_wrapper = type(ender.target).__name__
        terminated, truncated = beneath.last[2:4] if beneath.last else (False, False)
        return observation, result[1] + paid, terminated, truncated, {**result[4], **info}

    def _step(self, action: object) -> StepResult:
        self._ender = None
        result = self._top.step(action)
        if self._ender is not None and result[2] and not result[3]:
            result = self._next_life(self._ender, result)
        if self._lives is not None:
            self._lives = lives.lives_left(self._core, result[4]) or 0
        if result[2] or result[3]:
            self._closed = self.account()
        return result

    def _end_game(self) -> bool:
        """Tells a wrapper that kept the reset from the env beneath it that the game is over."""
        for meter in self._meters:
            if meter.was_reset and (inner := meter.inner) and not inner.was_reset and inner.last:
                inner.last, inner.is_sealed = (inner.last[0], 0.0, True, False, inner.last[4]), True
                meter.own_step(copy.deepcopy(meter.target.action_space).sample())
                return True
        return False

    def _reset(self, **options: object) -> Any:
        if is_seeded := options.get("seed") is not None:
            self.is_opening = True
            for meter in self._meters:
                meter.was_reset = False
        result = self._top.reset(**options)
        if is_seeded and not self._meters[0].was_reset and self._end_game():
            result = self._top.reset(**options)
        if is_seeded and any(meter.inner for meter in self._meters):
            self._lives = lives.lives_left(self._core, result[1]) or 0
        return result
