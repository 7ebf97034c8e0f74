"""Those who follow a run besides its views: the logger, on_result, and the warnings of a script."""

import os
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.errors import warn_caller
from rleval_nb.findings import topic
from rleval_nb.records import Evaluation, Event, Notice
from rleval_nb.result import Result, named_findings

_NOTICE_REPEATS = 3  # enough to show that it goes on, without a warning at every tick

_with_unheard: set["Warner"] = set()

if hasattr(os, "register_at_fork"):  # those are the parent's to hear
    os.register_at_fork(after_in_child=_with_unheard.clear)


class Logger(Protocol):
    def log_scalar(self, name: str, value: float, step: int | None = None) -> object: ...


def log(logger: Logger, event: Event) -> None:
    # A confirmation would show up as a second point at an old step of the logger's curve.
    if isinstance(event, Evaluation) and event.confirms is None:
        for name, value in Result(event).items():
            logger.log_scalar(name, value, step=event.step)


def call_back(on_result: Callable[[TensorDictBase], object], event: Event) -> None:
    if isinstance(event, Evaluation) and event.confirms is None:
        on_result(TensorDict({name: torch.as_tensor(value) for name, value in Result(event).items()}, []))


class Warner:
    """Keeps what the user has to hear, until the caller's thread can raise it as warnings."""

    def __init__(self) -> None:
        self.unheard: deque[tuple[str, bool]] = deque()  # each with whether a dashboard makes it needless
        self._counts: Counter[str] = Counter()  # by topic

    def _keep(self, text: str, is_in_result: bool) -> None:
        self._counts[key := topic(text)] += 1
        if self._counts[key] <= (1 if is_in_result else _NOTICE_REPEATS):
            self.unheard.append((text, is_in_result))
            _with_unheard.add(self)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._keep(str(event.finding), is_in_result=False)
        elif isinstance(event, Evaluation):
            for key in [key for key in list(self._counts) if key.endswith("[evaluation-failed]")]:
                del self._counts[key]  # after a result, a failure is news again
            for text in named_findings(event, notes=False):
                self._keep(text, is_in_result=True)

    def warn(self, has_dashboard: bool) -> None:
        with suppress(IndexError):  # none is left, perhaps because another thread took it
            for text, is_shown in iter(self.unheard.popleft, None):
                if not (is_shown and has_dashboard):
                    warn_caller(text, RuntimeWarning)
        _with_unheard.discard(self)
        if self.unheard:  # it came just now
            _with_unheard.add(self)


def warn_of_everything() -> None:
    """For the end of a script, after which no call would."""
    for warner in list(_with_unheard):
        warner.warn(has_dashboard=False)
