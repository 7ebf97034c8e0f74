"""VMAS swaps the process's global generators in and out around each call, for all its envs at once."""

import sys
from collections.abc import Callable
from typing import Any

from rleval_nb.adapters import stacks

_SWAPPING_METHODS = ("step", "reset", "reset_at", "get_from_scenario", "done", "render")


def _environment_class() -> Any:
    return getattr(sys.modules.get("vmas.simulator.environment.environment"), "Environment", None)


def simulator_of(base: object) -> Any:
    cls = _environment_class()
    simulator = vars(base).get("_env") if cls and base is not None else None
    return simulator if cls and isinstance(simulator, cls) else None


def save_shared_state() -> Callable[[], None]:
    """Building a VMAS env reseeds all others. The result undoes that."""
    state = getattr(_environment_class(), "vmas_random_state", [])
    saved = list(state)

    def restore() -> None:
        state[: len(saved)] = saved

    return restore


def isolate(base: object) -> None:
    """Makes a VMAS env draw like any torch code, so that its draws can be redirected."""
    if (simulator := simulator_of(base)) is None:
        return
    for name in _SWAPPING_METHODS:
        stacks.override(simulator, name, getattr(type(simulator), name).__wrapped__.__get__(simulator))
    stacks.override(simulator, "seed", lambda seed=None: [seed])
