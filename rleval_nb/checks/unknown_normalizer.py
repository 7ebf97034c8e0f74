"""Whether the policy may have been trained under a normaliser that nothing has told of."""

from collections.abc import Iterator

from rleval_nb.checks.base import Check
from rleval_nb.checks.layers import Layers
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup


def _doubt(setup: Setup, job: Job) -> str | None:
    if any(layer.role == "running" for layer in setup.layout.layers):
        return None
    if job.contents.policy is None:  # then it is the factory's own
        return setup.agent.normalizer_doubt(setup.agent.policy, job.contents.sources.get("statistics") == "train_env")
    return job.contents.doubt


class UnknownNormalizer(Check):
    codes, title = ("unknown-normalizer",), Layers.title

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return _doubt(setup, job) is not None

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        yield Finding("unknown-normalizer", str(_doubt(setup, job)))
