"""Keeps a rollout and the training in the same process from affecting each other."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from tensordict.nn import set_composite_lp_aggregate, set_interaction_type, set_skip_existing

from rleval_nb.adapters.draws import redirected_draws
from rleval_nb.adapters.patches import patched

_POLICY_STREAM = 0x9E3779B9  # keeps the policy's draws apart from those of the env with the same seed
_DEVICE_SEEDERS = [
    (module, name)
    for module in (torch.cuda, torch.xpu, torch.mps)
    for name in ("manual_seed", "manual_seed_all", "seed", "seed_all")
    if hasattr(module, name)
]


class Stream:
    """Private torch generators, one for each device that draws."""

    def __init__(self, seed: int) -> None:
        self.draws = 0
        self._counter: Stream | None = None
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    @classmethod
    def for_policy(cls, seed: int) -> "Stream":
        return cls(seed + _POLICY_STREAM)

    def for_row(self, row: int) -> "Stream":
        """The stream that this row of a round would have if it were played alone. Its draws count as this one's."""
        stream = Stream(self._seed + row)
        stream._counter = self
        return stream

    def generator(self, device: torch.device) -> torch.Generator:
        (self._counter or self).draws += 1
        if device.type == "cpu":  # one generator, however the device is spelt
            device = torch.device("cpu")
        elif device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


class Draws:
    """Says which stream the draws of this thread come from."""

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.stream = Stream(0)
        self.undid_seeding = self.kept_seeding = False
        self._process = os.getpid()  # a forked worker inherits the patches, but has its generators to itself

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    def _seed_stream(self, original: Callable[[int], torch.Generator], seed: int) -> torch.Generator:
        if os.getpid() != self._process:
            return original(seed)
        self.stream.seed(int(seed))
        self.kept_seeding = True
        return torch.default_generator  # whose draws are redirected

    def _seed_nothing(self, original: Callable[..., None], *args: int, **kwargs: int) -> None:
        if os.getpid() != self._process:
            original(*args, **kwargs)

    @contextmanager
    def keeping_seeds(self) -> Iterator[None]:
        """Makes this thread's ``torch.manual_seed`` seed the current stream, and no generator of any device."""
        with ExitStack() as patches:
            patches.enter_context(patched(torch.random, "_manual_seed_impl", self._seed_stream))
            for module, name in _DEVICE_SEEDERS:
                patches.enter_context(patched(module, name, self._seed_nothing))
            yield

    @contextmanager
    def isolated(self, exploration: str, aggregates_log_probs: bool) -> Iterator[None]:
        """Private draws, and TorchRL's modes set for this thread alone."""
        with (
            torch.no_grad(),
            set_interaction_type(exploration, thread_local=True),
            set_skip_existing(False, thread_local=True),
            set_composite_lp_aggregate(aggregates_log_probs, thread_local=True),
            redirected_draws(lambda device: self.stream.generator(device)),
        ):
            yield

    def start_env(self, seed: int) -> None:
        """Sends the draws that follow to a new stream, and seeds the global generators if they are ours."""
        self.stream = Stream(seed)
        if self.owns_process:
            seed_process(seed)

    @contextmanager
    def guarding_seeds(self) -> Iterator[None]:
        """Turns this thread's direct calls on torch's global generator into seeding of the current stream.

        ``torch.set_rng_state`` is one. They cannot be stopped, so they are undone at once.
        """
        saved: list[torch.Tensor] = []
        shared = torch.default_generator

        def watch(_frame: object, event: str, function: Any) -> None:
            is_shared = event[:2] == "c_" and getattr(function, "__self__", None) is shared
            if not is_shared or function.__name__ not in ("manual_seed", "seed", "set_state"):
                return
            if event == "c_call":
                saved.append(shared.get_state())
            elif saved:
                seeded = shared.get_state()
                shared.set_state(saved.pop())
                self.stream.generator(torch.device("cpu")).set_state(seeded)
                self.undid_seeding = True

        previous = sys.getprofile()
        if previous is None:  # a profiler of the user's would not survive being swapped out
            sys.setprofile(watch)
        try:
            yield
        finally:
            if previous is None:
                sys.setprofile(None)


def import_quietly() -> None:
    """For its first Gymnasium env, TorchRL imports any Stable-Baselines3, and so rich, which draws from ``random``."""
    if "rich.style" not in sys.modules and find_spec("stable_baselines3") and find_spec("rich"):
        state = random.getstate()
        import_module("rich.style")
        random.setstate(state)


def seed_process(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
