"""One contract for the thread, process and Ray back ends, and what only remote workers can do."""

import contextlib
import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.envs import InitTracker
from torchrl.modules import LSTMModule
from torchrl.weight_update import MultiProcessWeightSyncScheme, NoWeightSyncScheme, SharedMemWeightSyncScheme

from rleval_nb import EvaluationError, Evaluator
from rleval_nb.engine import watchdog
from tests.conftest import need, only_loopback, unavailable
from tests.helpers import (
    PATIENCE,
    Countdown,
    Painted,
    frozen_pendulum_returns,
    gaussian_actor,
    lengths,
    linear,
    normalised_pendulum,
    pendulum,
    torchrl_loop,
    trained,
    wrapped,
)
from tests.page import Page

ROOT = Path(__file__).parents[2]
RAY = pytest.param("ray", marks=pytest.mark.ray)
RAISE, HOLD, SEGFAULT, EXIT = -1, -2, -3, -4


def eventually(condition):
    """For the state of other programs, which send no event."""
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Switchboard:
    """Lets a test meet the env steps of any process, through a socket file."""

    def __init__(self, path):
        self.path, self.server = str(path), socket.socket(socket.AF_UNIX)
        self.server.bind(self.path), self.server.listen(), self.server.settimeout(PATIENCE)

    def held_step(self):
        """Waits for a step that is being held. Returns its process, and the connection whose closing frees it."""
        connection = self.server.accept()[0]
        return psutil.Process(int(connection.recv(32))), connection


class Remote(Painted):
    """Does as its action says, in the first step of the episode with seed 3."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def step(self, action):
        order = action[0] if (self.start, self.steps) == (3, 0) else 0
        if order == RAISE:
            raise ValueError("asked to raise")
        if order == SEGFAULT:
            ctypes.string_at(0)
        if order == EXIT:
            os._exit(7)
        if order == HOLD:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self.path), connection.sendall(b"%d" % os.getpid()), connection.recv(1)
        return super().step(action)


@pytest.fixture
def board():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        board = Switchboard(Path(folder) / "board")
        with board.server:
            yield board


@pytest.fixture
def on(request, evaluator_for):
    def make(backend, *args, **options):
        if backend == "ray":
            request.getfixturevalue("ray_cluster")
        workers = {} if backend == "thread" else {"num_workers": 2}
        return evaluator_for(*args, backend=backend, **{**workers, **options})

    return make


@pytest.mark.parametrize("backend", ["thread", "process", RAY])
class TestContract:
    def test_returns_failures_cancellation_and_replay(self, on, backend, board):
        need("av")
        path, seen = board.path, []
        evaluator = on(
            backend,
            lambda: Remote(path),
            linear(),
            num_trajectories=5,
            metrics_fn=lambda batch: seen.append(batch["collector", "mask"].sum(1).tolist()) or {},
        )
        for bias in (1, 2, 3):  # never the episodes of earlier weights
            assert evaluator.evaluate(linear(bias=bias)).returns.tolist() == [bias * n for n in lengths(5)]
        assert seen == [lengths(5)] * 3 and evaluator.run.latest.provenance["backend"] == backend

        with pytest.raises(EvaluationError, match="ValueError: asked to raise"):
            evaluator.evaluate(linear(bias=RAISE))
        assert 'raise ValueError("asked to raise")' in evaluator.run.failures[0].traceback

        page = Page(evaluator)
        evaluator.trigger_eval(linear(bias=HOLD))
        _, connection = board.held_step()
        with connection:
            if backend != "thread":  # whose only worker is the one that is held
                assert page.wait_for_episodes(2) == [(-4, 2), (-6, 3)]
            evaluator.cancel()
        assert not evaluator.pending
        result = evaluator.evaluate()
        assert result.returns.tolist() == lengths(5) and len(evaluator.run.results) == 4
        assert evaluator.replay(result, 4).rewards.tolist() == [1] * 6

    def test_a_large_policy_plays_with_the_snapshots_weights_and_never_without(self, on, backend):
        policy = nn.Sequential(nn.Linear(3, 1024), nn.Linear(1024, 512), nn.Linear(512, 1))
        for layer, value in zip(policy, (0, 1 / 1024, 1 / 256), strict=True):
            nn.init.constant_(layer.weight, value), nn.init.ones_(layer.bias)
        policy[1].weight.data[-1] *= 257  # in the last of its chunks
        evaluator = on(backend, Countdown, policy, num_trajectories=2, num_workers=1)
        assert evaluator.evaluate().returns.tolist() == [12, 18]
        with pytest.raises(EvaluationError, match="no weights"):
            evaluator.evaluate(on("thread", Countdown, policy_factory=lambda _: linear()).snapshot())

    def test_a_hang_is_reported_with_its_place(self, on, backend, board, monkeypatch):
        evaluator = on(backend, partial(Remote, board.path), linear(), num_trajectories=4, mute=["stuck-thread"])
        evaluator.evaluate()
        monkeypatch.setattr(watchdog, "HANG_SECONDS", 4.0)
        page = Page(evaluator)
        evaluator.trigger_eval(linear(bias=HOLD))
        with board.held_step()[1]:
            (notice,) = page.wait_for(lambda state: state["status"]["notices"])
            assert "in Remote.step (test_backends.py" in notice["message"] and "recv(1)" in notice["traceback"]
            evaluator.cancel()
            assert evaluator.evaluate().returns.tolist() == lengths(4)

    def test_normalisers_recurrence_and_sampling_give_the_same_bits(self, on, backend):
        core = LSTMModule(input_size=3, hidden_size=3, in_key="observation", out_key="observation_features")
        head = gaussian_actor()
        head.module[0].in_keys = ["observation_features"]
        policy, training = TensorDictSequential(core, head), trained(normalised_pendulum())
        options = {"train_env": training, "num_trajectories": 3, "max_steps": 30}
        for exploration in ("deterministic", "random"):
            here, there = (
                on(each, normalised_pendulum, policy, exploration_type=exploration, **options)
                for each in ("thread", backend)
            )
            for _ in range(2):
                training.rollout(20)
                result = there.evaluate()
                assert result.returns.tolist() == here.evaluate().returns.tolist()
                assert result.normalizers[0].inputs == pytest.approx(here.run.latest.normalizers[0].inputs, abs=1e-5)
            reference = pendulum(training.transform[0].frozen_copy(), InitTracker(), core.make_tensordict_primer())
            agrees = result.returns == pytest.approx(torchrl_loop(reference, policy, range(3), 30), rel=1e-4)
            assert agrees == (exploration == "deterministic")


@pytest.mark.parametrize("backend", ["process", RAY])
def test_local_classes_and_init_fn(on, backend):
    class Local(Countdown):
        def step(self, action):
            return super().step(action * float(os.environ["RLEVAL_TEST_GAIN"]))

    class LocalPolicy(nn.Module):
        def forward(self, observation):
            return torch.full((len(observation), 1), float(os.getpid()))

    evaluator = on(
        backend, Local, LocalPolicy(), num_trajectories=4, init_fn=lambda: os.environ.update(RLEVAL_TEST_GAIN="1")
    )
    first, second = evaluator.evaluate(), evaluator.evaluate()
    pids = (first.returns / first.lengths).tolist()
    assert pids[0] == pids[1] != pids[2] == pids[3] and os.getpid() not in pids
    assert second.returns.tolist() == first.returns.tolist() and not first.warnings


@pytest.mark.parametrize("backend", ["process", RAY])
def test_global_generators_are_seeded_in_the_worker_and_untouched_here(on, backend):
    def make_env():
        class Drawing(Countdown):
            def step(self, action):
                return super().step([np.random.rand() + 10 * random.random()])

        return Drawing()

    expected = []
    for seed, length in enumerate(lengths(4)):
        first, second = np.random.RandomState(seed), random.Random(seed)
        expected.append(sum(first.rand() + 10 * second.random() for _ in range(length)))
    evaluator = on(backend, make_env, linear(), num_trajectories=4, num_envs=1)
    evaluator.evaluate()  # starting Ray's actors draws
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()
    result = evaluator.evaluate()
    assert result.returns == pytest.approx(expected, rel=1e-12) and not result.warnings
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()) == before


def test_a_worker_that_dies_or_hangs_costs_only_that_request(on, board):
    evaluator = on("process", partial(Remote, board.path), linear(), num_trajectories=4, num_workers=1)
    for order, cause in ((SEGFAULT, "segmentation fault"), (EXIT, "exited with code 7")):
        with pytest.raises(EvaluationError, match=cause):
            evaluator.evaluate(linear(bias=order))
    assert "in step" in evaluator.run.failures[0].traceback

    evaluator.trigger_eval(linear(bias=HOLD))
    worker, connection = board.held_step()
    with connection, pytest.warns(RuntimeWarning, match="killed by SIGKILL"):
        worker.kill()
        evaluator.wait()

    evaluator.trigger_eval(linear(bias=HOLD))
    worker, connection = board.held_step()
    with connection:
        evaluator.cancel()
        assert evaluator.evaluate().returns.tolist() == lengths(4)
        assert not worker.is_running()


def test_a_worker_that_cannot_start_says_why(on, tmp_path):
    def leave_a_mark_and_fail():
        (tmp_path / str(os.getpid())).touch()
        return 1 / 0

    # One worker, because a second may or may not get this far before the first one's failure ends it.
    with pytest.raises(EvaluationError, match="could not start: ZeroDivisionError"):
        on("process", Countdown, linear(), init_fn=leave_a_mark_and_fail, num_workers=1).evaluate()
    assert len(list(tmp_path.iterdir())) == 1  # it was not started a second time for the request
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to a worker.*backend='thread'"):
        Evaluator(lambda: lock and Countdown(), linear(), backend="process")


def test_workers_survive_an_interrupt_and_never_outlive_their_parent(tmp_path):
    # A script with no __main__ guard, whose worker has a ParallelEnv of its own.
    (script := tmp_path / "train.py").write_text("""
import signal, sys
from torchrl.envs import ParallelEnv
from rleval_nb import Evaluator
from tests.helpers import linear, transformed
signal.signal(signal.SIGINT, lambda *_: None)
evaluator = Evaluator(lambda: ParallelEnv(1, transformed), linear(), num_trajectories=2, backend="process")
for _ in sys.stdin:
    print(evaluator.evaluate().mean, flush=True)
""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, script], env=environment, start_new_session=True, **pipes) as parent:
        try:
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "2.5\n"
            family = psutil.Process(parent.pid).children(recursive=True)
            os.killpg(parent.pid, signal.SIGINT)
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "2.5\n"
            assert len(family) >= 2 and psutil.Process(parent.pid).children(recursive=True) == family
        finally:
            parent.kill()
    assert eventually(lambda: all(map(has_ended, family)))


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"offset": torch.zeros(1)}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, action):
        return action + self.state["offset"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("cls", [MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme])
def test_weight_sync_schemes_really_carry_their_models(evaluator_for, cls):
    class Tampering(cls):
        """Shows that what the worker uses is what went through the scheme."""

        gain = 1

        def send(self, weights=None, worker_ids=None):
            super().send(weights.apply(lambda x: x * self.gain), worker_ids)

    policy, training = wrapped(nn.Sequential(nn.Linear(3, 1), Offset())), trained(normalised_pendulum())
    schemes = {"policy": Tampering(), "env.transform[0]": cls()}
    evaluator = evaluator_for(
        normalised_pendulum,
        policy_factory=lambda _: wrapped(nn.Sequential(nn.Linear(3, 1), Offset())),
        weight_sync_schemes=schemes,
        num_trajectories=2,
        max_steps=10,
    )

    def check(expected_policy):
        training.rollout(30)
        result = evaluator.evaluate(weights_dict={"policy": policy, "env.transform[0]": training.transform[0]})
        expected = frozen_pendulum_returns(training.transform[0], expected_policy, 2, 10)
        assert result.returns == pytest.approx(expected, rel=1e-5) and result.provenance["backend"] == "process"

    check(policy)
    policy.module[1].state["offset"] += 1
    check(policy)
    schemes["policy"].gain = 0
    check(wrapped(linear(bias=0)))
    evaluator.shutdown()  # a scheme connects only once, so new workers need a copy
    check(policy)


def test_new_weights_never_reach_a_running_evaluation(evaluator_for, board):
    policy, schemes = linear(bias=HOLD), {"policy": SharedMemWeightSyncScheme(atomic=False)}
    evaluator = evaluator_for(partial(Remote, board.path), policy, weight_sync_schemes=schemes, num_trajectories=4)
    evaluator.trigger_eval()
    with board.held_step()[1]:
        policy.bias.data.fill_(5)
        evaluator.trigger_eval()
    assert [evaluator.wait().mean, evaluator.poll().mean] == [HOLD * 3.5, 5 * 3.5]


def test_a_scheme_that_cannot_be_served_is_refused_by_name():
    with pytest.raises(ValueError, match=r"\['policy'\] is a NoWeightSyncScheme"):
        Evaluator(Countdown, linear(), weight_sync_schemes={"policy": NoWeightSyncScheme()})


@pytest.mark.ray
def test_a_dead_actors_episodes_run_again_without_duplicates(on, board, ray_cluster, monkeypatch):
    puts, put = [], ray_cluster.put
    monkeypatch.setattr(ray_cluster, "put", lambda value: puts.append(1) or put(value))
    evaluator = on(
        "ray", partial(Remote, board.path), linear(), num_trajectories=4, num_envs=1, ray_kwargs={"num_cpus": 0.5}
    )
    evaluator.trigger_eval(linear(bias=HOLD))
    actor, connection = board.held_step()
    page = Page(evaluator)
    page.wait_for_episodes(3)
    assert eventually(
        lambda: ray_cluster.available_resources().get("CPU") == ray_cluster.cluster_resources()["CPU"] - 1
    )
    with connection:
        actor.kill()
    replacement, connection = board.held_step()
    with connection:
        page.reply_to("baseline", result=0)  # any answer comes after an update with what has been streamed
        page.reply_to("baseline", result=0)
        assert page.wait_for(lambda state: state["status"]["progress"]["done"]) == 3
    result = evaluator.wait()
    assert result.returns.tolist() == [HOLD * n for n in lengths(4)] and result.seeds.tolist() == [0, 1, 2, 3]
    assert replacement.pid != actor.pid and puts == [1]


@pytest.mark.ray
def test_an_actor_that_keeps_dying_fails_the_request_and_a_missing_gpu_is_named(on, board):
    evaluator = on("ray", partial(Remote, board.path), linear(), num_trajectories=4, num_workers=1)
    with pytest.raises(EvaluationError, match="Ray actor died"):
        evaluator.evaluate(linear(bias=EXIT))
    if not torch.cuda.is_available():
        with pytest.raises(EvaluationError, match="has no GPU"):
            on("ray", Countdown, linear(), num_gpus=1).evaluate()


@pytest.mark.timeout(600)
@pytest.mark.skipif(only_loopback(), reason="the Ray tests run directly here")
def test_ray_in_a_network_namespace():
    need("ray")
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    probe = ["sh", "-c", " ".join([*isolate, "ip link set lo up"])]
    if subprocess.run(probe, capture_output=True).returncode:
        unavailable("the Ray tests need a network namespace: unshare and ip")
    files = [path for path in Path(__file__).parents[1].rglob("test_*.py") if "mark.ray" in path.read_text()]
    tests = [sys.executable, "-m", "pytest", "-qx", "-m", "ray", "-p", "no:cacheprovider", "--tb=short", *files]
    command = [*isolate, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
