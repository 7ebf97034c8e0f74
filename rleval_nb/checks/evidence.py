"""Observations from a rollout, and what the policy answers when it is shown them again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rleval_nb.adapters.isolation import Stream
from rleval_nb.envs.batch import Batch, Infos
from rleval_nb.records import Key
from rleval_nb.rollout.episodes import Observer
from rleval_nb.rollout.rules import ACTION_SCORES
from rleval_nb.rollout.setup import Setup

T = TypeVar("T")
_MAX_KEPT = 3


class Spread(Generic[T]):
    """Keeps the first of a series, the last, and a few at even distances between them."""

    def __init__(self) -> None:
        self._kept: list[T] = []
        self._last: list[T] = []
        self._stride, self._count = 1, 0

    def add(self, item: T) -> None:
        self._last = [item] if self._count % self._stride else []
        self._kept += [] if self._last else [item]
        self._count += 1
        if len(self._kept) > _MAX_KEPT:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def __iter__(self) -> Iterator[T]:
        return iter(self._kept + self._last)


class Answers:
    """What the policy wrote for a series of observations, with rows first."""

    def __init__(self, found: list[dict[Key, np.ndarray]], drew: bool, actions: Sequence[Key]) -> None:
        self._found, self.drew, self._actions = found, drew, actions

    def _arrays(self, with_scores: bool) -> list[np.ndarray]:
        return [values for each in self._found for key, values in each.items() if with_scores or key in self._actions]

    @property
    def has_floats(self) -> bool:
        return any(values.dtype.kind == "f" for values in self._arrays(with_scores=True))

    @property
    def are_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in self._arrays(with_scores=False))

    @property
    def are_zero(self) -> bool:
        return not any(values.any() for values in self._arrays(with_scores=True))

    def gap(self, other: "Answers", with_scores: bool = False, rows: slice = slice(None)) -> float:
        """The largest difference, as a share of the values' size, which counts as at least 0.1."""
        worst = 0.0
        for a, b in zip(self._arrays(with_scores), other._arrays(with_scores), strict=True):
            a, b = (np.nan_to_num(each[rows].astype(float).ravel(), posinf=0, neginf=0) for each in (a, b))
            if a.shape != b.shape:
                return np.inf
            worst = max(worst, np.abs(a - b).max(initial=0) / max(0.1, np.abs(b).max(initial=0)))
        return worst


class _Seen(NamedTuple):
    batch: Batch
    waiting: np.ndarray
    infos: Infos | None  # where the agent says that it reads them


class Evidence(Observer):
    def __init__(self, setup: Setup) -> None:
        self._setup, self._batches = setup, Spread[_Seen]()
        self.is_thin = False  # whether a check could not tell from it, and wants another look

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        if live.any():
            envs, reads_infos = self._setup.envs, self._setup.agent.reads_infos
            waiting = live | (not envs.skips_finished_rows)
            self._batches.add(_Seen(batch.copy(), waiting, list(envs.infos()) if reads_infos else None))

    def can_play_alone(self) -> bool:
        """Whether both the env and the policy can do with one row."""
        with suppress(Exception):
            return self._setup.envs.batch_size(1)[0] == 1 and self.ask(np.array([0])).are_finite
        return False

    @contextmanager
    def without_shortcuts(self) -> Iterator[None]:
        agent = self._setup.agent
        before, agent.may_take_shortcuts = agent.may_take_shortcuts, False
        try:
            yield
        finally:
            agent.may_take_shortcuts = before

    def ask(
        self, rows: np.ndarray | None = None, *, seed: int = 0, afresh: bool = True, count: int | None = None
    ) -> Answers:
        """Shows the policy these ``rows`` of the first ``count`` observations, as an episode's steps."""
        agent, envs, batches = self._setup.agent, self._setup.envs, list(self._batches)
        chosen = np.arange(np.prod(batches[0].batch.shape(()), dtype=int)) if rows is None else rows
        actions, found = [action.key for action in envs.specs.actions], list[dict[Key, np.ndarray]]()
        with envs.instances.draws.using(stream := Stream(seed)):
            if afresh:
                agent.start(batches[0].batch.take(chosen))
            else:
                agent.carry_on()
        drew = stream.draws > 0
        for seen in batches[:count]:
            envs.instances.check_cancelled()
            batch, agent.waiting = seen.batch.take(chosen), seen.waiting[chosen]
            with envs.instances.draws.using(stream := Stream(seed)):
                agent.act(batch, lambda: [infos[row] for infos in [seen.infos or envs.infos()] for row in chosen])  # noqa: B023
            found.append({})
            for key in (*actions, *ACTION_SCORES):
                with suppress(RuntimeError):  # agents of different shapes
                    if (values := batch.array(key)) is not None:
                        found[-1][key] = values.reshape(len(chosen), -1).copy()
            drew |= stream.draws > 0
        return Answers(found, drew, actions)
