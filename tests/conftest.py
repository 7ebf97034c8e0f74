import contextlib
import importlib.util
import multiprocessing
import os
import signal
import socket
import threading
from multiprocessing import forkserver

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

from rleval_nb import Evaluator

IN_CI = bool(os.environ.get("CI"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def unavailable(reason):
    """Skips on a developer's machine. In CI, everything has to be there."""
    (pytest.fail if IN_CI else pytest.skip)(reason)


def need(module):
    if importlib.util.find_spec(module) is None:
        unavailable(f"{module} is not installed")


def only_loopback():
    return [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored


def pytest_collection_modifyitems(config, items):
    # workers/test_backends.py runs these in a network namespace, because a Ray head may look for cloud metadata.
    if not only_loopback():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("ray")])
        items[:] = [item for item in items if not item.get_closest_marker("ray")]
    # That test is the longest by far. At the end of a parallel run, it would leave the other worker idle.
    items.sort(key=lambda item: item.name != "test_ray_in_a_network_namespace")


def _children():
    found = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            # multiprocessing's and torch's helpers last as long as the interpreter.
            if command and "resource_tracker" not in command and "torch_shm_manager" not in command:
                found.add(child)
    return found


def _leaked_threads(before):
    # TorchRL's collectors leave multiprocessing's helper threads to the end of the interpreter.
    leaked = [t for t in set(threading.enumerate()) - before if "_serve" not in t.name and "Feeder" not in t.name]
    return [thread for thread in leaked if thread.join(10) or thread.is_alive()]


@pytest.fixture(autouse=True)
def no_leaks(request):
    """Fails a test that leaves a thread or a process behind."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # starting or closing one of TorchRL's batched envs changes it
    threads, children = set(threading.enumerate()), _children()
    yield
    if request.node.get_closest_marker("browser") or request.node.get_closest_marker("ray"):
        return  # their servers outlive a test, and their own fixtures check the end
    assert not _leaked_threads(threads)
    assert not psutil.wait_procs(_children() - children, timeout=20)[1]


@pytest.fixture(scope="session")
def ray_cluster():
    """The local cluster that the evaluator starts when the user has none."""
    need("ray")
    assert only_loopback()
    import ray

    from rleval_nb.workers.ray import ensure_cluster

    before, environment = _children(), dict(os.environ)
    ensure_cluster()
    assert os.environ["HOME"] == environment["HOME"]
    yield ray
    ray.shutdown()
    assert not psutil.wait_procs(_children() - before, timeout=20)[1]


@pytest.fixture(scope="session")
def _forkserver():
    multiprocessing.set_forkserver_preload(["tests.helpers", "torchrl.collectors"])
    forkserver.ensure_running()
    yield
    os.kill(forkserver._forkserver._forkserver_pid, signal.SIGTERM)  # or it would wait for torch's helpers
    forkserver._forkserver._stop()


@pytest.fixture
def quick_workers(_forkserver):
    """TorchRL's workers get their arguments pickled as ever, but need not each import torch."""
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture
def evaluator_for():
    """Makes evaluators that are shut down after the test."""
    made = []

    def make(*args, **kwargs):
        made.append(Evaluator(*args, **kwargs))
        return made[-1]

    yield make
    for evaluator in made:
        evaluator.shutdown()


@pytest.fixture
def evaluate(evaluator_for):
    return lambda *args, **kwargs: evaluator_for(*args, **kwargs).evaluate()
