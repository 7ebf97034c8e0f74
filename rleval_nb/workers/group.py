"""Shares a job out among remote workers, and gathers what they send back."""

import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rleval_nb.errors import Cancelled, WorkerError
from rleval_nb.rollout.job import Job, OnEpisode, Outcome, merge
from rleval_nb.workers.progress import Place, Progress
from rleval_nb.workers.remote import Message

# How long a cancelled worker may take to finish its env step before it counts as hung.
CANCEL_GRACE_SECONDS = 2.0
START_SECONDS = 600  # long enough for a cluster to add a node
_USUAL_START_SECONDS = 90  # importing torch from a network disk is slow, and no hang

_STARTING = Place("the start of its workers")
_SILENT = Place("a worker that does not answer")


class Link(Protocol):
    """One worker. Besides the messages of a Remote, it gives ("died", cause, details)."""

    def send(self, method: str, *arguments: object) -> None:
        """Calls a method of its Remote, without waiting."""

    def close(self, at_once: bool) -> list[Message]:
        """Returns what it said while it stopped."""


class Transport(Protocol):
    retries: int  # how often a job may replace a dead worker

    def open(self, links: list[Any], job: Job | None) -> None:
        """Fills the empty places of ``links``, as far as that is possible before a job is known."""

    def receive(self, links: Sequence[Any]) -> Sequence[tuple[Link, Message]]:
        """Waits a moment for messages from these links."""

    def pack(self, job: Job, links: list[Any]) -> object: ...
    def close(self) -> None: ...


class WorkerGroup:
    def __init__(self, transport: Transport, size: int) -> None:
        self._transport, self._jobs = transport, 0
        self._links: list[Any] = [None] * size
        self._ready: weakref.WeakSet[Link] = weakref.WeakSet()
        self._beats = 0
        self._pulses: dict[Link | None, Progress] = {}  # of those that are busy

    def progress(self) -> Progress:
        places = [each.place for each in self._pulses.copy().values()]
        return Progress(self._beats, next(filter(None, places), _SILENT) if places else None)

    def _hear(self, link: Link, progress: Progress) -> None:
        self._beats += progress.beats != self._pulses[link].beats
        self._pulses[link] = progress

    def start(self) -> None:
        self._transport.open(self._links, None)

    def _drop(self, link: Link, at_once: bool = True) -> list[Message]:
        self._links[self._links.index(link)] = None
        return link.close(at_once)

    def await_ready(self, job: Job, is_cancelled: Callable[[], bool]) -> None:
        """A cancellation leaves the workers to finish starting, for the next job."""
        self._transport.open(self._links, job)
        start = time.monotonic()
        while starting := [link for link in self._links if link not in self._ready]:
            if is_cancelled():
                raise Cancelled
            self._pulses[None] = Progress(0, _STARTING)
            self._beats += time.monotonic() < start + _USUAL_START_SECONDS
            if time.monotonic() > start + START_SECONDS:
                raise WorkerError(
                    f"{len(starting)} of the workers have not started within {START_SECONDS} s. Check that init_fn "
                    "returns, and that a Ray cluster has the resources that num_gpus and ray_kwargs ask for."
                )
            for link, (kind, *content) in self._transport.receive(starting):
                if kind != "ready":
                    for other in starting:
                        self._drop(other)
                    raise WorkerError(*content)
                self._ready.add(link)
        self._pulses.pop(None, None)

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        try:
            return self._run(job, on_episode, is_cancelled)
        finally:
            self._pulses = {}

    def _run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        transport, links = self._transport, self._links
        self.await_ready(job, is_cancelled)
        parcel, self._jobs = transport.pack(job, links), self._jobs + 1
        size = 1 if job.replay is not None else min(len(links), job.settings.num_trajectories)
        busy: dict[Link, int] = {}
        outcomes: dict[int, Outcome] = {}
        retries = transport.retries

        def submit(share: int) -> None:
            busy[links[share]], self._pulses[links[share]] = share, Progress(-1)
            links[share].send("submit", self._jobs, parcel, (share, size))

        try:
            for share in range(size):
                submit(share)
            while busy:
                if is_cancelled():
                    raise Cancelled
                error = None
                for link, (kind, *content) in transport.receive(list(busy)):
                    if kind == "pulse":
                        self._hear(link, *content)
                        continue
                    if kind == "episode":
                        on_episode(*content)
                        continue
                    share = busy.pop(link)
                    del self._pulses[link]
                    if kind == "died":
                        self._drop(link)
                    if kind == "done":
                        outcomes[share] = pickle.loads(content[0])
                    elif kind == "died" and retries:
                        retries -= 1
                        self.await_ready(job, is_cancelled)
                        submit(share)
                    else:
                        error = error or WorkerError(*content)
                if error:
                    raise error
        finally:
            self._stop(busy)
        return merge([outcomes[share] for share in range(size)])

    def _stop(self, busy: dict[Link, int]) -> None:
        for link in busy:
            link.send("cancel", self._jobs)
        deadline = time.monotonic() + CANCEL_GRACE_SECONDS
        while busy and time.monotonic() < deadline:
            for link, (kind, *_) in self._transport.receive(list(busy)):
                if kind not in ("episode", "pulse"):
                    del busy[link]
                if kind == "died":
                    self._drop(link)
        for link in busy:
            self._drop(link)

    def close(self) -> None:
        said = [each for link in filter(None, list(self._links)) for each in self._drop(link, link not in self._ready)]
        self._transport.close()
        for _, *content in (message for message in said if message[0] == "failed"):
            raise WorkerError(*content)
