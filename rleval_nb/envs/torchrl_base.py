"""What the kinds share that step real TorchRL envs with their real transforms: the general path."""

from collections.abc import Callable, Sequence
from functools import partial

import gymnasium as gym
import numpy as np
from tensordict import LazyStackedTensorDict, TensorDictBase
from torchrl.envs import EnvBase, PettingZooWrapper, VecGymEnvTransform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Draws, Stream, seed_process
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import infos, vmas
from rleval_nb.envs.base import EnvBatch, Specs
from rleval_nb.envs.batch import CPU, Batch, Step, TensorDictBatch
from rleval_nb.envs.instances import Instances
from rleval_nb.normalizers.freezing import read_tap


def stack_rows(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    return LazyStackedTensorDict.maybe_dense_stack(list(rows))


def _seed_worker(env: EnvBase, draws: Draws | None, seeds: Sequence[int]) -> None:
    if draws is None:
        seed_process(seeds[0])
        seed_rows(env, None, seeds)
        return
    with draws.using(stream := Stream(seeds[0])):
        seed_rows(env, draws, seeds)
    base = stacks.unwrap(env).base
    current, new = stacks.attached(base, "_rleval_stream")
    current["stream"] = stream

    def in_stream(method: Callable[..., object], *args: object, **kwargs: object) -> object:
        with draws.using(current["stream"]):
            return method(*args, **kwargs)

    for name in ("_step", "_reset") if new else ():
        stacks.override(base, name, partial(in_stream, getattr(base, name)))


def seed_rows(env: EnvBase, draws: Draws | None, seeds: Sequence[int]) -> None:
    """Makes the next reset start each row from its seed, or a batch that cannot do so from the first.

    ``draws`` is None in the worker process of a batched env, which has its generators to itself.
    """
    stack = stacks.unwrap(env)
    for layer in stack.layers:
        if isinstance(layer.target, VecGymEnvTransform):
            layer.target._memo.clear()  # or it would put observations from the last step into a full reset
    if stack.gym_env is not None:
        each = isinstance(stack.core, gym.vector.VectorEnv) and stack.is_container
        infos.seed_and_watch(stack.gym_env, list(seeds) if each else seeds[0])
    elif isinstance(stack.base, PettingZooWrapper):
        infos.seed_next_reset(stack.base, seeds[0])
    elif stack.is_container:
        size = len(seeds) // stacks.count_workers(stack)
        shares = [seeds[start : start + size] for start in range(0, len(seeds), size)]
        stacks.map_workers(stack, _seed_worker, None if stack.is_remote else draws, each=shares)
    elif draws is None:
        env.set_seed(seeds[0])
    else:
        vmas.isolate(stack.base)
        with draws.guarding_seeds():
            env.set_seed(seeds[0])


class TorchRLBatch(EnvBatch):
    def __init__(self, instances: Instances) -> None:
        self.instances, self.specs = instances, Specs.of(instances.view)
        self._env, self._device = instances.as_torchrl(instances.first), instances.view.device or CPU

    def _start(self, env: EnvBase, seeds: Sequence[int]) -> TensorDictBase:
        self.instances.check_cancelled()
        self.instances.draws.start_env(seeds[0])
        seed_rows(env, self.instances.draws, seeds)
        return env.reset()

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        return self._start(self._env, seeds)

    def _step(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the step's "next" entry, and the agent's following input."""
        stepped = self._env.step(acted)
        return stepped.get("next"), self._env.step_mdp(stepped)

    def _holders(self, live: np.ndarray) -> Sequence[EnvBase | None]:
        """The envs that hold the rows, in their order. None stands for a row that has none."""
        return [self._env]

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        return TensorDictBatch(self._reset(seeds, live), self._device)

    def step(self, batch: Batch, live: np.ndarray) -> Step:
        assert isinstance(batch, TensorDictBatch)
        outcome, following = self._step(batch.data, live)
        tapped = {}
        for key, model_id in self.instances.frozen.taps.items():
            found = (read_tap(env, "env", model_id, key) if env is not None else [None] for env in self._holders(live))
            parts = [None if part is None else as_array(part).ravel() for parts in found for part in parts]
            blank = np.zeros(max(part.size for part in parts if part is not None))
            tapped[key] = np.concatenate([blank if part is None else part for part in parts]).reshape(len(live), -1)
        return Step(TensorDictBatch(outcome, self._device), TensorDictBatch(following, self._device), tapped)
