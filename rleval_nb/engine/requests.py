"""What can be asked for. A request says what to play and what to make of it, and the engine does the rest."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from rleval_nb.engine.scoring import Scorer
from rleval_nb.errors import BLAMES_STATISTICS, EvaluationError, require_extra
from rleval_nb.records import MAX_FEATURES, Evaluation, Finding, Recording
from rleval_nb.rollout.job import Job, Outcome, Settings
from rleval_nb.run.history import History
from rleval_nb.run.snapshots import Keepable
from rleval_nb.run.writer import Writer
from rleval_nb.snapshot import files
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.snapshot import Snapshot, kept_snapshot

T = TypeVar("T", covariant=True)

CONFIRMATION_EPISODES = 100
# Confirmations start this far from the first seed, clear of any later rise in num_trajectories.
_CONFIRMATION_OFFSET = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Request(Generic[T]):
    """Its future gets a ``T``. By itself it plays a snapshot, and gives the Outcome without recording it."""

    activity: ClassVar[str] = "evaluating"
    noun: ClassVar[str] = "evaluation"
    snapshot: Snapshot | Exception  # or why it could not be taken
    step: int
    counted: bool  # the step only counts requests
    settings: Settings

    def job(self, history: History) -> Job:
        if isinstance(self.snapshot, Exception):
            raise self.snapshot
        return Job(self.snapshot._contents, self.step, self.settings)

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Writer) -> object:
        """Runs while the request can still be cancelled, so it changes nothing."""
        return outcome

    def publish(self, conclusion: Any, journal: Writer) -> T:
        """Returns the value of the request's future."""
        return conclusion

    def failed(self, error: BaseException) -> None:
        """Hears why it has no value."""


def _keepable(snapshot: Snapshot, is_stored: bool) -> tuple[Keepable, Finding | None]:
    """With a finding, if a file would lack some or all of it."""
    keepable = Keepable(snapshot, snapshot._contents.size)
    if not is_stored:
        return keepable, None
    try:
        encoded = files.Encoded(snapshot._contents, snapshot.step)
    except EvaluationError as error:
        return keepable, Finding("unstored-snapshot", f"{error} It stays in memory only, and the result is stored.")
    return replace(keepable, write=encoded.write, is_whole=encoded.omission is None), encoded.omission


@dataclass(frozen=True, kw_only=True)
class Score(Request[Evaluation]):
    """Evaluates a new snapshot, and gives its Evaluation."""

    sources: Sources
    is_old: bool = False  # its weights are a Snapshot's
    is_repeat: bool = False  # a click asks for it again, perhaps long after
    mark: int = 0  # among the rewinds

    @classmethod
    def of(cls, sources: Sources, given: Given, step: int | None, settings: Settings) -> Self:
        """Never raises: a snapshot that cannot be taken makes a request that fails."""
        step = sources.step_for(given) if step is None else step
        is_old, mark = sources.is_old(given), sources.rewinds.mark()
        snapshot: Snapshot | Exception
        try:
            snapshot = sources.capture(given, step)
        except Exception as error:
            snapshot = error
        own: dict[str, Any] = {"sources": sources, "is_old": is_old, "mark": mark}
        return cls(snapshot=snapshot, step=step or 0, counted=step is None, settings=settings, **own)

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Writer) -> tuple[Evaluation, Keepable]:
        final, previous = journal.history.curve.final, journal.history.last_settled
        aside = self.is_old or (self.is_repeat and final is not None and self.step < final.step)
        if aside and final is not None and not (final.aside or self.counted) and self.step > final.step:
            text = "A Snapshot never moves the curve or run.final, even if it is newer. For that, pass the weights."
            outcome.findings.append(Finding("off-curve", text, is_note=True))
        elif not aside and journal.history.curve.has_no_step_for(self.counted):
            text = "No step has been given, so this result is off the run's curve. Pass step=, or call tick."
            outcome.findings.append(Finding("off-curve", text, is_note=True))
        if previous and (previous.counted or self.counted or aside):
            previous = None
        draft = scorer.score(job, outcome, previous, counted=self.counted, aside=aside)
        large = tuple(each for each in draft.normalizers if each.size > MAX_FEATURES)
        kept = Snapshot(replace(job.contents.as_applied(outcome.statistics), normalizers=large), job.step)
        keepable, warning = _keepable(kept, journal.folder is not None)
        if warning is not None and warning.code not in journal.mute:
            warnings, notes = ((), (str(warning),)) if warning.is_note else ((str(warning),), ())
            draft = replace(draft, warnings=draft.warnings + warnings, notes=draft.notes + notes)
        return draft, keepable

    def publish(self, conclusion: tuple[Evaluation, Keepable], journal: Writer) -> Evaluation:
        assert isinstance(self.snapshot, Snapshot)
        draft, keepable = conclusion
        if not self.is_old:
            self.sources.last_entries.did_fit(self.snapshot._contents)
        if not (draft.aside or self.counted):
            final = journal.history.curve.final
            draft = replace(draft, back_to=self.sources.rewinds.settle(self.mark, final.step if final else 0))
        return journal.add_evaluation(draft, keepable)

    def failed(self, error: BaseException) -> None:
        if isinstance(self.snapshot, Snapshot) and (blamed := vars(error).get(BLAMES_STATISTICS)):
            self.sources.last_entries.did_not_fit(self.snapshot._contents, blamed)


@dataclass(frozen=True, kw_only=True)
class _Revisit(Request[T]):
    """Plays the kept snapshot of an earlier result."""

    result: Evaluation

    @classmethod
    def _about(cls, journal: Writer, result: Evaluation, settings: Settings, **more: int) -> Self:
        kept = kept_snapshot(journal, result)
        return cls(snapshot=kept, step=result.step, counted=result.counted, settings=settings, result=result, **more)

    def job(self, history: History) -> Job:
        return replace(super().job(history), repeats=self.result.settings)


@dataclass(frozen=True, kw_only=True)
class Confirm(_Revisit[Evaluation]):
    """Scores a kept snapshot on seeds that the run has not used, and gives that Evaluation."""

    activity = "confirming"

    @classmethod
    def of(cls, journal: Writer, chosen: Evaluation | None, episodes: int) -> Self:
        if (chosen := chosen or journal.history.best) is None:
            raise EvaluationError("There is nothing to confirm yet. Evaluate at least once first.")
        chosen = journal.history.by_id[chosen.confirms or chosen.id]
        return cls._about(journal, chosen, replace(Settings.of(chosen), num_trajectories=episodes))

    def job(self, history: History) -> Job:
        ends = (e.settings["seed"] + len(e.episodes) + e.provenance["batch_size"] for e in history.evaluations)
        seed = max([self.settings.seed + _CONFIRMATION_OFFSET, *ends])
        return replace(super().job(history), settings=replace(self.settings, seed=seed))

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Writer) -> Evaluation:
        return scorer.score(job, outcome, None, counted=self.counted, confirms=self.result.id)

    def publish(self, conclusion: Evaluation, journal: Writer) -> Evaluation:
        return journal.add_evaluation(conclusion)


@dataclass(frozen=True, kw_only=True)
class Replay(_Revisit[Recording]):
    """Plays one episode again with frames, and gives its Recording."""

    activity, noun = "replaying", "replay"
    episode: int

    @classmethod
    def of(cls, journal: Writer, result: Evaluation, episode: int) -> Self:
        require_extra("av", "video", "A replay")
        if not 0 <= episode <= (last := len(result.episodes) - 1):
            raise IndexError(f"episode must be from 0 to {last} for this result, not {episode}.")
        return cls._about(journal, result, Settings.of(result), episode=episode)

    def job(self, history: History) -> Job:
        length = int(self.result.episodes["length"][self.episode])
        return replace(super().job(history), replay=self.episode, replay_length=length)

    def conclude(self, job: Job, outcome: Outcome, scorer: Scorer, journal: Writer) -> Recording:
        recorded = float(self.result.returns[self.episode])
        assert outcome.recording is not None
        return replace(outcome.recording, result_id=self.result.id, episode=self.episode, recorded_return=recorded)

    def publish(self, conclusion: Recording, journal: Writer) -> Recording:
        journal.add(conclusion)
        return conclusion
