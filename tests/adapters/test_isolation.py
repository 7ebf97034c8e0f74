"""Training cannot tell that it is being evaluated."""

import os
import random
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import set_skip_existing
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, ParallelEnv, VecNormV2, exploration_type, set_exploration_type

from rleval_nb import Evaluator
from tests.helpers import (
    Countdown,
    Gate,
    Walk,
    forcing,
    gaussian_actor,
    generator_states,
    linear,
    normalised_pendulum,
    on_path,
    pendulum,
    transformed,
    walk_returns,
    wrapped,
)


def train(schedule, **options):
    """A short stochastic run. Returns everything that must not depend on evaluation."""
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    env, actor = normalised_pendulum(), gaussian_actor()
    env.set_seed(1)
    collector = Collector(env, actor, frames_per_batch=20, total_frames=160)
    optimiser = torch.optim.Adam(actor.parameters(), 1e-2)
    evaluator = (
        Evaluator(train_env=collector, num_trajectories=2, max_steps=20, **{"policy": actor, **options})
        if schedule
        else None
    )
    for index, batch in enumerate(collector):
        for _ in range(3):
            if schedule == "constantly" or (schedule and index % 4 == 0):
                evaluator.trigger_eval(actor)
            noise = np.random.rand() + random.random()
            loss = (actor.get_dist(batch).rsample() * noise + batch["action"]).square().mean()
            optimiser.zero_grad(), loss.backward(), optimiser.step()
    if evaluator:
        with evaluator:
            pass
        assert evaluator.run.results and not evaluator.run.failures
    norm = collector.env.transform[0]
    numbers = [tensor.tolist() for tensor in (*actor.parameters(), norm.loc["observation"], norm.scale["observation"])]
    collector.shutdown()
    return numbers, generator_states(), [module.training for module in actor.modules()]


@pytest.fixture(scope="module")
def never_evaluated():
    pendulum().close()  # a process's first GymEnv imports Stable-Baselines3, and so rich, which draws from random
    return train(None)


@pytest.mark.parametrize("schedule", ["sometimes", "constantly"])
@pytest.mark.parametrize("exploration", ["deterministic", "random"])
@pytest.mark.parametrize("path", ["fast", "fast env", "general"])
def test_training_ends_bit_for_bit_the_same(never_evaluated, schedule, exploration, path):
    def make_env():
        env = pendulum(VecNormV2(["observation"]), *forcing(path))
        torch.rand(3)  # as building some envs does
        return env

    assert train(schedule, env=make_env, exploration_type=exploration) == never_evaluated


def test_a_policy_factory_and_metrics_fn_draw_privately(never_evaluated):
    options = {
        "policy": None,
        "policy_factory": lambda _: gaussian_actor(),
        "metrics_fn": lambda _: {"x": torch.rand(())},
    }
    assert train("constantly", env=normalised_pendulum, **options) == never_evaluated


@pytest.mark.parametrize("path", ["fast", "fast env", "general"])
def test_sampling_repeats_exactly_and_really_samples(evaluator_for, path):
    actor = gaussian_actor()

    def returns(**options):
        evaluator = evaluator_for(partial(on_path, path), actor, num_trajectories=6, **options)
        first, second = evaluator.evaluate().returns.tolist(), evaluator.evaluate().returns.tolist()
        assert first == second
        return first

    assert returns(exploration_type="random") == returns(exploration_type=ExplorationType.RANDOM) != returns()


def test_an_env_that_seeds_the_global_generator_leaves_it_as_it_was(evaluate):
    policy, expected = linear(), walk_returns(3)
    before = generator_states()
    result = evaluate(Walk, policy, num_trajectories=3)
    assert generator_states() == before and result.returns == pytest.approx(expected)
    assert "seeds torch's global generator" in result.notes[0]


def test_the_first_evaluation_of_a_process_draws_nothing_from_pythons_generator():
    program = """
import random, torch, rleval_nb
evaluator = rleval_nb.Evaluator
random.seed(0)
evaluator("CartPole-v1", torch.nn.Linear(4, 2), num_trajectories=1).evaluate()
assert random.random() == random.Random(0).random()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class UsesNumpy(Countdown):
    def noise(self):
        return np.random.normal()

    def step(self, action):
        return super().step(action + self.noise())


class UsesRandom(nn.Module):
    def forward(self, observation):
        return observation[:, :1] + random.random()


@pytest.mark.parametrize(
    ("env", "policy", "name"),
    [(UsesNumpy, linear(), "np.random.normal"), (Countdown, wrapped(UsesRandom()), "random.random")],
)
def test_a_global_generator_that_cannot_be_isolated_is_named(evaluate, env, policy, name):
    warning = evaluate(env, policy, num_trajectories=1).warnings[0]
    assert name in warning and "backend='process'" in warning


def test_modes_leak_in_neither_direction(evaluator_for):
    gate, actor = Gate(), gaussian_actor()
    evaluator = evaluator_for(lambda: on_path("general", env=gate.env), actor, num_trajectories=1)
    gate.opened.set()
    expected = evaluator.evaluate().mean
    gate.opened.clear(), gate.entered.clear()
    with set_exploration_type(ExplorationType.RANDOM), set_skip_existing(True):
        evaluator.trigger_eval()
        gate.wait_until_entered()
        assert exploration_type() is ExplorationType.RANDOM and torch.is_grad_enabled()
        assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        gate.opened.set()
        assert evaluator.wait().mean == expected


def test_a_parallel_env_leaves_torchs_thread_count_alone(evaluator_for):
    evaluator = evaluator_for(lambda: ParallelEnv(2, transformed, mp_start_method="fork"), linear(), num_trajectories=2)
    evaluator.evaluate()
    evaluator.shutdown()
    counts = []
    fresh = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    fresh.start(), fresh.join()
    assert counts == [torch.get_num_threads()] == [1]


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="lists the process's threads as Linux does")
def test_the_evaluation_thread_keeps_to_torchs_thread_count(evaluate):
    before, work, helpers = set(os.listdir("/proc/self/task")), torch.ones(64, 64), []

    class Computing(Countdown):
        def step(self, action):
            nn.functional.linear(work, work, work[0]).tanh()
            known = before | {str(thread.native_id) for thread in threading.enumerate()}
            helpers.append(set(os.listdir("/proc/self/task")) - known)
            return super().step(action)

    evaluate(Computing, linear(), num_trajectories=1)
    assert helpers == [set()] * 4  # two steps, played twice
