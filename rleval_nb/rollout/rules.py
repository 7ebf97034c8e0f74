"""The rules for rewards, done flags, success and finiteness, which hold for every kind of env and agent."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.agents.hints import PLAIN_FUNCTION
from rleval_nb.envs.base import BOOKKEEPING, Specs
from rleval_nb.envs.batch import Batch, Infos, Step
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label, key_parts

# A NaN in one of these would vanish in an argmax. Infinities are how masks are written.
ACTION_SCORES = ("logits", "probs", "action_value")
# What one step says of success. The highest of an episode is what the episode says.
SILENT, UNMEASURED, FAILURE, SUCCESS = range(4)
_MAX_DOT = 4096


@dataclass
class NotFinite(Exception):
    row: int
    key: Key
    what: str


def _check_finite(values: np.ndarray, live: np.ndarray, key: Key, what: str, allow_infinite: bool = False) -> bool:
    """Raises for a live row. Returns whether the others are finite too."""
    if values.dtype.kind != "f":
        return True
    flat = values.ravel()  # a dot product is the quickest sum, but a long one would spread over all cores
    if math.isfinite(flat.dot(flat) if flat.size <= _MAX_DOT else flat.sum()):
        return True
    bad = (np.isnan(values) if allow_infinite else ~np.isfinite(values)).reshape(len(live), -1).any(axis=1)
    if (rows := np.flatnonzero(bad & live)).size:
        raise NotFinite(int(rows[0]), key, what)
    return not bad.any()


def _entry(outcome: Batch, key: Key, argument: str) -> np.ndarray:
    if (values := outcome.array(key)) is None:
        listed = ", ".join(sorted(f"'{key_label(each)}'" for each in outcome.keys()))  # noqa: SIM118
        raise EvaluationError(f"The env gives no '{key_label(key)}', which {argument} names. It gives: {listed}.")
    return values if values.ndim == 2 else values.reshape(len(values), -1)


def _every_agent(flags: Sequence[np.ndarray]) -> np.ndarray:
    """True for the rows in which all entries of all the arrays are."""
    if len(flags) == 1 and flags[0].shape[1:] == (1,) and flags[0].dtype == bool:
        return flags[0][:, 0]
    return np.asarray(np.concatenate([each.reshape(len(each), -1) for each in flags], axis=1).all(axis=1))


def _with_rows(values: np.ndarray, rows: int, key: Key) -> np.ndarray:
    """For an action that lacks the batch's dimension."""
    if rows > 1:
        raise EvaluationError(
            f"The policy's '{key_label(key)}' has shape {values.shape} for {rows} episodes. It must keep a row for "
            "each, as argmax(dim=-1) does. If it cannot, pass num_envs=1."
        )
    return values[None]


def _check_whole(values: np.ndarray, live: np.ndarray, key: Key) -> None:
    if (broken := (values != np.rint(values)).reshape(len(live), -1) & live[:, None]).any():
        raise EvaluationError(
            f"The action '{key_label(key)}' is {values.reshape(len(live), -1)[broken][0]:.3g}, where the env takes "
            "whole numbers. Return the action itself, or for a Discrete space a score for each choice."
        )


def _verdicts(flags: np.ndarray) -> np.ndarray:
    """For each row, the least of its agents'."""
    flags = flags.reshape(len(flags), -1)
    return np.where(flags != flags, UNMEASURED, np.where(flags != 0, SUCCESS, FAILURE)).min(axis=1)


def _verdict(flag: Any) -> int:
    if isinstance(flag, str):  # "False" and "timeout" are true to Python
        flag = {"true": True, "false": False, "": False}.get(flag.lower())
    if flag is None or isinstance(flag, bool | int):
        return UNMEASURED if flag is None else SUCCESS if flag else FAILURE
    return int(_verdicts(np.array([as_array(flag)], float))[0])


def final_flags(info: Mapping[str, object], names: Iterable[str]) -> dict[str, bool]:
    """Those that an episode's last info measures."""
    verdicts = {name: _verdict(info[name]) for name in names if name in info}
    return {name: verdict == SUCCESS for name, verdict in verdicts.items() if verdict != UNMEASURED}


class Rules:
    """For one evaluation. ``cap`` is the number of steps after which an episode is truncated."""

    def __init__(
        self, specs: Specs, *, rewards: Sequence[Key], dones: Sequence[Key], success: Key | None, cap: int | None
    ) -> None:
        self.reward_keys, self._done_keys, self._success_key, self.cap = rewards, dones, success, cap
        self.saw_success = False
        self._actions = specs.actions
        # A sum of rewards is checked as a reward.
        self._floats = [k for k, floats in specs.observations.items() if floats and key_parts(k)[-1] not in BOOKKEEPING]
        ends = [key for key in specs.dones if isinstance(key, str)] or specs.dones  # the root's, or every group's
        self._flags = [[key for key in ends if key_parts(key)[-1] == n] for n in ("done", "terminated", "truncated")]
        self._ends = [*self._flags[0], *self._flags[1], *dones]

    def check_observations(self, batch: Batch, live: np.ndarray) -> None:
        for key in self._floats:
            try:
                values = batch.array(key)
            except RuntimeError:  # agents of different shapes
                continue
            if values is not None and not _check_finite(values, live, key, "observation"):
                batch.put(key, batch.tensor(key).nan_to_num(0.0, 0.0, 0.0))  # in a finished row

    def check_actions(self, batch: Batch, live: np.ndarray) -> None:
        """Also turns them into the form that the env takes."""
        for name in ACTION_SCORES:
            if batch.get(name) is not None and (scores := batch.array(name)) is not None:
                _check_finite(scores, live, name, "action", allow_infinite=True)
        for spec in self._actions:
            if (values := batch.array(spec.key)) is None:
                name = key_label(spec.key)
                raise EvaluationError(
                    f"The policy wrote no '{name}', which the env needs. Check its out_keys. {PLAIN_FUNCTION}"
                )
            values = values if values.shape[:1] == live.shape else _with_rows(values, len(live), spec.key)
            if not _check_finite(values, live, spec.key, "action"):
                values = np.nan_to_num(values, posinf=0, neginf=0)  # in a finished row
            values = values if values.shape[1:] == spec.shape else spec.convert(values)
            if spec.is_discrete and values.dtype.kind == "f":
                _check_whole(values, live, spec.key)
            batch.put(spec.key, values)

    def rewards(self, step: Step, live: np.ndarray) -> list[np.ndarray]:
        """For each reward key, an array by row and agent."""
        found = []
        for key in self.reward_keys:
            found.append(step.tapped[key] if key in step.tapped else _entry(step.outcome, key, "reward_keys"))
            _check_finite(found[-1], live, key, "reward")
        return found

    def may_be_done(self, outcome: Batch) -> bool:
        """A quick test that spares most steps the call of ``flags``."""
        for key in self._ends:  # noqa: SIM110  (a generator would double its cost)
            if (values := outcome.array(key)) is None or values.tobytes().strip(b"\0"):
                return True
        return False

    def flags(self, outcome: Batch, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Done, terminated and truncated, for each row."""
        found = [[values for key in keys if (values := outcome.array(key)) is not None] for keys in self._flags]
        done, terminated, truncated = [_every_agent(each) if each else np.zeros(rows, bool) for each in found]
        done = done | terminated  # SerialEnv leaves "done" unset if its envs do
        if self._done_keys:
            done |= _every_agent([_entry(outcome, key, "done_keys") for key in self._done_keys])
        return done, terminated, truncated

    def success(self, outcome: Batch, infos: Callable[[], Infos]) -> np.ndarray | None:
        """A verdict for each row, from the env's entry or else from its infos, which may lack it on some steps."""
        if self._success_key is None:
            return None
        if (values := outcome.array(self._success_key)) is not None:
            self.saw_success = True
            return _verdicts(values)
        name, found = key_parts(self._success_key)[-1], infos()
        self.saw_success = self.saw_success or any(name in info for info in found)
        return np.array([_verdict(info[name]) if name in info else SILENT for info in found])
