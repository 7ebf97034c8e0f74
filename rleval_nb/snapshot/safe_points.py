"""Finds moments at which the weights of a running training loop are whole."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from rleval_nb.adapters.weights import tensors_of

T = TypeVar("T")
_SAMPLED_VALUES = 64


class _Sampler:
    """Copies a few values of each parameter, which any update changes. It never waits for a GPU."""

    def __init__(self, module: nn.Module | None) -> None:
        self._views: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for each in () if module is None else module.parameters():
            if not (is_lazy(each) or each.is_meta) and type(each) is nn.Parameter and each.layout == torch.strided:
                view = each.detach().as_strided((each.numel(),), (1,))[:: 1 + each.numel() // _SAMPLED_VALUES]
                self._views.setdefault((each.device, each.dtype), []).append(view)

    def sample(self) -> list[torch.Tensor] | None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None  # the copy would become part of the graph
        return [torch.cat(views) for views in self._views.values()]


def _is_unchanged(module: nn.Module, earlier: list[torch.Tensor] | None) -> bool:
    if earlier is None or (now := _Sampler(module).sample()) is None or len(now) != len(earlier):
        return False
    return all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(now, earlier, strict=True))


def _identities(module: nn.Module) -> list[int]:
    return [id(tensor) for tensor in tensors_of(module).values() if isinstance(tensor, nn.Parameter)]


class SafePoints:
    """Watches torch's optimisers. Start and stop it on the training thread, which iterates over the hooks.

    The end of an optimiser step is safe for the training thread. Another thread can read between two
    steps, if the weights are still as the last of them left them: compiled and hand-written updates fire no hook.
    """

    def __init__(self, after_step: Callable[[], None]) -> None:
        self._after_step = after_step
        self._handles: list[RemovableHandle] = []
        self._steps = 0
        self._stepping: set[int] = set()  # threads
        self._module: nn.Module | None = None
        self._parameters: list[int] = []
        self._sampler = _Sampler(None)
        self._whole: list[torch.Tensor] | None = None  # a sample from the last moment that was known to be safe

    def start(self) -> None:
        if not self._handles:
            self._handles.append(register_optimizer_step_pre_hook(self._before))
            self._handles.append(register_optimizer_step_post_hook(self._after))

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._stepping.add(threading.get_ident())
            self._steps += 1

    def _after(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._whole = self._sampler.sample()
        self._stepping.discard(threading.get_ident())
        self._after_step()

    @property
    def is_stepping_elsewhere(self) -> bool:
        """On a living thread other than this one. An interrupt leaves a step of the main one unfinished."""
        others = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
        return any(thread.ident in self._stepping for thread in others)

    def new_cell(self, module: nn.Module | None) -> None:
        """Forgets what earlier cells did, an interrupted optimiser step included."""
        self._stepping.clear()
        self.follow(module)

    def follow(self, module: nn.Module | None) -> None:
        """Notes the module's own parameters: a loss's forward pass swaps others in for a while."""
        self._sampler = _Sampler(module)
        self._whole = self._sampler.sample()
        self._module, self._parameters = module, [] if module is None else _identities(module)

    def read_aside(self, module: nn.Module | None, read: Callable[[], T]) -> T | None:
        """Calls ``read`` from a thread that is not training. None if the weights might be torn."""
        if module is None:
            return read()
        steps, whole = self._steps, self._whole
        if module is not self._module or self._stepping or _identities(module) != self._parameters:
            return None
        if torch.compiler.is_compiling() or not _is_unchanged(module, whole):
            return None
        value = read()
        trusted = _is_unchanged(module, whole)
        return value if trusted and steps == self._steps and _identities(module) == self._parameters else None
