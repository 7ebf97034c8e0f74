"""Any module or function that takes a tensordict.

Where a recurrent one needs an InitTracker or a primer that the env lacks, this does their work.
"""

from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import TensorDictPrimer
from torchrl.modules.utils import get_primers_from_module

from rleval_nb.adapters.stacks import keys_of, transform_layers
from rleval_nb.adapters.torch_internals import innermost
from rleval_nb.agents.base import Context
from rleval_nb.agents.hints import PLAIN_FUNCTION
from rleval_nb.agents.torch_base import TorchAgent
from rleval_nb.envs.batch import Batch, Infos, Step, TensorDictFunction
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Key, key_parts


def call(policy: TensorDictFunction, tensordict: TensorDictBase) -> TensorDictBase:
    if (output := policy(tensordict)) is not None and not isinstance(output, TensorDictBase):
        raise EvaluationError(
            f"The policy returned a {type(output).__name__}. A callable must take and return a tensordict. "
            f"{PLAIN_FUNCTION}"
        )
    return tensordict if output is None else output


def _initial_value(primer: TensorDictPrimer, key: Key, spec: TensorSpec) -> torch.Tensor:
    if primer.random:
        return spec.rand()
    default = primer.default_value if primer.single_default_value else primer.default_value[key]
    return default() if callable(default) else spec.zero() + default


class TensorDictAgent(TorchAgent):
    input_form = "a tensordict"

    @staticmethod
    def accepts(policy: object) -> bool:
        policy = innermost(policy)
        if isinstance(policy, TensorDictModuleBase) or not isinstance(policy, nn.Module) or hasattr(policy, "in_keys"):
            return callable(policy)
        forward = None if isinstance(policy, torch.jit.ScriptModule) else type(policy).forward
        if (code := getattr(forward, "__code__", None)) is None or code.co_argcount < 2:
            return False
        name = code.co_varnames[1]
        return name in ("td", "tensordict") or "TensorDict" in str(forward.__annotations__.get(name))

    def __init__(self, policy: object, context: Context) -> None:
        super().__init__(policy, context)
        self.reads = keys_of(getattr(policy, "in_keys", None))
        found, given = get_primers_from_module(self._module, warn=False), context.specs.observations
        primers = [] if found is None else [layer.target for layer in transform_layers(found, "")]
        self._states = {
            unravel_key(key): partial(_initial_value, primer, unravel_key(key), spec)
            for primer in primers
            if isinstance(primer, TensorDictPrimer)
            for key, spec in primer.primers.items(True, True)
            if unravel_key(key) not in given
        }
        self._flags = [key for key in self.reads if key_parts(key)[-1] == "is_init" and key not in given]
        self._memory: dict[Key, torch.Tensor] = {}

    def advice(self, rows: int) -> str:
        return super().advice(rows) + ("" if isinstance(self.policy, nn.Module) else f" {PLAIN_FUNCTION}")

    def start(self, batch: Batch) -> None:
        super().start(batch)
        for flag in self._flags:
            batch.put(flag, torch.ones(*batch.shape(key_parts(flag)[:-1]), 1, dtype=torch.bool))
        for key, initial in self._states.items():
            value = initial()
            batch.put(key, value.expand(*batch.shape(key_parts(key)[:-1]), *value.shape).clone())

    def _run(self, batch: Batch) -> None:
        batch.apply(partial(call, self.policy), self.device)

    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        self._run(batch)
        for flag in self._flags:
            self._memory[flag] = batch.get(flag) & False
        for key in self._states:
            written = batch.get(("next", *key_parts(key)))
            self._memory[key] = batch.get(key) if written is None else written

    def observe(self, step: Step) -> None:
        for key, value in self._memory.items():
            step.outcome.put(key, value)
            step.observation.put(key, value)
