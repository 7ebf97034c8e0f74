"""The errors that users see."""

import importlib.util
import traceback


class EvaluationError(RuntimeError):
    """An evaluation gave no number. The message says why."""


class WorkerError(EvaluationError):
    """An error from another process, which carries its traceback as text."""

    def __init__(self, message: str, remote_traceback: str = "") -> None:
        super().__init__(message)
        if remote_traceback:
            self.add_note(f"\nIn the worker:\n{remote_traceback}")


class StoreError(RuntimeError):
    """A run folder is damaged, foreign, too new, or in use by another writer."""


class Cancelled(BaseException):
    """Unwinds a cancelled rollout. Not an Exception, so that user code cannot swallow it."""


def message_of(error: BaseException) -> str:
    if isinstance(error, EvaluationError):
        return str(error)
    # tensordict wraps the real error of a module in a generic one.
    cause = f" (caused by {message_of(error.__cause__)})" if error.__cause__ else ""
    return f"{type(error).__name__}: {error}{cause}"


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        cure = f"In your clone of rleval_nb, run: pip install '.[{extra}]'"
        raise ImportError(f"{purpose} needs the '{extra}' extra. {cure}")
