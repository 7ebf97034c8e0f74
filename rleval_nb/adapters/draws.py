"""Sends one thread's random draws to private generators, and leaves all other operations as fast as they are.

A dispatch mode would pass every operation through Python. So the operators that take a generator get a kernel under
a dispatch key that torch leaves to others, and all the rest fall through it. Only a thread that has switched the key
on ever meets those kernels.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from tensordict.nn import ProbabilisticTensorDictModule
from torch import nn
from torch._dynamo import convert_frame
from torch._ops import OpOverload

from rleval_nb.adapters.patches import patched

GeneratorFor = Callable[[torch.device], torch.Generator]

_KEY_NAME = "DeferredInit"  # it ranks below vmap's own key, which Python's dispatch of autograd functions needs
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)


class _Redirection(threading.local):
    generator_for: GeneratorFor | None = None
    process = 0  # a forked worker inherits the key, but has its generators to itself


_current = _Redirection()


def _is_global(generator: Any) -> bool:
    if generator is None:
        return True
    defaults: tuple[Any, ...] = (torch.default_generator, *torch.cuda.default_generators)
    return any(generator._cdata == default._cdata for default in defaults)


def _private(args: tuple[object, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """For the device on which an operator is about to draw."""
    devices = (arg.device for arg in args if isinstance(arg, torch.Tensor))
    device = torch.device(kwargs.get("device") or next(devices, "cpu"))
    if _current.generator_for is None or _current.process != os.getpid() or device.type == "meta":
        return None
    return _current.generator_for(device)


def _draw(operator: OpOverload, position: int, /, *args: object, **kwargs: Any) -> object:
    """``position`` is that of the generator among the operator's arguments."""
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        if position < len(args) and _is_global(args[position]):
            args = (*args[:position], _private(args, kwargs), *args[position + 1 :])
        elif position >= len(args) and _is_global(kwargs.get("generator")):
            kwargs["generator"] = _private(args, kwargs)
        return operator(*args, **kwargs)


def _dropout(values: torch.Tensor, rate: float, is_training: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The fused kernel takes no generator."""
    if is_training is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values).bernoulli_(1 - rate)
    return values * kept * (0.0 if rate == 1 else 1 / (1 - rate)), kept.bool()


def _register() -> tuple[torch.library.Library, ...]:
    """An operator that draws without taking a generator, such as ``randn`` or ``dropout``, calls one of these."""
    others, drawing = (torch.library.Library(namespace, "IMPL", _KEY_NAME) for namespace in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel)
    kernels: dict[OpOverload, Callable[..., object]] = {torch.ops.aten.native_dropout.default: _dropout}
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        arguments = [each.name for each in torch._C._get_schema(name, overload).arguments]
        if name.startswith("aten::") and "generator" in arguments:
            operator = getattr(getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default")
            kernels[operator] = partial(_draw, operator, arguments.index("generator"))
    for operator, kernel in kernels.items():
        drawing.impl(operator, kernel)
    return others, drawing


_LIBRARIES = _register()  # the kernels last as long as these do


@contextmanager
def redirected_draws(generator_for: GeneratorFor) -> Iterator[None]:
    """Sends this thread's draws from torch's global generators to ``generator_for(device)``."""
    with ExitStack() as stack:
        # A compilation would save and restore the global generator, under training's feet. This keeps code eager.
        stack.enter_context(patched(convert_frame, "any_torch_dispatch_mode_on_stack", lambda _: True))
        stack.callback(vars(_current).update, generator_for=_current.generator_for)
        _current.generator_for, _current.process = generator_for, os.getpid()
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
        yield


def drop_own_generators(policy: nn.Module) -> None:
    """A sampler with a generator of its own swaps it into the global one for each draw, under training's feet."""
    for module in policy.modules():
        if isinstance(module, ProbabilisticTensorDictModule):
            vars(module).update(_generator=None, _generator_key=None)
