"""What can be asked for, and the jobs that follow from it."""

from dataclasses import dataclass, replace
from typing import Any

from rleval_nb.errors import EvaluationError
from rleval_nb.records import Evaluation
from rleval_nb.rollout.job import Job
from rleval_nb.run.history import History
from rleval_nb.snapshot.snapshot import Snapshot

# Confirmations start this far from the first seed, clear of any later rise in num_trajectories.
_CONFIRMATION_OFFSET = 1_000_000


@dataclass(frozen=True)
class Plan:
    """The episodes that an evaluation plays."""

    num_trajectories: int
    seed: int
    max_steps: int | None
    exploration_type: str
    width: int
    width_was_given: bool = False

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Plan":
        settings = [evaluation.settings[name] for name in ("num_trajectories", "seed", "max_steps", "exploration_type")]
        return cls(*settings, evaluation.provenance["batch_size"])  # type: ignore[call-arg]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("width")}

    def on_fresh_seeds(self, history: History) -> "Plan":
        ends = (
            each.settings["seed"] + len(each.episodes) + each.provenance["batch_size"] for each in history.evaluations
        )
        return replace(self, seed=max([self.seed + _CONFIRMATION_OFFSET, *ends]))


@dataclass(frozen=True)
class Task:
    snapshot: Snapshot | Exception  # or why it could not be taken
    step: int
    counted: bool
    plan: Plan
    confirms: Evaluation | None = None
    replays: tuple[Evaluation, int] | None = None
    is_recorded: bool = True

    @property
    def activity(self) -> str:
        return "replaying" if self.replays else "confirming" if self.confirms else "evaluating"

    def job(self, keeps_steps: bool) -> Job:
        if isinstance(self.snapshot, Exception):
            raise self.snapshot
        plan = self.plan
        job = Job(
            self.snapshot._contents,
            self.step,
            plan.seed,
            plan.num_trajectories,
            plan.width,
            plan.width_was_given,
            plan.max_steps,
            plan.exploration_type,
            keeps_steps,
        )
        if self.replays is None:
            return job
        evaluation, episode = self.replays
        return replace(job, replay=episode, replay_length=int(evaluation.episodes["length"][episode]))


def confirmation(history: History, chosen: Evaluation | None, snapshot_of: Any, plan: Plan) -> Task:
    chosen = chosen or history.best
    if chosen is None:
        raise EvaluationError("There is nothing to confirm yet. Evaluate at least once first.")
    chosen = history.by_id[chosen.confirms or chosen.id]
    return Task(snapshot_of(chosen), chosen.step, chosen.counted, plan, confirms=chosen)


def replay(evaluation: Evaluation, episode: int, snapshot: Snapshot) -> Task:
    if not 0 <= episode < len(evaluation.episodes):
        raise IndexError(f"episode must be from 0 to {len(evaluation.episodes) - 1} for this result, not {episode}.")
    return Task(snapshot, evaluation.step, evaluation.counted, Plan.of(evaluation), replays=(evaluation, episode))
