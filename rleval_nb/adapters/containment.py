"""Tells whether user code keeps to its own objects, and so does the same in any process. In doubt, it does not."""

import types
from collections.abc import Iterator, Sequence

import numpy as np

from rleval_nb.adapters import references
from rleval_nb.adapters.references import is_library

# Torch's draws are redirected, so its generator is no shared state.
_HARMLESS = frozenset(
    {"torch", "tensordict", "torchrl", "gymnasium", "numpy", "builtins", "math", "copy"}
    | {"collections", "functools", "itertools", "operator", "_operator", "types", "typing", "weakref"}
)
_REACHING_OUT = frozenset({"IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_INDIRECT = frozenset({"eval", "exec", "globals", "setattr", "open", "__import__"})


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


def _writes_outside(function: types.FunctionType, class_attributes: set[str]) -> bool:
    return any(
        operation in _REACHING_OUT
        or (operation == "STORE_DEREF" and name in function.__code__.co_freevars)
        or (operation == "STORE_ATTR" and name in class_attributes)
        or (operation == "LOAD_GLOBAL" and name in _INDIRECT)
        for code in _codes(function.__code__)
        for operation, name in references.instructions(code)
    )


def _class_data(item: object) -> dict[str, object]:
    classes = (each for each in (item if isinstance(item, type) else type(item)).__mro__ if not is_library(each))
    members = {
        name: value for cls in classes for name, value in vars(cls).items() if not name.startswith(("__", "_abc"))
    }
    return {name: value for name, value in members.items() if not hasattr(value, "__get__")}


def _is_harmless(item: object) -> bool:
    """For what is not the user's."""
    if isinstance(item, types.ModuleType):
        return item is not np.random and item.__name__.partition(".")[0] in _HARMLESS
    owner = item if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType) else type(item)
    is_known = not is_library(owner) or str(owner.__module__).partition(".")[0] in _HARMLESS
    return is_known and not references.global_generator(item)


def is_contained(reached: Sequence[object]) -> bool:
    """``reached`` is all that the code can reach."""
    data = {name: value for item in reached for name, value in _class_data(item).items()}
    functions = (each for each in reached if isinstance(each, types.FunctionType) and not is_library(each))
    return (
        all(map(_is_harmless, reached))
        and all(isinstance(value, int | float | str | tuple | None) for value in data.values())
        and not any(_writes_outside(function, set(data)) for function in functions)
    )
