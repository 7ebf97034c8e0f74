"""Whether a worker is getting on, and where it is if not."""

import sys
import traceback
from pathlib import Path
from typing import NamedTuple

_PYTHON = sys.stdlib_module_names - {"__main__"}


class Place(NamedTuple):
    name: str
    stack: str = ""


class Progress(NamedTuple):
    beats: int  # changes with each env that is built or stepped
    place: Place | None = None  # of a remote worker. Otherwise it is wherever its own thread is


def place_of(thread: int) -> Place:
    """Named after the innermost call that is not Python's own, which would only say "wait" or "sleep"."""
    frames = list(traceback.walk_stack(frame)) if (frame := sys._current_frames().get(thread)) else []
    for each, line in frames:
        if str(each.f_globals.get("__name__")).partition(".")[0] not in _PYTHON:
            function, file = each.f_code.co_qualname.rpartition("<locals>.")[2], Path(each.f_code.co_filename).name
            name = f"{function} ({file}, line {line})"
            return Place(name, "".join(traceback.StackSummary.extract(reversed(frames)).format()))
    return Place("code that cannot be seen from here")
