"""Which group each run belongs to."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rleval_nb.study.discovery import Found


def _parent(found: Found) -> Path | None:
    """A folder that is named after the run's task is no group, and the one above it is."""
    if found.home is None or found.trace is None:
        return None
    parent = found.home.parent
    return parent.parent if parent.name in found.trace.tasks and parent.parent.name else parent


def _folder_names(runs: Sequence[Found]) -> dict[Path | None, str]:
    """Folders of one name are one group if they hold different tasks. Otherwise their paths tell them apart."""
    tasks: dict[Path, set[str | None]] = defaultdict(set)
    for each in runs:
        if each.trace and (parent := _parent(each)):
            tasks[parent] |= each.trace.tasks.keys() - {None}
    names: dict[Path | None, str] = {None: "run"}
    waiting, depth = list(tasks), 0
    while waiting:
        alike, depth = defaultdict(list), depth + 1
        for folder in waiting:
            alike[Path(*folder.parts[-depth:]).as_posix()].append(folder)
        waiting = []
        for name, folders in alike.items():
            own = [tasks[folder] for folder in folders]
            if sum(map(len, own)) > len(set().union(*own)):
                waiting += folders
            else:
                names |= dict.fromkeys(folders, name)
    return names


def groups_of(runs: Sequence[Found], by: str) -> list[str | None]:
    """For each run. None for one that is unreadable, or lacks the tag."""
    if any(each.group is not None for each in runs):
        return [each.group if each.trace else None for each in runs]
    if by != "name":
        names: dict[object, str] = {}  # 1 and 1.0 are one group
        values = (each.trace.tags.get(by) if each.trace else None for each in runs)
        return [None if value is None else names.setdefault(value, str(value)) for value in values]
    folders = _folder_names([each for each in runs if each.trace and each.trace.name is None])
    traces = ((each, each.trace) for each in runs)
    return [None if t is None else folders[_parent(each)] if t.name is None else t.name for each, t in traces]
