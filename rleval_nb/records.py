"""Frozen plain data that all layers share."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rleval_nb import stats

Key = str | tuple[str, ...]

Tags = Mapping[str, str | float]

TRAINING_RETURN = "return"  # the name of the curve of training's episodes

# Statistics of more features than this are recorded and shown in groups. The snapshot has them whole.
MAX_FEATURES = 512
FEATURE_GROUPS = 64

SUCCESS_FIELDS = ("succeeded", "succeeded_at_end")
_FLAGS = ("terminated", "truncated", *SUCCESS_FIELDS)
NO_SEED = -1  # of an episode in another tool's log
EPISODE = np.dtype([("seed", "<i8"), ("return", "<f8"), ("length", "<i8"), *((name, "?") for name in _FLAGS)])


def as_key(key: str | Sequence[str]) -> Key:
    if isinstance(key, str):
        return key
    return key[0] if len(key) == 1 else tuple(key)


def key_parts(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def key_label(key: Key) -> str:
    return ".".join(key_parts(key))


def is_reward(key: Key) -> bool:
    return key_parts(key)[-1] == "reward"


@dataclass(frozen=True)
class Finding:
    """A warning says that the number may be wrong, and names the cure. A note needs no action."""

    code: str
    text: str
    is_note: bool = False

    def __str__(self) -> str:
        return f"{self.text} [{self.code}]"

    @classmethod
    def parse(cls, text: str, is_note: bool = False) -> "Finding":
        """From its string. One that the first release stored has no code of its own."""
        found = re.fullmatch(r"(.*) \[([a-z0-9-]+)\]", text, re.DOTALL)
        return cls(found[2], found[1], is_note) if found else cls("stored-warning", text, is_note)


def group_edges(size: int) -> np.ndarray:
    return np.linspace(0, size, FEATURE_GROUPS + 1).astype(int)


def _grouped(values: np.ndarray, reduce: np.ufunc = np.add) -> np.ndarray:
    edges = group_edges(values.size)
    reduced = reduce.reduceat(values.ravel().astype(float), edges[:-1])
    return reduced / np.diff(edges) if reduce is np.add else reduced


@dataclass(frozen=True, eq=False)
class Normalizer:
    """One key of one normaliser, applied as ``(x - loc) / scale``."""

    model_id: str
    key: Key
    count: float | None  # None for constants, such as ObservationNorm's
    loc: np.ndarray
    scale: np.ndarray
    kind: str = ""
    source: str = ""
    frozen_in_training: bool = False
    floor: float = 0.0
    data_scale: np.ndarray | None = None  # the data's own spread, without a floor or a bias
    inputs: np.ndarray | None = None  # rows: mean, std, min, max of what the policy was fed
    feature_names: tuple[str, ...] | None = None
    whole_shape: tuple[int, ...] | None = None  # only where the arrays hold groups of neighbouring features
    window: float | None = None  # the limit of a count that decays

    def __post_init__(self) -> None:
        for array in (self.loc, self.scale, self.data_scale, self.inputs):
            if array is not None:
                array.setflags(write=False)

    @property
    def size(self) -> int:
        return self.loc.size if self.whole_shape is None else math.prod(self.whole_shape)

    def summary(self) -> "Normalizer":
        """Itself, or the means of its groups if it has too many features."""
        if self.loc.size <= MAX_FEATURES:
            return self
        inputs = self.inputs
        if inputs is not None:
            inputs = np.stack(list(map(_grouped, inputs, (np.add, np.add, np.minimum, np.maximum))))
        arrays = {"loc": _grouped(self.loc), "scale": _grouped(self.scale), "data_scale": None, "inputs": inputs}
        return replace(self, **arrays, feature_names=None, whole_shape=self.loc.shape)  # type: ignore[arg-type]

    def feature(self, index: int) -> str:
        return self.feature_names[index] if self.feature_names else str(index)

    def naming(self, mask: np.ndarray | None = None) -> str:
        """For a finding: the key, and the features where the flat mask is true."""
        if mask is None:
            return f"'{key_label(self.key)}', all features ({self.model_id})"
        indices = np.flatnonzero(mask)
        names = ", ".join(map(self.feature, indices[:4])) + f" and {len(indices) - 4} more" * (len(indices) > 4)
        return f"'{key_label(self.key)}' feature{'s' * (len(indices) > 1)} {names} ({self.model_id})"


def may_be_one_task(a: str | None, b: str | None) -> bool:
    """Two tasks may differ in what no setting shows, such as a mass. An env without a name may since have got one."""
    return a == b or a is None or b is None


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Everything that is recorded about one finished evaluation."""

    step: int
    episodes: np.ndarray  # of EPISODE
    settings: Mapping[str, Any]  # what decides the meaning of the number
    provenance: Mapping[str, Any] = field(default_factory=dict)  # how it was computed
    agent_returns: Mapping[str, np.ndarray] = field(default_factory=dict)  # group: (episode, agent)
    metrics: Mapping[str, float] = field(default_factory=dict)
    normalizers: tuple[Normalizer, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    counted: bool = False  # the step only counts requests
    confirms: int | None = None
    log_prefix: str = "eval"
    time: float = 0.0
    seconds: float = 0.0
    id: int = 0
    segment: int = 0
    aside: bool = False  # it scores a Snapshot or other old weights, and says nothing of where training is
    back_to: int | None = None  # the lowest step that training went back to, since the result before
    task: str | None = None
    other_tasks: tuple["Evaluation", ...] = ()  # the same snapshot's, after this one
    info: Mapping[str, np.ndarray] = field(default_factory=dict)  # a figure for each episode, or NaN
    unmeasured: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by success field, the episodes without one
    weights_checksum: int | None = None  # of a sample of them
    slowest_part: str | None = None  # in words, if one took over half of the time
    slowest_share: float = 0.0

    def summary(self) -> "Evaluation":
        """What a run holds of it, which does not grow with the size of an observation."""
        normalizers, others = ((*(each.summary() for each in part),) for part in (self.normalizers, self.other_tasks))
        return replace(self, normalizers=normalizers, other_tasks=others)  # type: ignore[arg-type]

    def numbered(self, result_id: int, segment: int) -> "Evaluation":
        others = tuple(each.numbered(result_id, segment) for each in self.other_tasks)
        return replace(self, id=result_id, segment=segment, other_tasks=others)

    @property
    def parts(self) -> tuple["Evaluation", ...]:
        """One for each task, the headline first."""
        return self, *self.other_tasks

    def on_task(self, task: str | None) -> "Evaluation | None":
        """None stands for the headline."""
        return self if task is None else next((each for each in self.parts if each.task == task), None)

    def measures_as(self, other: "Evaluation") -> bool:
        """Whether the numbers that both have mean the same."""
        if self.settings != other.settings or not may_be_one_task(self.task, other.task):
            return False
        own, theirs = self.provenance.get("info_metrics", {}), other.provenance.get("info_metrics", {})
        if not (own or self.other_tasks):  # the usual case, once for each result that is read
            return True
        twins = ((each, other.on_task(each.task)) for each in self.other_tasks)
        return all(theirs.get(key, how) == how for key, how in own.items()) and all(
            twin is None or each.measures_as(twin) for each, twin in twins
        )

    @property
    def is_checkpoint(self) -> bool:
        return "checkpoint" in self.provenance

    @property
    def returns(self) -> np.ndarray:
        return self.episodes["return"]

    @cached_property
    def mean(self) -> float:
        return stats.mean(self.returns)

    @cached_property
    def interval(self) -> stats.Interval | None:
        return stats.t_interval(self.returns)

    @property
    def measures_success(self) -> bool:
        return self.settings.get("success_key") is not None

    def is_measured(self, success_field: str) -> np.ndarray:
        """For each episode, whether that field says anything."""
        measured = np.full(len(self.episodes), self.measures_success)
        measured[list(self.unmeasured.get(success_field, ()))] = False
        return measured

    def successes(self, success_field: str) -> np.ndarray:
        """The flags of the episodes that have one, which may be none."""
        flags = self.episodes[success_field]
        return flags[self.is_measured(success_field)] if self.unmeasured or not self.measures_success else flags


@dataclass(frozen=True)
class Failure:
    step: int
    message: str
    traceback: str
    time: float = 0.0
    task: str | None = None
    aside: bool | None = None  # it says nothing of where training is. None in runs that did not record that


Address = tuple[int | str, ...]


def address_of(result_id: int, episode: int, task: str | None) -> Address:
    return (result_id, episode) if task is None else (result_id, episode, task)


@dataclass(frozen=True, eq=False)
class Recording:
    """One episode played again, as a video."""

    video: bytes
    rewards: np.ndarray
    frames_per_second: float
    steps_per_frame: int
    result_id: int = 0
    episode: int = 0
    recorded_return: float = 0.0
    task: str | None = None  # None for its result's headline
    media_type: str = "video/webm"

    @property
    def address(self) -> Address:
        return address_of(self.result_id, self.episode, self.task)

    @property
    def mismatch(self) -> Finding | None:
        replayed = float(self.rewards.sum())
        if np.isclose(replayed, self.recorded_return, rtol=1e-9, atol=1e-9):
            return None
        return Finding(
            "replay-mismatch",
            f"The replay's return is {replayed:.8g} and does not match the recorded "
            f"{self.recorded_return:.8g}, so this is not the same episode. The env or the policy depends "
            "on something besides the seed and the snapshot.",
        )


@dataclass(frozen=True)
class Opening:
    """An evaluator began to write to the run."""

    name: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    time: float = 0.0
    token: str | None = None  # in the name of each snapshot file that it writes. Format 1 has none
    is_named: bool = False  # by the user, and not after its folder
    tags: Tags = field(default_factory=dict)
    keep_best: int = 3
    keep_mb: float = 100
    best_by: str = "reward"


@dataclass(frozen=True)
class Pin:
    result_id: int


@dataclass(frozen=True)
class Baseline:
    result_id: int | None


@dataclass(frozen=True)
class SnapshotFile:
    result_id: int
    name: str
    size: int
    checksum: int | None  # CRC-32. None for a file of format 1 that is only being read


@dataclass(frozen=True)
class Snapshots:
    """Files that were written, and the results whose files are no longer kept."""

    saved: tuple[SnapshotFile, ...] = ()
    discarded: tuple[int, ...] = ()


@dataclass(frozen=True)
class Missed:
    """How many requests the busy policy has "skipped" and "replaced" in the whole run so far."""

    counts: Mapping[str, int]


@dataclass(frozen=True)
class Dropped:
    """Evaluations that were still pending when their evaluator ended."""

    steps: tuple[int, ...]
    reason: str  # such as "the interpreter exited"
    time: float = 0.0

    @property
    def finding(self) -> Finding:
        steps, several = [f"{step:,}" for step in self.steps], len(self.steps) > 1
        listed = ", ".join(steps if len(steps) <= 6 else [*steps[:3], "…", *steps[-2:]])
        which = (
            f"{len(steps)} evaluations, at steps {listed}, were" if several else f"The evaluation at step {listed} was"
        )
        text = f"{which} dropped unfinished when {self.reason}. Call wait() first, to let all finish."
        return Finding("dropped", text)


@dataclass(frozen=True, eq=False)
class Training:
    """A stretch of one curve of training's own, such as its return or a loss."""

    name: str
    steps: np.ndarray
    values: np.ndarray
    details: Mapping[str, Any] = field(default_factory=dict)

    def whole(self) -> "Training":
        """Use this to read one of a history's events, which may have put its arrays aside."""
        return self


@dataclass(frozen=True)
class Rewind:
    """Training's steps went back, so its own curves from ``step`` on are an earlier attempt."""

    step: int


@dataclass(frozen=True)
class StopRule:
    """Training goes on, until one of these holds."""

    target: float | None = None
    patience: int | None = None


@dataclass(frozen=True)
class Stop:
    """Training was told to stop."""

    reason: str
    step: int
    details: Mapping[str, Any] = field(default_factory=dict)
    time: float = 0.0


@dataclass(frozen=True)
class Unknown:
    """A kind of event that a later version added. It is carried along as it was stored."""

    kind: str
    body: str
    arrays: bytes


@dataclass(frozen=True)
class Notice:
    """Trouble that is not part of a result, and that the user has to hear of."""

    finding: Finding
    traceback: str = ""


@dataclass(frozen=True)
class Status:
    """What the evaluator is doing. ``episodes`` grows as they finish, by a return and a length."""

    activity: str = "idle"
    step: int = 0
    total: int = 0
    episodes: Sequence[tuple[float, int]] = ()
    waiting: int = 0
    hang: Notice | None = None  # for as long as it makes no progress
    task: str | None = None
    task_of: tuple[int, int] = (0, 1)  # the task's index, and how many there are
    checkpoint_of: tuple[int, int] | None = None  # likewise
    cancelled: str | None = None  # what last was, in words, until the user asks again or another request ends


class Preview:
    """Training's curves have grown, ahead of their stored events."""


class Takeover:
    """A newer evaluator is about to take the run's folder."""


_Played = Evaluation | Failure | Recording | Missed | Dropped
_Trained = Training | Rewind | StopRule | Stop
StoredEvent = _Played | Opening | Pin | Baseline | Snapshots | _Trained | Unknown
Event = StoredEvent | Status | Notice | Preview | Takeover
