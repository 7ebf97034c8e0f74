"""The state that ``act`` gets, as weights: a whole copy, and by dotted name the parts that a file can hold."""

import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from rleval_nb.adapters import sb3, stacks, weights
from rleval_nb.adapters.copies import CODE, attributes, copy_state, size_of, slot_names
from rleval_nb.adapters.fingerprints import GENERATORS
from rleval_nb.adapters.references import is_installed, is_library, names_behind
from rleval_nb.adapters.tables import DICTS, is_plain, numbers_in
from rleval_nb.adapters.torch_internals import MODULE_INTERNALS
from rleval_nb.adapters.weights import Weights, join
from rleval_nb.errors import EvaluationError, message_of

Skeleton = Mapping[str, object]  # by name, the objects and containers that a file's values are put back into

# Training does not teach these anything. Generators are seeded afresh for each episode.
SETTINGS = (gym.Space, torch.device, torch.dtype, np.dtype, torch.optim.Optimizer, *GENERATORS)
LEAVES = (torch.Tensor, nn.Parameter, TensorDict)
_IS_PYTHON_CLASS = 1 << 9


@dataclass(frozen=True, eq=False)
class State(Weights):
    """``attributes`` are all its plain values, or under "" the state itself if that is one."""

    whole: object = None  # which the other fields are views of. No file has it
    unstored: dict[str, object] = field(default_factory=dict)  # the other parts. From a file, each is None

    @cached_property
    def nbytes(self) -> int:
        return size_of((self.tensors, self.attributes) if self.whole is None else self.whole)

    def numbers(self) -> Mapping[str, torch.Tensor | np.ndarray]:
        if not self.tensors and not all(
            isinstance(each, (*CODE, *stacks.ENV_TYPES)) for each in self.unstored.values()
        ):
            return {}  # what is learnt may be in a part that cannot be read
        found = ((name, *each) for name, value in self.attributes.items() for each in enumerate(numbers_in(value)))
        return {
            **self.tensors,
            **{f"{name}[{index}]": values for name, index, values in found if 0 not in values.shape},
        }


def model_parts(model: Any) -> dict[str, Any]:
    """What the ``predict`` of a Stable-Baselines3 model reads besides its policy."""
    names = (names_behind(type(model), "predict") | {"exploration_rate"}) - {"policy", *sb3.TRAINING_PARTS}
    inner = set(map(id, model.policy.modules()))  # such as the alias q_net
    return {k: v for k, v in vars(model).items() if k in names and id(v) not in inner and not isinstance(v, CODE)}


def _is_opaque(value: Any) -> bool:
    """Whether its attributes are not what it is made of."""
    cls = type(value)
    is_python = all(base.__flags__ & _IS_PYTHON_CLASS for base in cls.__mro__[:-1]) or cls is types.SimpleNamespace
    has_own_format = is_installed(value) and any("__getstate__" in vars(base) for base in cls.__mro__[:-1])
    is_foreign = is_library(cls) or is_installed(value)  # its slots may cache each other, as a Path's do
    has_parts = not is_foreign if slot_names(value.__class__) else hasattr(value, "__dict__")
    return not (is_python and has_parts) or has_own_format or isinstance(value, (Enum, *stacks.ENV_TYPES))


def members_of(value: Any) -> dict[Any, Any] | None:
    """None for what cannot be taken apart."""
    if isinstance(value, sb3.BaseAlgorithm):
        return {"policy": value.policy, **model_parts(value)}
    if isinstance(value, nn.Module):
        own = {} if is_library(type(value)) else vars(value)
        names = [name for name, each in own.items() if name not in MODULE_INTERNALS and not isinstance(each, CODE)]
        return dict(value._modules.items()) | {name: own[name] for name in names}
    if type(value) in DICTS:  # a table with keys that no file can hold
        return None if is_plain(list(value.values()), LEAVES) and not is_plain(list(value)) else dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return None if _is_opaque(value) else attributes(value)


def _shape_of(value: object, members: Mapping[object, object]) -> object:
    if isinstance(value, dict):  # plain values may come later, under keys that a dotted name gives back
        return frozenset(
            k for k, each in members.items() if not is_plain(each, LEAVES) or type(k) is not str or "." in k
        )
    return len(members) if isinstance(value, list | tuple) else type(value).__name__


class _Parts:
    """Takes a copy apart. What is not in ``known`` has no place in the evaluator's own copy, to go back to."""

    def __init__(self, whole: object, known: Skeleton | None) -> None:
        self.state, self.skeleton = State({}, whole=whole), dict[str, object]()
        self._known, self._seen = known, set[int]()
        self._add(whole, "", False)

    def _add(self, value: Any, path: str, is_child: bool) -> None:
        if isinstance(value, SETTINGS) or (is_child and value is None):
            return
        if is_plain(value, LEAVES):
            self.state.attributes[path] = value
            return
        if id(value) in self._seen and path not in (self._known or ()):  # two parts may since have become one
            return
        self._seen.add(id(value))
        if (members := members_of(value)) is not None:
            self.skeleton[path] = _shape_of(value, members)
        if members is None or (self._known is not None and self._known.get(path) != self.skeleton[path]):
            self.state.unstored[path] = value
            return
        if isinstance(value, nn.Module) and not is_child:
            self.state.tensors.update({join(path, name): each for name, each in weights.tensors_of(value).items()})
            self.state.extra_state.update({join(path, n): each for n, each in weights.extra_state_of(value).items()})
        children = value._modules if isinstance(value, nn.Module) else ()
        for name, member in members.items():
            self._add(member, join(path, str(name)), name in children)


def _uncopyable(value: object, path: str, depth: int = 8) -> str:
    for name, member in (members_of(value) or {}).items() if depth else ():
        try:
            copy_state(member)
        except Exception:
            return _uncopyable(member, join(path, str(name)), depth - 1)
    return f"'{path}' (a {type(value).__name__})"


def copy_or_refuse(state: object) -> Any:
    try:
        return copy_state(state)
    except Exception as error:
        raise EvaluationError(
            f"The policy cannot be copied for act: {_uncopyable(state, 'policy')} raised {message_of(error)}. "
            "Pass just what act needs as the policy, such as the network, or a tuple of networks and tables."
        ) from error


def skeleton_of(duplicate: object) -> Skeleton:
    return _Parts(duplicate, None).skeleton


def parts_by_name(duplicate: object, known: Skeleton | None = None) -> State:
    return _Parts(duplicate, known).state


def as_plain(parts: Mapping[str, object]) -> dict[str, Any]:
    """A copy of all that a file can hold of them, with the names of the rest."""
    state = parts_by_name(copy_or_refuse(types.SimpleNamespace(**parts)))
    held = {"tensors": state.tensors, "extra_state": state.extra_state, "attributes": state.attributes}
    return held | {"unstored": list(state.unstored)}
