"""Collects the warnings of one thread, which would otherwise land in whichever cell is running."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_MAX_TEXTS = 5


class _OwnThread:
    """Stands where a warning filter has its message pattern, and matches by thread."""

    pattern = "(?!)"  # for code that copies filters to other processes

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.texts: list[str] = []

    def match(self, text: str) -> bool:
        if threading.get_ident() != self.thread:
            return False
        if text not in self.texts and len(self.texts) < _MAX_TEXTS:
            self.texts.append(text)
        return True


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Unlike ``warnings.catch_warnings``, this leaves the warnings of other threads alone."""
    matcher = _OwnThread()
    entry = ("ignore", matcher, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield matcher.texts
    finally:
        matcher.thread = None
        with suppress(ValueError):
            filters.remove(entry)
