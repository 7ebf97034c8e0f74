"""An env that the user hands in may be the one that training steps. Where anything suggests so, a copy is played."""

import copy
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from torchrl.collectors import Collector

from rleval_nb.adapters import references, stacks
from rleval_nb.adapters.fingerprints import fingerprints
from rleval_nb.adapters.living import instances_of
from rleval_nb.envs import claims
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import Finding

_CURE = "Pass a function that builds a new env."
_CHOSEN_SEEDS = 2**64  # a seed that Gymnasium draws for itself is larger
_HANDOVER_SECONDS = 5.0
_BEGUN, _COLLECTOR = "it had been seeded or stepped", "a collector steps it"

_left: dict[int, list[object]] = {}  # how any evaluator last left each env


def _key(env: object) -> int:
    return id(stacks.unwrap(env).core)


def _stacks(env: object) -> list[stacks.Stack]:
    return list(stacks.local_stacks(env))


def _elapsed(stack: stacks.Stack) -> list[int]:
    return [vars(layer.target).get("_elapsed_steps") or 0 for layer in stack.layers]


def _state(env: object) -> list[object]:
    return [
        (
            fingerprints({k: v for k, v in list(vars(stack.core).items()) if "_rleval" not in k and not callable(v)}),
            _elapsed(stack),
        )
        for stack in _stacks(env)
    ]


def _has_begun(env: object) -> bool:
    """Whether it has been seeded or stepped. TorchRL's wrapper does neither by itself."""
    for stack in _stacks(env):
        seed = vars(stack.core).get("_np_random_seed")
        was_reset = stack.base is None and any(vars(layer.target).get("_has_reset") for layer in stack.layers)
        if was_reset or any(_elapsed(stack)) or (isinstance(seed, int) and seed < _CHOSEN_SEEDS):
            return True
    return False


def _is_collected(env: object) -> bool:
    stepped = (vars(each).get("env") for each in instances_of(Collector) if not vars(each).get("closed"))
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


class Taken(EvaluationError):
    """Another thread wants the env that the evaluation is playing."""


class Watch:
    """Holds up another thread's call on the user's env, until the evaluation has let go of it."""

    def __init__(self, env: object, on_call: Callable[[], object]) -> None:
        self._own, self._on_call, self.is_wanted = threading.get_ident(), on_call, False
        self.released = threading.Event()
        for target in dict.fromkeys(filter(None, (env, stacks.unwrap(env).gym_env))):
            for name in ("step", "reset") if isinstance(target, stacks.ENV_TYPES) else ():
                stacks.override(target, name, partial(self._call, target, name, getattr(target, name)))

    def _call(
        self, target: object, name: str, method: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if threading.get_ident() != self._own and not self.released.is_set():
            self._on_call()
            self.is_wanted = True
            if self.released.wait(_HANDOVER_SECONDS):
                method = getattr(target, name)  # without the evaluation's overrides
        return method(*args, **kwargs)

    def check(self) -> None:
        if self.is_wanted:
            raise Taken(f"Another thread uses the env, which cannot be copied. {_CURE}")


class Loans:
    """Knows the envs that were there before the evaluator, and how each looked when it last saw them."""

    def __init__(self, source: object) -> None:
        found = [source] if isinstance(source, stacks.ENV_TYPES) else references.reachable(source)
        envs = [each for each in found if isinstance(each, stacks.ENV_TYPES)]
        self._known = {_key(env): env for env in envs}
        self._states = {key: _state(env) for key, env in self._known.items()}
        fresh = {key for key, env in self._known.items() if _left.get(key) == self._states[key] or not _has_begun(env)}
        self._signs = dict.fromkeys(self._known.keys() - fresh, _BEGUN)
        self._searched: set[int] = set()

    def knows(self, env: object) -> bool:
        return _key(env) in self._known

    def _has_changed(self, key: int) -> bool:
        if self._signs.get(key, _BEGUN) != _BEGUN or _state(self._known[key]) in (self._states[key], _left.get(key)):
            return False
        self._signs[key] = "it has changed since the evaluator last saw it"
        return True

    def sign_of_use(self, env: object) -> str | None:
        """Why someone else seems to use it."""
        claims.claim(stacks.unwrap(env).core).release()  # another evaluation, perhaps one that hangs, is no training
        if (self._has_changed(key := _key(env)) or key not in self._searched) and _is_collected(env):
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
            text = f"{shared} So a copy of it was played, and its own Monitor or statistics have seen nothing. "
            return _copy(env), Finding("copied-env", f"{text}A function that builds a new env needs no copy.", True)
        except Exception as error:
            text = f"{shared} It cannot be copied ({message_of(error)}), and evaluating resets and steps it. {_CURE}"
        if sign == _COLLECTOR:
            raise EvaluationError(text)
        return env, Finding("shared-env", text, is_note=sign == _BEGUN)

    def watch(self, env: object) -> Watch:
        """For an evaluation on the user's env itself. It checks at once for use since ``lend``."""
        key, was_free = _key(env), _key(env) not in self._signs
        watch = Watch(env, lambda: self._signs.update({key: "another thread has called it"}))
        watch.is_wanted |= was_free and self._has_changed(key)
        return watch

    def returned(self, env: object) -> None:
        key = _key(env)
        if key not in _left:
            weakref.finalize(stacks.unwrap(env).core, _left.pop, key, None)
        self._states[key] = _left[key] = _state(self._known[key])
