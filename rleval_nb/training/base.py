"""The seam for what ``tick`` takes as a batch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rleval_nb.snapshot.training import Training


class EpisodeReader(Protocol):
    """Finds the finished episodes in one kind of batch. An instance sees one attempt at training, in order::

    class Scores(EpisodeReader):
        rewards = OWN
        accepts = staticmethod(lambda batch: isinstance(batch, Scoreboard))
        def returns(self, batch): return batch.finished
    """

    rewards: str  # what its returns are sums of, as envs/reward_routes.py names it
    training: Training | None
    warn: Callable[[str], None]

    def __init__(self, training: Training | None, warn: Callable[[str], None]) -> None:
        self.training, self.warn = training, warn

    @staticmethod
    @abstractmethod
    def accepts(batch: object) -> bool: ...

    def is_repeated(self, batch: Any, step: int) -> bool:
        """Whether it is the last batch again, as from a tick inside a loop over epochs."""
        return False

    def select(self, batch: Any, step: int) -> Any:
        """What ``returns`` is to get: the batch, or a dict whose tensors reach it once they are on the CPU."""
        return batch

    @abstractmethod
    def returns(self, selected: Any) -> Sequence[float]:
        """Of the episodes that have ended in it, the earliest first."""
