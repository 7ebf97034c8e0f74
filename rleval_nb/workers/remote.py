"""The far side of a process or an actor. It imports torch only after ``init_fn`` has run."""

import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from rleval_nb.errors import BLAMES_STATISTICS, Cancelled, message_of, traceback_of
from rleval_nb.workers.progress import Progress, place_of

# ("ready",) at the start. For each job ("episode", index, return, length), and then ("done", pickled outcome) or
# ("cancelled",). ("failed", *arguments of WorkerError) stands in for "ready" or "done", and may follow a stop.
# During a job, ("pulse", Progress) comes every second.
Message = tuple[Any, ...]

_PULSE_SECONDS = 1.0


@dataclass(frozen=True)
class Startup:
    init_fn: bytes
    configs: bytes
    torch_threads: int
    default_dtype: str


def connect_plainly() -> Callable[[Any], Any]:
    from rleval_nb.workers.parcels import unpack

    return unpack


class Remote:
    """``serve`` plays on one thread, and takes ``submit``, ``cancel`` and ``stop`` from any other."""

    def __init__(self, startup: Startup, emit: Callable[[Message], None]) -> None:
        self._startup, self._emit = startup, emit
        self._inbox: queue.SimpleQueue[tuple[int, object, tuple[int, int]] | None] = queue.SimpleQueue()
        self._cancelled_up_to = 0
        self._emitting = threading.Lock()
        self._is_playing = False

    def _say(self, *message: object, is_last: bool = False) -> None:
        with self._emitting:
            self._is_playing &= not is_last
            self._emit(message)

    def _pulse(self, progress: Callable[[], Progress], thread: int, stopped: threading.Event) -> None:
        last = None
        while not stopped.wait(_PULSE_SECONDS):
            beats = progress().beats
            with self._emitting, suppress(OSError):  # the parent has gone
                if self._is_playing:
                    self._emit(("pulse", Progress(beats, place_of(thread) if beats == last else None)))
            last = beats

    def submit(self, number: int, parcel: object, share: tuple[int, int]) -> None:
        self._inbox.put((number, parcel, share))

    def cancel(self, number: int) -> None:
        # Calls to a Ray actor can overtake each other, so they carry the job's number.
        self._cancelled_up_to = max(number, self._cancelled_up_to)

    def stop(self) -> None:
        self.cancel(sys.maxsize)
        self._inbox.put(None)

    def serve(self, connect: Callable[[], Callable[[Any], Any]] = connect_plainly) -> None:
        """``connect`` gives the function that unpacks a job."""
        try:
            if (init_fn := pickle.loads(self._startup.init_fn)) is not None:
                init_fn()
            import torch

            from rleval_nb.workers.local import LocalWorker

            if init_fn is None or torch.get_num_threads() > self._startup.torch_threads:
                torch.set_num_threads(self._startup.torch_threads)  # the count can change the rounding
            torch.set_default_dtype(getattr(torch, self._startup.default_dtype))
            runner, unpack = LocalWorker(pickle.loads(self._startup.configs)), connect()
        except Exception as error:
            self._emit(("failed", f"The worker could not start: {message_of(error)}", traceback_of(error)))
            self._inbox.get()  # one that exited would be replaced, with its message unread
            return
        self._emit(("ready",))

        def play(number: int, parcel: object, share: tuple[int, int]) -> None:
            self._is_playing = True
            job = replace(unpack(parcel), share=share)
            outcome = runner.run(job, lambda *e: self._say("episode", *e), lambda: number <= self._cancelled_up_to)
            self._say("done", cloudpickle.dumps(outcome), is_last=True)

        watched = (runner.progress, threading.get_ident(), stopped := threading.Event())
        threading.Thread(target=self._pulse, args=watched, daemon=True).start()
        for order in iter(self._inbox.get, None):
            self._attempt(play, *order)
            del order  # with its weights
        stopped.set()
        self._attempt(runner.close)

    def _attempt(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            action(*arguments)
        except Cancelled:
            self._say("cancelled", is_last=True)
        except Exception as error:
            blames_statistics = vars(error).get(BLAMES_STATISTICS)
            self._say("failed", message_of(error), traceback_of(error), blames_statistics, is_last=True)


class PolledRemote(Remote):
    """A Ray actor, which keeps its messages until it is asked for them."""

    def __init__(self, startup: Startup) -> None:
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        super().__init__(startup, self._outbox.put)
        self._thread = threading.Thread(target=self.serve, daemon=True)
        self._thread.start()

    def poll(self) -> list[Message]:
        try:
            return [self._outbox.get(timeout=1), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
        except queue.Empty:
            return []

    def finish(self) -> list[Message]:
        last_words: list[Message] = []
        self._emit = last_words.append
        self.stop()
        self._thread.join()
        return last_words
