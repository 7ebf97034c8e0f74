"""Decides how each transform of an env is run: by a shortcut, or for real."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torchrl import envs as rl
from torchrl.data import Composite, NonTensor

from rleval_nb.adapters import stacks
from rleval_nb.adapters.fingerprints import fingerprints
from rleval_nb.adapters.isolation import Stream
from rleval_nb.adapters.torch_internals import numpy_dtype
from rleval_nb.envs import transforms
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import CPU, ArrayBatch
from rleval_nb.envs.layout import describe
from rleval_nb.envs.pipeline import Stage
from rleval_nb.envs.real_transforms import RealTransform, Round, are_set_alike, is_stock, overrides, settings_of
from rleval_nb.envs.transforms import Operation
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Key, key_label

T = TypeVar("T")


def check_specs(env: rl.EnvBase) -> None:
    """Raises Unsupported unless its entries fit into a batch of arrays."""
    if "reward" not in env.reward_keys or "done" not in env.done_keys or tuple in map(type, env.done_keys):
        raise Unsupported("the env has no 'reward' or no 'done' at the root, or has done flags for groups")
    for whole in (env.full_observation_spec, env.full_action_spec, env.full_reward_spec, env.full_state_spec):
        for key, spec in whole.items(True):
            is_odd = spec.shape != env.batch_size if type(spec) is Composite else -1 in spec.shape
            if is_odd or isinstance(spec, NonTensor):
                raise Unsupported(f"'{key_label(key)}' is neither a tensor of one shape nor a plain group of those")


def _check_compose(transform: rl.Transform) -> None:
    if isinstance(transform, rl.Compose):
        if overrides(transform, "_step", "_inv_call", "inv", "_reset", "_reset_env_preprocess", base=rl.Compose):
            raise Unsupported(f"{type(transform).__name__} is a Compose with methods of its own")
        for child in transform:
            _check_compose(child)


def stages_of(env: object, path: str = "env", is_plain: bool = True) -> Iterator[Stage]:
    """Innermost first, down to the base env or to a container. ``is_plain`` if only shortcuts are beneath that."""
    for level, own_path in stacks.levels(env, path):
        if type(level) is not rl.TransformedEnv:
            raise Unsupported(f"{type(level).__name__} is a subclass of TransformedEnv")
        if level.device not in (None, CPU) or level.batch_size != level.base_env.batch_size:
            raise Unsupported("the env keeps its data off the CPU, or a transform changes its batch size")
        _check_compose(level.transform)
        for layer in stacks.transform_layers(level.transform, f"{own_path}.transform"):
            target, stage = layer.target, Stage(layer.model_id, own_path, layer)
            if is_stock(target) and transforms.has_shortcut(target):
                yield stage
            elif is_plain and type(target) is rl.FrameSkipTransform and is_stock(target):
                yield stage._replace(layer=None, frames=target.frame_skip)
            else:
                is_plain = False
                real = RealTransform(layer, level.batch_size, level.device, is_alone=target is level.transform)
                yield stage._replace(layer=None, real=real, operation=real.operation)


def _with_operations(stages: Sequence[Stage], frozen: Frozen) -> list[Stage]:
    return [each._replace(operation=transforms.shortcut(each.layer, frozen)) if each.layer else each for each in stages]


def _remote_stages(worker: rl.EnvBase, path: str, frozen: Frozen | None) -> list[Stage]:
    """Shortcuts can travel, and a real transform cannot."""
    stages = list(stages_of(worker, path))
    if (real := next((each.real for each in stages if each.real), None)) is not None:
        raise Unsupported(f"{real.label} runs in the worker processes")
    return [each._replace(layer=None) for each in (stages if frozen is None else _with_operations(stages, frozen))]


def _form(worker: rl.EnvBase) -> object:
    """What the workers of a container must have in common, for the first one's plan to stand for all."""
    stack = stacks.unwrap(worker)
    layers = [(layer.model_id, layer.name) for layer in describe(worker).layers if not layer.is_gym_wrapper]
    settings = [fingerprints(settings_of(each)) for each in _shortcut_layers(worker)]
    kind = type(stack.base).__name__, len(getattr(stack.base, "info_dict_reader", None) or ())
    specs = [
        {key: (type(spec).__name__, spec.shape, spec.dtype) for key, spec in whole.items(True, True)}
        for whole in (worker.full_observation_spec, worker.full_action_spec)
    ]
    return layers, settings, kind, specs, worker.device, getattr(stack.base, "frame_skip", 1)


def _shortcut_layers(env: object) -> list[rl.Transform]:
    """Without the normalisers, which all get the same statistics."""
    targets = (layer.target for stack in stacks.local_stacks(env) for layer in stack.layers)
    return [each for each in targets if transforms.has_shortcut(each) and not kind_of(each)]


def check_alike(first: object, other: object) -> None:
    """Raises Unsupported unless the first env's shortcuts can stand for the other's."""
    ours, theirs = _shortcut_layers(first), _shortcut_layers(other)
    if len(ours) != len(theirs) or not all(map(are_set_alike, ours, theirs)):
        raise Unsupported("the factory's envs differ in their transforms")


def _attempt(env: object, function: Callable[..., T], arguments: Sequence[object], is_wanted: bool) -> object:
    try:
        return function(env, *arguments) if is_wanted else None
    except Unsupported as unsupported:
        return unsupported


def _casting(container: rl.EnvBase) -> Operation:
    """A container copies what its workers give into buffers, which have the dtypes of the specs."""
    specs: dict[Key, Any] = dict(container.full_observation_spec.items(True, True))
    dtypes = {key: numpy_dtype(spec.dtype) for key, spec in specs.items() if spec.dtype not in (None, torch.bfloat16)}

    def cast(previous: ArrayBatch | None, outcome: ArrayBatch) -> None:
        outcome.update({key: np.asarray(outcome[key], dtype) for key, dtype in dtypes.items() if key in outcome})

    return Operation(cast)


class Plan:
    """For an env, and for the workers of a SerialEnv or a ParallelEnv beneath its transforms. Raises Unsupported."""

    def __init__(self, env: rl.EnvBase) -> None:
        self._env, self.stack = env, stacks.unwrap(env)
        self.has_workers = type(self.stack.core) in (rl.SerialEnv, rl.ParallelEnv)
        self._inner = self._worker_stages() if self.has_workers else []
        self._outer = list(stages_of(env, is_plain=not any(each.real for each in self._inner)))
        self.real = [each.real for each in self._inner + self._outer if each.real]

    def _worker_stages(self) -> list[Stage]:
        stack, core = self.stack, self.stack.core
        first, *others = stacks.map_workers(stack, _form)
        if core.ndim != 1 or core.device not in (None, CPU):
            raise Unsupported("the envs of the batch are batches themselves, or are not on the CPU")
        if any(other != first for other in others):
            raise Unsupported("the envs of the batch differ in their transforms or their specs")
        if stack.is_remote:
            return self.on_first(_remote_stages, stack.worker_path, None)
        stages = list(stages_of(stacks.local_workers(stack)[0], stack.worker_path))
        is_buffered = core._use_buffers and any(each.real for each in stages)
        return stages + [Stage(stack.worker_path, stack.worker_path, operation=_casting(core))] * is_buffered

    def on_first(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls ``function`` on the first worker, wherever that lives, or else on the env."""
        if not self.has_workers:
            return function(self._env, *arguments)
        wanted = [index == 0 for index in range(stacks.count_workers(self.stack))]
        if isinstance(
            found := stacks.map_workers(self.stack, _attempt, function, arguments, each=wanted)[0], Unsupported
        ):
            raise found
        return found  # type: ignore[return-value]

    def operations(self, frozen: Frozen) -> list[Stage]:
        """With one evaluation's statistics."""
        if self.stack.is_remote and self._inner:
            return self.on_first(_remote_stages, self.stack.worker_path, frozen) + _with_operations(self._outer, frozen)
        return _with_operations(self._inner + self._outer, frozen)

    def before_reset(self, envs: Mapping[int, rl.EnvBase], workers: Mapping[int, rl.EnvBase], rows: int) -> None:
        """Both are by their first row."""
        for stages, owners, path in ((self._inner, workers, self.stack.worker_path), (self._outer, envs, "env")):
            if real := [each.real for each in stages if each.real]:
                found = {row: stacks.unwrap(env, path).layers for row, env in owners.items()}
                for each in real:
                    each.before_reset(found, rows)

    def start(self, shared: Round, streams: Mapping[int, Stream], worker_streams: Mapping[int, Stream]) -> None:
        for stages, own in ((self._inner, worker_streams), (self._outer, streams)):
            for real in (each.real for each in stages if each.real):
                real.start(shared, own)
