"""Whether the episodes were played and counted on the terms that the user expects."""

from collections.abc import Iterator

from rleval_nb.checks.base import Check
from rleval_nb.records import Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Remedy, Setup


class Terms(Check):
    codes = ("step-limit", "num-envs")

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        cap, wanted, size = setup.cap(job), job.settings.num_envs, outcome.provenance["batch_size"]
        if cap != job.settings.max_steps and any(episode.length == cap for episode in outcome.episodes):
            text = f"Episodes were cut off at the limit of {cap:,} steps, because nothing else caps them."
            yield Finding("step-limit", f"{text} Pass max_steps= to choose the cap yourself.")
        if wanted not in (None, size) and Remedy.PLAY_ALONE not in setup.remedies:
            reason = "a batched env keeps its own size, and an env instance or one with a recorder runs alone"
            yield Finding("num-envs", f"num_envs={wanted} became {size}: {reason}.", is_note=True)
