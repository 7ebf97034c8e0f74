"""Finds the runs of a study, and reads again only those that have changed."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rleval_nb.errors import StoreError
from rleval_nb.run import files, sb3_logs
from rleval_nb.run.journal import Journal
from rleval_nb.run.sb3_reader import Sb3Reader, open_reader
from rleval_nb.run.store import Store
from rleval_nb.study.traces import Trace, trace_of

_RESULTS = (files.DATABASE, sb3_logs.EVALUATIONS)  # ours goes first


@dataclass(frozen=True)
class Found:
    """A run, or the reason why it cannot be read."""

    label: str
    trace: Trace | None
    trouble: str | None = None
    home: Path | None = None  # the folder that stands for it
    source: Path | Journal | None = None

    def journal(self) -> Journal | None:
        return open_reader(self.source) if isinstance(self.source, Path) else self.source


def _natural(name: str) -> tuple[list[tuple[str, int]], str]:
    """A sort key under which "seed 2" comes before "seed 10"."""
    return [(text.casefold(), int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)], name


def _walk(root: Path) -> Iterator[Path | OSError]:
    """Each file of results. Links are followed last, so that a run is known by its own folder."""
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
                yield error
            continue
        if name := next((name for name in _RESULTS if name in entries), None):
            yield folder / name
            entries.pop(files.SNAPSHOTS, None)
        for entry in sorted(entries.values(), key=lambda each: _natural(each.name), reverse=True):
            if os.path.isdir(entry):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(folder / entry.name)


def _read(file: Path) -> Trace:
    if file.name == files.DATABASE:
        return trace_of((store := Store(file.parent)).read_scores(), store.folder.name)
    opening, events = sb3_logs.read_events(file.parent)
    return trace_of([opening, *events])


def _home(folder: Path, is_sb3: bool) -> Path:
    return sb3_logs.home_of(folder) if is_sb3 else folder


def _unless_known(found: Found, known: Found | None) -> Found:
    return known if known and known.trace and found.trace and found.trace.is_same_as(known.trace) else found


class Sources:
    """Folders to search, and runs that are open already. Not for several threads at once."""

    def __init__(self, given: Sequence[Path | Journal]) -> None:
        self.given = [Path(os.path.abspath(each.expanduser())) if isinstance(each, Path) else each for each in given]
        for path in (each for each in self.given if isinstance(each, Path)):
            if not (path.is_dir() or (path.name in _RESULTS and path.is_file())):
                cure = "Pass a folder that has runs in it, or a DataFrame for a table of scores."
                raise FileNotFoundError(f"There is no run in {path}, which is no folder. {cure}")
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
        for given in self.given:
            for item in _walk(given) if isinstance(given, Path) else [given]:
                if isinstance(item, OSError):
                    runs[item.filename] = Found("", None, f"It cannot be searched: {item}", Path(item.filename))
                    continue
                if item not in known:
                    known[item] = self._stored(item) if isinstance(item, Path) else self._open(item)
                found, folder = known[item][1], item.parent if isinstance(item, Path) else item.folder
                # A folder that was emptied and used again has held two runs.
                identity = os.path.realpath(folder) if folder else item, found.trace and found.trace.origin
                twin = runs.setdefault(identity, found)
                if twin.trace and found.trace and found.trace.events > twin.trace.events:
                    runs[identity] = found
        self._known = known
        return self._labelled(list(runs.values()))
