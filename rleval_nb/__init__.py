"""Evaluate a reinforcement-learning policy while it trains in a notebook."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rleval_nb.errors import EvaluationError
    from rleval_nb.evaluator import Evaluator
    from rleval_nb.result import Result
    from rleval_nb.runs import Run, compare, load_run, report
    from rleval_nb.snapshot.snapshot import Snapshot
    from rleval_nb.studies import Study
    from rleval_nb.task import Task

__all__ = [
    "EvaluationError",
    "Evaluator",
    "Result",
    "Run",
    "Snapshot",
    "Study",
    "Task",
    "compare",
    "load_run",
    "report",
]

# Importing torch takes seconds, and reading a stored run does not need it.
_MODULES = {"EvaluationError": "errors", "Evaluator": "evaluator", "Result": "result", "Snapshot": "snapshot.snapshot"}
_MODULES |= {"Study": "studies", "Task": "task"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_MODULES.get(name, 'runs')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
