"""Chooses the snapshots to give up, when more are kept than fit."""

import math
from collections.abc import Mapping, Sequence

from rleval_nb.run.history import History

MAX_EXTRA = 200


def _least_missed(ids: Sequence[int], steps: Sequence[int], extra: Mapping[int, int]) -> int:
    """The extra one that leaves the smallest gap. The ends leave the largest."""
    edges = [-math.inf, *steps, math.inf]
    return min((edges[i + 2] - edges[i], each) for i, each in enumerate(ids) if each in extra)[1]


def surplus(history: History, sizes: Mapping[int, int]) -> set[int]:
    """Of the snapshots with these sizes in bytes, those to give up. What is not on the curve goes first."""
    budget, protected = history.opening.keep_mb * 1e6, history.protected_ids()
    extra = {each: size for each, size in sizes.items() if each not in protected}
    given_up = {each for each, size in extra.items() if size > budget or not budget}
    extra = {each: size for each, size in extra.items() if each not in given_up}
    while len(extra) > MAX_EXTRA or sum(extra.values()) > budget:
        kept = sorted((history.by_id[each].step, each) for each in sizes if each not in given_up)
        off = {each for _, each in kept if history.curve.place(history.by_id[each]) != "curve"}
        thins_off = not off.isdisjoint(extra)
        steps, ids = zip(*(each for each in kept if (each[1] in off) == thins_off), strict=True)
        given_up.add(chosen := _least_missed(ids, steps, extra))
        del extra[chosen]
    return given_up
