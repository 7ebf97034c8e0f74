"""The callback for Stable-Baselines3's ``learn``. No other module imports that library before it has to."""

from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback

from rleval_nb.adapters import sb3
from rleval_nb.records import Evaluation
from rleval_nb.result import success_flags
from rleval_nb.run.journal import Journal


def _scalars(evaluation: Evaluation) -> dict[str, float]:
    """Under EvalCallback's keys. For it, an episode is a success if its last step is."""
    scalars = {"eval/mean_reward": evaluation.mean, "eval/mean_ep_length": float(evaluation.episodes["length"].mean())}
    flags = success_flags(evaluation).get("success_rate_at_end")
    rate = evaluation.metrics.get("is_success") if flags is None else float(flags.mean())
    return scalars if rate is None else scalars | {"eval/success_rate": rate}


class EvaluatorCallback(BaseCallback):
    """Ticks at each step, evaluates the final policy, and writes results to the model's logger."""

    def __init__(
        self,
        journal: Journal,
        *,
        begin: Callable[[object], None],
        tick: Callable[[int], None],
        end: Callable[[int], None],
    ) -> None:
        super().__init__()
        self._journal, self._begin, self._tick, self._end = journal, begin, tick, end
        self._seen = 0

    def _log(self) -> None:
        """On the training thread, because a logger has no lock."""
        new = self._journal.history.evaluations[self._seen :]
        self._seen += len(new)
        for evaluation in (each for each in new if each.confirms is None and not (each.aside or each.counted)):
            with self._journal.reporting("The model's logger"), sb3.own_row(logger := self.logger):
                for name, value in _scalars(evaluation).items():
                    logger.record(name, value)
                logger.record("time/total_timesteps", evaluation.step, exclude="tensorboard")
                logger.dump(evaluation.step)

    def _on_training_start(self) -> None:
        self._begin(self.model)
        self._seen = len(self._journal.history.evaluations)

    def _on_step(self) -> bool:
        self._tick(self.num_timesteps)
        if len(self._journal.history.evaluations) > self._seen:
            self._log()
        return True

    def _on_training_end(self) -> None:
        self._end(self.model.num_timesteps)
        self._log()
