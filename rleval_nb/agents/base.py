"""The seam for policies."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np
import torch

from rleval_nb.adapters.isolation import Draws
from rleval_nb.adapters.outside import outside_state
from rleval_nb.adapters.weights import Weights
from rleval_nb.envs.base import Specs
from rleval_nb.envs.batch import CPU, Batch, Infos, Step
from rleval_nb.records import Finding, Key


@dataclass(frozen=True, kw_only=True)
class Context:
    """What an agent is told when a worker builds it."""

    env: Any  # as policy_factory gets it
    specs: Specs
    has_mask_method: bool  # whether the env has action_masks()
    draws: Draws
    device: str | None
    success_key: Key | None
    from_factory: bool
    keeps_steps: bool  # whether metrics_fn may read all that the policy writes
    shared: Sequence[object] = ()  # what policy_factory could reach before it ran


class Agent(Protocol):
    """Acts for a worker's own copy of one kind of policy. Entries are as the env's ``specs`` have them::

    class TableAgent(Agent):
        accepts = staticmethod(lambda policy: isinstance(policy, Table))
        capture = staticmethod(lambda policy: Weights({"actions": torch.tensor(policy.actions)}))
        load = staticmethod(lambda weights, policy: np.copyto(policy.actions, weights.tensors["actions"]))
        def act(self, batch, infos): batch.put("action", self.policy.actions[batch.array("observation")])
    """

    policy: Any
    context: Context
    device: torch.device = CPU
    reads: Sequence[Key] = ()  # the entries that the policy needs, as far as it declares them
    slow_parts: Sequence[str] = ()  # those that run in torch, for the result's provenance
    input_form: str = "observations"  # for the message of an error
    may_take_shortcuts: bool = True  # otherwise it calls the real policy
    took_shortcuts: bool = False
    waiting: np.ndarray = NotImplemented  # the rows that need an action. It is set before each call of ``act``
    takes_gymnasium: bool = False  # whether it gets a SpaceBatch from any Gymnasium env
    extras: Collection[str] = ()  # which of MASKS and EPISODE_START it wants in that
    reads_infos: bool = False
    final_info: Collection[str] = ()  # keys of each episode's last info, whose means are metrics
    plays_rows_apart: bool = False  # then each row has a copy of the policy
    entry_points: frozenset[str] = frozenset()  # the policy's methods that acting calls, besides the usual ones
    first_outside: Mapping[str, int] = MappingProxyType({})  # what ``outside`` must still find, as at the start
    shared_generators: Sequence[object] = ()  # generators and spaces of training's that acting may draw from
    outside_cure: str = "Make it a buffer of the policy, or a number or an array on it"
    sampling_cure: str = "Make it return its mode in eval mode"
    memory_cure: str = "Give the module a reset() that clears just that, or keep it in the tensordict"

    def __init__(self, policy: object, context: Context) -> None:
        self.policy, self.context = policy, context

    @staticmethod
    @abstractmethod
    def accepts(policy: object) -> bool: ...

    @staticmethod
    @abstractmethod
    def capture(policy: Any, /) -> Weights:
        """Copies the live policy's state. It runs on the training thread, and changes nothing."""

    @staticmethod
    @abstractmethod
    def load(weights: Weights, policy: Any, /) -> None:
        """Writes the state into a policy, or raises before anything has changed."""

    @abstractmethod
    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        """Puts an action for every row into the batch. Only those of the ``waiting`` rows matter."""

    @staticmethod
    def has_state(policy: object) -> bool:
        return True

    @staticmethod
    def check_fit(weights: Weights, policy: Any, /) -> None:
        """Raises if ``load`` would, and changes nothing."""
        return None

    @staticmethod
    def acts_on_rows(policy: Any, /) -> bool:
        """Whether playing episodes side by side would gain nothing."""
        return False

    @staticmethod
    def training_env(policy: Any, /) -> object:
        """The default for ``train_env``."""
        return None

    @staticmethod
    def normalizer_doubt(policy: Any, knows_training: bool, /) -> str | None:
        """Why it may have been trained on normalised observations, and the cure, for an env with no normaliser."""
        return None

    @staticmethod
    def outside(policy: Any, weights: Weights | None, /) -> dict[str, int]:
        """Fingerprints of the data that the live policy's code reads, and that the weights do not hold."""
        return outside_state(policy, weights)

    @staticmethod
    def copy(policy: object) -> object:
        """A copy for a worker, which shares nothing with the live policy."""
        return copy.deepcopy(policy)

    @classmethod
    def template(cls, policy: object) -> object:
        """What the workers' copies are made from. It may leave out values that each snapshot brings."""
        return cls.copy(policy)

    @property
    def path_reason(self) -> str | None:
        """Why it is not as fast as an agent can be."""
        return (
            f"part of the policy runs in torch: {', '.join(dict.fromkeys(self.slow_parts))}"
            if self.slow_parts
            else None
        )

    def advice(self, rows: int) -> str:
        """For an error that acting raised."""
        alone = " If it cannot treat them independently, pass num_envs=1." if rows > 1 else ""
        return f"It was given {self.input_form} with a batch of {rows} episodes.{alone}"

    @contextmanager
    def playing(self, weights: Weights | None, exploration_type: str, /) -> Iterator[list[Finding]]:
        """Holds one snapshot for the length of an evaluation."""
        if weights is not None:
            self.load(weights, self.policy)
        yield []

    def start(self, batch: Batch) -> None:
        """Begins a round of episodes, from their first observations."""
        return None

    def carry_on(self) -> None:
        """For checks: begins another round, with what acting has left in the policy."""
        return None

    @contextmanager
    def after_reset(self, names: Collection[str]) -> Iterator[Collection[str] | None]:
        """For checks: acts with these names as an uncalled ``reset()`` would set them. Gives those that changed."""
        yield None

    def state(self) -> Mapping[str, object]:
        """What acting may change in the policy, as it is now, by name. ``start`` puts it back."""
        return {}

    def learnt(self) -> Collection[str]:
        """The names in ``state`` that a checkpoint would hold."""
        return ()

    def cleared(self) -> Collection[str]:
        """The names in ``state`` that the policy's own reset clears."""
        return ()

    def inherited(self) -> Collection[str]:
        """The names in ``state`` for which the snapshot has another value than the policy was built with."""
        return ()

    def observe(self, step: Step) -> None:
        """Sees what its actions led to, and may add entries of its own."""
        return None
