"""A figure for each episode from a key of the env's ``info`` or from an entry, such as the sum of a cost."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.batch import Batch, Infos, Step
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label, key_parts
from rleval_nb.rollout.episodes import Episode, Observer

# From the figure so far and a step's value to the next figure. A NaN stays, except under "last".
REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "last": lambda _, values: values,
}
_MAX_LISTED = 100


def _labels(info: Any, prefix: str = "") -> Iterator[str]:
    for name, value in info.items():
        is_group = isinstance(value, Mapping) and not prefix
        yield from _labels(value, f"{name}.") if is_group else [f"{prefix}{name}"]


def _inside(info: Any, parts: Sequence[str]) -> Any:
    if len(parts) == 1:
        return info.get(parts[0])
    for part in parts:
        info = info.get(part) if isinstance(info, Mapping) else None
    return info


def _no_number(key: Key, what: str) -> EvaluationError:
    cure = "Make the env report one number for each step, or use metrics_fn."
    return EvaluationError(f"info_metrics names '{key_label(key)}', which is {what}. {cure}")


def _number(value: Any, key: Key) -> float:
    if isinstance(value, int | float):
        return value
    array = np.asarray(as_array(value))
    if array.dtype.kind not in "biuf":
        raise _no_number(key, f"a {type(value).__name__}")
    if array.size != 1:
        raise _no_number(key, f"an array of shape {array.shape}")
    return array.item()


class _Tally:
    """Of one key, for the rows of one round."""

    def __init__(self, reduction: str, rows: int) -> None:
        self._reduction, self._figures, self._counts = reduction, np.zeros(rows), np.zeros(rows, int)

    def add(self, values: np.ndarray, given: np.ndarray) -> None:
        joined = np.where(self._counts > 0, REDUCTIONS[self._reduction](self._figures, values), values)
        self._figures = np.where(given, joined, self._figures)
        self._counts += given

    def figure(self, row: int) -> float:
        """Over no steps, a sum is 0 and any other is NaN."""
        if not (count := self._counts[row]) and self._reduction != "sum":
            return math.nan
        return float(self._figures[row] / (count if self._reduction == "mean" else 1))


class InfoMetrics(Observer):
    """Steps without the key do not count. ``info`` wins over an entry, which a reader may have filled with zeros."""

    def __init__(self, wanted: Mapping[Key, str], infos: Callable[[], Infos], is_sought: Callable[[], bool]) -> None:
        """While a wanted key has not appeared, or ``is_sought()``, it notes those that do in ``offered``."""
        self._wanted, self._infos, self._is_sought = wanted, infos, is_sought
        self.seen: set[str] = set()
        self.offered: dict[str, None] = {}
        self._in_infos: set[Key] = set()
        self._tallies: dict[tuple[Key, bool], _Tally] = {}  # by the key, and whether it is the infos'

    def _add(self, key: Key, from_infos: bool, values: np.ndarray, given: np.ndarray) -> None:
        if (key, from_infos) not in self._tallies:
            self._tallies[key, from_infos] = _Tally(self._wanted[key], len(given))
            self.seen.add(key_label(key))
        self._tallies[key, from_infos].add(values, given)

    def _from_infos(self, key: Key, infos: Infos, live: np.ndarray) -> None:
        parts = key_parts(key)
        found = [_inside(info, parts) if is_live else None for info, is_live in zip(infos, live.tolist(), strict=True)]
        if (given := np.array([each is not None for each in found])).any():
            self._in_infos.add(key)
            self._add(key, True, np.array([0 if each is None else _number(each, key) for each in found], float), given)

    def _from_entry(self, key: Key, outcome: Batch, live: np.ndarray) -> None:
        if (values := outcome.array(key)) is None:
            return
        is_by_agent = not isinstance(key, str) and values.size == math.prod(outcome.shape(key[:-1]))
        if not (values.size == len(live) or is_by_agent or (not isinstance(key, str) and values.shape[-1] == 1)):
            raise _no_number(key, f"an entry of shape {values.shape[1:]}")
        self._add(key, False, values.reshape(len(live), -1).mean(axis=1, dtype=float), live)

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        is_seeking = len(self.offered) < _MAX_LISTED and self._is_sought()
        if not (self._wanted or is_seeking):
            return
        infos = self._infos()
        for key in self._wanted:
            self._from_infos(key, infos, live)
            if key not in self._in_infos:
                self._from_entry(key, step.outcome, live)
        if is_seeking or (len(self.offered) < _MAX_LISTED and len(self.seen) < len(self._wanted)):
            self.offered.update(dict.fromkeys(label for info in infos for label in _labels(info)))
            self.offered.update(dict.fromkeys(map(key_label, step.outcome.keys())))

    def hand_over(self, episodes: Sequence[Episode], first: int, rows: int) -> None:
        """Ends a round."""
        tallies, self._tallies = self._tallies, {}
        for key, reduction in self._wanted.items():
            tally = tallies.get((key, key in self._in_infos)) or _Tally(reduction, rows)
            for episode in episodes:
                episode.figures[key_label(key)] = tally.figure(episode.index - first)
