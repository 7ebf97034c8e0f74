"""Sees an env keep state on itself, although it says that all of it is in the tensordict."""

from typing import NoReturn

from torchrl.envs import EnvBase

from rleval_nb.adapters.fingerprints import GENERATORS, fingerprints
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.torch_internals import MODULE_INTERNALS
from rleval_nb.envs.instances import Instances
from rleval_nb.errors import Rerouted

_TORCHRLS = frozenset({*MODULE_INTERNALS, "_cache", "_last_tensordict", "is_closed", "_seed", "seed"})


def of(base: EnvBase) -> dict[str, int]:
    """Checksums of its data, apart from its generators and its seed."""
    if is_library(type(base)):
        return {}
    own = {name: value for name, value in vars(base).items() if name not in _TORCHRLS and "_rleval" not in name}
    return fingerprints(
        {name: each for name, each in (own | base._buffers).items() if not isinstance(each, GENERATORS)}
    )


def step_apart(instances: Instances) -> NoReturn:
    instances.may_step_rows_together = False
    raise Rerouted(rebuilds=True)
