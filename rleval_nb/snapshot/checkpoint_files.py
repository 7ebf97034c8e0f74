"""Finds saved weights, puts them in order, and reads them without running anything that is in them."""

import glob
import io
import os
import pickle
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.run.files import DATABASE, SNAPSHOT_NAME, SNAPSHOTS
from rleval_nb.snapshot import files
from rleval_nb.snapshot.snapshot import Snapshot

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# After most words, "1.5" ends a version or a seed and begins the step, and "1e3" is a part of a hash.
_START = "|".join(["(?<![0-9a-z])", *(f"(?<={word})" for word in ("step", "steps", "iter", "ckpt", "checkpoint"))])
_END = "(?=step|[^0-9a-z]|$)"
_NUMBER = re.compile(rf"(?:{_START})[0-9]+(?:\.[0-9]+)?(?:[km]|e\+?[0-9]{{1,2}}){_END}|[0-9]+(?:[km]{_END})?")
_OWN_LOAD = "For any other format, pass load=, a function from the path to the weights."


def find(paths: Paths) -> list[Path]:
    """Each once. A file that is named in a list need not exist."""
    if isinstance(paths, str | os.PathLike):
        pattern = Path(paths).expanduser()
        if (pattern / DATABASE).is_file():
            raise ValueError(f"{pattern} is a stored run. For its snapshots, pass {pattern / SNAPSHOTS}.")
        pattern = Path(glob.escape(str(pattern)), "*") if pattern.is_dir() else pattern
        names = [pattern] if pattern.is_file() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))
        names = [name for name in names if name.is_file()] or names  # a checkpoint may be a folder, for ``load``
        if not names:
            raise FileNotFoundError(
                f"No file matches {str(paths)!r} in {Path.cwd()}. Check the pattern and the folder."
            )
    else:
        try:
            names = [Path(each).expanduser() for each in paths]
        except TypeError:
            raise TypeError("paths must be a pattern, such as 'ckpt/*.pt', a folder, or a list of files.") from None
        if not names:
            raise FileNotFoundError("The list of checkpoints is empty. Check the pattern that made it.")
    return list({os.path.abspath(name): name for name in names}.values())


def _last_number(name: str) -> int | None:
    """Such as "500k", "1.5M" and "1e5", or plain digits."""
    if not (found := _NUMBER.findall(name.lower())):
        return None
    return int(Decimal(found[-1].replace("k", "e3").replace("m", "e6")))


def default_step(path: Path, folder: Path) -> int:
    """The last number in the name. Failing that a snapshot's own step, or the last in its folders below ``folder``."""
    stem = path.name if path.suffix[1:2].isdecimal() else path.stem  # ".h5" is no step
    if not SNAPSHOT_NAME.fullmatch(path.name) and (step := _last_number(stem)) is not None:
        return step
    with suppress(Exception):
        if (step := files.read_step(path)) is not None:
            return step
    if (step := _last_number(os.path.relpath(path.parent, folder))) is not None:
        return step
    raise EvaluationError("Its name has no number to take as the step. Pass step=, a function from the path to it.")


def _state_dict(source: Path | io.BytesIO) -> object:
    try:
        return torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a pickled {found[1]}, which is never unpickled here" if found else "is no file of plain tensors"
        raise EvaluationError(f"It {cause}. {_OWN_LOAD}") from None
    except Exception as error:
        raise EvaluationError(
            f"It is damaged, or no file of torch.save ({message_of(error)[:200]}). {_OWN_LOAD}"
        ) from None


def default_load(path: Path) -> object:
    """Goes by what is in the file, whatever its name."""
    if path.is_dir():
        raise EvaluationError(f"It is a folder. Name the files in it, as in 'ckpt/*/policy.pt'. {_OWN_LOAD}")
    with path.open("rb") as file:
        head = file.read(9)
    if head[:1] == pickle.PROTO and head[1:2] > b"\x02" and head[8:] != b"{":  # torch.save has only ever used 2
        raise EvaluationError(f"It is a pickle, which is never unpickled here. Leave it out of paths. {_OWN_LOAD}")
    if head[8:] == b"{":
        return Snapshot.load(path) if files.is_snapshot(path) else safetensors.torch.load_file(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(path, allow_pickle=False)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "policy.pth" in archive.namelist():  # Stable-Baselines3's, whose other parts are pickles
                return _state_dict(io.BytesIO(archive.read("policy.pth")))
    return _state_dict(path)
