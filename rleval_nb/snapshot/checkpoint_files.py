"""Finds saved weights, and reads them without running anything that is in them."""

import glob
import io
import json
import os
import pickle
import re
import textwrap
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.run.files import DATABASE, SNAPSHOTS
from rleval_nb.snapshot import files
from rleval_nb.snapshot.snapshot import Snapshot

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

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


def had_vec_normalize(path: Path) -> bool:
    """Whether it is the zip of a Stable-Baselines3 model that shows signs of having trained under one."""
    with suppress(OSError, KeyError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        # Only an on-policy model keeps that observation for nothing else.
        is_marked = "buffer_size" not in data and data.get("_last_original_obs") is not None
        return is_marked or any(path.parent.glob("*vecnormalize*.pkl"))
    return False


def _state_dict(source: Path | io.BytesIO) -> object:
    try:
        return torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a pickled {found[1]}, which is never unpickled here" if found else "is no file of plain tensors"
        raise EvaluationError(f"It {cause}. {_OWN_LOAD}") from None
    except Exception as error:
        cause = textwrap.shorten(message_of(error), 200, placeholder=" …")
        raise EvaluationError(f"It is damaged, or no file of torch.save ({cause}). {_OWN_LOAD}") from None


def default_load(path: Path) -> object:
    """Goes by what is in the file, whatever its name."""
    if path.is_dir():
        raise EvaluationError(f"It is a folder. Name the files in it, as in 'ckpt/*/policy.pt'. {_OWN_LOAD}")
    with path.open("rb") as file:
        head = file.read(9)
    if head[:1] == pickle.PROTO and head[1:2] > b"\x02" and head[8:] != b"{":  # torch.save has only ever used 2
        cure = "Leave it out of paths. If it has weights or a normaliser's statistics, read it in your own load=."
        raise EvaluationError(f"It is a pickle, which is never unpickled here. {cure}")
    if head[8:] == b"{":
        return Snapshot.load(path) if files.is_snapshot(path) else safetensors.torch.load_file(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(path, allow_pickle=False)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "policy.pth" in archive.namelist():  # Stable-Baselines3's, whose other parts are pickles
                return _state_dict(io.BytesIO(archive.read("policy.pth")))
    return _state_dict(path)
