"""What evaluation costs the training, and how that scales."""

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from benchmarks.tasks import EPISODES, Task
from benchmarks.timing import Figure, median_ratio, seconds
from rleval_nb import Evaluator


def _training() -> Iterator[Figure]:
    task = Task("Pendulum-v1")
    optimiser = torch.optim.Adam(task.actor.parameters(), 1e-4)

    def block() -> None:
        with torch.no_grad():
            batch = task.training.rollout(400, task.actor, break_when_any_done=False)
        for _ in range(100):
            optimiser.zero_grad()
            task.actor.get_dist(batch).log_prob(batch["action"]).mean().neg().backward()
            optimiser.step()

    def block_with(evaluator: Evaluator) -> None:
        evaluator.trigger_eval()
        block()
        evaluator.wait()

    with ExitStack() as cleanup:
        actions = {}
        for backend in ("thread", "process"):
            evaluator = cleanup.enter_context(Evaluator(task.env, task.actor, train_env=task.training, backend=backend))
            evaluator.dashboard()
            evaluator.evaluate()
            actions[backend] = partial(block_with, evaluator)
        # A block's own time varies by more than an evaluation adds, so each is set against both its neighbours.
        rounds, after = [], seconds(block)
        for name, action in list(actions.items()) * 81:
            before, measured, after = after, seconds(action), seconds(block)
            rounds.append({name: measured, "alone": (before + after) / 2})
    yield Figure("Training block alone (ms)", 1e3 * statistics.median(each["alone"] for each in rounds))
    for backend, target in (("thread", "<= 1.15"), ("process", "<= 1.05")):
        yield Figure(
            f"Block plus one evaluation, over the block: {backend}", median_ratio(rounds, backend, "alone"), target
        )


def _calls() -> Iterator[Figure]:
    with Evaluator("Pendulum-v1", nn.Linear(3, 1), every=10**9) as evaluator:
        evaluator.dashboard()
        yield Figure(
            "tick with nothing due (µs)", 10 * seconds(lambda: any(map(evaluator.tick, range(100_000)))), "<= 5"
        )
    large = nn.Sequential(nn.Linear(3, 1000), *(nn.Linear(1000, 1000) for _ in range(10)), nn.Linear(1000, 1))
    with Evaluator("Pendulum-v1", large, num_trajectories=1, max_steps=1) as evaluator:
        clones = []  # each lives until the next is made, as a snapshot that is not among the best does
        actions: dict[str, Callable[[], object]] = {
            "clone": lambda: clones.append([parameter.detach().clone() for parameter in large.parameters()]),
            "trigger": evaluator.trigger_eval,
        }
        rounds: list[dict[str, float]] = []
        for index in range(101):
            # Whichever goes first gets the freed memory, and fresh pages cost several times the copy.
            rounds.append({})
            for name in sorted(actions, reverse=index % 2 == 1):
                rounds[-1][name] = seconds(actions[name])
                evaluator.wait()
                del clones[:-1]
    yield Figure("trigger_eval over a plain clone, 10M parameters", median_ratio(rounds, "trigger", "clone"), "<= 1.5")


def _scaling() -> Iterator[Figure]:
    task = Task("Pendulum-v1")
    make = partial(Evaluator, task.env, task.actor, train_env=task.training)
    with make() as few, make(num_trajectories=200) as many:
        few.evaluate(), many.evaluate()
        rounds = [{"few": seconds(few.evaluate), "many": seconds(many.evaluate)} for _ in range(5)]
    yield Figure("Time for ten times the episodes", median_ratio(rounds, "many", "few"), "<= 11")

    def evaluations(count: int) -> float:
        with make(num_trajectories=1, max_steps=20) as evaluator:
            evaluator.evaluate()
            return seconds(lambda: [evaluator.evaluate() for _ in range(count)])

    rounds = [{"few": evaluations(50), "many": evaluations(500)} for _ in range(5)]
    yield Figure("Time for ten times the evaluations", median_ratio(rounds, "many", "few"), "<= 11")


@cache
def _cheetah() -> gym.Env[Any, Any]:
    return gym.make("HalfCheetah-v5", disable_env_checker=True)


def _bare_episodes(count: int) -> None:
    env, action = _cheetah(), np.zeros(6, np.float32)
    for seed in range(count):
        env.reset(seed=seed)
        for _ in range(1000):
            env.step(action)


def _workers() -> Iterator[Figure]:
    """Bare envs in the same rounds show what the machine's second core is worth at that moment."""
    task = Task("HalfCheetah-v5")
    make = partial(Evaluator, task.env, task.actor, train_env=task.training, backend="process")
    with make() as one, make(num_workers=2) as two, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        actions: dict[str, Callable[[], object]] = {
            "one": one.evaluate,
            "two": two.evaluate,
            "bare one": lambda: list(pool.map(_bare_episodes, [EPISODES])),
            "bare two": lambda: list(pool.map(_bare_episodes, [EPISODES // 2] * 2)),
        }
        rounds = [{name: seconds(action) for name, action in actions.items()} for _ in range(11)][2:]
    yield Figure("HalfCheetah: speed-up from one worker process to two", median_ratio(rounds, "one", "two"))
    yield Figure("HalfCheetah: the same for bare envs", median_ratio(rounds, "bare one", "bare two"))


ROWS = {"training": _training, "calls": _calls, "scaling": _scaling, "workers": _workers}
