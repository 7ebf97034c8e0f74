"""How an evaluator ends: what is pending gets a stated time, and what is dropped is said and stored."""

import atexit
import concurrent.futures.process  # so that their exit hooks run after ours: an env may use their pools
import concurrent.futures.thread  # noqa: F401
import sys
import threading
import time
from collections.abc import Callable

from rleval_nb.engine import subscribers, watchdog
from rleval_nb.engine.engine import Engine, engines
from rleval_nb.records import Dropped, Notice

EXIT_SECONDS = 30.0
TAKEOVER_SECONDS = 5.0


def end(
    engine: Engine, reason: str, timeout: float | None, meanwhile: Callable[[], object] = bool, waits: bool = True
) -> None:
    """Waits for ``timeout`` seconds, unless the evaluation hangs, drops the rest, and lets the thread end."""
    journal = engine.journal
    try:
        engine.wait_until(lambda: not engine.pending or engine.is_hanging, timeout if waits else 0, meanwhile)
    finally:
        if engine.pending:  # the time is used up, and a thread that is not stuck needs little to stop
            timeout = watchdog.CANCEL_SECONDS if timeout is None else min(timeout, watchdog.CANCEL_SECONDS)
        if steps := engine.stop():
            journal.add(dropped := Dropped(steps, reason, time.time()))
            journal.publish(Notice(dropped.finding))
    if not engine.join(timeout):
        journal.report(watchdog.LEFT_BEHIND)


def _end_all() -> None:
    """A daemon thread that is still inside torch when the interpreter exits would abort the process."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    deadline = time.monotonic() + EXIT_SECONDS
    for engine in list(engines):
        left = 0 if was_interrupted else deadline - time.monotonic()
        try:
            end(engine, "the interpreter exited", max(left, watchdog.CANCEL_SECONDS), waits=left > 0)
        except KeyboardInterrupt:
            was_interrupted = True
            engine.join(watchdog.CANCEL_SECONDS)
        engine.journal.release(restores=False)


def _end_all_early() -> None:
    """Before other libraries take their pools, workers and folders down. Unless another thread may still train."""
    others = [each for each in threading.enumerate() if not each.daemon and each is not threading.current_thread()]
    if all(each.name.startswith("ThreadPoolExecutor") for each in others):
        _end_all()


atexit.register(subscribers.warn_of_everything)  # the last registered runs first
atexit.register(_end_all)
threading._register_atexit(_end_all_early)  # type: ignore[attr-defined]
