"""Sees an env keep state on itself, although it says that all of it is in the tensordict."""

from functools import lru_cache
from typing import NoReturn, cast

from torchrl.envs import EnvBase

from rleval_nb.adapters import references
from rleval_nb.adapters.fingerprints import fingerprint
from rleval_nb.envs.instances import Instances
from rleval_nb.errors import Rerouted


@lru_cache(maxsize=16)
def _names_in_step(cls: type) -> list[str]:
    return sorted(references.names_behind(cls, "_step"))


def of(base: EnvBase) -> list[int | None]:
    """Checksums of the attributes that the user's ``_step`` mentions."""
    own, cls = vars(base) | base._buffers, cast(type, type(base))
    values = [own[name] for name in _names_in_step(cls) if name in own]
    return [
        fingerprint(each if references.is_library(type(each)) else getattr(each, "__dict__", None)) for each in values
    ]


def step_apart(instances: Instances) -> NoReturn:
    instances.may_step_rows_together = False
    raise Rerouted(rebuilds=True)
