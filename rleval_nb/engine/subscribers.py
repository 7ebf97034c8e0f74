"""Those who follow a run besides its views: the logger, on_result, and the warnings of a script."""

import inspect
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.findings import topic
from rleval_nb.records import Evaluation, Event, Notice
from rleval_nb.result import Result

_with_unheard: set["Warner"] = set()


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
        self._topics: set[str] = set()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.unheard.append((str(event.finding), False))
        elif isinstance(event, Evaluation):
            self.unheard.extend([(text, True) for text in event.warnings if topic(text) not in self._topics])
            self._topics.update(map(topic, event.warnings))
        if self.unheard:
            _with_unheard.add(self)

    def warn(self, has_dashboard: bool) -> None:
        level, frame = 1, inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__", "").startswith("rleval_nb."):
            level, frame = level + 1, frame.f_back
        with suppress(IndexError):  # none is left, perhaps because another thread took it
            for text, is_shown in iter(self.unheard.popleft, None):
                if not (is_shown and has_dashboard):
                    warnings.warn(text, RuntimeWarning, stacklevel=level)
        _with_unheard.discard(self)


def warn_of_everything() -> None:
    """For the end of a script, after which no call would."""
    for warner in list(_with_unheard):
        warner.warn(has_dashboard=False)
