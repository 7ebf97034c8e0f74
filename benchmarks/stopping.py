"""How often a policy that is below the target stops training: under should_stop, and at the first mean to reach it.

A run has 50 evaluations of 20 episodes by a real evaluator. The policy's true mean never changes. Each update changes
which seeds go well, as it does in training, and so each evaluation is a new draw.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from benchmarks.timing import Figure
from rleval_nb import Evaluator

RUNS, EVALUATIONS, TARGET = 200, 50, 475

Draw = Callable[[np.random.Generator], float]


def _normal(mean: float) -> Draw:
    return lambda generator: generator.normal(mean, 50)


def _falling(share: float) -> Draw:
    return lambda generator: 200 if generator.random() < share else 500


POLICIES = {
    "mean 450, sd 50": _normal(450),
    "mean 465, sd 50": _normal(465),
    "mean 470, sd 50": _normal(470),
    "mean 474, sd 50": _normal(474),
    "mean 455: 500, or 200 in 15%": _falling(0.15),
    "mean 470: 500, or 200 in 10%": _falling(0.10),
    "mean 485, sd 50 (above the target)": _normal(485),
    "mean 500, sd 50 (above the target)": _normal(500),
}


class Lottery(gym.Env[Any, Any]):
    """One step, whose reward follows from the seed and the action."""

    observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, draw: Draw) -> None:
        self._draw, self._seed = draw, 0

    def reset(self, *, seed: int | None = None, options: object = None) -> Any:
        self._seed = seed or 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> Any:
        return np.zeros(1, np.float32), self._draw(np.random.default_rng([self._seed, int(action[0])])), True, False, {}


def _stops(draw: Draw, run: int) -> tuple[int | None, bool]:
    """After how many evaluations should_stop was true, and whether any mean had reached the target."""
    policy = nn.Linear(1, 1)
    with Evaluator(partial(Lottery, draw), policy, keep_mb=0) as evaluator:
        has_reached = False
        for number in range(1, EVALUATIONS + 1):
            policy.bias.data.fill_(run * EVALUATIONS + number)
            has_reached |= evaluator.evaluate(step=number).mean >= TARGET
            evaluator.should_stop(TARGET), evaluator.wait()
            if evaluator.should_stop(TARGET):
                return number, has_reached
    return None, has_reached


def figures() -> Iterator[Figure]:
    for name, draw in POLICIES.items():
        ours, naive = zip(*(_stops(draw, run) for run in range(RUNS)), strict=True)
        stopped = [each for each in ours if each is not None]
        yield Figure(f"Stopping, {name}: the first mean to reach {TARGET} (% of runs)", 100 * sum(naive) / RUNS)
        yield Figure(f"Stopping, {name}: should_stop (% of runs)", 100 * len(stopped) / RUNS)
        if "above" in name:
            yield Figure(f"Stopping, {name}: evaluations until should_stop, median", float(np.median(stopped)))
