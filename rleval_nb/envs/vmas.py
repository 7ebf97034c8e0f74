"""VMAS swaps the process's global generators in and out around each call, for all its envs at once."""

import sys
from typing import Any

from rleval_nb.adapters import stacks


def _environment_class() -> type | None:
    return getattr(sys.modules.get("vmas.simulator.environment.environment"), "Environment", None)


def simulator_of(base: object) -> Any:
    simulator = getattr(base, "__dict__", {}).get("_env")
    return simulator if isinstance(simulator, _environment_class() or ()) else None


def shared_state() -> list[object]:
    """The generators' states that all VMAS envs share. Building one env reseeds them."""
    return getattr(_environment_class(), "vmas_random_state", [])


def isolate(base: object) -> None:
    """Makes a VMAS env draw like any torch code, so that its draws can be redirected."""
    if (simulator := simulator_of(base)) is not None:
        for name in ("step", "reset", "reset_at", "get_from_scenario", "done", "render"):
            stacks.override(simulator, name, getattr(type(simulator), name).__wrapped__.__get__(simulator))
        stacks.override(simulator, "seed", lambda seed=None: [seed])
