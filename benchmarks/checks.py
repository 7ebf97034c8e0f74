"""What the checks add to an evaluator's first 20 evaluations."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import permutations
from typing import Any
from unittest import mock

import gymnasium as gym
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import VmasEnv

from benchmarks.tasks import Task, new_weights, own_actor
from benchmarks.timing import Figure, median_ratio
from rleval_nb import Evaluator
from rleval_nb.checks.base import Check
from rleval_nb.checks.registry import CHECKS

EVALUATIONS = 20


@contextmanager
def _only(keeps: Callable[[type[Check]], bool]) -> Iterator[None]:
    kinds, CHECKS[:] = list(CHECKS), list(filter(keeps, CHECKS))
    try:
        with mock.patch("rleval_nb.checks.inspection.Schedule.is_due", lambda *_: False):
            yield
    finally:
        CHECKS[:] = kinds


@contextmanager
def _unchecked() -> Iterator[None]:
    """Also without what is only gathered for the checks: accounts of rewards, and fingerprints."""
    with (
        _only(lambda _: False),
        mock.patch("rleval_nb.envs.layout.Layout.may_change_rewards", False),
        mock.patch("rleval_nb.agents.base.outside_state", lambda *_: {}),
        mock.patch("rleval_nb.engine.scoring.checksum", lambda _: None),
    ):
        yield


_MODES: dict[str, Any] = {
    "all": nullcontext,
    "cheap": lambda: _only(lambda kind: not kind.is_costly),
    "none": _unchecked,
}


def _times(make: Callable[[], Evaluator], update: Callable[[], object], turn: int) -> list[dict[str, float]]:
    """The evaluators take turns, so that a change in the machine's speed cancels."""
    evaluators, times, orders = {}, list[dict[str, float]](), list(permutations(_MODES))
    for name, mode in _MODES.items():
        with mode():
            evaluators[name] = make()
    for step in range(1 if turn else EVALUATIONS):  # the costly checks are in the first, so that is repeated
        update()
        times.append({})
        for name in orders[(turn + step) % len(orders)]:
            if step == 0:
                gc.collect()
            with _MODES[name]():
                start = time.perf_counter()
                result = evaluators[name].evaluate(step=step)
                times[-1][name] = time.perf_counter() - start
            assert ("It repeats" in result.provenance["checks"]) == (name == "all")
            assert "check-failed" not in "".join(result.notes)
    for evaluator in evaluators.values():
        evaluator.shutdown()
    return times


def _cleanrl() -> gym.Env[Any, Any]:
    env = gym.wrappers.ClipAction(gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1")))
    return gym.wrappers.TransformReward(gym.wrappers.NormalizeReward(env), lambda reward: max(-10, min(10, reward)))


class _Logged(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        self.last = self.env.step(action)
        return self.last


def _wrapped() -> gym.Env[Any, Any]:
    return _Logged(gym.make("Pendulum-v1"))


def _setups() -> Iterator[tuple[str, Callable[[], Evaluator], Callable[[], object], int]]:
    for name, rounds in (("Pendulum-v1", 24), ("HalfCheetah-v5", 6), ("CartPole-v1", 24)):
        task = Task(name)
        yield (
            name[:-3],
            partial(Evaluator, task.env, task.actor, train_env=task.training),
            partial(new_weights, task.actor),
            rounds,
        )
    task = Task("Pendulum-v1")
    make = partial(Evaluator, train_env=task.training)
    yield "Pendulum, a module of one's own", partial(make, task.env, own_actor()), bool, 24
    yield "Pendulum, the general path", partial(make, task.general_env, task.actor, max_steps=50), bool, 12
    network = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    yield "Pendulum, reward wrappers", partial(Evaluator, _cleanrl, network, train_env=_cleanrl()), bool, 24
    yield "Pendulum, a wrapper of one's own", partial(Evaluator, _wrapped, network, train_env=_wrapped()), bool, 24
    layers = nn.Sequential(nn.Linear(18, 64), nn.Tanh(), nn.Linear(64, 2), nn.Tanh())
    team = TensorDictModule(layers, [("agents", "observation")], [("agents", "action")])
    navigation = partial(VmasEnv, "navigation", num_envs=20, max_steps=100, n_agents=3)
    yield "VMAS", partial(Evaluator, navigation, team), bool, 12


def figures() -> Iterator[Figure]:
    for name, make, update, rounds in _setups():
        with make() as evaluator:  # imports and caches are no cost of either side
            evaluator.evaluate()
        times = [_times(make, update, turn) for turn in range(rounds)]
        # Two totals differ by more noise than the checks cost, so each part is a median of its own.
        firsts, later = [each[0] for each in times], [step for each in times for step in each[1:]]
        first, rest = (statistics.median(each["none"] for each in part) for part in (firsts, later))
        total, rest = first + (EVALUATIONS - 1) * rest, (EVALUATIONS - 1) * rest
        costly = first * (median_ratio(firsts, "all", "cheap") - 1)
        both = first * (median_ratio(firsts, "all", "none") - 1) + rest * (median_ratio(later, "all", "none") - 1)
        yield Figure(f"{name}: the costly checks add (%)", 100 * costly / total, "<= 3")
        yield Figure(f"{name}: all checks add (%)", 100 * both / total)
