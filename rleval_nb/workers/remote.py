"""The far side of a process or an actor. It imports torch only after ``init_fn`` has run."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from rleval_nb.errors import Cancelled, message_of, traceback_of

# At the start ("ready",) or ("broken", message, traceback). For each job ("episode", index, return, length),
# and then ("done", pickled outcome), ("failed", message, traceback) or ("cancelled",).
Message = tuple[Any, ...]


@dataclass(frozen=True)
class Startup:
    init_fn: bytes
    config: bytes
    torch_threads: int
    default_dtype: str


class Remote:
    def __init__(self, startup: Startup, emit: Callable[[Message], None]) -> None:
        self._startup = startup
        self._emit = emit
        self._runner: Any = None
        self.cancelled = threading.Event()

    def start(self, and_then: Callable[[], None] = lambda: None) -> Message:
        try:
            if (init_fn := pickle.loads(self._startup.init_fn)) is not None:
                init_fn()
            import torch

            from rleval_nb.workers.runner import Runner

            if init_fn is None or torch.get_num_threads() > self._startup.torch_threads:
                torch.set_num_threads(self._startup.torch_threads)  # the count can change the rounding
            torch.set_default_dtype(getattr(torch, self._startup.default_dtype))
            self._runner = Runner(pickle.loads(self._startup.config), owns_process=True)
            and_then()
        except Exception as error:
            return ("broken", f"The worker could not start: {message_of(error)}", traceback_of(error))
        return ("ready",)

    def run(self, load_job: Callable[[], Any], share: tuple[int, int]) -> None:
        try:
            job = replace(load_job(), share=share)
            outcome = self._runner.run(job, lambda *episode: self._emit(("episode", *episode)), self.cancelled.is_set)
            message: Message = ("done", cloudpickle.dumps(outcome))
        except Cancelled:
            message = ("cancelled",)
        except Exception as error:
            message = ("failed", message_of(error), traceback_of(error))
        self._emit(message)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
