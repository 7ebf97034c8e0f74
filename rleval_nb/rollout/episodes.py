"""The episode loop, which every kind of agent and env and every back end shares."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from rleval_nb.adapters.isolation import Draws, Stream
from rleval_nb.agents.base import Agent
from rleval_nb.envs import accounts
from rleval_nb.envs.base import EnvBatch
from rleval_nb.envs.batch import Batch, Step
from rleval_nb.envs.games import Account
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import SUCCESS_FIELDS, Key, key_label, key_parts
from rleval_nb.rollout.costs import ENV, POLICY
from rleval_nb.rollout.rules import SILENT, SUCCESS, UNMEASURED, NotFinite, Rules, final_flags

_MAX_SEED = 2**63


@dataclass
class Episode:
    index: int
    record: tuple[float, ...]  # the fields of records.EPISODE
    agent_returns: Mapping[str, np.ndarray]
    steps: Any = None  # its transitions, for metrics_fn
    unmeasured: tuple[str, ...] = ()  # the success fields of the record that the env left open
    account: Account | None = None
    is_recorded: bool = False  # whether a recorder's figure has replaced the sum
    final_info: Mapping[str, bool] = field(default_factory=dict)  # the flags that the agent's kind reports
    figures: dict[str, float] = field(default_factory=dict)  # of info_metrics

    @property
    def total(self) -> float:
        return self.record[1]

    @property
    def length(self) -> int:
        return int(self.record[2])


class Observer(Protocol):
    """Watches episodes, and changes nothing. ``live`` marks the rows that count."""

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        """After the reset and after each step. In the end no row is live."""
        return None

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        return None

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        return None


def headline(rewards: Sequence[np.ndarray], row: int) -> float:
    """The mean over all agents."""
    is_single = len(rewards) == rewards[0].shape[1] == 1
    return float(rewards[0][row, 0] if is_single else np.concatenate([each[row] for each in rewards]).mean())


def _by_group(keys: Sequence[Key], totals: Sequence[np.ndarray], row: int) -> dict[str, np.ndarray]:
    return {
        ".".join(key_parts(key)[:-1]) or key_label(key): total[row].copy()
        for key, total in zip(keys, totals, strict=True)
        if not isinstance(key, str) or total.shape[1] > 1 or len(totals) > 1
    }


def _recorded(account: Account | None, total: float) -> float | None:
    """The figure of the env's own Monitor or RecordEpisodeStatistics, which wins where it differs."""
    figure = account.recorder.recorded if account and account.recorder else None
    return figure if account and figure is not None and account.differ(figure, total) else None


@dataclass(frozen=True, kw_only=True)
class EnvironmentLoop:
    agent: Agent
    envs: EnvBatch
    rules: Rules
    draws: Draws
    check_cancelled: Callable[[], None]
    observers: Sequence[Observer]
    seed: int
    seeds_each_row: bool  # otherwise the env takes the first row's seed for all
    hides_last_observation: bool
    keeps_accounts: bool
    seconds: MutableMapping[str, float]  # it adds those of ENV and POLICY

    def _hooks(self, name: str) -> list[Callable[..., None]]:
        hooks = (getattr(observer, name) for observer in self.observers)
        return [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(Observer, name)]

    def _act(self, batch: Batch, live: np.ndarray) -> None:
        self.agent.waiting = live if self.envs.skips_finished_rows else np.ones_like(live)
        try:
            start = perf_counter()
            self.agent.act(batch, self.envs.infos)
            self.seconds[POLICY] += perf_counter() - start
        except EvaluationError:
            raise
        except Exception as error:
            raise EvaluationError(f"The policy raised {message_of(error)}\n{self.agent.advice(len(live))}") from error
        self.rules.check_actions(batch, live)

    def play(self, first: int, live: np.ndarray) -> Iterator[Episode]:
        """Plays a round whose row 0 is episode ``first``. Yields each as it ends, and nothing after that counts."""
        agent, envs, rules, draws = self.agent, self.envs, self.rules, self.draws
        on_observation, on_action, on_step = map(self._hooks, ("on_observation", "on_action", "on_step"))
        live, remaining, step_number, seconds = live.copy(), int(live.sum()), 0, self.seconds
        seeds = [(self.seed + first + row) % _MAX_SEED for row in range(len(live))]
        recorded = seeds if self.seeds_each_row else seeds[:1] * len(live)
        totals: list[np.ndarray] = []
        best, last = np.full(len(live), SILENT), np.full(len(live), SILENT)
        try:
            draws.start_env(seeds[0])
            start, batch = perf_counter(), envs.reset(seeds, live)
            seconds[ENV] += perf_counter() - start
            if self.keeps_accounts:
                envs.by_row(np.flatnonzero(live).tolist(), accounts.open_all)
            env_stream, agent_stream = draws.stream, Stream.for_policy(seeds[0])
            draws.stream = agent_stream
            agent.start(batch)
            rules.check_observations(batch, live)
            for hook in on_observation:
                hook(batch, live)
            for step_number in count():
                self.check_cancelled()
                draws.stream = agent_stream
                self._act(batch, live)
                for hook in on_action:
                    hook(batch, live)
                draws.stream = env_stream
                start, step = perf_counter(), envs.step(batch, live)
                seconds[ENV] += perf_counter() - start
                agent.observe(step)
                batch, at_cap = step.observation, step_number + 1 == rules.cap
                if may_end := at_cap or rules.may_be_done(step.outcome):
                    done, terminated, truncated = rules.flags(step.outcome, len(live))
                rules.check_observations(batch, live & ~done if may_end and self.hides_last_observation else live)
                rewards = rules.rewards(step, live)
                totals = totals or [np.zeros(reward.shape) for reward in rewards]
                for running, reward in zip(totals, rewards, strict=True):
                    running += reward  # a row's total is read when it ends
                if (success := rules.success(step.outcome, envs.infos)) is not None:
                    best, last = np.maximum(best, success), success
                for hook in on_step:
                    hook(step, rewards, live)
                if may_end:
                    ended = (live if at_cap else done & live).nonzero()[0].tolist()
                    found = envs.by_row(ended, accounts.read) if self.keeps_accounts else {}
                    for row in ended:
                        live[row], remaining = False, remaining - 1
                        total, account = headline(totals, row), found.get(row)
                        figure, verdicts = _recorded(account, total), (best[row], last[row])
                        flags = terminated[row], truncated[row] or at_cap, *(each == SUCCESS for each in verdicts)
                        yield Episode(
                            first + row,
                            (recorded[row], total if figure is None else figure, step_number + 1, *map(bool, flags)),
                            _by_group(rules.reward_keys, totals, row),
                            unmeasured=tuple(compress(SUCCESS_FIELDS, (each == UNMEASURED for each in verdicts))),
                            account=account,
                            is_recorded=figure is not None,
                            final_info=final_flags(envs.infos()[row], agent.final_info) if agent.final_info else {},
                        )
                for hook in on_observation:
                    hook(batch, live)
                if not remaining:
                    return
        except NotFinite as error:
            culprit = "policy" if error.what == "action" else "env or its transforms"
            raise EvaluationError(
                f"The {error.what} '{key_label(error.key)}' is not finite in episode {first + error.row} "
                f"(seed {recorded[error.row]}) at step {step_number}, counting from 0. "
                f"Look for a NaN or an overflow in the {culprit}."
            ) from None
