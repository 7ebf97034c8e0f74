"""The progress of a blocking call, in a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from rleval_nb.run.journal import Journal

DELAY_SECONDS = 1.0


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind


@contextmanager
def progress_bar(journal: Journal) -> Iterator[Callable[[], object]]:
    """Gives the function that redraws it."""
    if not getattr(sys.stderr, "isatty", bool)():
        yield lambda: None
        return
    with _Bar(desc="Evaluating", unit="episode", leave=False, delay=DELAY_SECONDS, miniters=0) as bar:

        def redraw() -> None:
            bar.total = journal.status.total
            bar.update(len(journal.status.episodes) - bar.n)

        yield redraw
