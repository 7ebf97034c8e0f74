"""Reads the runs of a study, each once, and again only those that have changed."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rleval_nb.errors import StoreError
from rleval_nb.run import files, sb3_logs
from rleval_nb.run.journal import Journal
from rleval_nb.run.sb3_reader import Sb3Reader
from rleval_nb.run.store import Store
from rleval_nb.study.discovery import RESULTS, Found, home_of, runs_in
from rleval_nb.study.traces import Series, Trace, trace_of


def _read(file: Path) -> Trace:
    if file.name == files.DATABASE:
        return trace_of((store := Store(file.parent)).read_scores(), store.folder.name)
    if file.name != sb3_logs.EVALUATIONS:
        env, _ = sb3_logs.env_of(file.parent)
        return Trace({None if env == sb3_logs.UNKNOWN_ENV else env: Series(np.zeros(0, np.int64), np.zeros(0))})
    opening, events = sb3_logs.read_events(file.parent)
    return trace_of([opening, *events])


def _unless_known(found: Found, known: Found | None) -> Found:
    return known if known and known.trace and found.trace and found.trace.is_same_as(known.trace) else found


class Sources:
    """Folders to search, and runs that are open already. Not for several threads at once."""

    def __init__(self, given: Sequence[Path | Journal], groups: Sequence[str | None]) -> None:
        self._groups = groups  # for each that is given
        self.given = [Path(os.path.abspath(each.expanduser())) if isinstance(each, Path) else each for each in given]
        for path in (each for each in self.given if isinstance(each, Path)):
            if not (path.is_dir() or (path.name in RESULTS and path.is_file())):
                cure = "Pass a folder of runs. To follow a sweep that has not begun, make its folder first."
                raise FileNotFoundError(
                    f"There is no run in {path}: it {'is a file' if path.exists() else 'does not exist'}. {cure}"
                )
        self._known: dict[object, tuple[object, Found]] = {}

    def _stored(self, file: Path) -> tuple[object, Found]:
        stamp, (before, known) = files.stamp_of(file), self._known.get(file, (None, None))
        if known is not None and stamp is not None and stamp == before:
            return stamp, known
        found = Found("", None, None, home_of(file.parent, file.name != files.DATABASE), file)
        try:
            trace = _read(file)
        except (StoreError, OSError) as error:
            if stamp is None and file.name == sb3_logs.EVALUATIONS and known and known.trace:  # it is half written
                return None, known
            return None, replace(found, trouble=str(error))
        return stamp, _unless_known(replace(found, trace=trace), known)

    def _open(self, journal: Journal) -> tuple[object, Found]:
        is_sb3 = isinstance(journal, Sb3Reader)
        found = Found("", None, None, journal.folder and home_of(journal.folder, is_sb3), journal)
        try:
            journal.refresh()
        except StoreError as error:
            return None, replace(found, trouble=str(error))
        events, (before, known) = journal.history.events[:], self._known.get(journal, (None, None))
        if known is not None and before == len(events):
            return before, known
        trace = trace_of(events, None if is_sb3 or journal.folder is None else journal.folder.name)
        return len(events), _unless_known(replace(found, trace=trace), known)

    def _labelled(self, runs: list[Found]) -> list[Found]:
        """By their folders, from where the given ones part. A run without a folder goes by its name and place."""
        homes = {each.home for each in runs}
        roots = [each if isinstance(each, Path) else each.folder for each in self.given]
        roots = [root.parent if root and root.name in RESULTS else root for root in roots]
        roots = [sb3_logs.home_of(root) if root and root not in homes else root for root in roots]
        try:
            common = Path(os.path.commonpath([root.parent if root in homes else root for root in roots if root]))
        except ValueError:  # none, or on several drives
            common = None
        labelled, taken = [], set[str]()
        for number, each in enumerate(runs, 1):
            label = f"{(each.trace and each.trace.name) or 'run'} #{number}"
            if each.home is not None:
                inside = common is not None and each.home.is_relative_to(common)
                label = (each.home.relative_to(common) if common and inside else each.home).as_posix()
            label += f" #{number}" * (label in taken)
            taken.add(label)
            labelled.append(replace(each, label=label))
        return labelled

    def read(self) -> list[Found]:
        """Each run once. The list is equal to the last one for as long as nothing has changed."""
        known: dict[object, tuple[object, Found]] = {}
        runs: dict[object, Found] = {}
        for given, group in zip(self.given, self._groups, strict=True):
            items = runs_in(given) if isinstance(given, Path) else [given]
            if isinstance(given, Path) and not items and len(self.given) > 1:
                runs[given] = Found("", None, f"There is no run in {given}.", given)
            for item in items:
                if isinstance(item, Found):
                    runs[item.home] = item
                    continue
                if item not in known:
                    known[item] = self._stored(item) if isinstance(item, Path) else self._open(item)
                found, folder = known[item][1], item.parent if isinstance(item, Path) else item.folder
                found = found if group is None else replace(found, group=group)
                # A folder that was emptied and used again has held two runs.
                identity = os.path.realpath(folder) if folder else item, found.trace and found.trace.origin
                twin = runs.setdefault(identity, found)
                if twin.group != group:
                    both = f"'{twin.group}' and '{group}'"
                    raise ValueError(f"The run {found.home or 'in memory'} is given for both {both}. Give it for one.")
                if twin.trace and found.trace and found.trace.events > twin.trace.events:
                    runs[identity] = found
        self._known = known
        return self._labelled(list(runs.values()))
