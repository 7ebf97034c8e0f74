"""The class that runs inside a Ray actor."""

import pickle
import queue
import threading
from functools import partial
from typing import Any

from rleval_nb.workers.remote import Message, Remote, Startup

_POLL_SECONDS = 1.0


class RolloutActor:
    """Works on a thread of its own, so that it can be polled and cancelled meanwhile."""

    def __init__(self, startup: Startup) -> None:
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._remote = Remote(startup, self._outbox.put)
        self._cancelled_up_to = 0
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        self._outbox.put(self._remote.start())
        while (content := self._inbox.get()) is not None:
            self._remote.run(partial(pickle.loads, content[0]), content[1])
        self._remote.close()

    def submit(self, number: int, parcel: bytes, share: tuple[int, int]) -> None:
        # Calls to a concurrent actor can overtake each other, so they carry the job's number.
        with self._lock:
            if number > self._cancelled_up_to:
                self._remote.cancelled.clear()
        self._inbox.put((parcel, share))

    def cancel(self, number: int) -> None:
        with self._lock:
            self._cancelled_up_to = number
            self._remote.cancelled.set()

    def poll(self) -> list[Message]:
        try:
            messages = [self._outbox.get(timeout=_POLL_SECONDS)]
        except queue.Empty:
            return []
        while not self._outbox.empty():
            messages.append(self._outbox.get())
        return messages

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
