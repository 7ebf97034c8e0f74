"""The busy policies, as a state machine with no threads."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from rleval_nb import threads
from rleval_nb.engine.requests import Request, Trouble
from rleval_nb.records import Notice
from rleval_nb.rollout.job import Outcome

BUSY_POLICIES = ("latest", "skip", "queue", "error")
MAX_WAITING = 64  # each waiting request holds a copy of the weights

Origin = Literal["call", "trigger", "tick", "click", "callback", "target"]
Admission = Literal["accept", "skip", "busy", "full"]

# Someone is waiting for any other, so busy policies leave those alone.
_AUTOMATIC = ("trigger", "tick")
_UNLIMITED = ("call", "target")  # there is at most one of each

_ENDED: Future[Any] = Future()
_ENDED.cancel()


def _new_future() -> Future[Any]:
    future: Future[Any] = Future()
    future._condition = threads.Condition()
    return future


@dataclass(eq=False)
class Ticket:
    """A submitted request, and all that is known of its progress. It is pending until its future is done."""

    origin: Origin
    request: Request[object] | None  # dropped at the end, with its copy of the weights
    future: Future[Any] = field(default_factory=_new_future)  # running once it is too late to cancel
    episodes: list[tuple[float, int]] = field(default_factory=list)  # of the task that is being played
    hang: Notice | None = None
    serial: int = 0  # how many were submitted before it
    played: list[Outcome | Trouble] = field(default_factory=list)  # by task, so that another thread can go on
    deadline: float | None = None  # of the task that is being played


@dataclass
class Backlog:
    """All follows from one list and from its futures, so that an interrupt cannot leave two facts at odds."""

    policy: str
    tickets: list[Ticket] = field(default_factory=list)  # the first is running

    def prune(self) -> bool:
        """Whether any had ended."""
        ended = [each for each in self.tickets if each.future.done()]
        for each in ended:  # an error's traceback leads here, so the future would close a cycle around the weights
            each.request, each.future, each.played = None, _ENDED, []
        self.tickets = [each for each in self.tickets if each not in ended]
        return bool(ended)

    @property
    def running(self) -> Ticket | None:
        return next(iter(self.tickets), None)

    @property
    def asked(self) -> list[Ticket]:
        """The user's own. A confirmation of the target starts unasked, so it must make no call raise or skip."""
        return [each for each in self.tickets if each.origin != "target"]

    def add(self, ticket: Ticket) -> None:
        """A confirmation of the target goes first: training goes on until it is known, and its snapshot may go."""
        self.tickets.insert(1 if ticket.origin == "target" else len(self.tickets), ticket)

    def admission(self, origin: Origin) -> Admission:
        if origin in _AUTOMATIC and self.policy in ("skip", "error") and self.asked:
            return "skip" if self.policy == "skip" else "busy"
        replaces = origin in _AUTOMATIC and self.policy == "latest"
        return "full" if origin not in _UNLIMITED and not replaces and len(self.tickets) > MAX_WAITING else "accept"

    def replaced_by(self, origin: Origin) -> list[Ticket]:
        replaces = origin in _AUTOMATIC and self.policy == "latest"
        return [each for each in self.tickets[1:] if replaces and each.origin in _AUTOMATIC]
