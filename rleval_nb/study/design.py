"""Which run and which task each score of a group belongs to, and how its runs are resampled."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

RESAMPLES = 2_000
_FEWEST_RESAMPLES = 200
_MAX_WEIGHTS = 2_000_000  # resamples times scores
_SEED = 0


def _numbered(names: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def sums_by(index: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Adds up the columns of ``values`` that have the same number in ``index``."""
    rows, size = len(values), int(index.max()) + 1
    places = index + size * np.arange(rows)[:, None]
    return np.bincount(places.ravel(), values.ravel(), rows * size).reshape(rows, size)


class Design:
    """Each task weighs the same, however many runs it has.

    A stratum is a task with its runs. Tasks that share a run are one stratum, since that run's scores are not
    independent, and so it is drawn with all of them.
    """

    def __init__(self, tasks: Sequence[Hashable], runs: Sequence[Hashable]) -> None:
        self.task_of, self.run_of = _numbered(tasks), _numbered(runs)  # for each score
        self.task_sizes = np.bincount(self.task_of)
        self.tasks, self.runs, self.fewest = len(self.task_sizes), self.run_of.max() + 1, int(self.task_sizes.min())
        self.resamples = RESAMPLES
        self.weights = 1 / (self.tasks * self.task_sizes[self.task_of])
        task_strata = np.arange(self.tasks)
        if self.runs < len(runs):
            links = sparse.csr_array((np.ones(len(runs)), (self.task_of, self.run_of)))
            task_strata = connected_components(links @ links.T)[1]
        self.stratum_of = np.zeros(self.runs, int)  # for each run
        self.stratum_of[self.run_of] = task_strata[self.task_of]
        self.stratum_sizes = np.full(task_strata.max() + 1, self.runs)
        np.minimum.at(self.stratum_sizes, task_strata, self.task_sizes)

    def task_means(self, values: np.ndarray) -> np.ndarray:
        return sums_by(self.task_of, values) / self.task_sizes

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each resample draws each run."""
        generator = np.random.default_rng(_SEED)
        resamples = min(self.resamples, max(_FEWEST_RESAMPLES, _MAX_WEIGHTS // len(self.run_of)))
        counts = np.empty((resamples, self.runs))
        for stratum in range(len(self.stratum_sizes)):
            size = int((members := self.stratum_of == stratum).sum())
            counts[:, members] = generator.multinomial(size, np.full(size, 1 / size), resamples)
        return counts

    @cached_property
    def resampled_weights(self) -> np.ndarray:
        """Each score's weight in each resample. A task of which none was drawn keeps all of its runs."""
        drawn = self.counts[:, self.run_of]
        drawn += (sums_by(self.task_of, drawn) == 0)[:, self.task_of]
        return drawn / (self.tasks * sums_by(self.task_of, drawn)[:, self.task_of])
