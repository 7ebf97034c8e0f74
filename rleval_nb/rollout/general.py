"""The general path: real TorchRL envs and transforms, and one call of the real policy for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from rleval_nb.adapters import envs
from rleval_nb.adapters.torch_draws import unredirected
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key, key_parts
from rleval_nb.rollout import freezing
from rleval_nb.rollout.actor import batch_shape
from rleval_nb.rollout.batch import ACTION_SCORES, Step, check_finite, check_policy_output, every_agent, no_action
from rleval_nb.rollout.isolation import Stream
from rleval_nb.rollout.rewards import missing_entry
from rleval_nb.rollout.stage import Stage


class _TensorDictBatch:
    """Runs the policy and reads the outcome. Subclasses move the envs."""

    _resets_itself = False

    def __init__(self, stage: Stage, width: int) -> None:
        self._stage = stage
        self._width = width
        self._current: Any = None
        self._stepped: Any = None
        self._policy_stream = Stream(0)

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        raise NotImplementedError

    def _advance(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        """Returns the step's ``next`` entry, and the policy's following input."""
        raise NotImplementedError

    def _tapped(self, key: Key, model_id: str, live: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def _infos(self) -> list[dict[str, Any]] | None:
        return None

    def _rows(self, tensordict: TensorDictBase, key: Key) -> np.ndarray | None:
        value = tensordict.get(key, None)
        if not isinstance(value, torch.Tensor):
            return None
        array = as_array(value)
        return array.reshape(self._width, *array.shape[self._current.ndim :])

    def _check(self, tensordict: TensorDictBase, live: np.ndarray, keys: Sequence[Key], what: str) -> None:
        for key in keys:
            try:
                values = self._rows(tensordict, key)
            except RuntimeError:  # agents of different shapes
                continue
            if values is not None and not check_finite(values, live, key, what):
                tensordict.set(key, tensordict.get(key).nan_to_num(0.0, 0.0, 0.0))  # in a finished row

    def start(self, seeds: Sequence[int], live: np.ndarray) -> None:
        stage = self._stage
        self._policy_stream = stage.draws.stream = Stream.for_policy(seeds[0])
        current = self._current = self._reset(seeds, live)
        stage.draws.stream = self._policy_stream
        for key, value in stage.memory.initial(lambda group: batch_shape(current, group)).items():
            current.set(key, value)
        self._check(current, live, stage.observation_keys, "observation")

    def input(self, key: Key) -> np.ndarray | None:
        return self._rows(self._current, key)

    def _call_policy(self, tensordict: TensorDictBase) -> None:
        if not self._stage.actor.takes_tensordict:
            tensordict.update(self._stage.call_plain(tensordict.get))
            return
        output = self._stage.actor.policy(tensordict)
        check_policy_output(output)
        if output is not None and output is not tensordict:
            tensordict.update(output)

    def _act(self, live: np.ndarray) -> TensorDictBase:
        stage, tensordict = self._stage, self._current
        if stage.actor.device.type != "cpu" or stage.env_device.type != "cpu":
            tensordict = tensordict.to(stage.actor.device)
        stage.act(self._call_policy, tensordict, self._policy_stream, len(live))
        for key in ACTION_SCORES:
            if (scores := self._rows(tensordict, key)) is not None:
                check_finite(scores, live, key, "action", allow_infinite=True)
        self._check(tensordict, live, [action.key for action in stage.actions], "action")
        for action in stage.actions:
            if (values := self._rows(tensordict, action.key)) is None:
                raise no_action(action.key)
            if convert := action.converter(values.shape[1:], values.dtype.kind != "f"):
                tensordict.set(action.key, torch.as_tensor(convert(values)).reshape(*tensordict.shape, *action.shape))
        if stage.actor.device != stage.env_device:
            tensordict = tensordict.to(stage.env_device)
        return tensordict

    def _flags(self, following: TensorDictBase, keys: Sequence[Key]) -> np.ndarray:
        found = [values for key in keys if (values := self._rows(following, key)) is not None]
        return every_agent(found) if found else np.zeros(self._width, bool)

    def _entry(self, following: TensorDictBase, key: Key, argument: str) -> np.ndarray:
        if (values := self._rows(following, key)) is None:
            raise missing_entry(argument, key, list(following.keys(True, True)))
        return values.reshape(self._width, -1)

    def _reward(self, following: TensorDictBase, key: Key, live: np.ndarray) -> np.ndarray:
        rewards = self._entry(following, key, "reward_keys")
        if (model_id := self._stage.rewards.taps.get(key)) is None:
            return rewards
        parts = self._tapped(key, model_id, live)
        size = rewards.size // len(parts)
        tapped = [np.zeros(size) if part is None else as_array(part).ravel() for part in parts]
        return np.concatenate(tapped).reshape(rewards.shape)

    def _success(self, following: TensorDictBase) -> np.ndarray | None:
        key = self._stage.success_key
        if key is None:
            return None
        if following.get(key, None) is None and (infos := self._infos()) is not None:
            return self._stage.success_in(infos)
        self._stage.saw_success = True
        return every_agent([self._entry(following, key, "success_key")])

    def step(self, live: np.ndarray) -> Step:
        stage = self._stage
        acted = self._act(live)
        remembered = stage.memory.following(lambda key: acted.get(key, None))
        kept = acted.exclude("next").clone() if stage.keeps_steps else None
        following, self._current = self._advance(acted, live)
        for key, value in remembered.items():
            self._current.set(key, value)
        if kept is not None:
            self._stepped = kept.set("next", following.clone().update(remembered))
        done, terminated, truncated = (self._flags(following, keys) for keys in stage.done_keys.values())
        done = done | terminated  # SerialEnv leaves "done" unset if its envs do
        if stage.custom_done_keys:
            done = done | every_agent([self._entry(following, key, "done_keys") for key in stage.custom_done_keys])
        rewards = [self._reward(following, key, live) for key in stage.rewards.keys]
        observed = live & ~done if self._resets_itself or stage.ends_with_placeholder else live
        self._check(self._current, observed, stage.observation_keys, "observation")
        return Step(rewards, done, terminated, truncated, self._success(following))

    def transition(self) -> Any:
        return self._stepped.reshape(-1) if self._stepped.ndim > 1 else self._stepped


def _stack(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    with unredirected():
        return LazyStackedTensorDict.maybe_dense_stack(list(rows))


class Copies(_TensorDictBatch):
    """One unbatched env for each live row. The other rows repeat an input, to keep the policy's batch shape."""

    def __init__(self, stage: Stage, width: int, take: Callable[[int], list[EnvBase]]) -> None:
        super().__init__(stage, width)
        self._take = take
        self._envs: dict[int, EnvBase] = {}
        self._streams: dict[int, Stream] = {}
        self._outputs: list[Any] = []
        self._last_infos: dict[int, dict[str, Any]] = {}

    def env_of(self, row: int) -> Any:
        return self._envs[row]

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        rows, draws = np.flatnonzero(live).tolist(), self._stage.draws
        self._envs = dict(zip(rows, self._take(len(rows)), strict=True))
        inputs = {}
        for row, env in self._envs.items():
            self._stage.check_cancelled()
            draws.stream = self._streams[row] = Stream(seeds[row])
            draws.seed_globals(seeds[row])
            freezing.seed_rows(env, draws, [seeds[row]])
            if self._stage.success_key is not None and (gym_env := envs.unwrap(env).gym_env) is not None:
                self._keep_infos(gym_env, row)
            inputs[row] = env.reset()
        self._outputs = [None] * self._width
        return _stack([inputs.get(row, inputs[rows[0]]) for row in range(self._width)])

    def _keep_infos(self, gym_env: Any, row: int) -> None:
        step = vars(gym_env).get("_rleval_step") or gym_env.step
        envs.override(gym_env, "_rleval_step", step)

        def remembering_step(action: Any) -> Any:
            outcome = step(action)
            self._last_infos[row] = outcome[-1]
            return outcome

        envs.override(gym_env, "step", remembering_step)

    def _infos(self) -> list[dict[str, Any]] | None:
        return [self._last_infos.get(row, {}) for row in range(self._width)] if self._last_infos else None

    def _advance(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        stage = self._stage
        with unredirected():
            rows = acted.unbind(0)
        stepped_rows = np.flatnonzero(live).tolist()
        for row in stepped_rows:
            stage.check_cancelled()
            stage.draws.stream = self._streams[row]
            self._outputs[row] = self._envs[row].step(rows[row]).get("next")
        filler = self._outputs[stepped_rows[0]]
        following = _stack([filler if output is None else output for output in self._outputs])
        return following, self._envs[stepped_rows[0]].step_mdp(acted.copy().set("next", following))

    def _tapped(self, key: Key, model_id: str, live: np.ndarray) -> list[Any]:
        return [
            freezing.read_tap(self._envs[row], "env", model_id, key)[0] if alive else None
            for row, alive in enumerate(live)
        ]


class Stateless(_TensorDictBatch):
    """One env that keeps its state in the tensordict: reset for each row, then stepped as a batch."""

    def __init__(self, stage: Stage, width: int, env: EnvBase) -> None:
        super().__init__(stage, width)
        self._env = env
        self._stream = Stream(0)

    def env_of(self, row: int) -> Any:
        return self._env

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        draws, rows = self._stage.draws, []
        for seed in seeds:
            draws.stream = self._stream = Stream(seed)
            draws.seed_globals(seed)
            freezing.seed_rows(self._env, draws, [seed])
            rows.append(self._env.reset().clone())
        return _stack(rows)

    def _advance(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        self._stage.check_cancelled()
        self._stage.draws.stream = self._stream
        stepped = self._env.step(acted)
        return stepped.get("next"), self._env.step_mdp(stepped)

    def _tapped(self, key: Key, model_id: str, live: np.ndarray) -> list[Any]:
        return freezing.read_tap(self._env, "env", model_id, key)


class Batched(Stateless):
    """One env with batch dimensions of its own."""

    def __init__(self, stage: Stage, env: EnvBase) -> None:
        super().__init__(stage, env.batch_size.numel(), env)
        core = envs.unwrap(env).core
        self._skips_rows = isinstance(core, SerialEnv | ParallelEnv) and env.ndim == 1
        self._resets_itself = isinstance(core, gym.vector.VectorEnv)

    def _reset(self, seeds: Sequence[int], live: np.ndarray) -> TensorDictBase:
        draws = self._stage.draws
        draws.stream = self._stream = Stream(seeds[0])
        draws.seed_globals(seeds[0])
        freezing.seed_rows(self._env, draws, seeds)
        return self._env.reset()

    def _advance(self, acted: TensorDictBase, live: np.ndarray) -> tuple[TensorDictBase, TensorDictBase]:
        if self._skips_rows and not live.all():
            acted.set("_step", torch.tensor(live, device=self._env.device))
        following, current = super()._advance(acted, live)
        current.pop("_step", None)
        # Other envs are left to run on: one that ignored a partial reset would spoil the live rows.
        return following, self._env.maybe_reset(current) if self._resets_itself else current


def flag_keys(done_keys: Sequence[Key]) -> dict[str, list[Key]]:
    """The entries that end an episode: the root's if there are any, else those of every group."""
    keys = [key for key in done_keys if isinstance(key, str)] or done_keys
    return {flag: [k for k in keys if key_parts(k)[-1] == flag] for flag in ("done", "terminated", "truncated")}
