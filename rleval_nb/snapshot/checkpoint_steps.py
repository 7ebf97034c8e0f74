"""The step of a checkpoint, from its name."""

import os
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from rleval_nb.errors import EvaluationError
from rleval_nb.run.files import SNAPSHOT_NAME
from rleval_nb.snapshot import files

# After most words, "1.5" ends a version or a seed and begins the step, and "1e3" is a part of a hash.
_START = "|".join(["(?<![0-9a-z])", *(f"(?<={word})" for word in ("step", "steps", "iter", "ckpt", "checkpoint"))])
_END = "(?=step|[^0-9a-z]|$)"
_NUMBER = re.compile(rf"(?:{_START})[0-9]+(?:\.[0-9]+)?(?:[km]|e\+?[0-9]{{1,2}}){_END}|[0-9]+(?:[km]{_END})?")
_GROUPED = r"[0-9]{1,3}(?:[_,][0-9]{3})+(?!\.?[0-9])"
# "n_steps" and "3step" are settings of an algorithm.
_NAMED_STEP = re.compile(rf"(?<![a-z])(?<!(?<![a-z])n_)(?<![0-9])(?:time)?steps?[-_= ]?({_GROUPED}|{_NUMBER.pattern})")
_COUNTED_STEPS = re.compile(rf"({_NUMBER.pattern})[-_ ]?steps")


def _step_in(name: str) -> int | None:
    """The last number that is called a step, or else the last: plain digits, or such as "500k", "1.5M" and "1e5"."""
    for pattern in (_NAMED_STEP, _COUNTED_STEPS, _NUMBER):
        if found := pattern.findall(name.lower()):
            return int(Decimal(found[-1].replace(",", "").replace("k", "e3").replace("m", "e6")))
    return None


def shared_words(paths: list[Path]) -> str:
    """Those that several names all begin with, as far as the last that ends in a digit, such as "td3_" or "Ant-v5_"."""
    prefix = os.path.commonprefix([path.name for path in paths]) if len(paths) > 1 else ""  # noqa: RUF071
    found = re.match(r"(?i).*[a-z][0-9]+[a-z]?[-_]", prefix)
    return found[0] if found and not _NAMED_STEP.search(found[0].lower()) else ""


def default_step(path: Path, folder: Path, prefix: str = "") -> int:
    """The number after ``prefix``. Failing that a snapshot's own step, or that of its folders below ``folder``."""
    stem = (path.name if path.suffix[1:2].isdecimal() else path.stem).removeprefix(prefix)  # ".h5" is no step
    if not SNAPSHOT_NAME.fullmatch(path.name) and (step := _step_in(stem)) is not None:
        return step
    with suppress(Exception):
        if (step := files.read_step(path)) is not None:
            return step
    if (step := _step_in(os.path.relpath(path.parent, folder))) is not None:
        return step
    cure = "Pass step=, a function from the path to it, or leave the file out of paths."
    raise EvaluationError(f"Its name has no number to take as the step. {cure}")
