"""Normaliser statistics: reading them from envs and collectors, and pooling them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from torchrl.collectors import Collector, MultiCollector

from rleval_nb.adapters import pipes, stacks
from rleval_nb.errors import EvaluationError
from rleval_nb.normalizers.base import Affine, Config, Raw
from rleval_nb.normalizers.registry import kind_named, kind_of
from rleval_nb.records import Key, key_label


@dataclass(frozen=True, eq=False)
class Statistics:
    """What one normaliser knows about one key."""

    model_id: str
    kind: str
    key: Key
    out_key: Key
    raw: Raw
    config: Config
    source: str  # "train_env", "weights_dict" or "evaluation env"
    frozen: bool = False
    addressed: bool = False  # for the normaliser at model_id, rather than for whichever has the same keys
    pooled: int = 1  # how many separate sets were merged into this one

    @cached_property
    def count(self) -> float | None:
        return kind_named(self.kind).count(self.raw) if self.raw else 0.0

    @cached_property
    def affine(self) -> Affine:
        return kind_named(self.kind).affine(self.raw, self.config)

    @property
    def label(self) -> str:
        return f"{self.kind} on '{key_label(self.key)}' ({self.model_id})"


def pool(copies: Sequence[Statistics]) -> Statistics:
    """Merges the statistics of several workers. Workers that share one set give that set."""
    first, filled = copies[0], [each for each in copies if each.raw]
    if not filled:
        return first
    stacked = {name: np.stack([each.raw[name] for each in filled]) for name in filled[0].raw}
    if all((values == values[0]).all() for values in stacked.values()):
        return filled[0]
    raw = kind_named(first.kind).pool(stacked, first.config)
    return replace(first, raw=raw, pooled=sum(each.pooled for each in filled))


def pool_leading(statistics: Statistics, dims: int) -> Statistics:
    """Merges statistics that were kept apart for each env of a batch."""
    if dims <= 0 or not statistics.raw:
        return statistics
    return pool([replace(statistics, raw=raw) for raw in kind_named(statistics.kind).split(statistics.raw, dims)])


def by_model(statistics: Iterable[Statistics]) -> dict[str, dict[Key, Statistics]]:
    grouped: dict[str, dict[Key, Statistics]] = {}
    for each in statistics:
        grouped.setdefault(each.model_id, {})[each.key] = each
    return grouped


def read_layer(layer: stacks.Layer, source: str) -> list[Statistics]:
    """One item for each key, with empty raw statistics where there are none yet."""
    target = layer.target
    if (kind := kind_of(target)) is None:
        return []
    raws, config, frozen = kind.read(target), kind.config(target), kind.is_frozen(target)
    shared = partial(Statistics, config=config, source=source, frozen=frozen, addressed=source == "weights_dict")
    found = [shared(layer.model_id, kind.name, key, out_key, raws.get(key, {})) for key, out_key in kind.keys(target)]
    return [pool_leading(each, kind.batch_dims(target)) for each in found]


def pool_workers(by_worker: Sequence[Sequence[Statistics]]) -> list[Statistics]:
    layouts = {tuple((each.kind, each.key, each.out_key) for each in found) for found in by_worker}
    if len(layouts) > 1:
        raise EvaluationError(
            "The workers of a batched env have different normalisers, which cannot be matched without "
            "guessing. Give them the same ones, or leave out train_env and pass "
            "weights_dict={'env.transform[0]': normaliser} with the position in the evaluation env."
        )
    return [pool(copies) for copies in zip(*by_worker, strict=True)]


@dataclass
class Reading:
    statistics: list[Statistics] = field(default_factory=list)  # innermost first
    in_workers: int = 0  # how many of them live in other processes
    unreached: str | None = None  # why some workers could not be asked


def _unreachable(stack: stacks.Stack) -> str | None:
    if stack.is_container and stack.is_closed:
        return f"its {type(stack.core).__name__} has not started yet or is closed"
    return pipes.obstacle(stack.core) if stack.is_remote else None


def read_env(env: object, path: str, source: str, ask_workers: bool = True) -> Reading:
    stack = stacks.unwrap(env, path)
    reading = Reading()
    if ask_workers or not stack.is_remote:
        reading.unreached = _unreachable(stack)
        if stack.is_container and not reading.unreached:
            inner = stacks.map_workers(stack, read_env, stack.worker_path, source, ask_workers)
            reading.statistics = pool_workers([each.statistics for each in inner])
            reading.in_workers = len(reading.statistics) if stack.is_remote else inner[0].in_workers
            reading.unreached = inner[0].unreached
    for layer in stack.layers:
        reading.statistics += read_layer(layer, source)
    return reading


class TrainingStatistics:
    """Reads the normalisers of ``train_env``, and remembers whether its workers hold any."""

    def __init__(self, train_env: object) -> None:
        if not isinstance(train_env, (*stacks.ENV_TYPES, Collector, MultiCollector)):
            raise TypeError(
                f"train_env must be a TorchRL or Gymnasium env, a VecEnv, a Collector or a multi-process collector, "
                f"not a {type(train_env).__name__}. For anything else, pass the normalisers with each request: "
                "weights_dict={'env.transform[0]': normaliser}."
            )
        self._source = train_env
        # A collector may step a clone of the env that it was given, and forgets it at shutdown.
        self.env = train_env.env if isinstance(train_env, Collector) else train_env
        self._has_workers = any(stack.is_remote for stack in stacks.local_stacks(self.env))
        self._layout: Reading | None = None  # the latest reading that reached every worker
        if self._has_workers:
            with suppress(Exception):  # the first request reports it
                if self.read().in_workers and isinstance(self.env, MultiCollector):
                    pipes.open_side_lines(self.env)

    @property
    def needs_training_thread(self) -> bool:
        """Whether reading uses pipes that the training thread uses too."""
        return self._has_workers and (self._layout is None or self._layout.in_workers > 0)

    @property
    def collects_alone(self) -> bool:
        return isinstance(self._source, Collector) and self._source.is_running()

    def read(self) -> Reading:
        if self.needs_training_thread and self.collects_alone:
            reading = read_env(self.env, "env", "train_env", ask_workers=False)
            reading.unreached = "its collector uses the workers from a background thread"
        else:
            reading = read_env(self.env, "env", "train_env", self.needs_training_thread)
        if reading.unreached is None:
            self._layout = reading
        elif self._layout is not None and len(reading.statistics) == len(self._layout.statistics):
            reading.unreached = None  # the workers are gone, but they held nothing
        return reading

    def is_part_of(self, env: object) -> bool:
        """Whether stepping ``env`` would step the training env, or one of its transforms."""
        return not stacks.identities(self.env).isdisjoint(stacks.identities(env))
