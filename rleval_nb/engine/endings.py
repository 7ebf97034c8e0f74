"""How an evaluator ends: what is pending gets a stated time, and what is dropped is said and stored."""

import atexit
import concurrent.futures.process  # so that their exit hooks run after ours: an env may use their pools
import concurrent.futures.thread  # noqa: F401
import sys
import threading
import time
import weakref
from collections.abc import Callable

from rleval_nb.engine import subscribers, watchdog
from rleval_nb.engine.engine import Engine, engines
from rleval_nb.records import Dropped, Finding, Notice
from rleval_nb.run import opening

EXIT_SECONDS = 30.0
TAKEOVER_SECONDS = 5.0


def _wait(engine: Engine, timeout: float | None, meanwhile: Callable[[], object] = bool) -> None:
    engine.wait_until(lambda: not engine.pending or engine.is_hanging, timeout, meanwhile)


def end(
    engine: Engine, reason: str, timeout: float | None, meanwhile: Callable[[], object] = bool, waits: bool = True
) -> None:
    """Waits for ``timeout`` seconds, unless the evaluation hangs, drops the rest, and lets the thread end."""
    journal = engine.journal
    try:
        _wait(engine, timeout if waits else 0, meanwhile)
    finally:
        if engine.pending:  # the time is used up, and a thread that is not stuck needs little to stop
            timeout = watchdog.CANCEL_SECONDS if timeout is None else min(timeout, watchdog.CANCEL_SECONDS)
        if steps := engine.stop():
            journal.add(dropped := Dropped(steps, reason, time.time()))
            journal.publish(Notice(dropped.finding))
    if not engine.join(timeout):
        journal.report(watchdog.LEFT_BEHIND)


class _Exit:
    """A daemon thread that is still inside torch when the interpreter exits would abort the process."""

    def __init__(self) -> None:
        self._waited: weakref.WeakKeyDictionary[Engine, int] = weakref.WeakKeyDictionary()  # for so many requests
        self._was_interrupted = False

    def _for_each(self, action: Callable[[Engine, float], None]) -> None:
        """Gives ``action`` the seconds that each engine still gets."""
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
            self._was_interrupted = True
        deadline = time.monotonic() + EXIT_SECONDS
        for engine in list(engines):
            has_time = not self._was_interrupted and self._waited.get(engine) != engine.submitted
            self._waited[engine] = engine.submitted
            try:
                action(engine, max(0, deadline - time.monotonic()) * has_time)
            except KeyboardInterrupt:
                self._was_interrupted = True
                engine.join(watchdog.CANCEL_SECONDS)

    def early(self) -> None:
        """Before other libraries take their pools, workers and folders down. It drops nothing: more code may run."""

        def finish(engine: Engine, seconds: float) -> None:
            _wait(engine, seconds)
            if not engine.pending:
                engine.rest()
                engine.join(seconds)
                _let_go(engine)

        others = [each for each in threading.enumerate() if not each.daemon and each is not threading.current_thread()]
        if all(each.name.startswith("ThreadPoolExecutor") for each in others):  # any other may still train
            self._for_each(finish)

    def late(self) -> None:
        def finish(engine: Engine, seconds: float) -> None:
            try:
                end(engine, "the interpreter exited", max(seconds, watchdog.CANCEL_SECONDS), waits=seconds > 0)
            finally:
                _let_go(engine)

        self._for_each(finish)


def _let_go(engine: Engine) -> None:
    """A folder that has gone may have been a temporary one, so it stays gone."""
    journal, store = engine.journal, engine.journal.store
    was_writing = store is not None and store.is_locked
    journal.release(restores=False)
    if store is not None and was_writing and not store.exists:
        text = f"{journal.folder} was removed or moved, and is not written again at exit. For that, call shutdown()."
        journal.report(Finding("store-failed", text))


_exit = _Exit()
atexit.register(subscribers.warn_of_everything)  # the last registered runs first
atexit.register(opening.gather_all)
atexit.register(_exit.late)
threading._register_atexit(_exit.early)  # type: ignore[attr-defined]
