"""The busy policies, as a state machine with no locks and no threads."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

BUSY_POLICIES = ("latest", "skip", "queue", "error")
MAX_WAITING = 64  # each waiting request holds a copy of the weights

Origin = Literal["call", "trigger", "tick", "click"]
Ending = Literal["done", "failed", "cancelled", "replaced"]
Admission = Literal["accept", "skip", "busy", "full"]

# Someone is waiting for a call or a click, so busy policies leave those alone.
_AUTOMATIC = ("trigger", "tick")


@dataclass(eq=False)
class Request:
    origin: Origin
    task: Any
    ending: Ending | None = None
    committed: bool = False  # its result is being published, so it is too late to cancel
    value: Any = None
    error: BaseException | None = None

    def end(self, ending: Ending) -> None:
        assert self.ending is None, f"a request that was {self.ending} cannot become {ending}"
        self.ending, self.task = ending, None


@dataclass
class Backlog:
    policy: str
    running: Request | None = None
    waiting: deque[Request] = field(default_factory=deque)

    @property
    def pending(self) -> bool:
        return self.running is not None or bool(self.waiting)

    def admission(self, origin: Origin) -> Admission:
        if origin in _AUTOMATIC and self.pending and self.policy in ("skip", "error"):
            return "skip" if self.policy == "skip" else "busy"
        replaces = origin in _AUTOMATIC and self.policy == "latest"
        return "full" if origin != "call" and not replaces and len(self.waiting) >= MAX_WAITING else "accept"

    def add(self, request: Request) -> Admission:
        if (admission := self.admission(request.origin)) != "accept":
            return admission
        if request.origin in _AUTOMATIC and self.policy == "latest":
            for older in [each for each in self.waiting if each.origin in _AUTOMATIC]:
                self.waiting.remove(older)
                older.end("replaced")
        self.waiting.append(request)
        self._advance()
        return admission

    def _advance(self) -> None:
        if self.running is None and self.waiting:
            self.running = self.waiting.popleft()

    def finish(self, request: Request, ending: Ending) -> None:
        """Ends a request, unless it has ended already."""
        if request.ending is not None:
            return
        request.end(ending)
        if request is self.running:
            self.running = None
        else:
            self.waiting.remove(request)
        self._advance()

    def cancel(self, only: Request | None = None) -> None:
        for request in [only] if only else [*self.waiting, self.running]:
            if request is not None and not request.committed:
                self.finish(request, "cancelled")
