"""An env that the user hands in may be the one that training steps. Where anything suggests so, a copy is played."""

import copy
import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
from torchrl.collectors import Collector

from rleval_nb.adapters import references, stacks
from rleval_nb.adapters.fingerprints import fingerprints
from rleval_nb.envs import claims
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import Finding

_CURE = "Pass a function that builds a new env."
_CHOSEN_SEEDS = 2**64  # a seed that Gymnasium draws for itself is larger
_COLLECTOR = "a collector steps it"


def _stacks(env: object) -> list[stacks.Stack]:
    return list(stacks.local_stacks(env))


def _elapsed(stack: stacks.Stack) -> list[int]:
    return [vars(layer.target).get("_elapsed_steps") or 0 for layer in stack.layers]


def _state(env: object) -> list[object]:
    return [(fingerprints(dict(vars(stack.core))), _elapsed(stack)) for stack in _stacks(env)]


def _has_begun(env: object) -> bool:
    """Whether it has been seeded or stepped. TorchRL's wrapper does neither by itself."""
    for stack in _stacks(env):
        seed = vars(stack.core).get("_np_random_seed")
        was_reset = stack.base is None and any(vars(layer.target).get("_has_reset") for layer in stack.layers)
        if was_reset or any(_elapsed(stack)) or (isinstance(seed, int) and seed < _CHOSEN_SEEDS):
            return True
    return False


def _is_collected(env: object) -> bool:
    collectors = (each for each in gc.get_objects() if issubclass(type(each), Collector))
    stepped = (vars(each).get("env") for each in collectors if not vars(each).get("closed"))
    return any(stacks.unwrap(each).core is stacks.unwrap(env).core for each in stepped if each is not None)


def _copy(env: object) -> Any:
    """With the simulator as it is now. Gymnasium's own copy builds some of them again from their arguments."""
    memo: dict[int, Any] = {}
    for state in (vars(layer.target) for stack in _stacks(env) for layer in stack.layers):
        memo |= {id(state["results_writer"]): None} if "results_writer" in state else {}  # a Monitor's file
        memo |= {id(state["logger"]): state["logger"]} if "logger" in state else {}
    rebuilt = [stack.core for stack in _stacks(env) if isinstance(stack.core, gym.utils.EzPickle)]
    exact = memo | {id(core): object.__new__(type(core)) for core in rebuilt}
    try:
        for core in rebuilt:
            vars(exact[id(core)]).update(copy.deepcopy(dict(vars(core)), exact))
    except Exception:
        exact = memo
    return copy.deepcopy(env, exact)


class Loans:
    """Knows the envs that were there before the evaluator, and how each looked when it last saw them."""

    def __init__(self, source: object) -> None:
        found = [source] if isinstance(source, stacks.ENV_TYPES) else references.reachable(source)
        envs = [each for each in found if isinstance(each, stacks.ENV_TYPES)]
        self._known = {id(stacks.unwrap(env).core): env for env in envs}
        self._states = {key: _state(env) for key, env in self._known.items()}
        self._signs = {key: "it had been seeded or stepped" for key, env in self._known.items() if _has_begun(env)}
        self._searched: set[int] = set()

    def knows(self, env: object) -> bool:
        return id(stacks.unwrap(env).core) in self._known

    def sign_of_use(self, env: object) -> str | None:
        """Why someone else seems to use it."""
        key = id(core := stacks.unwrap(env).core)
        claims.claim(core).release()  # another evaluation, perhaps one that hangs, is no training
        has_changed = key not in self._signs and _state(self._known[key]) != self._states[key]
        if has_changed:
            self._signs[key] = "it has changed between evaluations"
        if (has_changed or key not in self._searched) and _is_collected(env):
            self._signs[key] = _COLLECTOR
        self._searched.add(key)
        return self._signs.get(key)

    def lend(self, env: object) -> tuple[Any, Finding | None]:
        """The env or a copy of it, and what the user should know of that."""
        if (sign := self.sign_of_use(env)) is None:
            return env, None
        shared = f"The env may be the one that training uses: {sign}."
        try:
            if any(stack.is_remote for stack in _stacks(env)):
                raise EvaluationError("its workers are other processes")
            return _copy(env), Finding("copied-env", f"{shared} So a copy of it was played.", is_note=True)
        except Exception as error:
            text = f"{shared} It cannot be copied ({message_of(error)}), and evaluating resets and steps it. {_CURE}"
        if sign == _COLLECTOR:
            raise EvaluationError(text)
        return env, Finding("shared-env", text)

    def watch(self, env: object) -> Callable[[], None]:
        """Gives a function that raises if another thread has moved the env since."""
        core, own, strangers = stacks.unwrap(env).core, threading.get_ident(), list[bool]()

        def watched(method: Callable[..., object]) -> Callable[..., object]:
            def call(*args: object, **kwargs: object) -> object:
                if threading.get_ident() != own:
                    self._signs.setdefault(id(core), "another thread has stepped it")
                    strangers.append(True)
                return method(*args, **kwargs)

            return call

        def check() -> None:
            if strangers:
                raise EvaluationError(f"Another thread used the env during the evaluation, which spoilt both. {_CURE}")

        names: Iterable[str] = ("_step", "_reset") if hasattr(core, "_step") else ("step", "reset")
        for name in names if isinstance(core, stacks.ENV_TYPES) else ():
            stacks.override(core, name, watched(getattr(core, name)))
        return check

    def returned(self, env: object) -> None:
        if (key := id(stacks.unwrap(env).core)) in self._known:
            self._states[key] = _state(self._known[key])
