"""Any other single TorchRL env, alone or in a SerialEnv: its own ``_step`` for each live row, under a Pipeline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, SerialEnv

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Stream
from rleval_nb.envs import own_state, rowwise
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import CPU, ArrayBatch
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.parity import agree
from rleval_nb.envs.pipeline_base import PipelineBatch, Seat

_TRIAL_STEPS = 3
_PUBLIC = ("step", "step_mdp", "_step_proc_data")


def _is_stateless(env: EnvBase) -> bool:
    """As far as it says. Raises Unsupported unless ``_step`` is all that a step does."""
    stack = stacks.unwrap(env)
    base = stack.base
    if base.device not in (None, CPU) or vars(base).get("_torchrl_native_autoreset"):
        raise Unsupported("the env keeps its data off the CPU, or resets itself")
    if any(getattr(type(base), name) is not getattr(EnvBase, name) for name in _PUBLIC):
        raise Unsupported(f"{type(base).__name__} has a step of its own")
    return not base.batch_locked and stack.gym_env is None


class TorchRLRows(PipelineBatch):
    """An env that keeps its state in the tensordict is stepped once for all rows, if that gives the same."""

    skips_finished_rows = True

    @staticmethod
    def accepts(env: object) -> bool:
        is_serial = type(stacks.unwrap(env).core) is SerialEnv
        return isinstance(env, stacks.ENV_TYPES) and (is_serial or stacks.batch_rows(env) is None)

    def __init__(self, instances: Instances) -> None:
        super().__init__(instances)
        self._steps_whole, self._trials = self._plan.on_first(_is_stateless) and instances.may_step_rows_together, 0
        self._let_torchrl_reset()

    def _take_over(self, seats: Mapping[int, Seat], rows: int) -> None:
        self._seats, self._bases = seats, {row: stacks.unwrap(seat.env).base for row, seat in seats.items()}
        self._first = next(iter(self._bases.values()))
        self._done_spec = self._first.full_done_spec
        if self._steps_whole:
            self._state, *others = map(own_state.of, self._bases.values())
            if any(state != self._state for state in others):
                own_state.step_apart(self.instances)

    def _step_base(self, base: EnvBase, data: TensorDictBase) -> Any:
        return base._complete_done(self._done_spec, base._step(data))

    def _by_row(self, acted: ArrayBatch, rows: list[int]) -> ArrayBatch:
        instances, outputs = self.instances, {}
        for row, data in zip(rows, rowwise.Rows(acted, rows, torch.Size(), self._first.device).data, strict=True):
            instances.check_cancelled()
            instances.draws.stream = self._seats[row].stream
            outputs[row] = self._step_base(self._bases[row], data)
        return rowwise.gather(outputs, acted.shape(())[0], torch.Size())

    def _at_once(self, acted: ArrayBatch) -> ArrayBatch | None:
        try:
            with self.instances.draws.using(stream := Stream(0)):
                outcome = rowwise.from_tensordict(
                    self._step_base(self._first, rowwise.Whole(acted, self._first.device).data)
                )
        except Exception:
            return None
        return None if stream.draws else outcome  # each row has a stream of its own

    def _simulate(self, acted: ArrayBatch, live: np.ndarray) -> ArrayBatch:
        rows = live.nonzero()[0].tolist()
        if not self._steps_whole or len(live) == 1:
            return self._by_row(acted, rows)
        real = self._by_row(acted.clone(), rows) if self._trials < _TRIAL_STEPS else None
        self._trials += len(rows) > 1
        if (outcome := self._at_once(acted)) is None or (real is not None and not agree(outcome, real, rows)):
            own_state.step_apart(self.instances)
        if own_state.of(self._first) != self._state:
            own_state.step_apart(self.instances)
        return outcome

    def holder(self, row: int) -> tuple[object, int]:
        return self._seats[row].env, 0
