"""Finds the runs of a study, and reads again only those that have changed."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rleval_nb.errors import StoreError
from rleval_nb.run import files, sb3_logs
from rleval_nb.run.journal import Journal
from rleval_nb.run.sb3_reader import Sb3Reader, open_reader
from rleval_nb.run.store import Store
from rleval_nb.study.traces import Series, Trace, trace_of

_RESULTS = (files.DATABASE, sb3_logs.EVALUATIONS)  # ours goes first


@dataclass(frozen=True)
class Found:
    """A run, or the reason why it cannot be read."""

    label: str
    trace: Trace | None
    trouble: str | None = None
    home: Path | None = None  # the folder that stands for it
    source: Path | Journal | None = None
    group: str | None = None  # if the user gave it one

    @property
    def can_open(self) -> bool:
        return self.trace is not None and self.trace.events > 0 and self.source is not None

    def journal(self) -> Journal | None:
        return open_reader(self.source) if isinstance(self.source, Path) else self.source


def _natural(name: str) -> tuple[list[tuple[str, int]], str]:
    """A sort key under which "seed 2" comes before "seed 10"."""
    return [(text.casefold(), int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)], name


def _walk(root: Path) -> Iterator[Path | Found]:
    """Each file of results, or else a Monitor file. Links are followed last, so that a run keeps its own name."""
    if root.name in _RESULTS and root.is_file():
        yield root
        return
    waiting, seen = deque([root]), set[tuple[int, int]]()
    while waiting:
        folder = waiting.popleft()
        try:
            if (identity := ((stat := folder.stat()).st_dev, stat.st_ino)) in seen:
                continue
            seen.add(identity)
            with os.scandir(folder) as listing:
                entries = {each.name: each for each in listing if not each.name.startswith(".")}
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                yield Found("", None, f"It cannot be searched: {error}", folder)
            continue
        if name := next((name for name in _RESULTS if name in entries), None):
            yield folder / name
            entries.pop(files.SNAPSHOTS, None)
        elif name := next(filter(sb3_logs.is_monitor, entries), None):
            yield folder / name
        for entry in sorted(entries.values(), key=lambda each: _natural(each.name), reverse=True):
            if os.path.isdir(entry):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(folder / entry.name)


def _shape(home: Path) -> tuple[int, str]:
    """What the folders of a sweep's runs have in common."""
    return len(home.parts), re.sub(r"\d+", "", home.name)


def _runs_in(root: Path) -> list[Path | Found]:
    """One file for each run, and what is left out. A Monitor file stands for a run that has no evaluation."""
    items = list(_walk(root))
    paths, homes, others = [each for each in items if isinstance(each, Path)], dict[Path, Path](), list[Found]()
    for path in (each for name in _RESULTS for each in paths if each.name == name):
        first = homes.setdefault(_home(path.parent, path.name != files.DATABASE), path)
        if first != path and first.name == path.name:
            others.append(Found("", None, f"Its run is scored by {first}. To use it, pass its folder.", path.parent))
    shapes = {_shape(home) for home, path in homes.items() if path.name == sb3_logs.EVALUATIONS}
    above = {parent for home in homes for parent in home.parents}
    for path in (each for each in paths if each.name not in _RESULTS):
        home = sb3_logs.home_of(path.parent)
        is_like_a_run = home == root or _shape(home) in shapes or sb3_logs.is_zoo_run(home)
        if is_like_a_run and home not in above and homes.keys().isdisjoint(home.parents):
            homes.setdefault(home, path)
    chosen = set(homes.values())
    return [*(each for each in items if isinstance(each, Found) or each in chosen), *others]


def _read(file: Path) -> Trace:
    if file.name == files.DATABASE:
        return trace_of((store := Store(file.parent)).read_scores(), store.folder.name)
    if file.name != sb3_logs.EVALUATIONS:
        env, _ = sb3_logs.env_of(file.parent)
        return Trace({None if env == sb3_logs.UNKNOWN_ENV else env: Series(np.zeros(0, np.int64), np.zeros(0))})
    opening, events = sb3_logs.read_events(file.parent)
    return trace_of([opening, *events])


def _home(folder: Path, is_sb3: bool) -> Path:
    return sb3_logs.home_of(folder) if is_sb3 else folder


def _unless_known(found: Found, known: Found | None) -> Found:
    return known if known and known.trace and found.trace and found.trace.is_same_as(known.trace) else found


class Sources:
    """Folders to search, and runs that are open already. Not for several threads at once."""

    def __init__(self, given: Sequence[Path | Journal], groups: Sequence[str | None]) -> None:
        self._groups = groups  # for each that is given
        self.given = [Path(os.path.abspath(each.expanduser())) if isinstance(each, Path) else each for each in given]
        for path in (each for each in self.given if isinstance(each, Path)):
            if not (path.is_dir() or (path.name in _RESULTS and path.is_file())):
                cure = "Pass a folder of runs. To follow a sweep that has not begun, make its folder first."
                raise FileNotFoundError(
                    f"There is no run in {path}: it {'is a file' if path.exists() else 'does not exist'}. {cure}"
                )
        self._known: dict[object, tuple[object, Found]] = {}

    def _stored(self, file: Path) -> tuple[object, Found]:
        stamp, (before, known) = files.stamp_of(file), self._known.get(file, (None, None))
        if known is not None and stamp is not None and stamp == before:
            return stamp, known
        found = Found("", None, None, _home(file.parent, file.name != files.DATABASE), file)
        try:
            trace = _read(file)
        except (StoreError, OSError) as error:
            if stamp is None and known is not None and known.trace is not None:  # it is being written just now
                return None, known
            return None, replace(found, trouble=str(error))
        return stamp, _unless_known(replace(found, trace=trace), known)

    def _open(self, journal: Journal) -> tuple[object, Found]:
        is_sb3 = isinstance(journal, Sb3Reader)
        found = Found("", None, None, journal.folder and _home(journal.folder, is_sb3), journal)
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
        roots = [root.parent if root and root.name in _RESULTS else root for root in roots]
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
            items = _runs_in(given) if isinstance(given, Path) else [given]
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
