"""What the kinds share that step what is beneath an env's transforms, and run those in a Pipeline.

If all of them have shortcuts, the first env's stand for those of all rows. Otherwise TorchRL resets each row's real
env, since that may do anything, and only the steps are ours.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Stream
from rleval_nb.envs import infos, plans, rowwise, seeding
from rleval_nb.envs.base import EnvBatch, Specs, Unsupported
from rleval_nb.envs.batch import ArrayBatch, Batch, Infos, Step
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.parity import untrue_layer
from rleval_nb.envs.pipeline import Pipeline
from rleval_nb.envs.real_transforms import Round
from rleval_nb.errors import Rerouted


class Seat(NamedTuple):
    """Where a live row is played."""

    env: Any  # its worker if that is in this process, and otherwise the env that the factory gave
    stream: Stream


def _before(hook: Mapping[str, Callable[[], None]], method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    hook["call"]()
    return method(*args, **kwargs)


class PipelineBatch(EnvBatch):
    widens_rewards = False  # whether its rewards are float64 where TorchRL's are float32

    def __init__(self, instances: Instances) -> None:
        if instances.obstacle is not None:
            raise Unsupported(instances.obstacle)
        view = instances.view
        self.instances, self.specs, self._plan = instances, Specs.of(view), plans.Plan(view)
        self.joins_batches = not self._plan.stack.is_remote
        self._resets_really = self._reads_real_infos = False
        self._compared = 1  # envs, with the first
        if self._plan.real:
            self._let_torchrl_reset()
        self._rewards = [key for key in self.specs.rewards if key not in view.state_keys]  # not a RewardSum's
        self._dropped = {*self._rewards, *view.action_keys}
        self._carried = [*self.specs.observations, *self.specs.dones, *set(self.specs.rewards) - set(self._rewards)]

    def _let_torchrl_reset(self) -> None:
        plans.check_specs(self.instances.view)
        self._resets_really = True

    @abstractmethod
    def _simulate(self, acted: ArrayBatch, live: np.ndarray) -> ArrayBatch:
        """Steps what is beneath the transforms."""

    @abstractmethod
    def _take_over(self, seats: Mapping[int, Seat], rows: int) -> None:
        """TorchRL has reset the live rows' envs."""

    def _reset_raw(self, seeds: Sequence[int], live: np.ndarray) -> ArrayBatch:
        """Resets what is beneath the transforms. Not called after ``_let_torchrl_reset``."""
        raise NotImplementedError

    def _raw_infos(self) -> Infos | None:
        """Of the kind's own last step or reset, if it keeps them."""
        return None

    @property
    def path_reason(self) -> str | None:
        slow = list(dict.fromkeys(each.label for each in self._plan.real if each.runs_by_row))
        return f"{' and '.join(slow)} run{'s' * (len(slow) == 1)} once for each episode" if slow else None

    def _give_up(self, reason: Unsupported) -> NoReturn:
        self.instances.obstacle = str(reason)
        raise Rerouted(rebuilds=True)

    def _on_real_step(self) -> None:
        """A transform is stepping or resetting its own env, through the real transforms beneath it."""
        if (running := self._round.running) is not None:
            self._is_stepped_really = True
            for real in self._plan.real[: self._plan.real.index(running)]:
                real.keep_in_step()

    def _watch(self, env: object) -> None:
        if (base := stacks.unwrap(env).base) is not None:
            hook, new = stacks.attached(base, "_rleval_hook")
            hook["call"] = self._on_real_step
            for name in ("_step", "_reset") if new else ():
                stacks.override(base, name, partial(_before, hook, getattr(base, name)))

    def _reset_really(self, seeds: Sequence[int], live: np.ndarray) -> ArrayBatch:
        instances, shape, count = self.instances, self.instances.view.batch_size, len(live)
        firsts = np.flatnonzero(live).tolist() if (size := shape.numel()) == 1 else [0]
        self._envs = dict(zip(firsts, map(instances.as_torchrl, instances.take(len(firsts))), strict=True))
        own = {
            row: worker
            for first, env in self._envs.items()
            for row, worker in enumerate(stacks.local_workers(stacks.unwrap(env)) or [env] * size, first)
            if live[row]
        }
        self._round = Round(instances, live, self._plan.has_workers)
        self._plan.before_reset(self._envs, own, count)
        outputs, streams = {}, {}
        for first, env in self._envs.items():
            outputs[first] = seeding.start(instances, env, seeds[first : first + size])
            streams[first] = instances.draws.stream
        worker_streams = {row: seeding.stream_of(env) or Stream(seeds[row]) for row, env in own.items()}
        self._plan.start(self._round, streams, worker_streams)
        self._take_over({row: Seat(own[row], (worker_streams if shape else streams)[row]) for row in own}, count)
        for env in (own if self._plan.has_workers else self._envs).values() if self._plan.real else ():
            self._watch(env)
        return rowwise.from_tensordict(outputs[0]) if size > 1 else rowwise.gather(outputs, count, shape)

    def reset(self, seeds: Sequence[int], live: np.ndarray) -> Batch:
        self._rows_count, self._reads_real_infos, self._is_stepped_really = len(live), self._resets_really, False
        try:
            batch = self._reset_really(seeds, live) if self._resets_really else self._reset_raw(seeds, live)
            for env in self.instances.built[self._compared :]:
                plans.check_alike(self.instances.first, env)
            self._compared = len(self.instances.built)
        except Unsupported as reason:
            self._give_up(reason)
        frozen = self.instances.frozen
        self._pipeline = Pipeline(self._plan.operations(frozen), frozen.taps, self._simulate, self.widens_rewards)
        if not self._resets_really:
            self._pipeline.reset(batch)
        return batch

    def step(self, batch: Batch, live: np.ndarray) -> Step:
        assert isinstance(batch, ArrayBatch)
        try:
            outcome = self._pipeline.step(batch, live)
        except Unsupported as reason:
            self._give_up(reason)
        self._reads_real_infos = self._is_stepped_really
        following = ArrayBatch(batch)
        for key in batch:
            if key in self._dropped or (type(key) is tuple and key[0] == "next"):
                del following[key]
        if self._resets_really:  # as in TorchRL, an entry without a spec keeps the value that the reset gave it
            following.update({key: outcome[key] for key in self._carried if key in outcome})
        else:
            following.update(outcome)
            for key in self._rewards:
                following.pop(key, None)
        return Step(outcome, following, self._pipeline.tapped)

    def infos(self) -> Infos:
        if not self._reads_real_infos and (raw := self._raw_infos()) is not None:
            return raw
        found = {row: info for first, env in self._envs.items() for row, info in enumerate(infos.read(env), first)}
        return [found.get(row, {}) for row in range(self._rows_count)]

    def shortcut_trial(self, live: np.ndarray) -> Callable[[], str | None] | None:
        samples = self._pipeline.samples
        return partial(untrue_layer, samples, self.instances.frozen, live.copy()) if samples else None
