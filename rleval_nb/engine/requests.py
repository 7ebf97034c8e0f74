"""What can be asked for. A request says what to play and what to make of it, and the engine does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from rleval_nb.engine.scoring import Scorer
from rleval_nb.errors import BLAMES_STATISTICS, EvaluationError, WorkerError, message_of, require_extra, traceback_of
from rleval_nb.records import MAX_FEATURES, Evaluation, Finding, Recording, may_be_one_task
from rleval_nb.rollout.job import Job, Outcome, Settings
from rleval_nb.run.snapshots import Keepable
from rleval_nb.run.writer import Writer
from rleval_nb.snapshot import files
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.snapshot import Snapshot, kept_snapshot

T = TypeVar("T", covariant=True)

CONFIRMATION_EPISODES = 100
# Confirmations start this far from the first seed, clear of any later rise in num_trajectories.
_CONFIRMATION_OFFSET = 1_000_000


class Trouble(NamedTuple):
    """Why a task has no number. As text, since an error's frames would keep the weights."""

    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Trouble":
        return cls(message_of(error), traceback_of(error))


Tasks = Sequence[Settings]  # the headline first
Played = Sequence[tuple[Job, Outcome | Trouble]]  # likewise. After a headline that failed there are no others
Lost = dict[str | None, Trouble]  # the later tasks that failed


class Checkpoint(NamedTuple):
    name: str
    place: tuple[int, int]  # its index, and how many there are


def _outcome(played: Outcome | Trouble) -> Outcome:
    if isinstance(played, Trouble):
        raise WorkerError(*played)
    return played


def _scored(played: Played, score: Callable[[Job, Outcome], Evaluation], lost: Lost) -> Evaluation:
    """The headline's evaluation, with those of the other tasks that have one."""
    headline, others = score(played[0][0], _outcome(played[0][1])), []
    for job, outcome in played[1:]:
        if isinstance(outcome, Trouble):
            lost[job.settings.task] = outcome
            continue
        try:
            others.append(score(job, outcome))
        except Exception as error:
            lost[job.settings.task] = Trouble.of(error)
    return replace(headline, other_tasks=tuple(others))


@dataclass(frozen=True, kw_only=True)
class Request(Generic[T]):
    """Its future gets a ``T``. By itself it plays a snapshot, and gives the Outcome without recording it."""

    activity: ClassVar[str] = "evaluating"
    noun: ClassVar[str] = "evaluation"
    snapshot: Snapshot | Exception | None  # or why it could not be taken
    step: int
    counted: bool  # the step only counts requests
    tasks: Tasks
    checkpoint: Checkpoint | None = None

    @property
    def name(self) -> str:
        if self.checkpoint:
            return f"the {self.noun} of checkpoint '{self.checkpoint.name}'"
        return f"the {self.noun}" + f" at step {self.step:,}" * (not self.counted)

    def naming(self, task: str | None) -> str:
        """The start of a failure's message."""
        names = [f"checkpoint '{self.checkpoint.name}'"] if self.checkpoint else []
        names += [] if task is None else [f"task '{task}'"]
        return f"In {', '.join(names)}: " if names else ""

    def is_aside(self, journal: Writer) -> bool:
        """Whether it says nothing of where training is."""
        return True

    def jobs(self, journal: Writer) -> list[Job]:
        if isinstance(self.snapshot, Exception):
            raise self.snapshot
        assert self.snapshot is not None
        return [Job(self.snapshot._contents, self.step, settings) for settings in self.tasks]

    def conclude(self, played: Played, scorer: Scorer, journal: Writer, lost: Lost) -> object:
        """Runs while the request can still be cancelled, so it changes nothing but ``lost``."""
        return _outcome(played[0][1])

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
    is_old: bool = False  # its weights say nothing of where training is, as a Snapshot's
    is_repeat: bool = False  # a click asks for it again, perhaps long after
    mark: int = 0  # among the rewinds

    @classmethod
    def of(cls, sources: Sources, given: Given, step: int | None, tasks: Tasks) -> Self:
        """Never raises: a snapshot that cannot be taken makes a request that fails."""
        step = sources.step_for(given) if step is None else step
        is_old = sources.is_old(given)
        mark = sources.rewinds.mark(None if is_old else step)
        snapshot: Snapshot | Exception
        try:
            snapshot = sources.capture(given, step)
        except Exception as error:
            snapshot = error
        own: dict[str, Any] = {"sources": sources, "is_old": is_old, "mark": mark}
        return cls(snapshot=snapshot, step=step or 0, counted=step is None, tasks=tasks, **own)

    def _is_behind(self, final: Evaluation | None) -> bool:
        return self.is_old or (self.is_repeat and final is not None and self.step < final.step)

    def is_aside(self, journal: Writer) -> bool:
        if self.checkpoint and isinstance(self.snapshot, Exception):  # a file that does not load
            return True
        return self._is_behind((curve := journal.history.curve).final) or curve.has_no_step_for(self.counted)

    def conclude(self, played: Played, scorer: Scorer, journal: Writer, lost: Lost) -> tuple[Evaluation, Keepable]:
        job, outcome = played[0][0], _outcome(played[0][1])
        final, previous = journal.history.curve.final, journal.history.last_settled
        aside = self._is_behind(final)
        if aside and final is not None and not (final.aside or self.counted) and self.step > final.step:
            text = "A Snapshot never moves the curve or run.final, even if it is newer. For that, pass the weights."
            outcome.findings.append(Finding("off-curve", text, is_note=True))
        elif not aside and journal.history.curve.has_no_step_for(self.counted):
            text = "No step has been given, so this result is off the run's curve. Pass step=, or call tick."
            outcome.findings.append(Finding("off-curve", text, is_note=True))
        if previous and (previous.counted or self.counted or aside or self.checkpoint or previous.is_checkpoint):
            previous = None
        name = self.checkpoint and self.checkpoint.name
        score = partial(scorer.score, previous=previous, checkpoint=name, counted=self.counted, aside=aside)
        draft = _scored(played, score, lost)
        scorer.check_best_by(draft, journal.history, list(lost))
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
        if not (draft.aside or self.counted or self.checkpoint):
            final = journal.history.curve.final
            draft = replace(draft, back_to=self.sources.rewinds.settle(self.mark, final.step if final else 0))
        return journal.add_evaluation(draft, keepable)

    def failed(self, error: BaseException) -> None:
        if isinstance(self.snapshot, Snapshot) and (blamed := vars(error).get(BLAMES_STATISTICS)):
            self.sources.last_entries.did_not_fit(self.snapshot._contents, blamed)


def _as_played(result: Evaluation, part: Evaluation, tasks: Tasks) -> Settings | None:
    """The evaluator's task for a part of a result. A headline may have had no name, or have none now."""
    is_headline = part is result and may_be_one_task(part.task, tasks[0].task)
    own = next((each for each in tasks if each.task == part.task), tasks[0] if is_headline else None)
    return own and own.as_in(part)


def _no_such_task(part: Evaluation) -> EvaluationError:
    return EvaluationError(f"That result is of the task {part.task!r}, which this evaluator lacks. Give it that task.")


@dataclass(frozen=True, kw_only=True)
class _Revisit(Request[T]):
    """Plays the kept snapshot of an earlier result. Without a ``snapshot``, the engine's thread opens it."""

    result: Evaluation
    parts: Sequence[Evaluation]  # one for each task

    def jobs(self, journal: Writer) -> list[Job]:
        snapshot = self.snapshot or kept_snapshot(journal, self.result)
        assert isinstance(snapshot, Snapshot)
        pairs = zip(self.tasks, self.parts, strict=True)
        return [Job(snapshot._contents, self.step, settings, repeats=part.settings) for settings, part in pairs]


@dataclass(frozen=True, kw_only=True)
class Confirm(_Revisit[Evaluation]):
    """Scores a kept snapshot on seeds that the run has not used, and gives that Evaluation."""

    activity, noun = "confirming", "confirmation"

    @classmethod
    def of(cls, journal: Writer, chosen: Evaluation | None, episodes: int, tasks: Tasks) -> Self:
        """``chosen`` may be one task's. All that the result and the evaluator share are played."""
        if (chosen := chosen or journal.history.best) is None:
            raise EvaluationError("There is nothing to confirm yet. Evaluate at least once first.")
        request = cls.unopened(journal.history.by_id[chosen.confirms or chosen.id], episodes, tasks)
        if chosen.task not in (part.task for part in request.parts) and chosen is not journal.history.by_id[chosen.id]:
            raise _no_such_task(chosen)
        return replace(request, snapshot=kept_snapshot(journal, request.result))

    @classmethod
    def unopened(cls, result: Evaluation, episodes: int, tasks: Tasks) -> Self:
        """It reads nothing from the disk."""
        shared: dict[str | None, tuple[Settings, Evaluation]] = {}
        for part in result.parts:
            if (settings := _as_played(result, part, tasks)) is not None:
                timeout = settings.timeout and settings.timeout * max(1, episodes / settings.num_trajectories)
                shared.setdefault(settings.task, (replace(settings, num_trajectories=episodes, timeout=timeout), part))
            elif part is result:
                raise _no_such_task(part)
        own, parts = zip(*shared.values(), strict=True)
        return cls(snapshot=None, step=result.step, counted=result.counted, tasks=own, result=result, parts=parts)

    def jobs(self, journal: Writer) -> list[Job]:
        parts = (part for each in journal.history.evaluations for part in each.parts)
        used = max(part.settings["seed"] + len(part.episodes) + part.provenance["batch_size"] for part in parts)
        seed = max(self.tasks[0].seed + _CONFIRMATION_OFFSET, used)
        return [replace(job, settings=replace(job.settings, seed=seed)) for job in super().jobs(journal)]

    def conclude(self, played: Played, scorer: Scorer, journal: Writer, lost: Lost) -> Evaluation:
        return _scored(
            played, partial(scorer.score, previous=None, counted=self.counted, confirms=self.result.id), lost
        )

    def publish(self, conclusion: Evaluation, journal: Writer) -> Evaluation:
        return journal.add_evaluation(conclusion)


@dataclass(frozen=True, kw_only=True)
class Replay(_Revisit[Recording]):
    """Plays one episode again with frames, and gives its Recording."""

    activity, noun = "replaying", "replay"
    episode: int

    @classmethod
    def of(cls, journal: Writer, part: Evaluation, episode: int, tasks: Tasks) -> Self:
        require_extra("av", "video", "A replay")
        if not 0 <= episode <= (last := len(part.episodes) - 1):
            raise IndexError(f"episode must be from 0 to {last} for this result, not {episode}.")
        if (settings := _as_played(result := journal.history.by_id[part.id], part, tasks)) is None:
            raise _no_such_task(part)
        own: dict[str, Any] = {"result": result, "parts": [part], "episode": episode}
        untimed = [replace(settings, timeout=None)]  # rendering takes its own time
        return cls(snapshot=kept_snapshot(journal, result), step=part.step, counted=part.counted, tasks=untimed, **own)

    def jobs(self, journal: Writer) -> list[Job]:
        length = int(self.parts[0].episodes["length"][self.episode])
        return [replace(job, replay=self.episode, replay_length=length) for job in super().jobs(journal)]

    def conclude(self, played: Played, scorer: Scorer, journal: Writer, lost: Lost) -> Recording:
        (part,), recording = self.parts, _outcome(played[0][1]).recording
        assert recording is not None
        task, recorded = None if part is self.result else part.task, float(part.returns[self.episode])
        return replace(recording, result_id=part.id, episode=self.episode, task=task, recorded_return=recorded)

    def publish(self, conclusion: Recording, journal: Writer) -> Recording:
        journal.add(conclusion)
        return conclusion
