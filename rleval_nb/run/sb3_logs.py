"""The folder that Stable-Baselines3's EvalCallback writes, as the events of a run. Nothing is unpickled."""

import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rleval_nb.errors import StoreError
from rleval_nb.records import EPISODE, NO_SEED, SUCCESS_FIELDS, Evaluation, Failure, Finding, Opening

EVALUATIONS = "evaluations.npz"
MAX_BYTES = 256 * 2**20  # unpacked
UNKNOWN_ENV = "env"

_ZOO_FOLDER = re.compile(r"(?P<env>.+-v\d+)_\d+(_[0-9a-f-]{36})?")
_ENV_ID = re.compile(r'env_id"*:\s*"+([^"]+)"')
_MONITOR = re.compile(r"(?![.~]).*monitor\.csv", re.IGNORECASE)  # but no editor's or file system's own file
_ALGORITHM = r"(?:[A-Za-z]*PPO|A2C|ARS|CrossQ|DDPG|(?:QR)?DQN|SAC|TD3|TQC|TRPO)-"
_IN_NAME = re.compile(rf"(?<![A-Za-z0-9])(?!{_ALGORITHM})[A-Z][A-Za-z0-9-]*-v\d+")
LOG_FOLDERS = ("eval", "evals", "evaluation", "evaluations", "eval_log", "eval_logs", "results")
_MONITOR_FOLDERS = ("train", "training", "train_logs", "monitor", "monitors", "monitor_logs")
_SOURCE = {"source": "Stable-Baselines3's evaluations.npz"}


@dataclass(frozen=True)
class LogOpening(Opening):
    is_guess: bool = False  # whether its env is


def home_of(folder: Path) -> Path:
    """The folder that stands for the run, where EvalCallback or Monitor has one of its own inside that."""
    return folder.parent if folder.name.lower() in (*LOG_FOLDERS, *_MONITOR_FOLDERS) else folder


def is_monitor(name: str) -> bool:
    return _MONITOR.fullmatch(name) is not None


def is_zoo_run(home: Path) -> bool:
    return _ZOO_FOLDER.fullmatch(home.name) is not None


def _monitors(place: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(each for each in place.iterdir() if is_monitor(each.name))
    return []


def monitors_of(folder: Path) -> list[Path]:
    """Training's. One in a folder or with a name that starts with "eval" has the evaluation's episodes."""
    home = home_of(folder)
    own = [] if folder.name.lower().startswith("eval") else [folder]
    for place in dict.fromkeys([home, *(home / name for name in _MONITOR_FOLDERS), *own]):
        if found := [each for each in _monitors(place) if not each.name.lower().startswith("eval")]:
            return found
    return []


def env_of(folder: Path) -> tuple[str, bool]:
    """Its id, and whether that is more than a guess."""
    if zoo := _ZOO_FOLDER.fullmatch((home := home_of(folder)).name):
        return zoo["env"], True
    for path in monitors_of(folder) or _monitors(folder):
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            if (found := _ENV_ID.search(file.read(1_000))) and found[1] != "None":
                return found[1], True
    return next((found[0] for name in home.parts[:-4:-1] if (found := _IN_NAME.search(name))), UNKNOWN_ENV), False


def _fault(path: Path, reason: object) -> StoreError:
    return StoreError(f"{path} cannot be read: {reason}. Use the file as EvalCallback wrote it.")


def _arrays(path: Path) -> dict[str, np.ndarray | None]:
    """None for one that holds pickled objects."""
    arrays: dict[str, np.ndarray | None] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_BYTES:
                raise _fault(path, f"it unpacks to more than the limit of {MAX_BYTES >> 20} MB")
            for name in ("timesteps", "results", "ep_lengths", "successes"):
                with suppress(KeyError), archive.open(f"{name}.npy") as member:
                    try:
                        arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                    except ValueError as error:
                        if "allow_pickle" not in str(error):
                            raise
                        arrays[name] = None
    except StoreError:
        raise
    except Exception as error:  # damage shows as almost any kind
        raise _fault(path, f"it is damaged or still being written ({error})") from error
    return arrays


def _table(path: Path, arrays: dict[str, np.ndarray | None], name: str, rows: int | None = None) -> np.ndarray:
    """By evaluation and episode. Old files have a third axis, of one."""
    if name not in arrays:
        raise _fault(path, f"it has no array '{name}'")
    if (array := arrays[name]) is None:
        raise _fault(path, f"'{name}' holds Python objects, and a stored file is never unpickled")
    if array.dtype.kind not in "biuf" or not array.ndim or array.shape[2:] not in ((), (1,)) or 0 in array.shape[1:]:
        raise _fault(path, f"'{name}' is not a table of numbers, but {array.dtype} of shape {array.shape}")
    if rows not in (None, len(array)):
        raise _fault(path, f"it has {rows} timesteps, and {len(array)} rows of '{name}'")
    return array.reshape(len(array), array.shape[1] if array.ndim > 1 else 1)


def read_events(folder: Path) -> tuple[Opening, list[Evaluation | Failure]]:
    """The evaluations are not numbered yet. One with a return that is not finite is a failure."""
    arrays = _arrays(path := folder / EVALUATIONS)
    steps = _table(path, arrays, "timesteps")
    if steps.shape[1] != 1 or not np.all((steps >= 0) & (steps < 2.0**63) & (steps == steps.round())):
        raise _fault(path, "'timesteps' is not a list of steps")
    returns, lengths = (_table(path, arrays, name, len(steps)) for name in ("results", "ep_lengths"))
    if lengths.shape != returns.shape or not np.isfinite(lengths).all():
        raise _fault(path, "'ep_lengths' does not have a length for each of 'results'")
    episodes, notes = np.zeros(returns.shape, EPISODE), tuple[str, ...]()
    episodes["seed"], episodes["return"], episodes["length"] = NO_SEED, returns, lengths
    env, is_certain = env_of(folder)
    settings: dict[str, object] = {"env": env, "num_trajectories": returns.shape[1]}
    if (flags := arrays.get("successes")) is not None and flags.shape == returns.shape and flags.dtype.kind in "biuf":
        settings["success_key"] = "is_success"
        for name in SUCCESS_FIELDS:  # it has only the flag at the end, which it calls the success rate
            episodes[name] = flags > 0
    elif "successes" in arrays:
        text = "The file's successes are not one number for each episode, so no success rate is shown."
        notes = (str(Finding("unread-successes", text)),)
    episodes.setflags(write=False)
    diverged = "A return in evaluations.npz is not finite, as when training has diverged."
    events: list[Evaluation | Failure] = [
        Evaluation(int(step), row, settings, _SOURCE, notes=notes) if is_finite else Failure(int(step), diverged, "")
        for step, row, is_finite in zip(steps[:, 0].tolist(), episodes, np.isfinite(returns).all(axis=1), strict=True)
    ]
    home = home_of(folder)
    return LogOpening(f"{home.parent.name}/{home.name}", {"env": env}, {}, is_guess=not is_certain), events
