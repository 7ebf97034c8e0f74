"""pygame's event queue without a display. An env may apply its actions by posting key events to itself."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_MAX_EVENTS = 65_535  # as in SDL

Types = int | Iterable[int] | None


@dataclass
class _Timer:
    event: Any
    seconds: float
    due: float
    loops: float


def _is_among(event: Any, types: Types) -> bool:
    return types is None or event.type in ([types] if isinstance(types, int) else types)


class EventQueue:
    """Its methods take the arguments of pygame's functions."""

    def __init__(self, pygame: Any) -> None:
        self._pygame = pygame
        self._events: list[Any] = []
        self._timers: dict[int, _Timer] = {}

    def functions(self) -> dict[tuple[object, str], Callable[..., object]]:
        own = {(self._pygame.event, name): getattr(self, name) for name in ("post", "get", "poll", "peek", "clear")}
        return {**own, (self._pygame.time, "set_timer"): self.set_timer}

    def _fire_timers(self) -> None:
        for timer in self._timers.values():
            while timer.loops > 0 and timer.due <= time.monotonic() and self.post(timer.event):
                timer.due, timer.loops = timer.due + timer.seconds, timer.loops - 1

    def set_timer(self, event: Any, millis: int, loops: int = 0) -> None:
        event = self._pygame.event.Event(event) if isinstance(event, int) else event
        count = (loops or float("inf")) if millis > 0 else 0
        self._timers[event.type] = _Timer(event, millis / 1000, time.monotonic() + millis / 1000, count)

    def post(self, event: Any) -> bool:
        if has_room := len(self._events) < _MAX_EVENTS:
            self._events.append(event)
        return has_room

    def get(self, eventtype: Types = None, pump: bool = True, exclude: Types = None) -> list[Any]:
        self._fire_timers()
        taken: list[Any] = []
        events, self._events = self._events, []
        for each in events:
            is_wanted = _is_among(each, eventtype) and (exclude is None or not _is_among(each, exclude))
            (taken if is_wanted else self._events).append(each)
        return taken

    def poll(self) -> Any:
        self._fire_timers()
        return self._events.pop(0) if self._events else self._pygame.event.Event(self._pygame.NOEVENT)

    def peek(self, eventtype: Types = None, pump: bool = True) -> bool:
        self._fire_timers()
        return any(_is_among(each, eventtype) for each in self._events)

    def clear(self, eventtype: Types = None, pump: bool = True) -> None:
        self.get(eventtype)
