"""Whether the env said of each episode that it was a success or a failure."""

from collections.abc import Iterator

from rleval_nb.checks.base import Check
from rleval_nb.records import Evaluation, Finding
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup


class Success(Check):
    codes, title = ("unmeasured-success",), "Success was measured"

    def applies(self, setup: Setup, job: Job, outcome: Outcome) -> bool:
        return setup.config.success_key is not None

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        name, total = f"'{evaluation.settings.get('success_key')}'", len(evaluation.episodes)
        if count := len(evaluation.unmeasured.get("succeeded", ())):
            rest = "there is no success rate" if count == total else "the success rate is that of the others"
            text = f"{name} was only None, NaN or text in {count:,} of {total:,} episodes, so {rest}."
            yield Finding("unmeasured-success", f"{text} Make the env report True or False in every episode.")
        elif count := len(evaluation.unmeasured.get("succeeded_at_end", ())):
            text = f"{name} was None, NaN or text at the last step of {count:,} of {total:,} episodes."
            yield Finding("unmeasured-success", f"{text} success_rate_at_end leaves those out.", is_note=True)
