"""Plays each task where it is called: the thread back end's Worker, and the inside of each process and Ray actor."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch

from rleval_nb.adapters.offscreen import Offscreen
from rleval_nb.envs.instances import Sharing
from rleval_nb.rollout.job import Configs, Job, OnEpisode, Outcome
from rleval_nb.workers.progress import Progress
from rleval_nb.workers.runner import Runner


class LocalWorker:
    def __init__(
        self,
        configs: Configs,
        sharing: Mapping[str | None, Sharing] | None = None,
        init_fn: Callable[[], object] | None = None,
    ) -> None:
        self._runners = {task: Runner(config, sharing[task] if sharing else None) for task, config in configs.items()}
        self._init_fn, self._screen = init_fn, Offscreen()

    def start(self) -> None:
        pass

    def await_ready(self, job: Job, is_cancelled: Callable[[], bool]) -> None:
        pass

    def progress(self) -> Progress:
        return Progress(sum(runner.beats for runner in self._runners.values()))

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        torch.get_num_threads()  # until it asks, a new thread ignores set_num_threads and keeps every core busy
        with self._screen.drawing():
            if self._init_fn is not None:
                self._init_fn()
                self._init_fn = None
            return self._runners[job.settings.task].run(job, on_episode, is_cancelled)

    def close(self) -> None:
        with self._screen.drawing(), ExitStack() as closing:  # one broken env must not keep the others open
            for runner in self._runners.values():
                closing.callback(runner.close)
