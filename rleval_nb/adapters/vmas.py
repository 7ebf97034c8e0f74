"""VMAS swaps the process's global generators in and out around each call, for all its envs at once."""

import sys
from collections.abc import Callable
from typing import Any

from rleval_nb.adapters import envs

_SWAPPING_METHODS = ("step", "reset", "reset_at", "get_from_scenario", "done", "render")


def _environment_class() -> Any:
    return getattr(sys.modules.get("vmas.simulator.environment.environment"), "Environment", None)


def simulator_of(base: Any) -> Any:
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


def isolate(simulator: Any) -> None:
    """Makes one simulator draw like any torch code, so that its draws can be redirected."""
    for name in _SWAPPING_METHODS:
        envs.override(simulator, name, getattr(type(simulator), name).__wrapped__.__get__(simulator))
    envs.override(simulator, "seed", lambda seed=None: [seed])
