"""The codes of warnings and notes, each with a row in docs/findings.md, and when one counts as a repeat."""

import re
from functools import lru_cache

# A check declares its own codes. These are the others.
CODES = frozenset(
    """
    background-error bad-feature-names bad-metric callback-failed check-failed dropped evaluation-failed few-runs
    hanging ignored-argument metrics-failed missing-snapshots off-curve played-again python-warning queue-full
    replay-mismatch run-replaced settings-differ shared-step
    stale-policy state-dict-settings store-failed store-rewritten stored-warning
    stuck-thread summarised-statistics task-failed unconfirmable-target unread-training unrestored-statistics
    unstored-snapshot unstored-state
    early-step missing-range repeated-run runs-left-out short-runs unread-log unread-successes unshared-tasks
    averaged-rows failed-runs mixed-group uneven-steps unknown-task warned-scores
    """.split()  # noqa: SIM905
)

_FIGURES = re.compile(r"(?<!\w)('[^']*')| features? [^:]*(?= \(env)|(?<![\w\[])\d[\w,.+-]*")


@lru_cache(maxsize=1024)
def topic(text: str) -> str:
    """What stays the same when a finding repeats: all but its figures and its list of features."""
    return _FIGURES.sub(r"\1", text)
