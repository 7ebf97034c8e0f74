"""Whether an episode is the same when it is played again, after the others."""

import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rleval_nb.adapters.fingerprints import differing
from rleval_nb.checks.base import Check, Remedied
from rleval_nb.envs import recorders
from rleval_nb.envs.base import BOOKKEEPING
from rleval_nb.envs.batch import Batch, Step
from rleval_nb.envs.traits import Traits, has_state, read_traits
from rleval_nb.errors import listed
from rleval_nb.records import Finding, Key, key_parts
from rleval_nb.rollout.episodes import Observer
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Remedy, Setup

_LEAST_STEPS = 50
_ORDER = ("observation", "action", "reward")
_RECORDS = frozenset({*BOOKKEEPING, "traj_count", "info"})  # entries that are about the episode
_CURES = {
    "env": "Make reset(seed=...) restart all of its state, and draw only from self.np_random.",
    "policy": "It keeps state or a generator outside itself. Make that an attribute, or draw with torch.",
}


class _Event(NamedTuple):
    step: int
    what: str

    @property
    def culprit(self) -> str:
        return "policy" if self.what == "action" else "env"


def _inputs(setup: Setup) -> list[Key]:
    """The observations that the policy reads, as far as it says."""
    keys = [key for key in setup.envs.specs.observations if _RECORDS.isdisjoint(key_parts(key))]
    reads = [key_parts(key) for key in setup.agent.reads]
    return [key for key in keys if not reads or any(key_parts(key)[: len(each)] == each for each in reads)]


class _Trace(Observer):
    """Checksums of the first live row's episode."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._inputs = setup, _inputs(setup)
        self._actions = [action.key for action in setup.envs.specs.actions]
        self._checksums = array("I")  # of what _ORDER names, step after step
        self.layers: Sequence[Traits] = ()  # as they were after the reset
        self.policy_drew = False
        self._row, self._has_ended = -1, False

    def _note(self, batch: Batch, keys: Sequence[Key]) -> None:
        checksum = 0
        for key in keys:
            with suppress(RuntimeError):  # agents of different shapes
                if (values := batch.array(key)) is not None:
                    checksum = zlib.crc32(values[self._row].tobytes(), checksum)
        self._checksums.append(checksum)

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        if self._row < 0:
            self._row = int(live.argmax())
            if has_state(self._setup.traits):
                self.layers = read_traits(self._setup.envs.instances.first) or ()
        if self._has_ended:
            return
        if live[self._row]:
            self._note(batch, self._inputs)
        else:
            self._has_ended = True

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        if not self._has_ended:
            self._note(batch, self._actions)
            self.policy_drew = self._setup.envs.instances.draws.stream.draws > 0

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        if not self._has_ended:
            self._checksums.append(zlib.crc32(b"".join(each[self._row].tobytes() for each in rewards)))

    def difference(self, other: "_Trace", steps: int) -> _Event | None:
        own, theirs = (np.array(each._checksums[: steps * len(_ORDER)]) for each in (self, other))
        shared = min(len(own), len(theirs))
        places = np.flatnonzero(own[:shared] != theirs[:shared])
        minded = places if self._setup.agent.reads else places[places % len(_ORDER) > 0]
        if not len(minded) and len(own) == len(theirs):
            return None  # a policy that does not say what it reads may not have read the observations that differ
        step, part = divmod(int(places[0]) if len(places) else shared, len(_ORDER))
        return _Event(step, _ORDER[part] if len(places) else "ending")


def _running_state(first: _Trace, again: _Trace) -> Iterator[Finding]:
    for before, after in zip(first.layers, again.layers, strict=True):
        names = differing(before.state, after.state) + differing(before.settings, after.settings)
        if names and (before.writes or before.changes_actions or before.is_opaque):
            text = f"{before.name} at {before.model_id} has running state in {listed(names)}, which no snapshot holds. "
            text += "Evaluation moves it, for training too if they share it. Use a supported normaliser, or share "
            yield Finding("uncaptured-transform", f"{text}training's state with this layer and stop it from updating.")


class Repeats(Check):
    codes, title, is_costly = ("unrepeatable", "shared-rows"), "It repeats", True

    def on_start(self, setup: Setup, job: Job) -> None:
        self._first = _Trace(setup)

    def on_observation(self, batch: Batch, live: np.ndarray) -> None:
        self._first.on_observation(batch, live)

    def on_action(self, batch: Batch, live: np.ndarray) -> None:
        self._first.on_action(batch, live)

    def on_step(self, step: Step, rewards: Sequence[np.ndarray], live: np.ndarray) -> None:
        self._first.on_step(step, rewards, live)

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        episode, size = outcome.episodes[0], outcome.provenance["batch_size"]
        steps = episode.length + 1  # one more, to see an episode that goes on
        if not setup.layout.seeds_each_row and job.settings.num_trajectories <= size:  # it would double the evaluation
            steps = min(steps, max(_LEAST_STEPS, steps // 2))
        steps = min(steps, setup.cap(job) or steps)
        short = replace(job, settings=replace(job.settings, max_steps=steps))

        def play() -> _Trace:
            row, trace = episode.index % size, _Trace(setup)
            with recorders.hidden(setup.envs.instances.first, setup.layout.has_recorder):
                list(setup.loop(short, [trace]).play(episode.index - row, np.arange(size) == row))
            return trace

        if (event := self._first.difference(again := play(), steps)) is None:
            return
        found = f"the {event.culprit} gave another {event.what} at step {event.step:,}, counting from 0"
        if size > 1 and again.difference(play(), steps) is None:  # alone it repeats, so the other rows are the cause
            if event.culprit == "policy" and again.policy_drew:
                return  # a sampler that rejects draws takes as many as all rows need
            if self.evidence.can_play_alone():
                text = f"Episodes that run side by side affect each other: alone, {found}. They share a generator or "
                note = Finding("shared-rows", f"{text}other state, so they are played one at a time.", is_note=True)
                raise Remedied(Remedy.PLAY_ALONE, note)
        text = f"Episode {episode.index} does not repeat: from the same seed, {found}. So results do not pair up, "
        running = list(_running_state(self._first, again)) if event.culprit == "env" else []
        cure = "A layer's running state is the likely cause." if running else _CURES[event.culprit]
        yield from running
        yield Finding("unrepeatable", f"{text}and may depend on what was played before. {cure}")
