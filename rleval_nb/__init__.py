"""Evaluate a reinforcement-learning policy while it trains in a notebook."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rleval_nb.comparison import compare
    from rleval_nb.errors import EvaluationError
    from rleval_nb.evaluator import Evaluator
    from rleval_nb.result import Result
    from rleval_nb.run.run import Run, load_run
    from rleval_nb.snapshot.snapshot import Snapshot
    from rleval_nb.view.report import report

__all__ = ["EvaluationError", "Evaluator", "Result", "Run", "Snapshot", "compare", "load_run", "report"]

# Importing torch takes seconds, and reading a stored run does not need it.
_MODULES = {
    "EvaluationError": "errors",
    "Evaluator": "evaluator",
    "Result": "result",
    "Run": "run.run",
    "Snapshot": "snapshot.snapshot",
    "compare": "comparison",
    "load_run": "run.run",
    "report": "view.report",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
