"""Tells a lost life from the end of a game, where a wrapper ends an episode that the env beneath it has not ended."""

import copy
import numbers
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

_MUTABLE = (list, dict, set, deque, np.ndarray, np.random.Generator)


class _Called(BaseException):
    pass


class _Beneath:
    """Stands for the env under a wrapper, and stops whatever would move it."""

    def __init__(self, env: object) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, *_: object, **__: object) -> NoReturn:
        raise _Called("step")

    def reset(self, *_: object, **__: object) -> NoReturn:
        raise _Called("reset")


def reset_goes_on(wrapper: Any) -> bool:
    """Whether the wrapper's reset would now go on with the same game. It is tried on a stand-in."""
    stand_in = object.__new__(type(wrapper))
    state = {name: value for name, value in vars(wrapper).items() if name not in ("step", "reset")}
    vars(stand_in).update({k: copy.copy(v) if isinstance(v, _MUTABLE) else v for k, v in state.items()})
    stand_in.env = _Beneath(wrapper.env)
    try:
        stand_in.reset()
    except _Called as called:
        return called.args == ("step",)
    except Exception:
        return False
    return True


def lives_left(core: object, info: object) -> int | None:
    """As Atari's emulator, the info or the env itself gives them."""
    lives = getattr(getattr(core, "ale", core), "lives", None)
    if lives is None and isinstance(info, Mapping):
        lives = info.get("lives")
    if callable(lives):
        lives = lives()
    return int(lives) if isinstance(lives, numbers.Integral) else None
