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


def _step_of(wrapper: object) -> object:
    return getattr(stacks.original(wrapper, "step"), "__func__", None)


def passes_rewards(wrapper: object) -> bool:
    """Whether its code is known to leave rewards and the number of steps alone. Normalisers are bypassed."""
    if kind_of(wrapper) or recorders.is_recording_wrapper(wrapper):
        return True
    return _step_of(wrapper) in _PASSING_STEPS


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


def _scalar(value: Any, otherwise: float) -> float:
    value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    return value if isinstance(value, int | float) else otherwise


def _sums(rewards: list[Any]) -> tuple[float, float]:
    """Of the rewards, and of their sizes."""
    try:
        values = np.array(rewards, float).reshape(len(rewards))
    except (TypeError, ValueError):  # vectors or dicts, or numbers and arrays mixed
        values = np.array([_scalar(each, math.nan) for each in rewards], float)
    return float(values.sum()), float(np.abs(values).sum())


class _GameOver(BaseException):
    """Stops a reset that was only meant to begin the next life."""


class _Meter:
    """Stands just above one layer. ``inner`` is the meter just beneath it, for a layer that may do anything."""

    def __init__(self, target: Any, inner: "_Meter | None", game: "Game") -> None:
        self.target, self.inner, self._game = target, inner, game
        self.own_step: Callable[..., StepResult] = target.step
        self._own_reset: Callable[..., Any] = target.reset
        self.rewards: list[Any] = []
        self.last: StepResult | None = None
        self.is_alert = False  # whether the next step to return needs a look, although it ends nothing
        self.outer: _Meter | None = None
        self.is_sealed = self.is_held = self.was_reset = False
        self.goes_on: bool | None = None  # whether its reset goes on with the game, after an ending of its own
        if inner is not None:
            inner.outer = self
        stacks.override(target, "step", self.step)
        stacks.override(target, "reset", self.reset)

    @property
    def has_ended(self) -> bool:
        """Never for an inner env with flags for each agent, or with another interface."""
        return len(self.last or ()) == 5 and any(_scalar(flag, False) for flag in (self.last or ())[2:4])

    def step(self, action: object, *more: object, **options: object) -> StepResult:
        if self.is_sealed and self.last is not None:  # the layer above skips frames, and has not looked at the flags
            return self.last[0], 0.0, *self.last[2:]
        self.last = result = self.own_step(action, *more, **options) if more or options else self.own_step(action)
        try:
            self.rewards.append(result[1])
            if not (self.is_alert or result[2] or result[3]):
                return result
        except (ValueError, LookupError, TypeError, RuntimeError):  # another interface, which a wrapper adapts
            pass
        return self._look(result)

    def _look(self, result: StepResult) -> StepResult:
        self.is_alert = False
        if (inner := self.inner) is not None:
            inner.is_sealed = False  # a wrapper may go on past an ending on purpose
            if self.has_ended and not (result[3] or inner.has_ended):
                self.last = result = self._game.ended_early(self, result)
        if self.outer is not None and self.has_ended:
            self.is_sealed = self.outer.is_alert = True
        return self._game.stepped(result) if self is self._game.top and len(result) == 5 else result

    def reset(self, *args: object, **options: object) -> Any:
        if self.is_held:
            raise _GameOver
        self.is_sealed, self.was_reset, self.last = False, True, None
        result = self._own_reset(*args, **options)
        if self._game.is_opening:
            self.rewards = []
        return result


def _watched(chain: list[Any]) -> list[tuple[Any, bool]]:
    """The layers that need a meter, each with whether it may do anything. Each meter adds to every step."""
    recorder = next((index for index, target in enumerate(chain) if recorders.sums_returns(target)), len(chain))
    changes = [index > 0 and not passes_rewards(target) for index, target in enumerate(chain)]
    is_free = [
        flag and _step_of(target) is not gym.RewardWrapper.step for flag, target in zip(changes, chain, strict=True)
    ]
    wanted = {recorder if recorder < len(chain) else len(chain) - 1} | ({len(chain) - 1} if any(is_free) else set())
    for index in range(len(chain)):
        wanted |= {index - 1, index} if is_free[index] or (changes[index] and index < recorder) else set()
    return [(chain[index], is_free[index]) for index in sorted(wanted)]


class Game:
    def __init__(self, stack: stacks.Stack) -> None:
        chain = [stack.core, *(layer.target for layer in stack.layers if isinstance(layer.target, gym.Wrapper))]
        self._meters: list[_Meter] = []
        for target, is_free in _watched(chain):
            self._meters.append(_Meter(target, self._meters[-1] if is_free else None, self))
        self._core, self.top = stack.core, self._meters[-1]
        self._lives: int | None = None
        self._ender: _Meter | None = None
        self.open()
        stacks.override(self.top.target, "reset", self._reset)

    def open(self) -> None:
        """Begins the account, after the reset."""
        self._carried = [_sums(each.rewards)[0] if each.rewards else 0.0 for each in self._meters]
        self._closed: Account | None = None
        self._life_wrapper: str | None = None
        self.is_opening = self.began_life = False
        for meter in self._meters:
            meter.rewards = []

    def account(self) -> Account:
        """Up to now, or to the end of the episode if the env has reset itself since."""
        if self._closed is not None:
            return self._closed
        paid, largest = [], 0.0
        for meter, carried in zip(self._meters, self._carried, strict=True):
            (total, size), target = _sums(meter.rewards), meter.target
            recorded = carried + total if recorders.sums_returns(target) else None
            paid.append(Paid(type(target).__name__, total, isinstance(target, gym.RewardWrapper), recorded))
            largest = max(largest, size)  # which passes NaN by
        return Account(tuple(paid), largest, self._life_wrapper)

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
        position, before = self._meters.index(ender), [len(each.rewards) for each in self._meters]
        beneath, observation, info = self._meters[position - 1], result[0], {}
        beneath.is_held = True
        try:
            observation, info = self.top.reset()
        except _GameOver:
            pass
        finally:
            beneath.is_held, self._ender = False, None
        paid = _sums(beneath.rewards[before[position - 1] :])[0]
        for meter, count in zip(self._meters[position:], before[position:], strict=True):
            meter.rewards[count:] = [paid]
        self._life_wrapper, self.began_life = type(ender.target).__name__, True
        terminated, truncated = beneath.last[2:4] if beneath.last else (False, False)
        return observation, result[1] + paid, terminated, truncated, {**result[4], **info}

    def stepped(self, result: StepResult) -> StepResult:
        """Sees the outermost meter's last step of an episode, and every step of an env with lives."""
        ender, self._ender = self._ender, None
        if ender is not None and result[2] and not result[3]:
            result = self._next_life(ender, result)
        self._count_lives(result[4], self._lives is not None)
        if _scalar(result[2], False) or _scalar(result[3], False):
            self._closed = self.account()
        return result

    def _count_lives(self, info: object, may_have_any: bool) -> None:
        self._lives = lives.lives_left(self._core, info) if may_have_any else None
        self.top.is_alert = self._lives is not None

    def _end_game(self) -> bool:
        """Tells a wrapper that kept the reset from the env beneath it that the game is over."""
        for meter in self._meters:
            if meter.was_reset and (inner := meter.inner) and not inner.was_reset and inner.last:
                inner.last, inner.is_sealed = (inner.last[0], 0.0, True, False, inner.last[4]), True
                meter.own_step(copy.deepcopy(meter.target.action_space).sample())
                return True
        return False

    def _reset(self, *args: object, **options: object) -> Any:
        if is_seeded := options.get("seed") is not None:
            self.is_opening = True
            for meter in self._meters:
                meter.was_reset = False
        result = self.top.reset(*args, **options)
        if is_seeded and not self._meters[0].was_reset and self._end_game():
            result = self.top.reset(**options)
        if is_seeded:
            self._count_lives(result[1], any(meter.inner for meter in self._meters))
        return result
