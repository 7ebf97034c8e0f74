"""What an evaluator is doing now, for views to read, and the commands that views may give it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

_MAX_NOTICES = 5


@dataclass
class Progress:
    activity: str
    step: int
    total: int
    episodes: list[tuple[float, int]] = field(default_factory=list)  # return and length, as they finish


class Activity:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.notices: deque[tuple[str, str]] = deque(maxlen=_MAX_NOTICES)  # message and traceback
        self.listeners: list[Callable[[], None]] = []

    def changed(self) -> None:
        for listener in list(self.listeners):
            listener()

    def report(self, message: str, traceback: str = "") -> None:
        """For trouble that costs no result, and so is not part of the run."""
        self.notices.append((message, traceback))
        self.changed()

    @contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        self.progress = progress
        self.changed()
        try:
            yield
        finally:
            if self.progress is progress:
                self.progress = None


class Commands(Protocol):
    kernel_hook: bool
    clicks: deque[float]  # those that still wait for a snapshot

    @property
    def pending(self) -> bool: ...

    @property
    def waiting(self) -> int: ...

    def attach(self) -> None: ...

    def detach(self) -> None: ...

    def click(self) -> None: ...

    def serve_clicks_aside(self) -> None: ...

    def cancel(self) -> None: ...

    def confirm(self) -> None: ...

    def replay(self, result_id: int, episode: int) -> None: ...
