"""The busy policies, as a state machine with no locks and no threads."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from rleval_nb.engine.requests import Request

BUSY_POLICIES = ("latest", "skip", "queue", "error")
MAX_WAITING = 64  # each waiting request holds a copy of the weights

Origin = Literal["call", "trigger", "tick", "click"]
Ending = Literal["served", "cancelled", "replaced"]
Admission = Literal["accept", "skip", "busy", "full"]

# Someone is waiting for a call or a click, so busy policies leave those alone.
_AUTOMATIC = ("trigger", "tick")


@dataclass(eq=False)
class Ticket:
    """A submitted request, and all that is known of its progress."""

    origin: Origin
    request: Request[object] | None  # dropped at the end, with its copy of the weights
    future: Future[Any] = field(default_factory=Future)  # running once it is too late to cancel
    episodes: list[tuple[float, int]] = field(default_factory=list)
    ending: Ending | None = None

    def end(self, ending: Ending) -> None:
        assert self.ending is None, f"a request that was {self.ending} cannot become {ending}"
        self.ending, self.request = ending, None
        self.future.cancel()  # unless it has its outcome


@dataclass
class Backlog:
    policy: str
    running: Ticket | None = None
    waiting: deque[Ticket] = field(default_factory=deque)

    @property
    def pending(self) -> bool:
        return self.running is not None or bool(self.waiting)

    def admission(self, origin: Origin) -> Admission:
        if origin in _AUTOMATIC and self.pending and self.policy in ("skip", "error"):
            return "skip" if self.policy == "skip" else "busy"
        replaces = origin in _AUTOMATIC and self.policy == "latest"
        return "full" if origin != "call" and not replaces and len(self.waiting) >= MAX_WAITING else "accept"

    def add(self, ticket: Ticket) -> None:
        """Takes one that ``admission`` accepts."""
        if ticket.origin in _AUTOMATIC and self.policy == "latest":
            for older in [each for each in self.waiting if each.origin in _AUTOMATIC]:
                self.waiting.remove(older)
                older.end("replaced")
        self.waiting.append(ticket)
        self._advance()

    def _advance(self) -> None:
        if self.running is None and self.waiting:
            self.running = self.waiting.popleft()

    def finish(self, ticket: Ticket, ending: Ending) -> None:
        """Ends a request, unless it has ended already."""
        if ticket.ending is not None:
            return
        ticket.end(ending)
        if ticket is self.running:
            self.running = None
        else:
            self.waiting.remove(ticket)
        self._advance()

    def cancel(self) -> None:
        for ticket in [*self.waiting, self.running]:
            if ticket is not None and not ticket.future.running():
                self.finish(ticket, "cancelled")
