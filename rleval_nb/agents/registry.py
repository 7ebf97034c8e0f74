"""The kinds of policy, the most special first."""

from rleval_nb.adapters.torch_internals import uncompiled
from rleval_nb.agents.base import Agent
from rleval_nb.agents.function import FunctionAgent
from rleval_nb.agents.module import ModuleAgent
from rleval_nb.agents.numpy_module import NumPyModuleAgent
from rleval_nb.agents.numpy_tensordict import NumPyTensorDictAgent
from rleval_nb.agents.random_policy import RandomAgent
from rleval_nb.agents.sb3_model import SB3Agent
from rleval_nb.agents.tensordict_policy import TensorDictAgent

KINDS: list[type[Agent]] = [
    FunctionAgent,
    SB3Agent,
    RandomAgent,
    NumPyTensorDictAgent,
    TensorDictAgent,
    NumPyModuleAgent,
    ModuleAgent,
]


def kind_of(policy: object) -> type[Agent] | None:
    eager = uncompiled(policy)
    return next((kind for kind in KINDS if kind.accepts(eager)), None)


def has_state(policy: object) -> bool:
    """Whether it is a policy with something to capture."""
    return (kind := kind_of(policy)) is not None and kind.has_state(uncompiled(policy))


def training_env(policy: object) -> object:
    """The env that a policy knows it trains on, if any."""
    return kind.training_env(uncompiled(policy)) if (kind := kind_of(policy)) else None
