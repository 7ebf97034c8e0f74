"""The progress of a blocking call, in a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from rleval_nb.run.journal import Journal

DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind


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
    with _Bar(desc="Evaluating", unit="episode", leave=False, delay=DELAY_SECONDS, miniters=0) as bar:

        def redraw() -> None:
            bar.total = journal.status.total
            bar.update(len(journal.status.episodes) - bar.n)

        yield redraw
