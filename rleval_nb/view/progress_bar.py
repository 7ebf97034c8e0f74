"""The progress of a blocking call, in a terminal."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from rleval_nb.records import Status
from rleval_nb.run.journal import Journal
from rleval_nb.view.words import one_line

DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind

    def __init__(self, **options: object) -> None:
        # A terminal that does not know its size says 0, at which tqdm draws nothing.
        size: dict[str, Any] = {"dynamic_ncols": True} if _has_size() else {"ncols": 80, "nrows": 24}
        # Smoothing would time an episode from the last redraw, and so promise an early end.
        super().__init__(smoothing=0, **size, **options)


# tqdm's own lock is one of multiprocessing's. Making it fixes the start method, and may start a process.
_Bar.set_lock(threading.RLock())


def _has_size() -> bool:
    try:
        return all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError, AttributeError):
        return False


def _title(status: Status) -> str:
    index, count = status.task_of
    task = "" if status.task is None else f" {one_line(status.task)}"
    place = f" (task {index + 1} of {count})" if count > 1 else ""
    return f"{status.activity.capitalize()}{task}{place} at step {status.step:,}"


def _is_terminal() -> bool:
    return getattr(sys.stderr, "isatty", bool)()


@contextmanager
def files_bar(total: int) -> Iterator[Callable[[], object]]:
    """Gives the function that counts a file. A notebook has the dashboard's bar."""
    with _Bar(desc="Checkpoints", unit="file", total=total, disable=not _is_terminal()) as bar:
        yield bar.update


@contextmanager
def progress_bar(journal: Journal) -> Iterator[Callable[[], object]]:
    """Gives the function that redraws it."""
    if not _is_terminal():
        yield lambda: None
        return
    with _Bar(desc="Waiting", unit="episode", leave=False, delay=DELAY_SECONDS, miniters=0) as bar:
        playing: object = None  # the list of episodes, which each request and each task begins anew

        def is_shown() -> bool:
            return bool(bar.format_dict["elapsed"] >= bar.delay)

        def redraw() -> None:
            nonlocal playing
            if (status := journal.status).total:
                bar.set_description_str(_title(status), refresh=False)
                bar.total = status.total
                if status.episodes is not playing and bar.n and is_shown():
                    bar.delay = 0  # it would count from now
                    bar.reset()
                playing = status.episodes
            bar.update(len(status.episodes) - bar.n if status.total else 0)  # the clock runs on in a long episode

        yield redraw
