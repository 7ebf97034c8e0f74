"""Notices an evaluation that makes no progress."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rleval_nb import threads
from rleval_nb.records import Finding, Notice
from rleval_nb.workers.progress import Place

HANG_SECONDS = 30.0
CANCEL_SECONDS = 3.0  # for a cancelled evaluation to come out of its env step, while another waits
OVERTIME_SECONDS = 1.0  # the same for one whose timeout has passed
LOOK_SECONDS = 0.5

LEFT_BEHIND = Finding(
    "stuck-thread",
    "The evaluation thread is still busy in the env or a callback, and was left to finish. "
    "A thread cannot be killed; backend='process' can.",
)


def hang_notice(noun: str, step: int, place: Place) -> Notice:
    text = f"The {noun} at step {step:,} is hanging: it has made no progress for {HANG_SECONDS:g} s, in {place.name}. "
    return Notice(Finding("hanging", f"{text}Cancel it to go on with the next request."), place.stack)


def timed_out(timeout: float | None, episodes: int, stuck: Place | None = None) -> str:
    text = f"The evaluation timed out: timeout={timeout:g} s passed with {episodes:,} of its episodes finished."
    if stuck is None:
        return f"{text} Raise timeout, or lower max_steps or num_trajectories."
    return f"{text} Its thread is stuck in {stuck.name}, and was left to finish. Only backend='process' can be killed."


@contextmanager
def watching(progress: Callable[[], object], look: Callable[[float], bool]) -> Iterator[None]:
    """Tells ``look`` for how many seconds ``progress`` has been the same, until it returns False or the block ends."""
    ended = threading.Event()

    def watch() -> None:
        last, looks = None, 0  # not the clock, which also runs while the whole process is suspended
        while not ended.wait(LOOK_SECONDS):
            now = progress()
            last, looks = now, looks + 1 if now == last else 0
            if not look(looks * LOOK_SECONDS):
                return

    is_started = threads.start(thread := threading.Thread(target=watch, name="rleval-watchdog", daemon=True))
    try:
        yield
    finally:
        ended.set()
        if is_started:
            thread.join()
