"""Whether acting leaves the policy as the snapshot has it: nothing learns, and nothing is left over from training."""

import re
from collections import deque
from collections.abc import Iterator, Mapping

from rleval_nb.adapters.fingerprints import GENERATORS, fingerprint
from rleval_nb.checks.base import Check
from rleval_nb.errors import listed
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup

TITLE = "The policy is the snapshot"
CHANGED = "changed by acting"  # in Setup.remembered

_STATISTIC = re.compile(r"(^|[._])(mean|var|variance|std|rms|running)($|[._])")


def _look(state: Mapping[str, object]) -> dict[str, tuple[int | None, int]]:
    return {name: (fingerprint(v), len(v) if isinstance(v, list | deque | dict) else 0) for name, v in state.items()}


class State(Check):
    codes, title, is_costly = ("learning-buffer", "leftover-state"), TITLE, True

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        agent, ask = setup.agent, self.evidence.ask
        if not (state := agent.state()):
            return
        at_end = _look(state)
        ask(count=0)
        fresh = _look(agent.state())
        ask(count=1)
        later = [at_end, _look(agent.state())]
        changed = [name for name in state if any(each.get(name) != fresh.get(name) for each in later)]
        setup.remembered[CHANGED] = changed
        if generators := [name for name in changed if isinstance(state[name], GENERATORS)]:
            setup.remembered["own generators"] = generators
        if not (changed := [name for name in changed if name in fresh and name not in generators]):
            return
        carried_on, afresh = ask(afresh=False), ask()
        if afresh.has_floats and not carried_on.gap(afresh, with_scores=True):
            return  # it changes no action, or the policy clears it by itself
        if learning := [name for name in changed if name in agent.learnt() or _STATISTIC.search(name)]:
            text = f"The policy changes {listed(learning)} while it acts, so it learns during evaluation. Update such "
            text += "a buffer only if self.training. Keep an episode's memory in a buffer with persistent=False."
            yield Finding("learning-buffer", text)
        resized = [name for name in changed if any(0 < fresh[name][1] != each.get(name, (0, 0))[1] for each in later)]
        if left := [name for name in changed if name in (*resized, *agent.inherited()) and name not in learning]:
            text = f"Each episode begins with what training left in {listed(left)}, which acting changes. "
            yield Finding("leftover-state", f"{text}Clear it where 'is_init' is set, or keep it in the tensordict.")
