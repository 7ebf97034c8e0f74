"""Gymnasium's spaces as entries of a batch: one for each leaf of the nested Dicts and Tuples."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rleval_nb.records import Key, as_key

Space = spaces.Space[Any]

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Entries with a meaning of their own, which a Dict space may use as names too.
_RESERVED = frozenset(
    {"action", "reward", "done", "terminated", "truncated", "next", "collector", "action_masks", "episode_start"}
    | {"logits", "probs", "action_value"}
)


def observation_key(name: str) -> str:
    """The entry for one name of a Dict observation."""
    return f"{name}_observation" if name in _RESERVED else name


@dataclass(frozen=True, eq=False)
class Leaf:
    key: Key
    path: tuple[Any, ...]  # the names and positions that lead to it
    space: Any
    is_array: bool  # otherwise it is text, a sequence, a graph, a choice of spaces, or of the user's own kind

    def pick(self, value: Any) -> Any:
        for part in self.path:
            value = value[part]
        return value


def _subspaces(space: Space) -> dict[Any, Space] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _paths(space: Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Space]]:
    if (inner := _subspaces(space)) is None:
        yield path, space
    for name, each in (inner or {}).items():
        yield from _paths(each, (*path, name))


def objects(values: Sequence[object]) -> np.ndarray:
    """An array with one item for each value, whatever those hold."""
    return np.fromiter(values, object, len(values))


class Leaves:
    """Those of one space. As in TorchRL, a Dict's names are entries of the root, and all else is under ``name``."""

    def __init__(self, space: Space, name: str, taken: Collection[str] = ()) -> None:
        self.space, self.is_nested, self._leaves = space, _subspaces(space) is not None, list[Leaf]()
        for path, leaf in _paths(space):
            first, *rest = map(str, path if isinstance(space, spaces.Dict) else (name, *path))
            is_taken = isinstance(space, spaces.Dict) and first != name and (first in _RESERVED or first in taken)
            key = as_key([f"{first}_{name}" if is_taken else first, *rest])
            self._leaves.append(Leaf(key, path, leaf, isinstance(leaf, _ARRAYS)))

    def __iter__(self) -> Iterator[Leaf]:
        return iter(self._leaves)

    def nest(self, value_of: Callable[[Leaf], object]) -> Any:
        """The space's dicts and tuples, around a value for each leaf."""
        values = map(value_of, self._leaves)

        def build(space: Space) -> object:
            if (inner := _subspaces(space)) is None:
                return next(values)
            built = {name: build(each) for name, each in inner.items()}
            return built if isinstance(space, spaces.Dict) else tuple(built.values())

        return build(self.space) if self.is_nested else next(values)
