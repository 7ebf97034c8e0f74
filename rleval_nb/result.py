"""The user's view of one evaluation."""

import copy
import math
from typing import Any

import numpy as np

from rleval_nb import stats
from rleval_nb.records import Evaluation, Normalizer

BUILT_IN_METRICS = frozenset({"reward", "reward_std", "num_episodes", "episode_length", "fps", "step"})
SUCCESS_RATES = {"success_rate": "succeeded", "success_rate_at_end": "succeeded_at_end"}


def agent_metrics(evaluation: Evaluation) -> dict[str, float]:
    metrics = {}
    for group, returns in evaluation.agent_returns.items():
        metrics[f"reward/{group}"] = float(returns.mean())
        for agent, mean in enumerate(returns.mean(axis=0).tolist()):
            metrics[f"reward/{group}/{agent}"] = mean
    return metrics


def _metrics(evaluation: Evaluation) -> dict[str, float]:
    episodes = evaluation.episodes
    frames = sum(episodes["length"].tolist())
    rates = SUCCESS_RATES if evaluation.measures_success else {}
    return {
        "reward": evaluation.mean,
        "reward_std": math.sqrt(stats.variance(evaluation.returns)),
        "num_episodes": len(episodes),
        "episode_length": frames / len(episodes),
        "fps": frames / evaluation.seconds if evaluation.seconds else 0.0,
        "step": evaluation.step,
        **{name: stats.mean(episodes[column]) for name, column in rates.items()},
        **agent_metrics(evaluation),
        **evaluation.metrics,
    }


class Result(dict[str, Any]):
    """A dict of numbers under TorchRL's keys, with the episodes and their context as attributes.

    It is a copy: changing it never changes the run. Arrays are in episode order.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__({f"{evaluation.log_prefix}/{k}": v for k, v in _metrics(evaluation).items()})
        self._evaluation = evaluation
        episodes = evaluation.episodes
        self.id: int = evaluation.id
        self.step: int = evaluation.step
        self.mean: float = evaluation.mean
        self.confirms: int | None = evaluation.confirms
        self.warnings: list[str] = list(evaluation.warnings)
        self.notes: list[str] = list(evaluation.notes)
        self.normalizers: list[Normalizer] = list(evaluation.normalizers)
        self.returns: np.ndarray = episodes["return"].copy()
        self.lengths: np.ndarray = episodes["length"].copy()
        self.seeds: np.ndarray = episodes["seed"].copy()
        self.terminated: np.ndarray = episodes["terminated"].copy()
        self.truncated: np.ndarray = episodes["truncated"].copy()

    @property
    def interval(self) -> stats.Interval | None:
        """The 95% t interval of the mean, or None for a single episode."""
        return self._evaluation.interval

    @property
    def agent_returns(self) -> dict[str, np.ndarray]:
        """For each group of agents, the returns by episode and agent."""
        return {group: returns.copy() for group, returns in self._evaluation.agent_returns.items()}

    @property
    def settings(self) -> dict[str, Any]:
        """What the number means: the env, the seeds, the cap on steps and so on."""
        return copy.deepcopy(dict(self._evaluation.settings))

    @property
    def provenance(self) -> dict[str, Any]:
        """How it was computed: the sources of weights and statistics, the path, device and batch size."""
        return copy.deepcopy(dict(self._evaluation.provenance))
