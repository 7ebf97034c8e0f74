"""Opens a run for writing, in the place of any earlier evaluator of this process."""

import os
import platform
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rleval_nb import threads
from rleval_nb.records import Opening, Takeover
from rleval_nb.run import files
from rleval_nb.run.store import Store
from rleval_nb.run.writer import Writer

_LIBRARIES = ("rleval-nb", "torch", "torchrl", "tensordict", "gymnasium", "numpy", "mujoco")

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()
_one_at_a_time = threading.Lock()


def _after_fork() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()
    for writer in _writers:
        writer.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def gather_all() -> None:
    """For the interpreter's exit, since a run may outlive its evaluator."""
    for writer in _writers.copy():
        if writer.store is not None and writer.store.exists:
            writer.gather()


@cache
def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {"python": platform.python_version(), **{name: d.version for name, d in found.items() if d}}


def _rivals(new: Writer) -> list[Writer]:
    """Those with this path, and any whose folder has been moved to it."""
    others = [(each, each.store) for each in _writers.copy() if each is not new]
    return [
        each
        for each, store in others
        if new.folder and store and (store.folder == new.folder or store.locks(new.folder))
    ]


@contextmanager
def opened(
    folder: str | os.PathLike[str] | None, settings: Mapping[str, object], mute: Set[str] = frozenset(), **given: Any
) -> Iterator[Writer]:
    """Gives the writer, and lets go of the folder again if the block or an interrupt raises.

    ``given`` has fields of ``Opening``. Those that are None stay as the stored run has them.
    """
    store = None if folder is None else Store(Path(folder))
    writer, is_abandoned = Writer(store, mute), False
    own = {name: value for name, value in given.items() if value is not None}
    displaced: dict[Writer, Store] = {}

    def displace(rivals: list[Writer]) -> None:
        for rival in rivals:
            if not is_abandoned and (theirs := rival.store) is not None:
                displaced[rival] = theirs
                rival.detach(f"a newer evaluator has taken over {writer.folder}")

    def displace_removed() -> None:
        """Or they would write again a folder that the user has removed, to start afresh."""
        with _one_at_a_time:
            displace([each for each in rivals if each.folder == writer.folder and store and not store.exists])

    def begin() -> None:
        with _one_at_a_time:
            if is_abandoned:
                return
            displace(_rivals(writer))
            _writers.add(writer)
            last = writer.open() or Opening(store.folder.name if store else "run", {}, {})
            now = replace(last, settings=settings, versions=_versions(), time=time.time(), token=files.new_token())
            writer.begin(replace(now, is_named=last.is_named or "name" in own, **own))

    def abandon() -> None:
        with _one_at_a_time:
            writer.detach("its evaluator was not created")
            for rival, theirs in displaced.items():
                if not _rivals(rival):
                    rival.attach(theirs)

    rivals, continues = _rivals(writer), store is not None and store.exists
    try:
        if rivals:
            threads.run_whole(displace_removed)
        for rival in rivals:
            rival.publish(Takeover())
        if store is not None:
            weakref.finalize(writer, store.unlock).atexit = False
        threads.run_whole(begin)
        yield writer
    except BaseException:
        is_abandoned = True
        threads.run_whole(abandon)
        raise
    for rival in displaced if continues else ():
        rival.snapshots.spares = None  # or each run of the cell would hold a copy of all snapshots
