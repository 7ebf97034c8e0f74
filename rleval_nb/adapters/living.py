"""Finds objects of the user's that nobody has handed in."""

import gc
from typing import Any


def _family(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [cls, *(each for child in children for each in _family(child))]


def instances_of(cls: type) -> list[Any]:
    """It looks at every object of the process, which takes tens of milliseconds."""
    return [each for each in gc.get_referrers(*_family(cls)) if issubclass(type(each), cls)]
