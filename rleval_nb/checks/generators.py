"""Whether the evaluation's thread touches what it shares with training: global generators, an env, a log."""

import os
import random
import time
from collections.abc import Iterator

import numpy as np

from rleval_nb.adapters import references, stacks
from rleval_nb.adapters.copies import parts_of
from rleval_nb.adapters.fingerprints import GENERATORS, fingerprint
from rleval_nb.adapters.logs import SUFFIX
from rleval_nb.checks.base import Check
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

_SUSPECTS, _IS_CLEARED = "users of global generators", "the policy draws from none"  # in Setup.remembered
_TRIES = 5
_WATCH = 0.05  # seconds at most, to see whether training draws meanwhile


def _shared_generator(item: object) -> str:
    return f"{'a' if isinstance(item, GENERATORS) else 'sample() of a'} {type(item).__name__} outside the policy"


def _states(setup: Setup) -> tuple[object, ...]:
    shared = [each for each in parts_of(list(setup.agent.shared_generators)) if isinstance(each, GENERATORS)]
    return fingerprint(np.random.get_state()), random.getstate(), fingerprint(shared)


def _suspects(setup: Setup) -> dict[int, tuple[object, str]]:
    """The parts whose code mentions a global generator, each with its calls."""
    if _SUSPECTS not in setup.remembered:
        instances = setup.envs.instances
        local = [each for each in stacks.local_stacks(instances.first) if not each.is_remote][:2]  # one worker for all
        parts = [part for stack in local for part in (stack.core, *(layer.target for layer in stack.layers))]
        parts += [setup.agent.policy, None if instances.is_borrowed else setup.config.env]
        found = setup.remembered[_SUSPECTS] = {}
        entry_points = references.ENTRY_POINTS | setup.agent.entry_points
        for owner in () if instances.draws.owns_process else parts:
            reached = [] if isinstance(owner, stacks.CONTAINER_TYPES) else references.reachable(owner, entry_points)
            shared = setup.agent.shared_generators if owner is setup.agent.policy else ()
            names = {*filter(None, map(references.global_generator, reached)), *map(_shared_generator, shared)}
            if used := ", ".join(sorted(names)):
                found[id(owner)] = owner, used
    return setup.remembered[_SUSPECTS]


class PolicyDraws(Check):
    """Clears a policy whose draws are in a branch that evaluation does not take, even while training draws."""

    codes, is_costly = (), True

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return id(setup.agent.policy) in _suspects(setup)

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        answers, is_busy = [], False
        for _ in range(_TRIES):
            before, start = _states(setup), time.perf_counter()
            answers.append(self.evidence.ask())
            if is_cleared := (after := _states(setup)) == before:
                break
            if setup.agent.shared_generators:
                time.sleep(min(time.perf_counter() - start, _WATCH))
                is_busy |= _states(setup) != after
        if is_busy and not is_cleared and "random." not in _suspects(setup)[id(setup.agent.policy)][1]:
            # Training draws from the same generator all the time, so only the actions can tell.
            is_cleared = not any(answers[0].gap(each) for each in answers)
        setup.remembered[_IS_CLEARED] = is_cleared
        yield from ()


class Generators(Check):
    codes = ("global-generator", "global-seed", "vmas-generators", "shared-env", "copied-env", "diverted-log")
    title = "Training is left alone"

    def on_start(self, setup: Setup, job: Job) -> None:
        self._before = _states(setup) if _suspects(setup) else None

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        instances = setup.envs.instances
        for owner, used in _suspects(setup).values():
            is_cleared = owner is setup.agent.policy and setup.remembered.get(_IS_CLEARED)
            if owner is setup.config.env or not (is_cleared or _states(setup) == self._before):
                text = (
                    f"{getattr(owner, '__name__', type(owner).__name__)} uses a global random generator ({used}), "
                    "which a thread cannot isolate. Evaluations may not repeat, and they change the numbers that "
                    "training draws. Use backend='process', or give it a generator of its own."
                )
                yield Finding("global-generator", text)
        if instances.built_vmas:
            text = "Building a VMAS env swaps the global random generators for a moment, which disturbs any "
            text += "training that runs just then. Use backend='process', or evaluate once before training."
            yield Finding("vmas-generators", text)
        for path in sorted(instances.logs.diverted):
            text = f"The env factory opens '{os.path.basename(path)}', which may be training's log. "
            yield Finding("diverted-log", f"{text}The evaluation writes to that name plus '{SUFFIX}'.", is_note=True)
        if instances.loan is not None:
            yield instances.loan
        if instances.draws.kept_seeding and not (instances.draws.undid_seeding or instances.draws.owns_process):
            text = "The env, the policy or a factory seeds torch's global generator. The call went to the evaluation's "
            yield Finding("global-seed", f"{text}own generators, and to none of training's, CPU or GPU.", is_note=True)
        if instances.draws.undid_seeding and not instances.draws.owns_process:
            text = (
                "The env or a factory seeds torch's global generator. That was undone at once, but a draw by training "
                "within those microseconds would differ. backend='process' rules it out."
            )
            yield Finding("global-seed", text, is_note=True)
