"""Locks and calls that an interrupt cannot leave half done. Only the main thread ever gets one."""

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any


class Condition(threading.Condition):
    """``with`` goes straight to the lock. Through Python's own methods, an interrupt can leave it held for good.

    ``wait`` has no such cure, so leave it to other threads than the main one.
    """

    def __init__(self) -> None:
        self._guard = threading.RLock()
        super().__init__(self._guard)

    def _enter(self: Any) -> bool:
        """Since Python 3.14, an interrupt can strike between a lock's own ``__enter__`` and the block."""
        held = self._guard._recursion_count()
        try:
            self._guard.acquire()
        except BaseException:
            if self._guard._recursion_count() > held:
                self._guard.release()
            raise
        return True

    __enter__: Any = _enter if sys.version_info >= (3, 14) else property(lambda self: self._guard.__enter__)
    __exit__: Any = property(lambda self: self._guard.__exit__)


def run_whole(action: Callable[[], object], timeout: float | None = None) -> bool:
    """Calls ``action`` on a thread of its own, so that an interrupt ends only the wait. False after ``timeout``."""
    ending: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            action()
            ending.put(None)
        except BaseException as error:
            ending.put(error)

    thread = threading.Thread(target=run, name="rleval-store", daemon=True)
    if threading.current_thread() is not threading.main_thread() or not start(thread):
        run()
    try:
        if (error := ending.get(timeout=timeout)) is None:
            return True
    except queue.Empty:
        return False
    raise error


def start(thread: threading.Thread) -> bool:
    """False if no more threads can be had, as at the end of some versions of the interpreter."""
    try:
        thread.start()
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # it struck inside the wait for the thread
            raise error.__context__ from None
        return False
    return True


def has_work(thread: threading.Thread) -> bool:
    """A pool's thread lives on between its tasks."""
    frame = sys._current_frames().get(thread.ident or 0) if thread.is_alive() else None
    return frame is not None and frame.f_globals.get("__name__") != "concurrent.futures.thread"
