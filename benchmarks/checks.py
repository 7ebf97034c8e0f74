"""What the checks add to an evaluator's first 20 evaluations, over the same evaluations with no check at all."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
from torch import nn
from torchrl.envs import VmasEnv

from benchmarks.speed import Task, own_actor
from benchmarks.timing import Figure
from rleval_nb import Evaluator
from rleval_nb.checks.registry import CHECKS

EVALUATIONS = 20


@contextmanager
def _unchecked() -> Iterator[None]:
    """Also without what is only gathered for the checks: accounts of rewards, and fingerprints."""
    kinds, CHECKS[:] = list(CHECKS), []
    try:
        with (
            mock.patch("rleval_nb.envs.layout.Layout.may_change_rewards", False),
            mock.patch("rleval_nb.checks.inspection.Schedule.is_due", return_value=False),
            mock.patch("rleval_nb.snapshot.capture.outside_state", return_value={}),
            mock.patch("rleval_nb.engine.scoring.fingerprints", return_value={}),
        ):
            yield
    finally:
        CHECKS[:] = kinds


def _ratio(make: Callable[[], Evaluator], update: Callable[[], object], order: list[bool]) -> float:
    """The two evaluators take turns, so that a change in the machine's speed cancels."""
    modes: dict[bool, Any] = {True: nullcontext, False: _unchecked}
    evaluators, totals = {}, dict.fromkeys(modes, 0.0)
    for checked in order:
        with modes[checked]():
            evaluators[checked] = make()
    for step in range(EVALUATIONS):
        update()
        for checked in order[:: (-1) ** step]:
            with modes[checked]():
                start = time.perf_counter()
                result = evaluators[checked].evaluate(step=step)
                totals[checked] += time.perf_counter() - start
            assert bool(result.provenance["checks"]) == checked and "check-failed" not in "".join(result.notes)
    for evaluator in evaluators.values():
        evaluator.shutdown()
    return totals[True] / totals[False]


def _cleanrl() -> gym.Env[Any, Any]:
    env = gym.wrappers.ClipAction(gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1")))
    return gym.wrappers.TransformReward(gym.wrappers.NormalizeReward(env), lambda reward: max(-10, min(10, reward)))


def _setups() -> Iterator[tuple[str, Callable[[], Evaluator], Callable[[], object], int]]:
    for name, rounds in (("Pendulum-v1", 15), ("HalfCheetah-v5", 3), ("CartPole-v1", 31)):
        task = Task(name)
        yield name[:-3], partial(Evaluator, task.env, task.actor, train_env=task.training), task.new_weights, rounds
    task = Task("Pendulum-v1")
    make = partial(Evaluator, train_env=task.training)
    yield "Pendulum, a module of one's own", partial(make, task.env, own_actor()), bool, 11
    yield "Pendulum, the general path", partial(make, task.general_env, task.actor, max_steps=50), bool, 3
    network = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    yield "Pendulum, reward wrappers", partial(Evaluator, _cleanrl, network, train_env=_cleanrl()), bool, 9
    team = nn.Sequential(nn.Linear(18, 64), nn.Tanh(), nn.Linear(64, 2), nn.Tanh())
    navigation = partial(VmasEnv, "navigation", num_envs=20, max_steps=100, n_agents=3)
    yield "VMAS", partial(Evaluator, navigation, team), bool, 3


def figures() -> Iterator[Figure]:
    for name, make, update, rounds in _setups():
        with make() as evaluator:  # imports and caches are no cost of either side
            evaluator.evaluate()
        ratios = [_ratio(make, update, [index % 2 == 0, index % 2 == 1]) for index in range(rounds)]
        yield Figure(f"{name}: the checks add (%)", 100 * (statistics.median(ratios) - 1), "<= 3")
