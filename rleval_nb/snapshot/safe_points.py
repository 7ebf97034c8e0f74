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


def _fingerprint(module: nn.Module) -> list[float]:
    tensors = [p.detach() for p in module.parameters() if not is_lazy(p) and not p.is_meta]
    return [float(measure) for tensor in tensors for measure in (tensor.sum(), tensor.norm())]


def _identities(module: nn.Module) -> list[int]:
    return [id(tensor) for tensor in tensors_of(module).values() if isinstance(tensor, nn.Parameter)]


class SafePoints:
    """Watches torch's optimisers. Start and stop it on the training thread, which iterates over the hooks.

    The end of an optimiser step is safe for the training thread. Another thread can read between two
    steps, provided that nothing but optimisers writes to the weights.
    """

    def __init__(self, after_step: Callable[[], None]) -> None:
        self._after_step = after_step
        self._handles: list[RemovableHandle] = []
        self._steps = 0
        self._stepping: set[int] = set()  # threads
        self._optimisers: set[int] = set()
        self._optimised: set[int] = set()  # parameters
        self._module: nn.Module | None = None
        self._parameters: list[int] = []
        self._untouched: list[float] | None = None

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
        self._stepping.discard(threading.get_ident())
        if id(optimiser) not in self._optimisers:
            self._optimisers.add(id(optimiser))
            self._optimised.update(id(p) for group in optimiser.param_groups for p in group["params"])
        self._after_step()

    def new_cell(self, module: nn.Module | None) -> None:
        """Forgets what earlier cells did, an interrupted optimiser step included."""
        self._stepping.clear()
        self._optimisers.clear()
        self._optimised.clear()
        self.follow(module)
        self._untouched = None if module is None else _fingerprint(module)

    def follow(self, module: nn.Module | None) -> None:
        """Notes the module's own parameters: a loss's forward pass swaps others in for a while."""
        if module is not self._module:
            self._untouched = None
        self._module, self._parameters = module, [] if module is None else _identities(module)

    def read_aside(self, module: nn.Module | None, read: Callable[[], T]) -> T | None:
        """Calls ``read`` from a thread that is not training. None if the weights might be torn."""
        if module is None:
            return read()
        steps = self._steps
        if module is not self._module or self._stepping or _identities(module) != self._parameters:
            return None
        value = read()
        # Hand-written updates fire no hook. Before the first optimiser step, insist that nothing has changed.
        trusted = not self._optimised.isdisjoint(self._parameters) or _fingerprint(module) == self._untouched
        return value if trusted and steps == self._steps and _identities(module) == self._parameters else None
