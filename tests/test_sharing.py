"""Set-ups in which training and evaluation share more than a process: an env, a pipe, a file, a compiler, a cache."""

import threading
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.distributed as dist
from stable_baselines3.common.monitor import Monitor
from tensordict.nn import CudaGraphModule, TensorDictSequential
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torchrl._utils import compile_with_warmup
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker
from torchrl.modules import LSTMModule, set_recurrent_mode

from rleval_nb import EvaluationError
from rleval_nb.adapters import compiling
from rleval_nb.envs import loans
from tests.conftest import need
from tests.helpers import (
    PATIENCE,
    Acting,
    Countdown,
    Gate,
    batched,
    codes,
    lengths,
    linear,
    only,
    pendulum,
    plain_loop,
    torchrl_loop,
    wrapped,
)


@pytest.mark.parametrize("as_factory", [False, True])
def test_the_env_of_a_collector_is_copied(evaluator_for, as_factory):
    def train(evaluates):
        env, policy = GymEnv("Pendulum-v1"), wrapped(linear((0.3, 0.3, 0.3)))
        env.set_seed(0)
        collector = Collector(env, policy, frames_per_batch=30, total_frames=90)
        evaluator = evaluator_for((lambda: env) if as_factory else env, policy, num_trajectories=2, max_steps=5)
        seen = [(batch["observation"].clone(), evaluates and evaluator.evaluate()) for batch in collector]
        return torch.cat([observations for observations, _ in seen]), seen[-1][1]

    (with_it, result), (without, _) = train(True), train(False)
    expected = plain_loop(partial(gym.make, "Pendulum-v1"), linear((0.3, 0.3, 0.3)), range(2), 5)
    assert torch.equal(with_it, without) and result.returns == pytest.approx(expected, rel=1e-5)
    assert not result.warnings and "a collector steps it" in result.notes[-1]


def test_the_env_of_a_hand_written_loop_is_copied_with_its_changes(evaluator_for):
    need("mujoco")

    def heavy():
        env = gym.make("InvertedPendulum-v5")
        env.unwrapped.model.body_mass[2] *= 9
        return env

    env, twin, policy, push = heavy(), heavy(), nn.Linear(4, 1), np.float32([0.1])
    evaluator = evaluator_for(env, policy, num_trajectories=3)
    env.reset(seed=7), twin.reset(seed=7)
    for _ in range(2):
        assert evaluator.evaluate().returns.tolist() == plain_loop(heavy, policy, range(3))
        assert np.array_equal(env.step(push)[0], twin.step(push)[0])


def test_an_env_in_use_that_cannot_be_copied_is_named(evaluator_for):
    evaluator = evaluator_for(env := Countdown(), linear(), num_trajectories=2)
    env.lock = threading.Lock()
    assert evaluator.evaluate().warnings == []
    env.reset(seed=9)
    assert codes(evaluator.evaluate().warnings) == ["shared-env"]


class Slow(Countdown):
    """Its first step waits until training is about to call. The events are the class's, so that it can be copied."""

    def step(self, action):
        Slow.entered.set()
        assert Slow.wanted.wait(PATIENCE)
        return super().step(action)


def test_training_that_begins_during_an_evaluation_gets_the_env_at_once(evaluator_for, monkeypatch):
    Slow.entered, Slow.wanted, check = threading.Event(), threading.Event(), loans.Watch.__init__

    def announcing(self, env, on_call):
        check(self, env, lambda: (on_call(), setattr(self, "is_wanted", True), Slow.wanted.set()))

    monkeypatch.setattr(loans.Watch, "__init__", announcing)
    evaluator = evaluator_for(env := gym.wrappers.NormalizeReward(Slow()), linear(), num_trajectories=2)
    evaluator.trigger_eval()
    assert Slow.entered.wait(PATIENCE)
    env.reset(seed=3)
    result = evaluator.wait()
    assert env.step([1.0])[0].tolist() == [1, 3, 1] and env.update_running_mean
    assert result.returns.tolist() == lengths(2) and "another thread has called it" in only(result.notes)


def test_an_env_that_only_evaluators_use_is_not_copied(evaluate):
    env = gym.wrappers.RecordEpisodeStatistics(Countdown())
    assert [evaluate(env, linear(), num_trajectories=2).notes for _ in range(2)] == [[], []]
    assert list(env.return_queue) == lengths(2) * 2


def test_ticks_between_step_async_and_step_wait(evaluator_for):
    def make_env():
        return gym.wrappers.NormalizeObservation(Countdown())

    training = batched("AsyncVectorEnv", make_env)
    training.reset(seed=3)
    evaluator = evaluator_for(make_env, linear(), train_env=training, every=1, busy_policy="queue")
    for step in (1, 2):
        training.step_async(np.float32([[step], [10 * step]]))
        evaluator.tick(step), evaluator.snapshot()
        assert training.step_wait(PATIENCE)[1].tolist() == [step, 10 * step]
    evaluator.wait(), training.close()
    assert [round(result.normalizers[0].count) for result in evaluator.run.results] == [4, 6]


@pytest.mark.parametrize(
    ("kind", "backend"), [("raw", "thread"), ("SerialEnv", "thread"), ("spawned", "thread"), ("raw", "process")]
)
def test_trainings_monitor_file_is_left_alone(evaluator_for, tmp_path, kind, backend):
    def make_env():
        return Monitor(Countdown(), str(tmp_path / "train"))

    training, log = make_env(), tmp_path / "train.monitor.csv"
    training.reset(seed=0), training.step([7]), training.step([7])
    before = log.read_text()
    if kind == "SerialEnv":  # training may be over, too
        training.close()
    evaluator = evaluator_for(partial(batched, kind, make_env), linear(), num_trajectories=2, backend=backend)
    result = evaluator.evaluate()
    assert log.read_text() == before and "14.0" in before and "diverted-log" in codes(result.notes)
    assert log.with_name("train.monitor.csv.eval").exists()
    training.close()
    evaluator.shutdown(PATIENCE)  # on a busy machine, spawned envs take longer to exit than the default allows


def test_an_evaluation_waits_for_a_compilation_and_plays_again_what_one_overlapped(evaluator_for, monkeypatch):
    gate, waiting, wait = Gate(), threading.Event(), compiling.wait
    monkeypatch.setattr(compiling, "wait", lambda meanwhile: wait(lambda: (meanwhile(), waiting.set())))
    lstm = LSTMModule(3, 8, in_key="observation", out_key="memory")
    policy = TensorDictSequential(lstm, wrapped(nn.Linear(8, 1), "memory"))

    class Held(gym.Wrapper):
        def step(self, action):
            gate.entered.set()
            assert gate.opened.wait(PATIENCE)
            return self.env.step(action)

    def backend(graph, _inputs):
        gate.opened.set()
        assert waiting.wait(PATIENCE)
        return graph.forward

    options = {"num_trajectories": 3, "max_steps": 8, "metrics_fn": lambda _: {}}
    evaluator = evaluator_for(lambda: Held(gym.make("Pendulum-v1")), policy, **options)
    evaluator.trigger_eval()
    gate.wait_until_entered()
    with set_recurrent_mode(True):  # as TorchRL's losses have it
        torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(2))
    result = evaluator.wait()
    expected = torchrl_loop(pendulum(InitTracker(), lstm.make_tensordict_primer()), policy, range(3), 8)
    assert result.returns == pytest.approx(expected, rel=1e-5) and "played-again" in codes(result.notes)


@pytest.mark.filterwarnings("ignore:This module is instantiated on a machine without CUDA")
@pytest.mark.parametrize("wrapper", [CudaGraphModule, compile_with_warmup])
def test_a_wrapped_policy_is_snapshotted_and_never_called(evaluator_for, wrapper):
    policy = wrapped(linear())
    evaluator = evaluator_for(Countdown, outer := wrapper(policy), num_trajectories=2)
    snapshot = evaluator.snapshot()
    policy.module.bias.data.fill_(2)
    assert [evaluator.evaluate(each).mean for each in (snapshot, None, outer)] == [2.5, 5, 5]
    snapshot.load_into(outer)
    assert policy.module.bias == 1 and getattr(outer, "counter", 0) == 0


@pytest.mark.filterwarnings("ignore:This module is instantiated on a machine without CUDA")
def test_a_cuda_graph_module_that_hides_weights_is_refused(evaluator_for):
    with pytest.raises(EvaluationError, match="cannot be copied apart"):
        evaluator_for(Countdown, wrapped(CudaGraphModule(linear())))


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_parametrised_policy_shares_no_cache(evaluator_for, backend):
    layer = parametrizations.weight_norm(linear((0, 0, 1), 0))
    evaluator = evaluator_for(Countdown, layer, num_trajectories=2, backend=backend)
    snapshot = evaluator.snapshot()
    layer.parametrizations.weight.original0.data.fill_(3)
    with parametrize.cached():
        assert [evaluator.evaluate(each).mean for each in (snapshot, None)] == [2.5, 7.5]
        assert layer.weight.tolist() == [[0, 0, 3]] and layer.weight.requires_grad


@pytest.mark.parametrize("place", ["inside", "outside", "plain"])
def test_a_distributed_policy_sends_nothing_to_trainings_group(evaluate, place):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        network, parallel = nn.Sequential(nn.BatchNorm1d(3), linear()), nn.parallel.DistributedDataParallel
        policy = parallel(wrapped(network)) if place == "outside" else parallel(network)
        with (
            mock.patch.object(dist, "_broadcast_coalesced") as broadcast,
            mock.patch.object(dist, "Reducer") as reducer,
        ):
            result = evaluate(Countdown, wrapped(policy) if place == "inside" else policy, num_trajectories=3)
        assert result.returns.tolist() == lengths(3) and not (broadcast.called or reducer.called)
    finally:
        dist.destroy_process_group()


def test_seeding_reaches_no_generator_of_trainings_while_training_can_still_seed(evaluator_for):
    gate = Gate()

    class Seeding(gym.Wrapper):
        def step(self, action):
            torch.manual_seed(5), torch.cuda.manual_seed_all(5)
            return self.env.step(torch.rand(1).numpy())

    with mock.patch.object(torch.cuda, "manual_seed_all") as seed_gpus:
        evaluator = evaluator_for(lambda: Seeding(gate.env()), linear(), num_trajectories=1)
        evaluator.trigger_eval()
        gate.wait_until_entered()
        state = torch.manual_seed(9).get_state()
        gate.opened.set()
        result = evaluator.wait()
        assert seed_gpus.call_args_list == [mock.call(9)] and torch.cuda.manual_seed_all is seed_gpus
    assert torch.equal(torch.get_rng_state(), state) and torch.initial_seed() == 9
    assert result.mean == 2 * torch.rand(1, generator=torch.Generator().manual_seed(5)).item()


def test_two_spellings_of_one_device_draw_from_one_generator(evaluate):
    policy = Acting(lambda _, x: torch.randn(len(x), 1, device="cpu:0") - torch.randn(len(x), 1))
    assert evaluate(Countdown, policy, num_trajectories=2, exploration_type="random").returns.all()
