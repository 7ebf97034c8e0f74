"""Whether each episode has a figure for each of ``info_metrics``."""

from collections.abc import Iterator

import numpy as np

from rleval_nb.checks.base import Check
from rleval_nb.records import Evaluation, Finding


class Figures(Check):
    codes = ("unmeasured-metric",)

    def on_result(self, evaluation: Evaluation, previous: Evaluation | None) -> Iterator[Finding]:
        for name, values in evaluation.info.items():
            if count := int(np.count_nonzero(~np.isfinite(values))):
                rest = "it has no number" if count == len(values) else "its number is that of the others"
                text = f"'{name}' was absent, None or not finite in {count:,} of {len(values):,} episodes, so {rest}."
                yield Finding("unmeasured-metric", f"{text} Make the env report a number in every episode.")
