"""Builds and reads tensordicts without their checks, which cost more than a small transform does."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, NoReturn

import torch
from tensordict import TensorDict, TensorDictBase
from torch.utils._pytree import tree_leaves

from rleval_nb.records import Key, key_parts


class Omitted(torch.Tensor):
    """Stands for an entry that has not been computed. Any use of it calls ``on_use``, which raises."""

    on_use: Callable[[], NoReturn]

    @staticmethod
    def calling(on_use: Callable[[], NoReturn]) -> "Omitted":
        stand_in = torch.empty(0).as_subclass(Omitted)
        stand_in.on_use = on_use
        return stand_in

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(each for each in tree_leaves((args, kwargs)) if type(each) is Omitted).on_use()


class _Watched(dict[str, Any]):
    """A tensordict's entries. Asking for an omitted one is a use: ``torch.tensor(it)``, say, would go unseen."""

    def __getitem__(self, name: str) -> Any:
        return value.on_use() if type(value := dict.__getitem__(self, name)) is Omitted else value


def watch(datas: Iterable[TensorDict], stand_ins: Iterable[Key]) -> None:
    groups = {key_parts(key)[:-1] for key in stand_ins}
    for data in datas:
        for group in groups:
            holder = entry(data, group) if group else data
            holder._tensordict = _Watched(holder._tensordict)


def nested(entries: Mapping[Key, object]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in entries.items():
        *groups, name = key_parts(key)
        reduce(lambda group, part: group.setdefault(part, {}), groups, root)[name] = value
    return root


def tensordict_of(
    tensors: dict[Key, Any], shape: torch.Size, device: torch.device | None = None, is_flat: bool = False
) -> TensorDict:
    """The caller vouches for the tensors' shapes and device, and with ``is_flat`` for the absence of nested keys."""
    if is_flat or tuple not in map(type, tensors):
        return TensorDict._new_unsafe(tensors, shape, device, nested=False)
    return TensorDict._new_unsafe(nested(tensors), shape, device)


def entry(data: TensorDictBase, key: Key) -> Any:
    """``data.get(key, None)``."""
    found: Any = data
    for name in (key,) if type(key) is str else key:
        if type(found) is not TensorDict or type(name) is not str:
            return data.get(key, None)
        if (found := found._tensordict.get(name)) is None:
            break
    return found


def replace(data: TensorDictBase, key: Key, value: Any) -> None:
    """``data.set(key, value)``. A tensor like the one that is there needs no checks."""
    group, name = (data, key) if type(key) is str else (entry(data, key[:-1]), key[-1])
    old = group._tensordict.get(name) if type(group) is TensorDict and not group._is_locked else None
    if type(old) is type(value) is torch.Tensor and old.shape == value.shape and old.device == value.device:
        group._tensordict[name] = value
    else:
        data.set(key, value)
