"""Sends one thread's random draws to private generators, through torch's thread-local modes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from tensordict.nn import ProbabilisticTensorDictModule
from torch import nn
from torch._ops import OpOverload
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def _seedable(operator: OpOverload) -> tuple[OpOverload, int] | None:
    """The overload of a random operator that takes a generator, and that argument's position."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    wanted = [(arg.name, str(arg.type)) for arg in operator._schema.arguments if arg.name != "generator"]
    packet = operator.overloadpacket
    for overload in (operator, *(getattr(packet, name) for name in packet.overloads())):
        arguments = [(arg.name, str(arg.type)) for arg in overload._schema.arguments]
        names = [name for name, _ in arguments]
        if "generator" in names and [each for each in arguments if each[0] != "generator"] == wanted:
            return overload, names.index("generator")
    return None


@cache
def _draws_through_others(operator: OpOverload) -> bool:
    """Such as dropout. Under inference_mode these arrive whole, and not as the operators that they call."""
    return (
        torch.Tag.nondeterministic_seeded in operator.tags
        and _seedable(operator) is None
        and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)
    )


def _is_global(generator: Any) -> bool:
    if generator is None:
        return True
    defaults: tuple[Any, ...] = (torch.default_generator, *torch.cuda.default_generators)
    return any(generator._cdata == default._cdata for default in defaults)


class _Redirect(TorchDispatchMode):
    def __init__(self, generator_for: Callable[[torch.device], torch.Generator]) -> None:
        super().__init__()
        self._generator_for = generator_for
        self._process = os.getpid()  # a forked worker inherits this mode, but has its generators to itself

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import dynamo, which takes seconds

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.native_dropout.default and args[2] is not False:
            return self._dropout(args[0], args[1])
        if _draws_through_others(operator) and os.getpid() == self._process:
            with redirected_draws(self._generator_for):
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if (seedable := _seedable(operator)) is None or os.getpid() != self._process:
            return operator(*args, **kwargs)
        overload, position = seedable
        positional = overload is operator and position < len(args)
        if not _is_global(args[position] if positional else kwargs.get("generator")):
            return operator(*args, **kwargs)
        devices = (arg.device for arg in args if isinstance(arg, torch.Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == "meta":
            return operator(*args, **kwargs)
        generator = self._generator_for(device)
        if positional:
            return overload(*args[:position], generator, *args[position + 1 :], **kwargs)
        return overload(*args, **{**kwargs, "generator": generator})

    def _dropout(self, values: torch.Tensor, rate: float) -> tuple[torch.Tensor, torch.Tensor]:
        # The fused kernel takes no generator.
        kept = torch.empty_like(values).bernoulli_(1 - rate, generator=self._generator_for(values.device))
        return values * kept * (0.0 if rate == 1 else 1 / (1 - rate)), kept.bool()


@contextmanager
def redirected_draws(generator_for: Callable[[torch.device], torch.Generator]) -> Iterator[None]:
    """Sends this thread's draws from torch's global generators to ``generator_for(device)``."""
    # Entering the mode the usual way would set process-wide flags that torch.compile reads.
    _push_mode(_Redirect(generator_for))
    try:
        yield
    finally:
        _pop_mode()


def unredirected() -> AbstractContextManager[object]:
    """A context for operations that are known not to draw, which then cost nothing extra."""
    return torch._C._DisableTorchDispatch()


# A Python function can draw where the operator of its name does not, so these are listed one by one.
_QUIET_FUNCTIONS = {
    *(functional.relu, functional.leaky_relu, functional.elu, functional.silu, functional.mish, functional.tanh),
    *(functional.softmax, functional.log_softmax, functional.layer_norm, functional.embedding),
    *(torch.Tensor.__getitem__, torch.Tensor.__rsub__, torch.Tensor.__pow__, torch.Tensor.float, torch.Tensor.split),
}
_verdicts: dict[object, bool] = dict.fromkeys(_QUIET_FUNCTIONS, True)


def _never_draws(function: object) -> bool:
    if (verdict := _verdicts.get(function)) is not None:
        return verdict
    if not isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return False
    packet = getattr(torch.ops.aten, function.__name__, None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    tags = [tag for overload in overloads for tag in overload.tags]
    return _verdicts.setdefault(function, bool(overloads) and torch.Tag.nondeterministic_seeded not in tags)


class SparingArithmetic(TorchFunctionMode):
    """Lets the calls that cannot draw pass by the redirection, which costs more than small arithmetic does.

    Whatever it does not know or does not see, such as TorchScript, is still redirected.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_subclass = types and types != (torch.Tensor,)  # whose handler may draw
        if has_subclass or not _never_draws(function) or torch._C._len_torch_dispatch_stack() != 1:
            return function(*args, **kwargs)
        redirect = torch._C._pop_torch_dispatch_stack(None)
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._push_on_torch_dispatch_stack(redirect)


def sparing_for(parts: Iterable[object]) -> Callable[[], AbstractContextManager[object]]:
    """Attention takes other kernels under any function mode, and they treat padded tokens differently."""
    return nullcontext if any(isinstance(part, nn.MultiheadAttention) for part in parts) else SparingArithmetic


def drop_own_generators(policy: nn.Module) -> None:
    """A sampler with a generator of its own swaps it into the global one for each draw, under training's feet."""
    for module in policy.modules():
        if isinstance(module, ProbabilisticTensorDictModule):
            vars(module).update(_generator=None, _generator_key=None)
