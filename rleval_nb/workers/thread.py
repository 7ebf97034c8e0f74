"""Runs jobs on the calling thread."""

from collections.abc import Callable
from typing import Any

import torch

from rleval_nb.rollout.job import Job, OnEpisode, Outcome, WorkerConfig
from rleval_nb.rollout.runner import Runner


class ThreadWorker:
    def __init__(
        self, config: WorkerConfig, init_fn: Callable[[], object] | None, is_training_env: Callable[[Any], bool]
    ) -> None:
        self._runner = Runner(config, owns_process=False, is_training_env=is_training_env)
        self._init_fn = init_fn

    def start(self) -> None:
        pass

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        torch.get_num_threads()  # until it asks, a new thread ignores set_num_threads and keeps every core busy
        if self._init_fn is not None:
            self._init_fn()
            self._init_fn = None
        return self._runner.run(job, on_episode, is_cancelled)

    def close(self) -> None:
        self._runner.close()
