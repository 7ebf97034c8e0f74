"""Warnings and notes. docs/findings.md has a row for each code."""

import re
from dataclasses import dataclass
from functools import lru_cache

# A check declares its own codes. These are the others.
CODES = frozenset(
    """
    background-error bad-feature-names bad-metric callback-failed changed-reward evaluation-failed few-runs
    ignored-argument metrics-failed missing-extra-state no-weights own-statistics pooled-statistics python-warning
    queue-full replay-mismatch settings-differ stale-weights-dict state-dict-settings store-failed stored-warning
    stuck-thread uncaptured-attribute uncaptured-state uncaptured-transform unreachable-workers unstored-state
    """.split()  # noqa: SIM905
)

_CODE = re.compile(r"(.*) \[([a-z0-9-]+)\]", re.DOTALL)
_FIGURES = re.compile(r"(?<!\w)('[^']*')| features? [^:]*(?= \(env)|(?<![\w\[])\d[\w,.+-]*")


@dataclass(frozen=True)
class Finding:
    """A warning says that the number may be wrong, and names the cure. A note needs no action."""

    code: str
    text: str
    is_note: bool = False

    def __str__(self) -> str:
        return f"{self.text} [{self.code}]"

    @classmethod
    def parse(cls, text: str, is_note: bool = False) -> "Finding":
        """From its string. One that the first release stored has no code of its own."""
        found = _CODE.fullmatch(text)
        return cls(found[2], found[1], is_note) if found else cls("stored-warning", text, is_note)


@lru_cache(maxsize=1024)
def topic(text: str) -> str:
    """What stays the same when a finding repeats: all but its figures and its list of features."""
    return _FIGURES.sub(r"\1", text)
