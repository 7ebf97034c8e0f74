"""Puts back whatever acting has changed in a policy's attributes, such as a queue of planned actions."""

import copy
import dis
import inspect
import re
import types
from collections import ChainMap, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rleval_nb.adapters import stacks, weights
from rleval_nb.adapters.fingerprints import CONTAINERS, GENERATORS
from rleval_nb.adapters.outside import attributes_by_method
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.torch_internals import MODULE_INTERNALS

_RESET = re.compile(r"reset(_(hidden|state|memory|episode)\w*)?")
_STATISTIC = re.compile(r"(^|[._])(mean|var|variance|std|rms|running)($|[._])")
_TABLE = 256  # items, beyond which a container that no method writes to is taken for a constant


def _storage(value: object) -> int | None:
    is_dense = isinstance(value, torch.Tensor) and not is_lazy(value) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_dense else None  # type: ignore[attr-defined]


def _objects_in(value: object) -> Iterator[object]:
    """The user's own objects behind a callable."""
    if isinstance(value, types.MethodType):
        yield from _objects_in(value.__self__)
    elif isinstance(value, partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _objects_in(part)
    elif hasattr(value, "__dict__") and not (is_library(type(value)) or isinstance(value, type | nn.Module)):
        yield value


def _owners(policy: object) -> dict[str, object]:
    if not isinstance(policy, nn.Module):
        return dict(zip([""], _objects_in(policy), strict=False))
    owners: dict[str, object] = {}
    for prefix, module in weights.modules_of(policy):
        if not is_library(type(module)):
            owners[prefix] = module
        for name, value in vars(module).items() if prefix not in owners else ():
            owners |= {f"{prefix}.{name}".lstrip("."): each for each in _objects_in(value) if callable(value)}
    return owners


def is_statistic(name: str) -> bool:
    return bool(_STATISTIC.search(name))


def _resets(owner: object) -> Iterator[tuple[str, set[str]]]:
    """Its methods, such as ``reset()``, that set nothing but what acting sets too, each with those attributes."""
    written = {name: found for name, found in attributes_by_method(owner).items() if found}
    acting = {each for name, found in written.items() if not _RESET.fullmatch(name) for each in found}
    for name, found in written.items():
        if _RESET.fullmatch(name) and found <= acting and not any(map(is_statistic, found)):
            with suppress(TypeError):  # it needs arguments
                inspect.signature(getattr(owner, name)).bind()
                yield name, found


def reset_values(owner: object) -> dict[str, object]:
    """What its methods such as ``reset()`` would set attributes to, as far as that shows without running them."""
    found: dict[str, object] = {}
    for name in filter(_RESET.fullmatch, attributes_by_method(owner)):
        code = getattr(inspect.getattr_static(type(owner), name), "__code__", None)
        steps = list(dis.get_instructions(code)) if code else []
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
            if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and third.opname == "STORE_ATTR":
                found[third.argval] = first.argval
            elif second.argval == "clear" and isinstance(own := getattr(owner, str(first.argval), None), CONTAINERS):
                found[first.argval] = deque(maxlen=own.maxlen) if isinstance(own, deque) else type(own)()
    return found


def reseed(generator: Any) -> None:
    """Or a space. From the round's own stream, so that rounds differ and each repeats."""
    seed = int(torch.randint(2**31, ()))
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


class Memory:
    """``shared`` are objects that the policy did not get a copy of. They stay as they are."""

    def __init__(self, policy: object, shared: Iterable[object]) -> None:
        self._kept = {id(each): each for each in shared}
        self._owners = {name: each for name, each in _owners(policy).items() if id(each) not in self._kept}
        module = policy if isinstance(policy, nn.Module) else nn.Module()
        tensors = list(weights.tensors_of(module).values())
        self._kept |= {id(each): each for each in (*self._owners.values(), *module.modules(), *tensors)}
        storages = set(filter(None, map(_storage, tensors)))
        for owner in self._owners.values():
            written = set[str]().union(*attributes_by_method(owner).values())
            for name, value in self._attributes(owner).items():
                self._kept |= {id(each): each for each in self._fixed(value, name in written, storages)}
        self._initial = self._copy({name: self._attributes(owner) for name, owner in self._owners.items()})[0]
        resets = [(at, owner, *found) for at, owner in self._owners.items() for found in _resets(owner)]
        self._resets = [getattr(owner, name) for _, owner, name, _ in resets]
        self.cleared = {f"{at}.{each}".lstrip(".") for at, _, _, names in resets for each in names}

    def __bool__(self) -> bool:
        return bool(self._owners)

    @staticmethod
    def _attributes(owner: object) -> dict[str, object]:
        return {k: v for k, v in vars(owner).items() if not (k in MODULE_INTERNALS and isinstance(owner, nn.Module))}

    def _fixed(self, value: Any, is_written: bool, storages: Collection[int]) -> Iterator[object]:
        """What is not to be copied of an attribute: modules, envs, views of weights, large tables, locks and files."""
        is_container = isinstance(value, CONTAINERS)
        if isinstance(value, (nn.Module, *stacks.ENV_TYPES)) or (
            is_container and len(value) > _TABLE and not is_written
        ):
            yield value
        elif not isinstance(value, bool | int | float | str | None):
            items = (value.values() if isinstance(value, dict) else value) if is_container else [value]
            yield from (each for each in items if _storage(each) in storages)
            try:
                self._copy(value)
            except Exception:
                yield value

    def _copy(self, value: Any) -> tuple[Any, list[object]]:
        """Also gives the generators in the copy."""
        memo: Any = ChainMap({}, self._kept)
        return copy.deepcopy(value, memo), [each for each in memo.maps[0].values() if isinstance(each, GENERATORS)]

    def restore(self) -> None:
        attributes, generators = self._copy(self._initial)
        for name, initial in attributes.items():
            state = vars(owner := self._owners[name])
            for attribute in self._attributes(owner):
                del state[attribute]
            registered = {*state.get("_modules", ()), *state.get("_parameters", ()), *state.get("_buffers", ())}
            state.update({key: value for key, value in initial.items() if key not in registered})
        for generator in generators:
            reseed(generator)

    def clear(self) -> None:
        """Rids the policy of what training left in it, where it has a method for that."""
        for reset in self._resets:
            reset()

    def state(self) -> dict[str, object]:
        """The attributes as they are now, and those of the user's own objects among them, by dotted name."""
        found = {f"{at}.{k}".lstrip("."): v for at, o in self._owners.items() for k, v in self._attributes(o).items()}
        for name, value in list(found.items()):
            if weights.is_helper(value) or any(each is value for each in _objects_in(value)):
                found |= {f"{name}.{inner}": each for inner, each in vars(value).items()}
        return found
