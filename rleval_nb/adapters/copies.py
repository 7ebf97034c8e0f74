"""Deep copies of whatever acts: networks, tables, and objects that hold both."""

import copy
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rleval_nb.adapters import sb3, torch_internals
from rleval_nb.adapters.tables import ATOMS, copier_of, copy_table, is_table

CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


@lru_cache(maxsize=256)
def slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slot_names(value.__class__) if hasattr(value, name)}
    return dict(getattr(value, "__dict__", ())) | slots


def _children(value: Any) -> Iterable[object]:
    if isinstance(value, (*CODE, torch.Tensor, np.ndarray, torch.optim.Optimizer)):
        return ()
    if isinstance(value, types.MethodType):
        return [value.__self__]
    own = attributes(value)
    if isinstance(value, sb3.BaseAlgorithm):
        return [each for name, each in own.items() if name not in sb3.TRAINING_PARTS]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    is_container = isinstance(value, list | tuple | set | frozenset | deque)
    return *(value.values() if isinstance(value, dict) else value if is_container else ()), *own.values()


def _walk(root: object) -> tuple[list[Any], list[Any]]:
    """The objects that a copy holds, outermost first, and apart from them the tables."""
    queue, tables, seen = [root], [], {id(root)}
    for item in queue:
        factory = [item.default_factory] if isinstance(item, defaultdict) else []
        tables += [item] * (is_flat := is_table(item))
        for child in factory if is_flat else (*factory, *_children(item)):
            if type(child) not in ATOMS and id(child) not in seen:
                seen.add(id(child))
                queue.append(child)
    return queue, tables


def parts_of(root: object) -> list[Any]:
    return _walk(root)[0]


def _table_size(table: Any) -> int:
    items = table.items() if isinstance(table, dict) else table
    first = next(iter(items))
    return len(table) * sum(map(size_of, first if isinstance(table, dict) else [first]))


def size_of(root: object) -> int:
    """About as many bytes as it takes."""
    parts, tables = _walk(root)
    arrays = (each for each in parts if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return sum(map(sys.getsizeof, parts)) + sum(each.nbytes for each in arrays) + sum(map(_table_size, tables))


def eager_copy(root: object, originals: Sequence[Any], memo: dict[int, Any]) -> Any:
    """Without graphs, compiled or data-parallel wrappers. ``originals`` are its parts, outermost first."""
    for item in originals:
        if isinstance(item, torch.Tensor) and not item.is_leaf:  # such as weight_norm's product
            memo.setdefault(id(item), item.detach().clone())
        elif isinstance(item, nn.SyncBatchNorm):  # it uses its group only in training
            memo[id(item.process_group)] = None
    for item in reversed(originals):
        if isinstance(item, torch_internals.PARALLEL):
            memo[id(item)] = torch_internals.Alone(copy.deepcopy(item.module, memo))
        elif (inner := torch_internals.uncompiled(item)) is not item and not isinstance(item, types.MethodType):
            memo[id(item)] = copy.deepcopy(inner, memo)
    return copy.deepcopy(root, memo)


def _copy_tensor(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    duplicate = tensor.detach().to(device or tensor.device, copy=True)
    return nn.Parameter(duplicate, requires_grad=False) if isinstance(tensor, nn.Parameter) else duplicate


def _rebound(function: types.FunctionType, held: Collection[int], memo: dict[int, Any]) -> Callable[[], None]:
    """deepcopy would leave ``lambda x: self.net(x)`` with the original. The result points it at the finished copy."""
    cells, shared = list(function.__closure__ or ()), list[types.CellType]()
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # not assigned yet
            if id(cell.cell_contents) in held:
                cells[index] = types.CellType(cell.cell_contents)
                shared.append(cells[index])
    defaults, named = function.__defaults__ or (), function.__kwdefaults__ or {}
    if not shared and not any(id(each) in held for each in (*defaults, *named.values())):
        return lambda: None
    memo[id(function)] = own = types.FunctionType(function.__code__, function.__globals__, closure=tuple(cells))

    def finish() -> None:
        for cell in shared:
            cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
        own.__defaults__ = tuple(memo.get(id(each), each) for each in defaults)
        own.__kwdefaults__ = {name: memo.get(id(each), each) for name, each in named.items()}

    return finish


def _copy(originals: Sequence[Any], tables: dict[int, Any], device: torch.device | None) -> Any:
    """``tables`` are the copies of those among the originals."""
    memo, held, endings = dict(tables), {id(each) for each in originals if not isinstance(each, CODE)}, []
    for item in originals:
        if type(item) in (torch.Tensor, nn.Parameter) and not is_lazy(item):
            memo[id(item)] = _copy_tensor(item, device)
        elif isinstance(item, torch.optim.Optimizer):
            memo[id(item)] = None
        elif isinstance(item, types.ModuleType):
            memo[id(item)] = item
        elif isinstance(item, types.FunctionType):
            endings.append(_rebound(item, held, memo))
        elif isinstance(item, sb3.BaseAlgorithm):
            memo |= dict.fromkeys({id(vars(item).get(name)) for name in sb3.TRAINING_PARTS} - held)
        elif isinstance(item, sb3.VecEnvWrapper):  # deepcopy would recurse for ever
            raise TypeError("a VecEnv wrapper has no copy. Pass it as train_env=, to have it applied before act")
    duplicate = eager_copy(originals[0], originals, memo)
    for table in (each for each in tables.values() if isinstance(each, defaultdict)):
        table.default_factory = copy.deepcopy(table.default_factory, memo)
    for finish in endings:
        finish()
    modules = [each for item in originals if isinstance(each := memo.get(id(item)), nn.Module)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    for module in (each for each in modules if id(each) not in inner):
        torch_internals.stand_alone(module)
        module.eval()
    return duplicate


def copy_state(state: object, device: torch.device | None = None) -> Any:
    """A copy to act with: in eval mode, and without gradients, optimisers, or a model's env and buffers."""
    originals, tables = _walk(state)
    return _copy(originals, {id(table): copy_table(table) for table in tables}, device)


def copier(state: object) -> Callable[[], Any]:
    """As ``copy_state``, for a state that stays as it is. Each copy spoils the one before."""
    originals, tables = _walk(state)
    copiers = {id(table): copier_of(table) for table in tables}
    return lambda: _copy(originals, {key: fresh() for key, fresh in copiers.items()}, None)
