"""What ``act`` can reach past its copy of the state, through globals and closures."""

import random
from typing import NamedTuple, Self

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import references
from rleval_nb.adapters.copies import parts_of
from rleval_nb.adapters.fingerprints import GENERATORS
from rleval_nb.agents.acting import Acting

# The check of generators names these by their calls.
_GLOBAL = [getattr(call, "__self__", None) for call in (random.random, np.random.random)]


class Reach(NamedTuple):
    entry_points: frozenset[str]  # the methods that it may call
    mentioned: frozenset[str]  # all attributes that the code behind it names
    has_live_module: bool
    generators: list[object]  # and spaces, if it samples any

    @classmethod
    def of(cls, acting: Acting) -> Self:
        names = references.names_in(references.reachable(acting.act, stop=references.is_installed))
        reached = references.reachable(acting.code, names | references.CALLS, references.is_installed)
        own = set(map(id, (*parts_of(acting.state), *_GLOBAL)))
        outside = [each for each in reached if id(each) not in own]
        generators: list[object] = [each for each in outside if isinstance(each, GENERATORS)]
        if "sample" in (mentioned := references.names_in(reached)):
            generators += [each for each in outside if isinstance(each, gym.Space)]
            generators += [each.action_space for each in outside if isinstance(each, gym.Env | gym.vector.VectorEnv)]
            generators += [each.single_action_space for each in outside if isinstance(each, gym.vector.VectorEnv)]
        return cls(names, mentioned, bool(references.trainable(outside)), generators)
