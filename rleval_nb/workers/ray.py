"""Ray actors as workers."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

from rleval_nb.rollout.job import Job
from rleval_nb.workers import parcels
from rleval_nb.workers.remote import Message, PolledRemote, Startup

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 2.0


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def ensure_cluster() -> None:
    """Starts a local cluster, unless the user has connected to one or RAY_ADDRESS names one."""
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init(log_to_driver=False)
        return
    # Even with usage statistics off, a head asks cloud metadata addresses who it is, unless it finds
    # this file in its home. The workers get the real home back.
    home = Path(tempfile.mkdtemp(prefix="rleval-ray-"))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for_workers = {"HOME": str(Path.home())}
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        for_workers["RAY_AUTH_TOKEN_PATH"] = str(home / ".ray" / "auth_token")  # where the head will write it
    with _environment(HOME=str(home), RAY_USAGE_STATS_ENABLED="0"):
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            log_to_driver=False,
            logging_level="error",
            runtime_env={"env_vars": for_workers},
        )


class RayLink:
    def __init__(self, startup: Startup, options: Mapping[str, object]) -> None:
        self._actor = ray.remote(PolledRemote).options(**{**options, "max_concurrency": 4}).remote(startup)
        self.polling = self._actor.poll.remote()

    def send(self, method: str, *arguments: object) -> None:
        getattr(self._actor, method).remote(*arguments)

    def read(self) -> list[Message]:
        try:
            messages: list[Message] = ray.get(self.polling)
        except ray.exceptions.RayError as error:
            cause = "A Ray actor died or could not start, and no replacement finished its episodes. Ray says: "
            return [("died", cause + str(error).strip().splitlines()[0], str(error))]
        self.polling = self._actor.poll.remote()
        return messages

    def close(self, at_once: bool) -> list[Message]:
        last_words: list[Message] = []
        if ray.is_initialized():  # any call would start a new cluster
            with suppress(Exception):  # it may be dead, hang, or belong to a cluster that has gone
                last_words = [] if at_once else ray.get(self._actor.finish.remote(), timeout=_EXIT_SECONDS)
            with suppress(Exception):
                ray.kill(self._actor)
        return last_words


class RayTransport:
    retries = 3

    def __init__(self, startup: Startup, options: Mapping[str, object]) -> None:
        self._startup, self._options = startup, options

    def open(self, links: list[RayLink | None], job: Job | None) -> None:
        if not ray.is_initialized():
            raise RuntimeError("Ray has been shut down. Call ray.init(), then shutdown() on this evaluator, and retry.")
        wanted = self._options.get("num_gpus", 0)
        if wanted and not ray.cluster_resources().get("GPU"):
            raise RuntimeError(f"num_gpus={wanted}, but the Ray cluster has no GPU. Pass num_gpus=0.")
        links[:] = [link or RayLink(self._startup, self._options) for link in links]

    def pack(self, job: Job, links: list[RayLink]) -> object:
        return ray.put(parcels.pack(job))

    def receive(self, links: Sequence[RayLink]) -> list[tuple[RayLink, Message]]:
        ready, _ = ray.wait([link.polling for link in links], timeout=_POLL_SECONDS)
        return [(link, message) for link in links if link.polling in ready for message in link.read()]

    def close(self) -> None:
        pass
