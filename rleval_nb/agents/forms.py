"""Hands a function the observations in the env's own form, and takes its actions in that form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete, Tuple
from tensordict import TensorDict, TensorDictBase

from rleval_nb.adapters.spaces import Leaf, objects
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.base import Spaces, Specs
from rleval_nb.envs.batch import Batch, SpaceBatch
from rleval_nb.errors import EvaluationError
from rleval_nb.records import key_label


class Form(Protocol):
    def rows(self, batch: Batch, device: torch.device) -> Sequence[object]:
        """One observation for each row."""

    def tensors(self, batch: Batch, device: torch.device, dtype: torch.dtype | None) -> Any:
        """The observations with rows first. Floats get the ``dtype``, if there is one."""

    def put_rows(self, batch: Batch, actions: Mapping[int, object]) -> None:
        """The actions of some rows. Those of the others will not be used."""

    def put_tensors(self, batch: Batch, actions: object) -> None: ...


def cast(values: Any, dtype: torch.dtype | None) -> Any:
    is_other = dtype and isinstance(values, torch.Tensor) and values.is_floating_point() and values.dtype != dtype
    return values.to(dtype) if is_other else values


def _described(value: object) -> str:
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _no_action(value: object, leaf: Leaf, rows: int | None = None) -> EvaluationError:
    where = f" for '{key_label(leaf.key)}'" if leaf.path else ""
    each = "" if rows is None else f" for each of {rows} episodes"
    return EvaluationError(
        f"The policy returned {_described(value)}{where}, where the env takes one of {leaf.space}{each}. Return the "
        "action alone: take [0] of a tuple such as (action, log_prob), and argmax(-1) of scores."
    )


def _numbers(value: Any, leaf: Leaf, rows: int | None = None) -> np.ndarray:
    shape = leaf.space.shape if rows is None else (rows, *leaf.space.shape)
    try:
        values = np.asarray(list(map(as_array, value)) if isinstance(value, tuple | list) else as_array(value))
    except (ValueError, TypeError, RuntimeError):
        raise _no_action(value, leaf, rows) from None
    if values.dtype.kind not in "biuf" or values.size != math.prod(shape):
        raise _no_action(value, leaf, rows)
    return values


def _unstacked(space: object, actions: Any) -> object:
    """A Tuple's members may come as one tensor, which has rows first."""
    if isinstance(space, Dict) and isinstance(actions, Mapping | TensorDictBase):
        return {name: _unstacked(space.spaces.get(name), each) for name, each in actions.items()}
    if isinstance(space, Tuple) and isinstance(actions, np.ndarray | torch.Tensor):
        actions = [*actions.swapaxes(0, 1)] if actions.shape[1:2] == (len(space),) else []
    is_tuple = isinstance(space, Tuple) and isinstance(actions, list | tuple)
    return tuple(map(_unstacked, space, actions)) if is_tuple else actions  # type: ignore[call-overload]


class GymForm(Form):
    """Arrays and whatever else a space holds, in its dicts and tuples."""

    def __init__(self, spaces: Spaces) -> None:
        self._observations, self._actions = spaces

    def _entry(self, batch: Batch, leaf: Leaf) -> Any:
        if (values := batch.get(leaf.key)) is None:
            raise EvaluationError(
                f"The env's '{key_label(leaf.key)}' cannot be batched, because it does not keep to its space, "
                f"{leaf.space}. Correct observation_space, or use act= without batched=True."
            )
        return values

    def arrays(self, batch: Batch) -> Any:
        return self._observations.nest(lambda leaf: self._entry(batch, leaf))

    def rows(self, batch: Batch, device: torch.device) -> Sequence[object]:
        assert isinstance(batch, SpaceBatch)
        if batch.observations is not None:
            return batch.observations
        nest, rows = self._observations.nest, range(batch.shape(())[0])
        return [nest(lambda leaf: batch[leaf.key][row].copy()) for row in rows]  # noqa: B023

    def tensors(self, batch: Batch, device: torch.device, dtype: torch.dtype | None) -> Any:
        self.arrays(batch)
        return self._observations.nest(lambda leaf: cast(batch.tensor(leaf.key, device), dtype))

    def _picked(self, action: object, leaf: Leaf) -> Any:
        try:
            return leaf.pick(action)
        except (LookupError, TypeError):
            raise EvaluationError(
                f"The policy returned {_described(action)} that lacks {''.join(f'[{part!r}]' for part in leaf.path)}. "
                f"Return an action of the env's space, {self._actions.space}."
            ) from None

    def put_rows(self, batch: Batch, actions: Mapping[int, object]) -> None:
        assert isinstance(batch, SpaceBatch)
        rows, mended = range(batch.shape(())[0]), dict[tuple[int, Leaf], object]()
        for leaf in self._actions if actions else ():
            given = {row: self._picked(action, leaf) for row, action in actions.items()}
            if not leaf.is_array:
                batch[leaf.key] = objects([given.get(row) for row in rows])
                continue
            shape = leaf.space.shape
            for row, value in given.items():
                given[row] = values = _numbers(value, leaf)
                if values.shape != shape or isinstance(value, torch.Tensor):
                    given[row] = values.reshape(shape)
                    mended[row, leaf] = given[row].flat[0] if isinstance(leaf.space, Discrete) else given[row].copy()
            blank = np.zeros(shape, bool) if len(given) < len(rows) else None
            batch[leaf.key] = np.array([given.get(row, blank) for row in rows])
        batch.actions = found = [actions.get(row) for row in rows]
        for row in {row for row, _ in mended}:
            found[row] = self._actions.nest(lambda leaf: mended.get((row, leaf), leaf.pick(found[row])))  # noqa: B023

    def put_tensors(self, batch: Batch, actions: object) -> None:
        rows, actions = batch.shape(())[0], _unstacked(self._actions.space, actions)
        for leaf in self._actions:
            value = self._picked(actions, leaf)
            if leaf.is_array:
                if isinstance(value, tuple) and any(np.ndim(as_array(each)) for each in value):
                    raise _no_action(value, leaf, rows)
                batch.put(leaf.key, _numbers(value, leaf, rows).reshape(rows, *leaf.space.shape))
            elif isinstance(value, list | tuple | np.ndarray) and len(value) == rows:
                batch.put(leaf.key, objects(list(value)))
            else:
                raise _no_action(value, leaf, rows)


class TensorDictForm(Form):
    """A tensordict, as a TorchRL env gives it. The action is its value, or a mapping with the env's action keys."""

    def __init__(self, specs: Specs) -> None:
        self._keys = [action.key for action in specs.actions]

    def tensors(self, batch: Batch, device: torch.device, dtype: torch.dtype | None) -> Any:
        return batch.to_tensordict().to(device)

    def rows(self, batch: Batch, device: torch.device) -> Sequence[object]:
        return list(self.tensors(batch, device, None).unbind(0))

    def _by_key(self, action: Any) -> list[np.ndarray]:
        if isinstance(action, Mapping | TensorDictBase):
            found = [TensorDict(action).get(key, None) for key in self._keys]
        else:
            found = [action] if len(self._keys) == 1 and not isinstance(action, tuple) else [None]
        if any(each is None for each in found):
            raise EvaluationError(
                f"The policy returned {_described(action)}, where the env takes {list(map(key_label, self._keys))}. "
                "Return the action alone, or a dict or a tensordict with those entries."
            )
        return [np.asarray(as_array(each)) for each in found]

    def _put(self, batch: Batch, key: Any, values: np.ndarray) -> None:
        batch.put(key, values.astype(np.float32) if values.dtype == np.float64 else values)

    def put_rows(self, batch: Batch, actions: Mapping[int, object]) -> None:
        given, rows = {row: self._by_key(action) for row, action in actions.items()}, math.prod(batch.shape(()))
        for index, key in enumerate(self._keys if given else ()):
            blank = np.zeros_like(next(iter(given.values()))[index])
            self._put(batch, key, np.array([given[row][index] if row in given else blank for row in range(rows)]))

    def put_tensors(self, batch: Batch, actions: object) -> None:
        for key, values in zip(self._keys, self._by_key(actions), strict=True):
            self._put(batch, key, values)


def form_for(specs: Specs) -> Form:
    return TensorDictForm(specs) if specs.spaces is None else GymForm(specs.spaces)
