"""A study's runs as they are now."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from rleval_nb.run.journal import Journal
from rleval_nb.study.analysis import Analysis
from rleval_nb.study.discovery import Found
from rleval_nb.study.scores import Rules, Scores
from rleval_nb.study.sources import Sources


class Follower:
    """Any thread may ask. It gives the same Analysis for as long as no run has changed."""

    def __init__(self, read: Callable[[], list[Found]], rules: Rules, title: str, given: int = 0) -> None:
        self._read, self._rules, self.title = read, rules, title
        self.given = given  # how many runs and folders the user has named
        self._lock = threading.RLock()
        self._analysis: Analysis | None = None
        self._places: dict[str, int] = {}

    @classmethod
    def of(cls, given: Sequence[Path | Journal], rules: Rules, groups: Sequence[str] = ()) -> Self:
        sources = Sources(given, groups or [None] * len(given))
        names = [each.name for each in sources.given if isinstance(each, Path)]
        return cls(sources.read, rules, names[0] if len(names) == len(given) == 1 else "Study", len(given))

    def now(self) -> Analysis:
        with self._lock:
            runs = self._read()
            if self._analysis is None or runs != self._analysis.scores.runs:
                scores = Scores(runs, self._rules)
                # A group that joins later takes a new place, so that the others keep their colours.
                places = {group: self._places.setdefault(group, len(self._places)) for group in scores.groups}
                self._analysis = Analysis(scores, places)
            return self._analysis
