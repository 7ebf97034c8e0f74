"""What the episode loop needs from a batch of envs and a policy, and the checks that all paths share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from tensordict import TensorDictBase

from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_label

# A NaN in one of these would vanish in an argmax. Infinities are how masks are written.
ACTION_SCORES = ("logits", "probs", "action_value")


class Step(NamedTuple):
    """One step of every row. The values of rows that are not live mean nothing."""

    rewards: list[np.ndarray]  # for each reward key: (row, agent)
    done: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    success: np.ndarray | None


class Batch(Protocol):
    def start(self, seeds: Sequence[int], live: np.ndarray) -> None:
        """Resets the live rows. There is one seed for each row, live or not."""

    def input(self, key: Key) -> np.ndarray | None:
        """An entry that the policy is about to get, with rows first."""

    def step(self, live: np.ndarray) -> Step: ...

    def transition(self) -> Any:
        """The last step as a TensorDict over rows, with TorchRL's ``next`` entry."""

    def env_of(self, row: int) -> Any:
        """The env that holds this row."""


@dataclass
class NotFinite(Exception):
    row: int
    key: Key
    what: str


def check_finite(values: np.ndarray, live: np.ndarray, key: Key, what: str, allow_infinite: bool = False) -> bool:
    """Raises for a live row. Returns whether the others are finite too."""
    if values.dtype.kind != "f":
        return True
    # For the few values of a step, Python's sum beats NumPy's overhead.
    if math.isfinite(sum(values.ravel().tolist()) if values.size <= 64 else np.add.reduce(values, axis=None)):
        return True
    bad = (np.isnan(values) if allow_infinite else ~np.isfinite(values)).reshape(len(live), -1).any(axis=1)
    if (rows := np.flatnonzero(bad & live)).size:
        raise NotFinite(int(rows[0]), key, what)
    return not bad.any()


@dataclass(frozen=True)
class ActionFormat:
    """What an env takes for one row."""

    key: Key
    shape: tuple[int, ...]
    choices: int | None = None  # for a single discrete choice
    one_hot: bool = False

    def converter(self, given: tuple[int, ...], is_integer: bool) -> Callable[[np.ndarray], np.ndarray] | None:
        """Turns the policy's actions into the env's, if they differ. ``given`` is the shape for one row."""
        choices = self.choices
        if given == self.shape:
            return None
        if choices and self.one_hot and is_integer and given in (self.shape[:-1], (*self.shape[:-1], 1)):
            return lambda a: np.eye(choices, dtype=np.int64)[a.reshape(-1, *self.shape[:-1])]
        if choices and not self.one_hot and given == (*self.shape, choices):
            return lambda a: a.argmax(-1)
        if math.prod(given) == math.prod(self.shape):
            return lambda a: a.reshape(-1, *self.shape)
        raise EvaluationError(
            f"The policy's '{key_label(self.key)}' has shape {given} for each env, where the env takes "
            f"{self.shape}. The policy must map a batch of observations to a batch of actions."
        )


def every_agent(flags: Sequence[np.ndarray]) -> np.ndarray:
    """True for the rows in which all entries of all the arrays are."""
    return np.asarray(np.concatenate([each.reshape(len(each), -1) for each in flags], axis=1).all(axis=1))


def no_action(key: Key) -> EvaluationError:
    return EvaluationError(f"The policy wrote no '{key_label(key)}', which the env needs. Check its out_keys.")


def check_policy_output(output: Any) -> None:
    if output is not None and not isinstance(output, TensorDictBase):
        raise EvaluationError(
            f"The policy returned a {type(output).__name__}. A callable must take and return a tensordict; "
            "a policy from observation to action must be an nn.Module."
        )
