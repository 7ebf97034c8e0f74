"""Any state, with a function that acts on a copy of it. Each episode has a copy of its own, or each round a batch."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rleval_nb.adapters import copies, draws, restoring, sb3, states, weights
from rleval_nb.adapters.fingerprints import GENERATORS, differing, fingerprints
from rleval_nb.adapters.isolation import Stream
from rleval_nb.adapters.states import State
from rleval_nb.adapters.tables import numbers_in
from rleval_nb.adapters.weights import Weights
from rleval_nb.agents import sb3_doubts
from rleval_nb.agents.acting import Acting
from rleval_nb.agents.base import Agent, Context
from rleval_nb.agents.forms import form_for
from rleval_nb.agents.memory import reseed, reset_values
from rleval_nb.agents.reach import Reach
from rleval_nb.agents.torch_base import refuse_nan
from rleval_nb.envs.batch import CPU, Batch, Infos, as_tensor
from rleval_nb.errors import EvaluationError, listed
from rleval_nb.records import Finding

_RANDOM = (*GENERATORS, gym.Space)


class _BatchInfos(list[Any]):
    """A list with each row's info. A key gives the values of all rows, as a tensor if they are numbers."""

    device = CPU

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return super().__getitem__(index)
        having: Any = next((info for info in self if index in info), {})  # a finished row's may lack it
        values = [info.get(index, having[index]) for info in self]
        is_numbers = all(isinstance(each, int | float | np.ndarray | np.generic) for each in values)
        return as_tensor(np.array(values), self.device) if is_numbers else values


@dataclass
class _Player:
    state: Any
    stream: Stream
    memory: dict[object, object] = field(default_factory=dict)
    action: object = None  # its last


def _values(state: object) -> dict[str, object]:
    """By name, without the tables, which a look-up may add to."""
    parts = states.parts_by_name(state)
    plain = {name: each for name, each in parts.attributes.items() if name and not isinstance(each, dict)}
    return (
        parts.tensors | plain | {name: each for name, each in parts.unstored.items() if isinstance(each, deque | set)}
    )


class FunctionAgent(Agent):
    takes_gymnasium = True
    slow_parts = ("act",)
    sampling_cure = "Name `deterministic` among act's arguments, and return the mode when it is true"
    memory_cure = (
        "act's `memory` argument starts empty with each episode: keep it there, or reset it when that is empty"
    )
    outside_cure = "Pass it as the policy, or in a tuple, and use act's own argument"

    @staticmethod
    def accepts(policy: object) -> bool:
        return isinstance(policy, Acting)

    @staticmethod
    def has_state(policy: object) -> bool:
        return getattr(policy, "state", None) is not None

    @staticmethod
    def acts_on_rows(policy: Any) -> bool:
        return not policy.batched

    @staticmethod
    def normalizer_doubt(policy: Any, knows_training: bool) -> str | None:
        return sb3_doubts.of_state(policy.state, knows_training) if getattr(policy, "has_models", False) else None

    @staticmethod
    def capture(policy: Acting) -> Weights:
        return states.parts_by_name(states.copy_or_refuse(policy.state), policy.skeleton)

    @staticmethod
    def check_fit(given: Any, policy: Any) -> None:
        if given.whole is None and "" in given.unstored:
            cure = "Keep what training changes in arrays, tensors, numbers and dicts."
            raise EvaluationError(f"The stored snapshot lacks the whole policy, which no file can hold. {cure}")
        if restoring.restore(given, trial := states.copy_or_refuse(policy)) is not trial:
            raise EvaluationError(
                f"The snapshot cannot be written into this {type(policy).__name__}. Pass a policy of the same kind, "
                "shape and dtype. Numbers in a tuple cannot be changed: pass a list in its place."
            )

    @staticmethod
    def load(given: Weights, policy: Any) -> None:
        if isinstance(given, State):
            restoring.restore(given, policy)
        elif isinstance(policy, nn.Module):
            weights.load_weights(given, policy)
        else:
            cure = "Pass one like it, or a Snapshot of one."
            raise EvaluationError(f"These weights are a module's, and the policy is a {type(policy).__name__}. {cure}")

    @staticmethod
    def copy(policy: Any) -> object:
        return replace(policy, state=states.copy_or_refuse(policy.state))

    @staticmethod
    def outside(policy: Any, given: Weights | None) -> dict[str, int]:
        return policy.outside()

    def __init__(self, policy: Acting, context: Context) -> None:
        super().__init__(policy.code, context)
        self._acting, self._form = policy, form_for(context.specs)
        self._players: dict[int, _Player] = {}
        self._state: Any = None
        self.plays_rows_apart, self.reads_infos = not policy.batched, "info" in policy.extras
        self._copiers: dict[int, Callable[[], Any]] = {}
        self._has_tensors = False
        reach = Reach.of(policy)
        self.entry_points, self._uses_live_module = reach.entry_points, reach.has_live_module
        self.shared_generators, self.first_outside = reach.generators, policy.outside_tables
        self._mentioned = reach.mentioned

    @property
    def path_reason(self) -> str:
        return "the policy acts through act"

    def advice(self, rows: int) -> str:
        what = "a tensordict" if self.context.specs.spaces is None else "tensors"
        if self._acting.batched:
            return f"act was given {what} with a row for each of {rows} episodes. For one at a time, leave out batched."
        cure = " For tensors with a row for each episode, pass batched=True." * self._has_tensors
        return f"act was given one observation, as the env gave it.{cure}"

    def _unpacked(self, given: Weights | None) -> tuple[Any, list[Finding]]:
        if (given is None) != (self._acting.state is None):
            lacks = "The snapshot has no weights" if given is None else "act has no policy to take the weights"
            raise EvaluationError(f"{lacks}. Score a snapshot with an evaluator like the one that took it.")
        if given is None:
            return None, []
        if isinstance(given, State) and given.whole is not None:
            return given.whole, []
        state = copies.copy_state(self._acting.state)
        if not isinstance(given, State):
            self.load(given, state)
            return state, []
        text = f"The stored snapshot lacks {listed([weights.join('policy', name) for name in given.unstored])}, so the "
        text += "evaluator's policy kept its own. Keep what training changes in arrays, tensors, numbers and dicts."
        return restoring.restore(given, state), [Finding("missing-extra-state", text)] if given.unstored else []

    def _inspect(self, parts: list[Any]) -> Iterator[Finding]:
        tensors = [each for each in parts if isinstance(each, torch.Tensor)]
        modules = [each for each in parts if isinstance(each, nn.Module)]
        for module in (each for each in modules if not any(each in other._modules.values() for other in modules)):
            refuse_nan(module)
            draws.drop_own_generators(module)
        devices = (each.device for each in tensors if not each.is_cpu)
        self.device = torch.device(self.context.device) if self.context.device else next(devices, CPU)
        self._dtype = next((t.dtype for t in tensors if isinstance(t, nn.Parameter) and t.is_floating_point()), None)
        self._has_generators, self._has_tensors = any(isinstance(each, _RANDOM) for each in parts), bool(tensors)
        if self._uses_live_module:
            text = "act uses a trainable module that is not in its policy argument, so no snapshot holds it. Pass that "
            yield Finding("uncaptured-state", f"{text}module as the policy, or in a tuple, and use act's own argument.")

    def _may_read(self, name: str) -> bool:
        """Not if the way to it has an attribute that the code never mentions, such as a replay buffer."""
        parts, skeleton = name.split("."), self._acting.skeleton
        attributes = (part for at, part in enumerate(parts) if isinstance(skeleton.get(".".join(parts[:at])), str))
        return all(part in self._mentioned or not part.isidentifier() for part in attributes)

    def _nan_findings(self, state: State) -> Iterator[Finding]:
        """No refusal, because NaN may mark what a table leaves out."""
        for name, value in state.attributes.items():
            is_read = self._may_read(name) and not isinstance(value, float | np.generic)
            if is_read and any((each != each).any() for each in numbers_in(value)):
                text = f"'{weights.join('policy', name)}' holds NaN, which an argmax turns into a plausible action. "
                yield Finding("nan-state", f"{text}Training may have diverged. If NaN is meant to be there, mute this.")

    @contextmanager
    def playing(self, given: Weights | None, exploration_type: str) -> Iterator[list[Finding]]:
        try:
            self._state, findings = self._unpacked(given)
            if self.context.device is not None:
                self._state = copies.copy_state(self._state, torch.device(self.context.device))
            self._is_deterministic = exploration_type != "random"
            findings += self._inspect(copies.parts_of(self._state))
            findings += self._nan_findings(given) if isinstance(given, State) else ()
            with sb3.exploring_apart() if self._acting.has_models else nullcontext():
                yield findings
        finally:
            self._state, self._players, self._copiers = None, {}, {}  # holds no snapshot between evaluations

    def start(self, batch: Batch) -> None:
        self._players = {}

    def carry_on(self) -> None:
        for player in self._players.values():
            player.memory = {}

    def _player(self, row: int) -> _Player:
        if (player := self._players.get(row)) is None:
            own = self.context.draws
            fresh = self._copiers[row] = self._copiers.get(row) or copies.copier(self._state)
            player = self._players[row] = _Player(fresh(), own.stream.for_row(row))
            with own.using(player.stream):
                for part in copies.parts_of(player.state) if self._has_generators else ():
                    if isinstance(part, _RANDOM):
                        reseed(part)
        return player

    def _call(self, row: int, observation: object, info: object) -> object:
        player, acting = self._player(row), self._acting
        arguments = (observation,) if acting.state is None else (player.state, observation)
        offered = {"info": info, "deterministic": self._is_deterministic, "memory": player.memory}
        with self.context.draws.using(player.stream):
            return acting.act(*arguments, **{name: offered[name] for name in acting.extras})

    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        found = _BatchInfos(infos() if self.reads_infos else ())
        if self._acting.batched:
            found.device = self.device
            self._form.put_tensors(batch, self._call(0, self._form.tensors(batch, self.device, self._dtype), found))
            return
        observations, rows = self._form.rows(batch, self.device), self.waiting.nonzero()[0].tolist()
        done = batch.array("done")  # a vector env steps a finished row on, and no loop acts on a last observation
        for row in rows:
            player = self._player(row)
            if player.action is None or done is None or not done[row].all():
                player.action = self._call(row, observations[row], found and found[row])
        self._form.put_rows(batch, {row: self._players[row].action for row in rows})

    @property
    def _played(self) -> Any:
        return self._player(next(iter(self._players), 0)).state

    def state(self) -> Mapping[str, object]:
        return _values(self._played)

    def learnt(self) -> Collection[str]:
        state = self._played
        return weights.saved_names(state) if isinstance(state, nn.Module) else states.parts_by_name(state).tensors

    def inherited(self) -> Collection[str]:
        return differing(fingerprints(_values(self._state)), fingerprints(_values(self._acting.state)))

    @contextmanager
    def after_reset(self, names: Collection[str]) -> Iterator[Collection[str] | None]:
        """The ``reset()`` itself is never run: it may clear what was learnt, or reach training's globals and files."""
        wanted = {name.rpartition(".")[2] for name in names}
        if all(wanted.isdisjoint(reset_values(part)) for part in copies.parts_of(self._state)):
            yield None
            return
        kept, spare = (self._state, self._copiers), copies.copy_state(self._state)
        for part in copies.parts_of(spare):
            for name, value in reset_values(part).items():
                if name in wanted:
                    object.__setattr__(part, name, value)
        self._state, self._copiers = spare, {}
        try:
            yield differing(fingerprints(_values(kept[0])), fingerprints(_values(spare)))
        finally:
            (self._state, self._copiers), self._players = kept, {}
