"""Decides whether an env can take the fast path, and steps it there."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl.data import Categorical, OneHot
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, Transform, TransformedEnv

from rleval_nb.adapters import envs
from rleval_nb.adapters.normalizers import kind_of
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.records import Key, key_parts
from rleval_nb.rollout.batch import ACTION_SCORES, Step, check_finite, every_agent, no_action
from rleval_nb.rollout.fast import transforms
from rleval_nb.rollout.fast.lanes import Column, Lanes, Table, VectorLanes
from rleval_nb.rollout.fast.policy import Program, as_tensordict
from rleval_nb.rollout.freezing import Frozen
from rleval_nb.rollout.isolation import Stream
from rleval_nb.rollout.layout import describe
from rleval_nb.rollout.pool import EnvPool
from rleval_nb.rollout.rewards import missing_entry
from rleval_nb.rollout.stage import Stage

_SIMPLE_SPACES = (gym.spaces.Box, gym.spaces.Discrete)
_CPU = torch.device("cpu")


class _Obstacle(Exception):
    """Why an env needs the general path."""


def _check_wrapping(env: Any) -> None:
    while isinstance(env, TransformedEnv):
        if type(env) is not TransformedEnv:
            raise _Obstacle(f"{type(env).__name__} is a subclass of TransformedEnv")
        env = env.base_env


def _known_transforms(env: Any, stack: envs.Stack) -> list[envs.Layer]:
    _check_wrapping(env)
    layers = [layer for layer in stack.layers if isinstance(layer.target, Transform)]
    for layer in layers:
        if reason := transforms.obstacle(layer.target):
            raise _Obstacle(f"{type(layer.target).__name__} at {layer.model_id} {reason}")
    return layers


def _check_base(stack: envs.Stack) -> None:
    base = stack.base
    if type(base) not in (GymEnv, GymWrapper) or not isinstance(stack.core, gym.Env | gym.vector.VectorEnv):
        raise _Obstacle(f"{type(base).__name__} is not a plain wrapper of Gymnasium envs in this process")
    if base.wrapper_frame_skip != 1 or not envs.converts_actions(base) or base.device not in (None, _CPU):
        raise _Obstacle("the GymEnv skips frames, or keeps its data off the CPU")
    readers = [reader for reader in base.info_dict_reader or () if type(reader).__name__ != "terminal_obs_reader"]
    if readers:
        raise _Obstacle("the GymEnv has an info_dict_reader")


def _columns(base: Any, space: gym.Space[Any]) -> list[Column]:
    specs = {key: spec for key, spec in base.observation_spec.items() if key != "final"}
    spaces: dict[Any, Any] = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {None: space}
    keys = {name: name if name in specs else "observation" for name in spaces}
    if len(specs) == 1:
        keys = dict.fromkeys(spaces, next(iter(specs)))
    if sorted(keys.values()) != sorted(specs) or not all(isinstance(s, _SIMPLE_SPACES) for s in spaces.values()):
        raise _Obstacle("the observations are not a Box, a Discrete or a flat Dict of those")
    if base.reward_spec.shape[base.ndim :] != (1,):
        raise _Obstacle("the reward is not a single number")
    return [
        Column(
            key,
            name,
            tuple(specs[key].shape[base.ndim :]),
            as_array(torch.empty(0, dtype=specs[key].dtype)).dtype,
            specs[key].n if isinstance(specs[key], OneHot) else 0,
        )
        for name, key in keys.items()
    ]


class FastPath:
    """What the fast path needs to know about a worker's envs. ``obstacle`` says why it cannot run them."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool = pool
        self._programs: dict[tuple[str, bool], Program] = {}
        self._program: Program | None = None
        self.obstacle: str | None = None
        self.is_stateless = False
        try:
            self._inspect()
        except _Obstacle as obstacle:
            self.obstacle = str(obstacle)

    def _inspect(self) -> None:
        env = self._pool.specs
        stack = envs.unwrap(env)
        self._layers = _known_transforms(env, stack)
        self.is_stateless = not stack.base.batch_locked and not env.ndim and stack.gym_env is None
        if type(stack.core) is SerialEnv:
            workers = envs.local_workers(stack)
            if workers[0].ndim or len({describe(worker).description for worker in workers}) > 1:
                raise _Obstacle("the envs in the SerialEnv are batched, or differ from each other")
            stack = envs.unwrap(workers[0], stack.worker_path)
            self._layers[:0] = _known_transforms(workers[0], stack)
        _check_base(stack)
        vector = isinstance(stack.core, gym.vector.VectorEnv)
        observation_space = stack.gym_env.single_observation_space if vector else stack.gym_env.observation_space
        action_space = stack.gym_env.single_action_space if vector else stack.gym_env.action_space
        if not isinstance(action_space, _SIMPLE_SPACES):
            raise _Obstacle("the actions are not a Box or a Discrete")
        self._columns = _columns(stack.base, observation_space)
        self._action_spec = stack.base.action_spec
        self._has_gym_normalizers = any(
            kind_of(layer.target) and not isinstance(layer.target, Transform)
            for layer in envs.unwrap(self._pool.first).layers
        )

    def provenance(self) -> dict[str, Any]:
        if self._program is None:
            return {"path": "general", "path_reason": self.obstacle}
        if slow := ", ".join(dict.fromkeys(self._program.slow_parts)):
            return {"path": "fast env", "path_reason": f"part of the policy runs in torch: {slow}"}
        return {"path": "fast", "path_reason": None}

    def batch(self, stage: Stage, frozen: Frozen, take: Callable[[int], list[Any]], exploration: str) -> "FastBatch":
        first = self._pool.first
        stack = envs.unwrap(first)
        holders: dict[int, Any] = {}

        def envs_for(rows: list[int]) -> list[Any]:
            if stack.is_container:
                workers = envs.local_workers(stack)
                return [envs.unwrap(workers[row]).gym_env for row in rows]
            # The first env's transforms stand for all. Only Gymnasium's own normalisers run in each env.
            taken = take(len(rows)) if self._has_gym_normalizers else self._pool.take(len(rows), stage.check_cancelled)
            holders.update(zip(rows, taken, strict=True))
            return [self._pool.gym_env(env) for env in taken]

        lanes: Lanes | VectorLanes = Lanes(self._columns, envs_for, stage)
        bare = type(stack.gym_env) is gym.vector.SyncVectorEnv
        if isinstance(stack.core, gym.vector.VectorEnv) and not bare:
            lanes = VectorLanes(self._columns, stack.gym_env, stack.is_container, stage)

        operations = []
        tapped: Table = {}
        for layer in self._layers:
            for key in (key for key, model_id in frozen.taps.items() if model_id == layer.model_id):
                operations.append(transforms.tap(key, tapped))
            operations += transforms.operations(layer.target, frozen.affines.get(layer.model_id, {}))

        if (kind := (exploration, stage.keeps_steps)) not in self._programs:
            available = {*stage.entries.observations, *stage.memory.keys}
            needed = {action.key for action in stage.actions} | available
            needed |= {("next", *key_parts(key)) for key in available}
            self._programs[kind] = Program(stage, exploration, available, needed)
        self._program = self._programs[kind]
        decode = _decoder(self._action_spec)
        return FastBatch(stage, lanes, operations, tapped, self._program, decode, lambda row: holders.get(row, first))


def _decoder(spec: Any) -> Callable[[np.ndarray], Any]:
    """From TorchRL's form of the actions to Gymnasium's."""
    if isinstance(spec, OneHot):
        return lambda actions: actions.argmax(-1).tolist()
    if isinstance(spec, Categorical):
        return lambda actions: actions.astype(np.int64).reshape(-1).tolist()
    return np.array  # a copy, because an env may write to its action


class FastBatch:
    def __init__(
        self,
        stage: Stage,
        lanes: Lanes | VectorLanes,
        operations: Sequence[transforms.Operation],
        tapped: Table,
        program: Program,
        decode: Callable[[np.ndarray], Any],
        env_of: Callable[[int], Any],
    ) -> None:
        self._stage, self._lanes, self._program, self._decode = stage, lanes, program, decode
        self._forwards = [operation.forward for operation in operations]
        self._inverses = [operation.inverse for operation in operations[::-1] if operation.inverse]
        self._tapped = tapped
        self._env_of = env_of
        self._stream = Stream(0)
        self._table: Table = {}
        self._last: tuple[Table, Table] = ({}, {})

    def env_of(self, row: int) -> Any:
        return self._env_of(row)

    def input(self, key: Key) -> np.ndarray | None:
        return self._table.get(key)

    def _process(self, previous: Table | None, table: Table, live: np.ndarray) -> None:
        for forward in self._forwards:
            forward(previous, table)
        for key in self._stage.observation_keys:
            if key in table and not check_finite(table[key], live, key, "observation"):
                table[key] = np.nan_to_num(table[key], posinf=0, neginf=0)  # in a finished row

    def start(self, seeds: Sequence[int], live: np.ndarray) -> None:
        table = self._table = self._lanes.reset(seeds, live)
        self._process(None, table, live)
        self._stream = self._stage.draws.stream = Stream.for_policy(seeds[0])
        table.update({key: as_array(v) for key, v in self._stage.memory.initial(lambda _: live.shape).items()})

    def _act(self, table: Table, live: np.ndarray) -> Any:
        stage = self._stage
        stage.act(self._program.run, table, self._stream, len(live))
        for key in ACTION_SCORES:
            if key in table:
                check_finite(as_array(table[key]), live, key, "action", allow_infinite=True)
        (action,) = stage.actions
        if action.key not in table:
            raise no_action(action.key)
        values = as_array(table[action.key])
        check_finite(values, live, action.key, "action")
        convert = values.shape[1:] != action.shape and action.converter(values.shape[1:], values.dtype.kind != "f")
        table[action.key] = convert(values) if convert else values
        if self._inverses:
            table = dict(table)
            for inverse in self._inverses:
                inverse(table)
        return self._decode(table["action"])

    def _entry(self, table: Table, key: Key, argument: str) -> np.ndarray:
        if key not in table:
            raise missing_entry(argument, key, table)
        values: np.ndarray = table[key]
        return values if values.ndim == 2 else values.reshape(len(values), -1)

    def step(self, live: np.ndarray) -> Step:
        stage, table = self._stage, self._table
        following = self._lanes.step(self._act(table, live), live)
        if stage.memory.keys:
            following.update({key: as_array(v) for key, v in stage.memory.following(table.get).items()})
        for key in list(table):
            if type(key) is tuple and key[0] == "next":
                following.setdefault(key[1] if len(key) == 2 else key[1:], as_array(table.pop(key)))
        self._process(table, following, live)
        rewards = [
            self._entry(self._tapped if key in self._tapped else following, key, "reward_keys")
            for key in stage.rewards.keys
        ]
        done = following["done"][:, 0]
        if stage.custom_done_keys:
            done = done | every_agent([self._entry(following, key, "done_keys") for key in stage.custom_done_keys])
        success = None
        if stage.success_key in following:
            stage.saw_success = True
            success = every_agent([self._entry(following, stage.success_key, "success_key")])
        elif stage.success_key is not None:
            success = stage.success_in(self._lanes.infos)
        self._last = table, following
        self._table = {**table, **following}
        for reward_key in stage.entries.rewards:
            self._table.pop(reward_key, None)
        return Step(rewards, done, following["terminated"][:, 0], following["truncated"][:, 0], success)

    def transition(self) -> Any:
        table, following = self._last
        narrowed = {key: following[key].astype(np.float32) for key in self._stage.entries.rewards}
        return as_tensordict(table, _CPU).set("next", as_tensordict({**following, **narrowed}, _CPU))
