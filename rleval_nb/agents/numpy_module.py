"""A plain stock network, which runs in NumPy on a batch of arrays."""

from collections.abc import Callable
from functools import cached_property

import torch

from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.torch_internals import numpy_dtype
from rleval_nb.agents.module import ModuleAgent
from rleval_nb.agents.shortcuts import networks
from rleval_nb.envs.batch import ArrayBatch, Batch, Infos


class NumPyModuleAgent(ModuleAgent):
    @staticmethod
    def accepts(policy: object) -> bool:
        return ModuleAgent.accepts(policy) and is_library(type(policy))

    @cached_property
    def _network(self) -> networks.Function | None:
        """Made at the first step, because a lazy layer is a stock one only once it has weights."""
        is_simple = len(self._inputs) == len(self._outputs) == 1 and self._dtype is not None
        if (network := networks.translate(self.policy) if is_simple else None) is None:
            return None
        self.slow_parts, dtype = [], numpy_dtype(self._dtype or torch.float32)
        return lambda values: network(values.astype(dtype, copy=False))

    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        if isinstance(batch, ArrayBatch) and self.may_take_shortcuts and self._network is not None:
            self.took_shortcuts = True
            batch[self._outputs[0]] = self._network(batch[self._inputs[0]])
        else:
            super().act(batch, infos)
