"""What can be asked for. A request says what to play and what to make of it, and the engine does the rest."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from rleval_nb.engine.scoring import Scorer
from rleval_nb.errors import EvaluationError, require_extra
from rleval_nb.records import Evaluation, Recording
from rleval_nb.rollout.job import Job, Outcome, Settings
from rleval_nb.run.history import History
from rleval_nb.run.journal import Journal
from rleval_nb.snapshot import files
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.snapshot import Snapshot

T = TypeVar("T", covariant=True)

CONFIRMATION_EPISODES = 100
# Confirmations start this far from the first seed, clear of any later rise in num_trajectories.
_CONFIRMATION_OFFSET = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Request(Generic[T]):
    """Its future gets a ``T``. By itself it plays a snapshot, and gives the Outcome without recording it."""

    activity: ClassVar[str] = "evaluating"
    snapshot: Snapshot | Exception  # or why it could not be taken
    step: int
    counted: bool  # the step only counts requests
    settings: Settings

    def job(self, history: History) -> Job:
        if isinstance(self.snapshot, Exception):
            raise self.snapshot
        return Job(self.snapshot._contents, self.step, self.settings)

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Journal) -> object:
        """Runs while the request can still be cancelled, so it changes nothing."""
        return outcome

    def publish(self, conclusion: Any, journal: Journal) -> T:
        """Returns the value of the request's future."""
        return conclusion


@dataclass(frozen=True, kw_only=True)
class Score(Request[Evaluation]):
    """Evaluates a new snapshot, and gives its Evaluation."""

    sources: Sources

    @classmethod
    def of(cls, sources: Sources, given: Given, step: int | None, settings: Settings) -> Self:
        """Never raises: a snapshot that cannot be taken makes a request that fails."""
        step = sources.step_for(given) if step is None else step
        snapshot: Snapshot | Exception
        try:
            snapshot = sources.capture(given, step)
        except Exception as error:
            snapshot = error
        return cls(snapshot=snapshot, step=step or 0, counted=step is None, settings=settings, sources=sources)

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Journal) -> tuple[object, ...]:
        kept, content = Snapshot(job.contents.as_applied(outcome.statistics), job.step), None
        if journal.folder is not None:
            content, left_out = files.to_bytes(kept)
            outcome.findings += left_out
        previous = journal.history.last_settled
        if previous and (previous.counted or self.counted or job.contents.sources["weights"] == "snapshot"):
            previous = None
        return replace(scorer.score(job, outcome, previous), counted=self.counted), kept, content

    def publish(self, conclusion: tuple[Evaluation, Snapshot, bytes | None], journal: Journal) -> Evaluation:
        assert isinstance(self.snapshot, Snapshot)
        self.sources.remember(self.snapshot)
        return journal.add_evaluation(*conclusion)


@dataclass(frozen=True, kw_only=True)
class _Revisit(Request[T]):
    """Plays the kept snapshot of an earlier result."""

    result: Evaluation

    @classmethod
    def _about(cls, journal: Journal, result: Evaluation, settings: Settings, **more: int) -> Self:
        kept = files.opened(journal.snapshot(result), journal.mute)
        return cls(snapshot=kept, step=result.step, counted=result.counted, settings=settings, result=result, **more)


@dataclass(frozen=True, kw_only=True)
class Confirm(_Revisit[Evaluation]):
    """Scores a kept snapshot on seeds that the run has not used, and gives that Evaluation."""

    activity = "confirming"

    @classmethod
    def of(cls, journal: Journal, chosen: Evaluation | None, settings: Settings, episodes: int) -> Self:
        if (chosen := chosen or journal.history.best) is None:
            raise EvaluationError("There is nothing to confirm yet. Evaluate at least once first.")
        chosen = journal.history.by_id[chosen.confirms or chosen.id]
        return cls._about(journal, chosen, replace(settings, num_trajectories=episodes))

    def job(self, history: History) -> Job:
        ends = (e.settings["seed"] + len(e.episodes) + e.provenance["batch_size"] for e in history.evaluations)
        seed = max([self.settings.seed + _CONFIRMATION_OFFSET, *ends])
        return replace(super().job(history), settings=replace(self.settings, seed=seed))

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Journal) -> Evaluation:
        return replace(scorer.score(job, outcome, None), counted=self.counted, confirms=self.result.id)

    def publish(self, conclusion: Evaluation, journal: Journal) -> Evaluation:
        return journal.add_evaluation(conclusion)


@dataclass(frozen=True, kw_only=True)
class Replay(_Revisit[Recording]):
    """Plays one episode again with frames, and gives its Recording."""

    activity = "replaying"
    episode: int

    @classmethod
    def of(cls, journal: Journal, result: Evaluation, episode: int) -> Self:
        require_extra("av", "video", "A replay")
        if not 0 <= episode <= (last := len(result.episodes) - 1):
            raise IndexError(f"episode must be from 0 to {last} for this result, not {episode}.")
        return cls._about(journal, result, Settings.of(result), episode=episode)

    def job(self, history: History) -> Job:
        length = int(self.result.episodes["length"][self.episode])
        return replace(super().job(history), replay=self.episode, replay_length=length)

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Journal) -> Recording:
        recorded = float(self.result.returns[self.episode])
        assert outcome.recording is not None
        return replace(outcome.recording, result_id=self.result.id, episode=self.episode, recorded_return=recorded)

    def publish(self, conclusion: Recording, journal: Journal) -> Recording:
        journal.add(conclusion)
        return conclusion
