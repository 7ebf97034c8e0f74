"""Whether the env or the policy depends on state that no snapshot holds."""

from collections.abc import Iterator

import torch

from rleval_nb.adapters import references, stacks, weights
from rleval_nb.adapters.fingerprints import differing
from rleval_nb.adapters.outside import OWN, outside_state
from rleval_nb.checks.base import Check
from rleval_nb.checks.state import CHANGED, TITLE
from rleval_nb.errors import listed
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup


class Uncaptured(Check):
    codes = (
        "live-module",
        "uncaptured-state",
        "uncaptured-attribute",
        "no-weights",
        "missing-extra-state",
        "nan-state",
    )
    title = TITLE

    def on_setup(self, setup: Setup) -> Iterator[Finding]:
        policy, live = setup.agent.policy, references.trainable(setup.captured_by_factory)
        layers = [layer.target for layer in stacks.unwrap(setup.envs.instances.first).layers]
        if live and live & references.trainable(references.reachable(layers)):
            text = "The evaluation env uses a trainable module from outside its factory, which no snapshot holds. "
            text += "Make it part of the policy, or build it in the factory and pass its weights in weights_dict."
            yield Finding("live-module", text)
        if setup.config.policy_factory is None and not setup.agent.has_state(policy) and weights.is_helper(policy):
            text = (
                "The policy is an object whose arrays no snapshot holds, so they never change. Use a module, or act=."
            )
            yield Finding("uncaptured-state", text)
        if isinstance(policy, torch.nn.Module) and any(isinstance(m, torch.jit.ScriptModule) for m in policy.modules()):
            text = (
                "The policy has a TorchScript module, whose plain attributes no snapshot holds, so they never change. "
                "If training changes any, register them as buffers."
            )
            yield Finding("uncaptured-attribute", text)

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        if not job.contents.outside:
            return
        memory = {f"{OWN}.{name}" for name in setup.remembered.get(CHANGED, ())}
        names = differing(job.contents.outside, outside_state(setup.agent.policy))
        when = "had another value at the request than in the evaluation" if names else "training changes"
        names = names or differing(job.contents.outside, setup.agent.first_outside)
        names = [name for name in names if name.partition("[")[0] not in memory]
        if setup.config.policy_factory is not None:  # whose policy may be set up otherwise on purpose
            names = [name for name in names if not name.startswith(f"{OWN}.") and "'s " not in name]
        if names:
            text = f"The policy reads {listed(sorted(names))}, which no snapshot holds, and which {when}."
            yield Finding("uncaptured-state", f"{text} {setup.agent.outside_cure}.")
