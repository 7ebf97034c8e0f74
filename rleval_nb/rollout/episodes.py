"""The episode loop, which every path and every back end shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from rleval_nb.adapters.torch_draws import unredirected
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label, key_parts
from rleval_nb.rollout.batch import Batch, NotFinite, Step, check_finite
from rleval_nb.rollout.inputs import Moments
from rleval_nb.rollout.job import Episode, Job

_MAX_SEED = 2**63


@dataclass(frozen=True)
class Round:
    first: int  # the episode in row 0
    live: np.ndarray


def plan_rounds(job: Job, width: int, rows_run_apart: bool) -> Iterator[Round]:
    """The rounds of this worker. Each episode keeps its row however the work is shared out."""
    worker, workers = job.share
    mine = np.zeros(-(-job.settings.num_trajectories // width) * width, bool)
    if job.replay is not None:
        mine[job.replay] = True
    elif rows_run_apart:
        mine[
            worker * job.settings.num_trajectories // workers : (worker + 1) * job.settings.num_trajectories // workers
        ] = True
    else:
        mine[: job.settings.num_trajectories] = np.arange(job.settings.num_trajectories) // width % workers == worker
    for number, live in enumerate(mine.reshape(-1, width)):
        if live.any():
            yield Round(number * width, live)


@dataclass(frozen=True)
class Probe:
    """Where a normaliser's output is among the policy's inputs."""

    key: Key
    columns: slice | None
    shape: tuple[int, ...]
    moments: Moments

    def measure(self, batch: Batch, live: np.ndarray | None) -> None:
        values = batch.input(self.key)
        if values is not None and self.columns is not None:
            values = values[..., self.columns]
        if values is not None and values.shape[values.ndim - len(self.shape) :] == self.shape:
            self.moments.add(values.copy() if live is None else values[live])


@dataclass(frozen=True)
class Rules:
    reward_keys: Sequence[Key]
    cap: int | None
    seeds_each_row: bool
    keeps_steps: bool
    probes: Sequence[Probe] = ()
    watch: Callable[[Step | None], None] | None = None  # after the reset, and after each step


def headline(rewards: Sequence[np.ndarray], row: int) -> float:
    """The mean over all agents."""
    return float(
        rewards[0][row, 0]
        if len(rewards) == rewards[0].shape[1] == 1
        else np.concatenate([r[row] for r in rewards]).mean()
    )


def _group(key: Key) -> str:
    return ".".join(key_parts(key)[:-1]) or key_label(key)


class _Transitions:
    """The steps of a round. They are stacked for all rows at once, since indexing each one is slow."""

    def __init__(self) -> None:
        self.recent: list[Any] = []
        self._stretches: list[Any] = []

    def of_row(self, row: int, capped: bool) -> Any:
        with unredirected():
            if self.recent:
                self._stretches.append(torch.stack(self.recent, 1))
                self.recent = []
            steps: Any = torch.cat([stretch[row] for stretch in self._stretches])
            for flag in ("done", "truncated") if capped else ():
                flags = steps.get(("next", flag), torch.zeros(len(steps), 1, dtype=torch.bool)).clone()
                flags[-1] = True
                steps.set(("next", flag), flags)
            return steps.cpu()


def play(batch: Batch, this_round: Round, seed: int, rules: Rules) -> Iterator[Episode]:
    """Yields each episode of the round as it ends. Nothing after its end counts."""
    live = this_round.live.copy()
    width, remaining, step_number = len(live), int(live.sum()), 0
    seeds = [(seed + this_round.first + row) % _MAX_SEED for row in range(width)]
    totals: list[np.ndarray] = []
    succeeded = np.zeros(width, bool)
    transitions = _Transitions()
    try:
        batch.start(seeds, live)
        if rules.watch:
            rules.watch(None)
        for step_number in count():
            for probe in rules.probes:
                probe.measure(batch, None if remaining == width else live)
            step = batch.step(live)
            totals = totals or [np.zeros(reward.shape) for reward in step.rewards]
            for key, total, reward in zip(rules.reward_keys, totals, step.rewards, strict=True):
                check_finite(reward, live, key, "reward")
                total += reward  # a row's total is read when it ends
            if step.success is not None:
                succeeded |= step.success
            if rules.keeps_steps:
                transitions.recent.append(batch.transition())
            if rules.watch:
                rules.watch(step)
            at_cap = step_number + 1 == rules.cap
            if not (at_cap or np.count_nonzero(step.done)):
                continue
            for row in (live if at_cap else step.done & live).nonzero()[0].tolist():
                live[row] = False
                remaining -= 1
                record = (
                    seeds[row if rules.seeds_each_row else 0],
                    headline(totals, row),
                    step_number + 1,
                    bool(step.terminated[row]),
                    bool(step.truncated[row]) or at_cap,
                    bool(succeeded[row]),
                    step.success is not None and bool(step.success[row]),
                )
                groups = {
                    _group(key): total[row].copy()
                    for key, total in zip(rules.reward_keys, totals, strict=True)
                    if not isinstance(key, str) or total.shape[1] > 1 or len(totals) > 1
                }
                steps = transitions.of_row(row, at_cap) if rules.keeps_steps else None
                yield Episode(this_round.first + row, record, groups, steps)
            if not remaining:
                return
    except NotFinite as error:
        raise EvaluationError(
            f"The {error.what} '{key_label(error.key)}' is not finite in episode {this_round.first + error.row} "
            f"(seed {seeds[error.row if rules.seeds_each_row else 0]}) at step {step_number}, counting from 0. "
            f"Look for a NaN or an overflow in the {'policy' if error.what == 'action' else 'env or its transforms'}."
        ) from None
