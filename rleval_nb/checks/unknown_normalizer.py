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
    return setup.agent.normalizer_doubt(job.contents.sources.get("statistics") == "train_env")


class UnknownNormalizer(Check):
    codes, title = ("unknown-normalizer",), Layers.title

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return _doubt(setup, job) is not None

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        yield Finding(
            "unknown-normalizer",
            f"{_doubt(setup, job)}, and it was given raw observations. Pass train_env=VecNormalize.load(path, venv), "
            "or load the model with that as its env. If it trained on raw observations, mute this.",
        )
