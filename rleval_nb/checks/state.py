"""Whether acting leaves the policy as the snapshot has it: nothing learns, and nothing is left over from training."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rleval_nb.adapters.fingerprints import GENERATORS, fingerprint
from rleval_nb.adapters.outside import OWN, outside_writes
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.adapters.weights import is_array
from rleval_nb.agents.memory import is_statistic
from rleval_nb.checks.base import Check
from rleval_nb.errors import listed
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

TITLE = "The policy is the snapshot"
# In Setup.remembered
CHANGED, SHARED, _MEMORY = "changed by acting", "state outside the policy", "state that actions depend on"


def _look(state: Mapping[str, object]) -> dict[str, tuple[int | None, int]]:
    return {name: (fingerprint(v), len(v) if isinstance(v, list | deque | dict) else 0) for name, v in state.items()}


def _floats(value: Any) -> np.ndarray | None:
    values = np.asarray(as_array(value)) if is_array(value) or hasattr(value, "requires_grad") else np.zeros(0, int)
    return values if values.dtype.kind == "f" else None


def _leftover(setup: Setup, names: list[str]) -> Iterator[Finding]:
    if names:
        text = f"Each episode begins with what training left in {listed(names)}, which acting changes."
        yield Finding("leftover-state", f"{text} {setup.agent.memory_cure}.")


class State(Check):
    codes, title, is_costly = ("learning-buffer", "leftover-state"), TITLE, True

    def _outside(self, setup: Setup) -> Iterator[Finding]:
        """State in a global, a closure or a class is the live policy's too, and cannot be put back."""
        own, ask = {f"{OWN}.{name}" for name in setup.agent.state()}, self.evidence.ask
        names = sorted(name for name in outside_writes(setup.agent.policy) if name.partition("[")[0] not in own)
        first = ask() if names else None
        setup.remembered[SHARED] = first and any(first.gap(each()) for each in (ask, lambda: ask(count=1) and ask()))
        if setup.remembered[SHARED]:
            text = f"The policy keeps state outside itself, in {listed(names)}. That outlives each episode, and on a "
            yield Finding(
                "uncaptured-state", f"{text}thread training shares it. Make it an attribute, set in __init__."
            )

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        agent, ask = setup.agent, self.evidence.ask
        later = [_look(agent.state())]
        yield from self._outside(setup)
        if not later[0]:
            return
        ask(count=0)
        fresh = _look(state := agent.state())
        floats = {name: values for name, value in state.items() if (values := _floats(value)) is not None}
        uneven = [name for name, values in floats.items() if values.size and np.ptp(values) > 0]
        ask(count=1)
        later.append(_look(agent.state()))
        changed = [name for name in (*fresh, *later[0]) if any(each.get(name) != fresh.get(name) for each in later)]
        setup.remembered[CHANGED] = changed = list(dict.fromkeys(changed))
        if not (changed := [name for name in changed if not isinstance(state.get(name), GENERATORS)]):
            return
        carried_on, afresh = ask(afresh=False), ask()
        matters = carried_on.gap(afresh, with_scores=True) > 0  # not if the policy clears it by itself
        learnt = [name for name in changed if name in agent.learnt() or is_statistic(name)]
        # A discrete action can hide a slow drift.
        if learning := learnt if matters else [name for name in learnt if name in floats and not afresh.has_floats]:
            text = f"The policy changes {listed(learning)} while it acts, so it learns during evaluation. Update such "
            text += "a buffer only if self.training. Keep an episode's memory in a buffer with persistent=False."
            yield Finding("learning-buffer", text)
        memory = [name for name in changed if matters and name not in (*learnt, *agent.cleared())]
        filled = [n for n in memory if n in fresh and any(0 < fresh[n][1] != each.get(n, (0, 0))[1] for each in later)]
        with agent.after_reset(changed) as reset:
            self.evidence.is_thin |= reset == []  # training may not have acted yet
            stale = [name for name in changed if name in (reset or ())]
            stale = stale if stale and ask().gap(afresh, with_scores=True) > 0 else []
        left = list(dict.fromkeys([*stale, *(name for name in memory if name in (*filled, *uneven))]))
        setup.remembered[_MEMORY] = [name for name in memory if name not in left]
        yield from _leftover(setup, left)


class Inherited(Check):
    """Training can leave something in the policy's memory before any snapshot."""

    codes, title = ("leftover-state",), TITLE

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        memory = setup.remembered.get(_MEMORY)
        yield from _leftover(setup, [name for name in setup.agent.inherited() if name in memory] if memory else [])
