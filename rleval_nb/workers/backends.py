"""What the engine needs from a back end, and the choice of one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import cloudpickle
import torch

from rleval_nb.adapters.isolation import import_quietly
from rleval_nb.envs.instances import Sharing
from rleval_nb.envs.loans import Loans
from rleval_nb.errors import message_of, require_extra
from rleval_nb.rollout.job import Configs, Job, OnEpisode, Outcome
from rleval_nb.workers.group import WorkerGroup
from rleval_nb.workers.local import LocalWorker
from rleval_nb.workers.process import ProcessTransport
from rleval_nb.workers.progress import Progress
from rleval_nb.workers.remote import Startup
from rleval_nb.workers.schemes import check_schemes

BACKENDS = ("thread", "process", "ray")


class Worker(Protocol):
    """Used by one thread, from ``start`` to ``close``."""

    def start(self) -> None:
        """Does ahead of time what the first job would otherwise wait for."""

    def await_ready(self, job: Job, is_cancelled: Callable[[], bool]) -> None:
        """Waits for that, which counts towards no timeout. It may raise as ``run`` does."""

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        """Raises Cancelled soon after ``is_cancelled()``. The next job works after any exception."""

    def progress(self) -> Progress:
        """For another thread to call."""

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    workers: int
    schemes: Mapping[str, object] | None
    init_fn: Callable[[], object] | None
    ray_options: Mapping[str, object]

    def __post_init__(self) -> None:
        if self.schemes:
            check_schemes(self.schemes)
            if self.name == "ray":
                raise ValueError("weight_sync_schemes need backend='process'. Ray carries the weights itself.")
        if self.name == "thread" and self.workers > 1:
            raise ValueError("num_workers above 1 needs backend='process' or backend='ray'.")

    def worker_factory(self, configs: Configs, is_training_env: Callable[[object], bool]) -> Callable[[], Worker]:
        if self.name == "thread":
            import_quietly()
            sharing = {task: Sharing(is_training_env, Loans(config.env)) for task, config in configs.items()}
            return lambda: LocalWorker(configs, sharing, self.init_fn)
        try:
            pickles = cloudpickle.dumps(self.init_fn), cloudpickle.dumps(configs)
        except Exception as error:
            raise TypeError(
                f"The env factory, the policy, reset_options or init_fn cannot be sent to a worker "
                f"({message_of(error)}). Create such objects inside the factory, or use backend='thread'."
            ) from error
        startup = Startup(*pickles, torch.get_num_threads(), str(torch.get_default_dtype()).removeprefix("torch."))
        if self.name == "process":
            return lambda: WorkerGroup(ProcessTransport(startup, self.schemes), self.workers)
        require_extra("ray", "ray", "Ray is required for backend='ray', which")
        from rleval_nb.workers.ray import RayTransport, ensure_cluster

        ensure_cluster()
        return lambda: WorkerGroup(RayTransport(startup, self.ray_options), self.workers)
