"""The callback for Stable-Baselines3's ``learn``. No other module imports that library before it has to."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger

from rleval_nb import stats
from rleval_nb.adapters import sb3
from rleval_nb.records import Evaluation
from rleval_nb.result import all_metrics, info_figures, success_flags
from rleval_nb.run.journal import Journal
from rleval_nb.training.vec_steps import VecStep

_BOOKKEEPING = (
    "eval/",
    "time/total_timesteps",
    "time/time_elapsed",
    "time/iterations",
    "time/episodes",
    "train/n_updates",
)
_PRINTED_LENGTH = 36  # the printed table cuts longer keys short, and raises if two are then alike


def _scalars(evaluation: Evaluation) -> dict[str, float]:
    """Under EvalCallback's keys. For it, an episode is a success if its last step is."""
    scalars = {"eval/mean_reward": evaluation.mean, "eval/mean_ep_length": float(evaluation.episodes["length"].mean())}
    flags = success_flags(evaluation).get("success_rate_at_end")
    rate = evaluation.metrics.get("is_success") if flags is None else float(flags.mean())
    return scalars if rate is None else scalars | {"eval/success_rate": rate}


def _task_scalars(evaluation: Evaluation) -> dict[str, float]:
    """What EvalCallback has no key for goes under the result's."""
    own = {f"eval/{name}": stats.mean(values) for name, values in info_figures(evaluation).items()}
    for each in evaluation.other_tasks:
        own |= {f"eval/{each.task}/{name}": value for name, value in all_metrics(each).items() if name != "step"}
    return own


class Calls(NamedTuple):
    begin: Callable[[object], None]
    tick: Callable[..., None]
    should_stop: Callable[[], bool]
    end: Callable[[int], None]


class _Scalars(KVWriter):
    """Collects each number that the model's logger gets, once: when it is dumped, or before if that is seen."""

    def __init__(self, logger: Logger, owner: object) -> None:
        self._logger, self._updates, self.owner = logger, 0, id(owner)
        self._seen: dict[str, object] = {}
        self.new: dict[str, Any] = {}
        self.close()  # one may be left from a learn() that raised
        logger.output_formats = [*logger.output_formats, self]

    def _note(self, key_values: dict[str, Any]) -> None:
        updates, self._updates = self._updates, key_values.get("train/n_updates", self._updates)
        for name, value in key_values.items():
            is_new = value is not self._seen.get(name) or (updates != self._updates and name.startswith("train/"))
            if is_new and isinstance(value, numbers.Real) and not name.startswith(_BOOKKEEPING):
                self.new[name] = self._seen[name] = value

    def write(self, key_values: dict[str, Any], key_excluded: object = None, step: int = 0) -> None:
        """The logger forgets what it dumps, so the same number after that is a new one."""
        self._note(key_values)
        self._seen = {name: value for name, value in self._seen.items() if name not in key_values}

    def take(self) -> dict[str, Any] | None:
        new, self.new = self.new, {}
        return new or None

    def look(self) -> None:
        self._note(self._logger.name_to_value)

    def close(self) -> None:
        others = (e for e in self._logger.output_formats if not (isinstance(e, _Scalars) and e.owner == self.owner))
        self._logger.output_formats = list(others)


class EvaluatorCallback(BaseCallback):
    """Ticks at each step, stops training, evaluates the final policy, and writes results to the model's logger."""

    def __init__(self, journal: Journal, calls: Calls) -> None:
        super().__init__()
        self._journal, self._calls = journal, calls
        self._seen = 0
        self._start: bool | None = None

    def _log(self) -> None:
        """On the training thread, because a logger has no lock."""
        new = self._journal.history.evaluations[self._seen :]
        self._seen += len(new)
        for evaluation in (each for each in new if each.confirms is None and not (each.aside or each.counted)):
            with self._journal.reporting("The model's logger"), sb3.own_row(logger := self.logger):
                for name, value in (_task_scalars(evaluation) | _scalars(evaluation)).items():
                    logger.record(name, value, exclude=("stdout", "log") if len(name) > _PRINTED_LENGTH else None)
                logger.record("time/total_timesteps", evaluation.step, exclude="tensorboard")
                logger.dump(evaluation.step)

    def _on_training_start(self) -> None:
        self._calls.begin(self.model)
        self._seen = len(self._journal.history.evaluations)
        self._scalars, self._start = _Scalars(self.logger, self._journal), bool(np.all(self.model._last_episode_starts))
        self._start &= self.num_timesteps == 0 or sb3.is_on_policy(self.model)  # others never update those

    def _on_rollout_start(self) -> None:
        """The update has just been logged."""
        self._scalars.look()
        if self._start is None and (scalars := self._scalars.take()):
            self._calls.tick(self.num_timesteps, scalars=scalars)

    def _on_step(self) -> bool:
        found: Any = [self.locals.get(name) for name in ("rewards", "dones", "infos")]
        batch = None if any(each is None for each in found) else VecStep(self.model, self._start, *found)
        self._start = None
        self._calls.tick(self.num_timesteps, batch, self._scalars.take())
        if len(self._journal.history.evaluations) > self._seen:
            self._log()
        return not self._calls.should_stop()

    def _on_training_end(self) -> None:
        self._on_rollout_start()
        self._scalars.close()
        self._calls.end(self.model.num_timesteps)
        self._log()
