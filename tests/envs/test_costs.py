"""An unknown part costs its own time and no more. These count calls, and leave the timing to the benchmarks."""

import itertools
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs as rl
from torchrl.modules import TanhModule

from rleval_nb import load_run
from rleval_nb.adapters import stacks
from rleval_nb.envs import real_transforms, timers
from rleval_nb.rollout import episodes
from rleval_nb.workers import runner
from tests.helpers import (
    Acting,
    Countdown,
    Opaque,
    Passing,
    Unknown,
    gaussian_actor,
    lengths,
    linear,
    on_path,
    pendulum,
    plain_loop,
    torchrl_loop,
    transformed,
    wrapped,
)

OBSERVATION = ["observation"]


def counted(monkeypatch, cls, name, note=lambda *_: None):
    """A note of each call."""
    calls, method = [], getattr(cls, name)

    def counting(self, *args, **kwargs):
        calls.append(note(*args))
        return method(self, *args, **kwargs)

    monkeypatch.setattr(cls, name, counting)
    return calls


def second(evaluator, *records):
    """The first evaluation also builds the envs and runs the costly checks."""
    evaluator.evaluate()
    for each in records:
        each.clear()
    return evaluator.evaluate()


def test_a_stock_transform_runs_once_for_the_batch_and_the_users_for_each_live_row(evaluator_for, monkeypatch):
    stock = counted(monkeypatch, rl.ClipTransform, "_apply_transform", lambda values: values.shape)
    own = counted(monkeypatch, Passing, "_step", lambda _, data: data.shape)
    steps = counted(monkeypatch, rl.EnvBase, "step")
    evaluator = evaluator_for(
        lambda: transformed(Passing(), rl.ClipTransform(OBSERVATION, high=2.0)),
        linear((1, 0, 0), 0),
        num_trajectories=5,
    )
    result = second(evaluator, stock, own, steps)
    assert result.returns.tolist() == [1, 3, 5, 7, 9]
    assert stock == [(3,)] * 5 + [(5, 3)] * 6 and own == [()] * sum(lengths(5)) and not steps
    assert result.provenance["path"] == "fast env"
    assert result.provenance["path_reason"] == "the transform Passing runs once for each episode"


@pytest.mark.parametrize(
    "make",
    [
        partial(rl.SelectTransform, "observation"),
        partial(rl.DeviceCastTransform, "cpu"),
        rl.RemoveEmptySpecs,
        partial(rl.ActionDiscretizer, 5, categorical=True, sampling=rl.ActionDiscretizer.SamplingStrategy.MEDIAN),
    ],
    ids=["select", "device", "empty specs", "discretizer"],
)
def test_so_does_one_that_asks_its_env_for_keys_or_the_device(evaluate, make):
    is_discrete = isinstance(make(), rl.ActionDiscretizer)
    choice = TensorDictModule(lambda x: 4 * (x[..., 2:] < 0), OBSERVATION, ["action"])
    policy = choice if is_discrete else gaussian_actor()
    result = evaluate(lambda: pendulum(make()), policy, num_trajectories=3, max_steps=8)
    assert result.returns == pytest.approx(torchrl_loop(pendulum(make()), policy, range(3), 8), rel=1e-5)
    assert "transform" not in (result.provenance["path_reason"] or "")


def test_envs_of_a_batch_may_differ_in_their_simulators(evaluate):
    makers, policy = [partial(rl.GymEnv, "Pendulum-v1", g=g) for g in (2.0, 12.0)], gaussian_actor()
    result = evaluate(partial(rl.SerialEnv, 2, makers), policy, num_trajectories=2, max_steps=8)
    expected = [torchrl_loop(make(), policy, [seed], 8)[0] for seed, make in enumerate(makers)]
    assert result.returns == pytest.approx(expected, rel=1e-5) and result.provenance["path"] == "fast"


def test_a_subclass_of_gymenv_is_seen_through_unless_it_changes_a_step(evaluate):
    class Named(rl.GymEnv):
        def __init__(self, **options):
            super().__init__("Pendulum-v1", **options)

    class Unpaid(Named):
        def read_reward(self, reward):
            return super().read_reward(0.0)

    named, unpaid = (evaluate(each, gaussian_actor(), num_trajectories=2, max_steps=4) for each in (Named, Unpaid))
    assert named.provenance["path"] == "fast" and named.returns.all()
    assert unpaid.provenance["path"] == "general" and not unpaid.returns.any()


def test_a_stock_transform_whose_settings_differ_between_envs_runs_for_each_row(evaluate):
    bounds = itertools.count(1.0)
    result = evaluate(
        lambda: transformed(rl.ClipTransform(OBSERVATION, high=next(bounds))), linear((1, 0, 0), 0), num_trajectories=3
    )
    assert result.returns.tolist() == [0 + 1, 0 + 1 + 2, 0 + 1 + 2 + 3]
    assert "ClipTransform runs once" in result.provenance["path_reason"]


@pytest.mark.parametrize("more", [list, lambda: [Passing()]], ids=["alone", "beside a real transform"])
def test_a_shortcut_does_not_stand_for_one_with_other_settings(evaluate, more):
    limits = itertools.count(4)
    result = evaluate(lambda: pendulum(rl.StepCounter(next(limits)), *more()), gaussian_actor(), num_trajectories=3)
    assert np.diff(result.lengths).tolist() == [1, 1]


def test_so_does_one_that_is_wrong_for_a_batch(evaluate, monkeypatch):
    monkeypatch.setattr(rl.ClipTransform, "_apply_transform", lambda _, x: x - x[..., 1].max())
    result = evaluate(
        lambda: transformed(rl.ClipTransform(OBSERVATION, high=9.0)), linear((0, 1, 0)), num_trajectories=5
    )
    assert result.returns.tolist() == lengths(5) and result.provenance["path"] == "fast env"


def test_a_transform_may_step_its_own_env_through_a_stateful_one(evaluate):
    class Twice(Unknown):
        def _step(self, tensordict, next_tensordict):
            return self.parent._step(tensordict)

    def make_env():
        return pendulum(rl.CatFrames(2, -1, OBSERVATION), Twice())

    policy = wrapped(nn.Linear(6, 1))
    result = evaluate(make_env, policy, num_trajectories=3, max_steps=8)
    assert result.returns == pytest.approx(torchrl_loop(make_env(), policy, range(3), 8), rel=1e-5)


@pytest.mark.parametrize(
    "read",
    [lambda data: data.clone()["scale"], lambda data: torch.as_tensor(data.get("scale"), dtype=torch.float64).sum()],
    ids=["in a clone", "through as_tensor"],
)
def test_a_transform_may_read_what_the_policy_wrote_beside_the_action(evaluate, read):
    class Shifted(Unknown):
        def _inv_call(self, tensordict):
            return tensordict.set("action", tensordict["action"] * read(tensordict).float())

    policy = gaussian_actor()
    result = evaluate(lambda: pendulum(Shifted()), policy, num_trajectories=2, max_steps=8)
    assert result.returns == pytest.approx(torchrl_loop(pendulum(Shifted()), policy, range(2), 8), rel=1e-5)


def test_a_policy_with_one_unknown_module_keeps_its_other_shortcuts(evaluator_for, monkeypatch):
    policy = TensorDictSequential(
        TensorDictModule(nn.Linear(3, 1), OBSERVATION, ["param"]), TanhModule(["param"], ["action"], low=-2.0, high=2.0)
    )
    expected = torchrl_loop(pendulum(), policy, range(2), 8)
    products = counted(monkeypatch, nn.Linear, "forward")
    result = second(evaluator_for(pendulum, policy, num_trajectories=2, max_steps=8), products)
    assert result.returns == pytest.approx(expected, rel=1e-5) and not products
    assert "TanhModule" in result.provenance["path_reason"] and "Linear" not in result.provenance["path_reason"]


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_metrics_fn_gets_every_entry_of_torchrls_rollout_on_the_fast_path(evaluate, backend):
    def make_env():
        return pendulum(rl.StepCounter(6), rl.CatFrames(2, -1, OBSERVATION), rl.RewardSum())

    policy, env, batches = gaussian_actor(6), make_env(), []
    result = evaluate(
        make_env, policy, num_trajectories=3, backend=backend, metrics_fn=lambda b: batches.append(b) or {}
    )
    assert result.provenance["path"] == "fast"
    for seed, row in enumerate(batches[0]):
        with torch.no_grad(), rl.set_exploration_type(rl.ExplorationType.DETERMINISTIC):
            rollout = env.rollout(9, policy, auto_reset=False, tensordict=env.reset(seed=seed))
        expected = dict(rollout.items(True, True))
        torch.testing.assert_close(dict(row.exclude("collector").items(True, True)), expected, atol=1e-4, rtol=1e-4)


BATCHES_OF_ONE = {
    "SerialEnv": lambda: rl.SerialEnv(1, transformed),
    "SyncVectorEnv": lambda: gym.vector.SyncVectorEnv([Countdown]),
}


@pytest.mark.parametrize("kind", BATCHES_OF_ONE)
def test_a_batch_of_one_is_played_as_wide_as_a_single_env(evaluator_for, monkeypatch, kind):
    rows = counted(monkeypatch, Acting, "forward", len)
    result = second(evaluator_for(BATCHES_OF_ONE[kind], Acting(lambda _, x: x[:, 2:]), num_trajectories=5), rows)
    assert result.returns.tolist() == lengths(5) and rows == [5] * 6


def test_unless_the_policy_draws_and_then_the_result_says_so(evaluate):
    options = {"num_trajectories": 3, "max_steps": 4, "exploration_type": "random"}
    result = evaluate(partial(rl.SerialEnv, 1, pendulum), gaussian_actor(), **options)
    assert result.provenance["batch_size"] == 1
    assert "a batch of one under a policy that draws" in result.provenance["path_reason"]


def test_unless_its_factory_cannot_be_called_twice(evaluate):
    envs = [rl.SerialEnv(1, transformed)]
    assert evaluate(lambda: envs.pop(), linear(), num_trajectories=3).returns.tolist() == lengths(3)


@pytest.mark.parametrize("kind", BATCHES_OF_ONE)
def test_or_the_policy_was_written_for_one_row(evaluate, kind):
    result = evaluate(BATCHES_OF_ONE[kind], Acting(lambda _, x: x.view(3)[None, 2:]), num_trajectories=3)
    assert result.returns.tolist() == lengths(3) and result.provenance["batch_size"] == 1


def test_an_output_that_a_module_ignores_is_no_entry(evaluate):
    policy, batches = TensorDictModule(lambda x: (x[:, 2:], x), OBSERVATION, ["action", "_"]), []
    evaluate(transformed, policy, num_trajectories=2, metrics_fn=lambda batch: batches.append(batch) or {})
    assert "action" in batches[0] and "_" not in batches[0]


def test_a_parallel_env_of_a_small_stock_simulator_starts_no_process(evaluate, monkeypatch):
    class Squash(Unknown):
        def _step(self, tensordict, next_tensordict):
            return next_tensordict.set("observation", torch.tanh(next_tensordict["observation"]))

    starts, policy = counted(monkeypatch, rl.ParallelEnv, "_start_workers"), gaussian_actor()
    result = evaluate(partial(rl.ParallelEnv, 2, lambda: pendulum(Squash())), policy, num_trajectories=3, max_steps=8)
    assert result.returns == pytest.approx(torchrl_loop(pendulum(Squash()), policy, range(3), 8), rel=1e-5)
    assert not starts


class ThroughAttribute(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.generator = np.random

    def observation(self, observation):
        return observation + self.generator.rand()


class ThroughImport(gym.ObservationWrapper):
    def observation(self, observation):
        import random

        return observation + random.random()


class ThroughScipy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + scipy.stats.norm.rvs()


class InGlobal(gym.ObservationWrapper):
    def observation(self, observation):
        global LAST
        LAST = float(observation[0])
        return observation


class InClass(gym.ObservationWrapper):
    calls = 0

    def observation(self, observation):
        type(self).calls += 1
        return observation


@pytest.mark.parametrize("wrapper", [ThroughAttribute, ThroughImport, ThroughScipy, InGlobal, InClass])
def test_code_that_reaches_beyond_its_env_keeps_its_processes(evaluate, monkeypatch, wrapper):
    starts = counted(monkeypatch, rl.ParallelEnv, "_start_workers")
    make_env = partial(
        rl.ParallelEnv, 2, lambda: rl.GymWrapper(wrapper(gym.make("Pendulum-v1"))), mp_start_method="fork"
    )
    result = evaluate(make_env, gaussian_actor(), num_trajectories=2, max_steps=4)
    assert starts and result.provenance["checks"]["It repeats"].startswith("passed")


def test_a_parallel_env_that_the_user_holds_stays_one(evaluate):
    own = rl.TransformedEnv(rl.ParallelEnv(2, pendulum, mp_start_method="fork"), rl.StepCounter())
    try:
        evaluate(lambda: own, gaussian_actor(), num_trajectories=2, max_steps=4)
        assert type(own.base_env) is rl.ParallelEnv
    finally:
        stacks.close(own)


def test_the_users_own_simulator_keeps_its_processes(evaluate):
    class Away(Countdown):
        def step(self, action, home=os.getpid()):  # noqa: B008
            observation, _, *rest = super().step(action)
            return observation, float(os.getpid() != home), *rest

    make_env = partial(rl.ParallelEnv, 2, partial(transformed, env=Away), mp_start_method="fork")
    result = evaluate(make_env, linear(bias=0), num_trajectories=3)
    assert result.returns.tolist() == lengths(3) and result.provenance["path"] == "fast"


def test_time_limits_hold_whether_or_not_they_are_alike(evaluate):
    policy, limits = nn.Linear(3, 1), itertools.count(4)
    alike = evaluate(partial(gym.make, "Pendulum-v1", max_episode_steps=4), policy, num_trajectories=3)
    assert alike.returns == pytest.approx(plain_loop(partial(gym.make, "Pendulum-v1"), policy, range(3), 4), rel=1e-5)
    assert alike.lengths.tolist() == [4] * 3 and alike.truncated.all() and not alike.terminated.any()
    unlike = evaluate(lambda: gym.make("Pendulum-v1", max_episode_steps=next(limits)), policy, num_trajectories=3)
    assert np.diff(unlike.lengths).tolist() == [1, 1]


def test_the_general_path_gives_its_reason(evaluate):
    result = evaluate(lambda: transformed(Opaque()), linear(), num_trajectories=1)
    assert result.provenance["path"] == "general"
    assert result.provenance["path_reason"] == "Opaque is a Compose with methods of its own"


class Clock:
    """Stands still unless a part of the test says that it has taken time."""

    now = 0.0

    @staticmethod
    def perf_counter():
        return Clock.now

    @staticmethod
    def taking(seconds, value):
        Clock.now += seconds
        return value


@pytest.mark.parametrize("path", ["fast", "general"])
@pytest.mark.parametrize(
    ("env", "transform", "policy", "expected"),
    [
        (8, 1, 1, ("the env", 0.8)),
        (1, 7, 2, ("the transform Slow", 0.7)),
        (2, 2, 6, ("the policy", 0.6)),
        (4, 3, 3, (None, 0)),
    ],
)
def test_the_part_that_takes_most_of_the_time_is_named(
    evaluator_for, monkeypatch, tmp_path, path, env, transform, policy, expected
):
    class Simulator(Countdown):
        def step(self, action):
            return Clock.taking(env, super().step(action))

    class Slow(Unknown):
        def _step(self, tensordict, next_tensordict):
            return Clock.taking(transform, next_tensordict)

    for module in (real_transforms, timers, runner):
        monkeypatch.setattr(module, "time", Clock)
    monkeypatch.setattr(episodes, "perf_counter", Clock.perf_counter)
    actor = Acting(lambda _, x: Clock.taking(policy, x[:, 2:]))
    evaluator = evaluator_for(lambda: on_path(path, Slow(), env=Simulator), actor, num_trajectories=1, run_dir=tmp_path)
    second(evaluator)
    evaluator.shutdown()
    stored = load_run(tmp_path).results[-1]._evaluation
    assert (stored.slowest_part, stored.slowest_share) == expected
