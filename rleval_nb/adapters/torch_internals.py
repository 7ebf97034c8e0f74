"""Private parts of torch and tensordict: compiled, distributed, parametrised and lazy modules, hooks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict.nn import CudaGraphModule
from torch import nn
from torch.nn.modules import module as module_globals
from torch.nn.modules.lazy import LazyModuleMixin

COMPILED_PREFIX = "_orig_mod"
MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_initialize_hook", "_load_hook"})
PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def as_array(value: Any) -> np.ndarray:
    """A NumPy view where that is possible, and a copy otherwise."""
    if type(value) is np.ndarray or not isinstance(value, torch.Tensor):  # the first test is the faster
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return as_array(torch.empty(0, dtype=dtype)).dtype


def uncompiled(target: Any) -> Any:
    """What torch.compile, compile_with_warmup or CudaGraphModule was given, or the target itself."""
    while True:
        if isinstance(target, nn.Module):
            members = target._modules  # TorchScript's has no get
            inner = members[COMPILED_PREFIX] if COMPILED_PREFIX in members else None  # noqa: SIM401
        elif isinstance(target, CudaGraphModule):
            inner = target.module
        elif getattr(getattr(target, "__code__", None), "co_qualname", "").startswith("compile_with_warmup."):
            inner = getattr(target, "__wrapped__", None)
        else:
            inner = getattr(target, "__dict__", {}).get("_torchdynamo_orig_callable")
        if inner is None:
            return target
        target = inner


class Alone(nn.Module):
    """Takes the place of a data-parallel wrapper, with the same names for the weights and no process group."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        vars(self).update({name: getattr(module, name) for name in ("in_keys", "out_keys") if hasattr(module, name)})

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)


def innermost(policy: Any) -> Any:
    """The policy inside any compiled or data-parallel wrapper."""
    policy = uncompiled(policy)
    return innermost(policy.module) if isinstance(policy, (*PARALLEL, Alone)) else policy


def _uncached(name: str) -> property:
    def write(module: Any, value: torch.Tensor) -> None:
        module.parametrizations[name].right_inverse(value)

    return property(lambda module: module.parametrizations[name](), write)


def stand_alone(module: nn.Module) -> None:
    """Makes a module that is ours to change run eagerly, and past the cache of parametrisations.

    On our thread, compiled code that it shares with the training policy would be dropped for both. A copy of a
    parametrised module has the original's key in that cache.
    """
    vars(module).pop("_compiled_call_impl", None)
    if isinstance(found := dict(module._modules.items()).get("parametrizations"), nn.ModuleDict) and len(found):
        cls, members = type(module), {name: _uncached(name) for name in found}
        module.__class__ = type(cls.__name__, cls.__bases__, {**members, "__module__": cls.__bases__[0].__module__})
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = child = uncompiled(child)
            stand_alone(child)


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module does just what its class's forward does."""
    global_hooks = module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks
    return not (forward_hooks(module) or global_hooks or "forward" in vars(module))


def finish_lazy(module: nn.Module) -> None:
    """Does to a lazy module that has its weights what its first call would do."""
    if isinstance(module, LazyModuleMixin) and hasattr(module, "_initialize_hook") and module.cls_to_become:
        if isinstance(module, nn.Linear):
            module.in_features = module.weight.shape[1]
        for name in ("_initialize_hook", "_load_hook"):
            vars(module).pop(name).remove()
        module.__class__ = module.cls_to_become


def log_prob_aggregation(module: nn.Module) -> bool | None:
    """The composite_lp_aggregate setting that the module was built under, and insists on."""
    values = (vars(child).get("_composite_lp_aggreate_at_init") for child in module.modules())
    return next((value for value in values if value is not None), None)
