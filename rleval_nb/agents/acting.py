"""The arguments ``policy``, ``act`` and ``batched`` as one policy."""

import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from tensordict import TensorDictBase
from torch import nn

from rleval_nb.adapters import states
from rleval_nb.adapters.copies import parts_of
from rleval_nb.adapters.outside import OWN, outside_state
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.torch_internals import uncompiled
from rleval_nb.agents.copying import shared_hook
from rleval_nb.agents.sb3_doubts import models_among
from rleval_nb.errors import EvaluationError

EXTRAS = ("info", "deterministic", "memory")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _unbound(state: object, act: Any) -> tuple[object, Callable[..., object]]:
    """A method or a callable object has state of its own, which has to be copied like any other."""
    if isinstance(act, partial) and not act.args:
        state, function = _unbound(state, act.func)
        return state, partial(function, **act.keywords)
    if isinstance(act, types.MethodType) and not isinstance(act.__self__, type):
        return (act.__self__, act.__func__) if state is None or act.__self__ is uncompiled(state) else (state, act)
    is_object = isinstance(act, nn.Module) or not (is_library(type(act)) or isinstance(act, type))
    return (act, type(act).__call__) if is_object and (state is None or act is uncompiled(state)) else (state, act)


def _extras(act: Callable[..., object], leading: int) -> tuple[str, ...]:
    """Those that it names. Raises TypeError if it cannot be called."""
    try:
        signature = inspect.signature(act)
    except ValueError:  # a built-in
        return ()
    parameters = list(signature.parameters.values())
    taken = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY][:leading]
    free = set(EXTRAS) - {*taken, *(act.keywords if isinstance(act, partial) else ())}
    named = tuple(p.name for p in parameters if p.name in free and p.kind in _BY_NAME)
    try:
        signature.bind(*[None] * leading, **dict.fromkeys(named))
        if set(taken).isdisjoint(EXTRAS[:2]) and "memory" not in taken[1:]:
            return named
    except TypeError:
        pass
    called = "act(policy, observation)" if leading == 2 else "act(observation), since there is no policy"
    raise TypeError(
        f"act is called as {called}, and this one takes {signature}. After those it may name "
        f"{', '.join(EXTRAS)}. Give any other argument a default."
    )


def _refuse_shared_hooks(parts: list[Any]) -> None:
    own = set(map(id, parts))
    for reason in filter(None, (shared_hook(each, own) for each in parts if isinstance(each, nn.Module))):
        cure = "Remove the hook, or put what it uses into the policy too, as in a tuple."
        raise EvaluationError(f"The policy cannot be copied for act: {reason}. {cure}")


@dataclass(frozen=True, eq=False)
class Acting:
    state: Any  # None if ``act`` takes just the observation
    act: Callable[..., object]
    batched: bool
    extras: tuple[str, ...]
    # From when the evaluator was created
    skeleton: states.Skeleton
    has_models: bool  # of Stable-Baselines3, in the state
    outside_tables: Mapping[str, int] = field(default_factory=dict)  # fingerprints of those that ``act`` reads

    @classmethod
    def of(cls, state: object, act: Callable[..., object], batched: bool) -> Self:
        state, act = _unbound(state, uncompiled(act))
        extras = _extras(act, 1 if state is None else 2)
        parts = parts_of(duplicate := states.copy_or_refuse(state))
        _refuse_shared_hooks(parts)
        acting = cls(state, act, batched, extras, states.skeleton_of(duplicate), bool(models_among(parts)))
        return replace(acting, outside_tables=acting.outside(only_tables=True))

    def outside(self, only_tables: bool = False) -> dict[str, int]:
        """Fingerprints of what ``act`` reads apart from the state."""
        found = outside_state(self.code, only_tables=only_tables)
        return {name: each for name, each in found.items() if self.state is None or not name.startswith(OWN)}

    @property
    def code(self) -> Callable[..., object]:
        """A function of the observation, for the checks that read what it refers to."""
        return self.act if self.state is None else types.MethodType(self.act, self.state)

    def given(self, weights: object) -> object:
        """What the ``weights`` of a request stand for: another state, or the state dict of a module."""
        if self.state is None:
            raise TypeError("act has no policy, so it takes no weights. To give a step, write step=.")
        if isinstance(weights, int | float) and not isinstance(self.state, int | float):
            kind = type(self.state).__name__
            raise TypeError(f"weights must be a {kind}, like the policy, or a Snapshot. To give a step, write step=.")
        is_state_dict = isinstance(self.state, nn.Module) and isinstance(weights, Mapping | TensorDictBase)
        return weights if is_state_dict else replace(self, state=weights)
