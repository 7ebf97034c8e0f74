"""Runs some work at a limited rate, on a thread that exists only while there is some."""

import threading
from collections.abc import Callable

from rleval_nb import threads


class Throttle:
    def __init__(self, work: Callable[[], bool], pause_seconds: float, name: str) -> None:
        """``work`` returns whether it wants to be called again."""
        self._work, self._name = work, name
        self._pause_seconds = pause_seconds
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._is_due = False
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        with self._lock:
            self._is_due = True
            if self._thread is None or not self._thread.is_alive():  # an interrupt may have struck as it started
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                threads.start(self._thread)

    def _run(self) -> None:
        again = False
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                if not (self._is_due or (again and not self._stopping.is_set())):
                    self._thread = None
                    return
                self._is_due = False
            again = self._work()
            self._stopping.wait(self._pause_seconds)

    def drain(self) -> None:
        """Finishes what is due without pausing, and waits for the thread to end."""
        self._stopping.set()
        if (thread := self._thread) and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout=5)
        self._stopping.clear()
