"""Collects one thread's warnings and TorchRL logs, which would otherwise land in whichever cell is running."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rleval_nb.records import Finding

_MAX_NOTES = 5


class _OwnThread:
    """Stands where a warning filter has its message pattern, and matches by thread."""

    pattern = "(?!)"  # for code that copies filters to other processes

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.notes: list[Finding] = []

    def match(self, text: str) -> bool:
        if threading.get_ident() != self.thread:
            return False
        note = Finding("python-warning", f"Python warning: {text}", is_note=True)
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)
        return True

    def filter(self, record: logging.LogRecord) -> bool:
        is_ours = record.thread == self.thread
        return not is_ours or (record.levelno >= logging.WARNING and not self.match(record.getMessage()))


@contextmanager
def warnings_as_notes() -> Iterator[list[Finding]]:
    """Unlike ``warnings.catch_warnings``, this leaves the warnings of other threads alone."""
    matcher = _OwnThread()
    entry = ("ignore", matcher, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    torchrl_logger = logging.getLogger("torchrl")
    torchrl_logger.addFilter(matcher)
    try:
        yield matcher.notes
    finally:
        matcher.thread = None
        torchrl_logger.removeFilter(matcher)
        with suppress(ValueError):
            filters.remove(entry)
