"""Which folders below a folder are runs."""

import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rleval_nb.run import files, sb3_logs
from rleval_nb.run.journal import Journal
from rleval_nb.run.sb3_reader import open_reader
from rleval_nb.study.traces import Trace

RESULTS = (files.DATABASE, sb3_logs.EVALUATIONS)  # ours goes first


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
    if root.name in RESULTS and root.is_file():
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
        if name := next((name for name in RESULTS if name in entries), None):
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


def runs_in(root: Path) -> list[Path | Found]:
    """One file for each run, and what is left out. A Monitor file stands for a run that has no evaluation."""
    items = list(_walk(root))
    paths, homes, others = [each for each in items if isinstance(each, Path)], dict[Path, Path](), list[Found]()
    for path in (each for name in RESULTS for each in paths if each.name == name):
        first = homes.setdefault(home_of(path.parent, path.name != files.DATABASE), path)
        if first != path and first.name == path.name:
            others.append(Found("", None, f"Its run is scored by {first}. To use it, pass its folder.", path.parent))
    shapes = {_shape(home) for home, path in homes.items() if path.name == sb3_logs.EVALUATIONS}
    above = {parent for home in homes for parent in home.parents}
    for path in (each for each in paths if each.name not in RESULTS):
        home = sb3_logs.home_of(path.parent)
        is_like_a_run = home == root or _shape(home) in shapes or sb3_logs.is_zoo_run(home)
        if is_like_a_run and home not in above and homes.keys().isdisjoint(home.parents):
            homes.setdefault(home, path)
    chosen = set(homes.values())
    return [*(each for each in items if isinstance(each, Found) or each in chosen), *others]


def home_of(folder: Path, is_sb3: bool) -> Path:
    return sb3_logs.home_of(folder) if is_sb3 else folder
