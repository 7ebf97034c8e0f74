"""The errors that users see."""

import importlib.util
import inspect
import traceback
import warnings

# An attribute of any error that came of statistics which do not fit the evaluation env: how their model ids begin.
BLAMES_STATISTICS = "_rleval_blames_statistics"


class EvaluationError(RuntimeError):
    """Says that an evaluation gave no score, or that a snapshot cannot be taken or used. The message says why.

    It is a ``RuntimeError``. Blocking calls such as ``evaluate``, ``confirm`` and ``replay`` raise it. An evaluation
    that fails in the background gives a warning instead, so it never stops training.
    """


class WorkerError(EvaluationError):
    """An error from another process, which carries its traceback as text."""

    def __init__(self, message: str, remote_traceback: str = "", blames_statistics: str | None = None) -> None:
        super().__init__(message)
        vars(self)[BLAMES_STATISTICS] = blames_statistics
        if remote_traceback:
            self.add_note(f"\nIn the worker:\n{remote_traceback}")


class MissingExtra(ImportError, RuntimeError):
    """An optional package is not installed. For Ray, TorchRL raises a RuntimeError."""


class StoreError(RuntimeError):
    """A run folder is damaged, foreign, too new, or in use by another writer."""


class UnknownTag(ValueError):
    """No run of a study has the tag that is to group them."""


class Cancelled(BaseException):
    """Unwinds a cancelled rollout. Not an Exception, so that user code cannot swallow it."""


class Rerouted(BaseException):
    """Unwinds a rollout that has shown a quick way to be unfit, which is then played again without it."""

    def __init__(self, rebuilds: bool = False) -> None:
        self.rebuilds = rebuilds


def misfit(model_id: str, message: str) -> EvaluationError:
    """For statistics that are to blame alone, so that the others of their request still hold."""
    vars(error := EvaluationError(message))[BLAMES_STATISTICS] = model_id
    return error


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f"'{name}'" for name in names[:5]) + more


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def message_of(error: BaseException, *effects: BaseException) -> str:
    """Never raises, not even for an error whose text does, or that is among its own causes."""
    text, cause, seen = str(traceback.TracebackException(type(error), error, None)), error.__cause__, (*effects, error)
    # tensordict wraps the real error of a module in a generic one.
    caused = "" if cause is None or id(cause) in map(id, seen) else f" (caused by {message_of(cause, *seen)})"
    return text if isinstance(error, EvaluationError) else f"{type(error).__name__}: {text}{caused}"


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def warn_caller(text: str, category: type[Warning]) -> None:
    """Raises a warning at the user's own line."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("rleval_nb.", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, category, stacklevel=level)


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        cure = f"In your clone of rleval_nb, run: pip install '.[{extra}]'"
        raise MissingExtra(f"{purpose} needs the '{extra}' extra. {cure}")
