"""The envs and policies that the benchmarks share, and the least that an evaluation of them could cost."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    EnvBase,
    GymEnv,
    InitTracker,
    Transform,
    TransformedEnv,
    VecNormV2,
)
from torchrl.modules import MLP, LSTMModule, OneHotCategorical, ProbabilisticActor, TanhNormal

from rleval_nb import Evaluator
from tests.helpers import Opaque

EPISODES = 20


class Task:
    """An env with a trained VecNormV2 and ``extra`` transforms, which skips ``frames``, and a 64x64 actor."""

    def __init__(
        self,
        name: str,
        recurrent: bool = False,
        extra: Callable[[], list[Transform]] = list,
        base: Callable[[str], EnvBase] = GymEnv,
        frames: int = 1,
    ) -> None:
        self.name, self.recurrent, self.extra, self.base, self.frames = name, recurrent, extra, base, frames
        shaped = TransformedEnv(GymEnv(name), Compose(*extra()))
        inputs, spec = shaped.observation_spec["observation"].shape[-1], shaped.action_spec
        self.lstm = LSTMModule(input_size=inputs, hidden_size=64, in_key="observation", out_key="memory")
        key, inputs = ("memory", 64) if recurrent else ("observation", inputs)
        if spec.dtype.is_floating_point:
            network: nn.Module = nn.Sequential(
                MLP(inputs, 2 * spec.shape[-1], num_cells=[64, 64]), NormalParamExtractor()
            )
            keys, head = (
                ["loc", "scale"],
                {"distribution_class": TanhNormal, "distribution_kwargs": {"low": spec.low, "high": spec.high}},
            )
        else:
            network, keys, head = (
                MLP(inputs, spec.shape[-1], num_cells=[64, 64]),
                ["logits"],
                {"distribution_class": OneHotCategorical},
            )
        actor = ProbabilisticActor(TensorDictModule(network, [key], keys), keys, return_log_prob=True, **head)
        self.actor = TensorDictSequential(self.lstm, actor) if recurrent else actor
        self.training = self.env()
        self.training.set_seed(0)
        self.training.rollout(1000, break_when_any_done=False)

    def env(self, base: Any = None, frozen: bool = False) -> TransformedEnv:
        norm = self.training.transform[1].frozen_copy() if frozen else VecNormV2(["observation"])
        memory = [InitTracker(), self.lstm.make_tensordict_primer()] if self.recurrent else []
        return TransformedEnv(
            self.base(self.name) if base is None else base,
            Compose(DoubleToFloat(), norm, *self.extra(), *memory),
            auto_unwrap=False,
        )

    def general_env(self) -> TransformedEnv:
        return self.env().append_transform(Opaque())

    def vector(self, count: int) -> gym.vector.SyncVectorEnv:
        make_env = partial(gym.make, self.name, disable_env_checker=True)
        return gym.vector.SyncVectorEnv([make_env] * count, autoreset_mode="SameStep")


def limit_of(task: Task, cleanup: ExitStack, **options: Any) -> Callable[[], float]:
    """Times the env.step calls of our evaluation, with its very actions, and nothing else."""
    batches: list[Any] = []
    options["metrics_fn"] = lambda batch: batches.append(batch) or {}
    recorder = cleanup.enter_context(Evaluator(task.env, task.actor, train_env=task.training, **options))
    envs = [gym.make(task.name, disable_env_checker=True) for _ in range(EPISODES)]

    def measure() -> float:
        lengths = recorder.evaluate().lengths.tolist()
        actions = batches.pop()["action"]
        rows = list(actions.numpy()) if actions.is_floating_point() else actions.argmax(-1).tolist()
        calls = [(envs[i].step, rows[i][t]) for t in range(max(lengths)) for i in range(EPISODES) if t < lengths[i]]
        calls = [call for call in calls for _ in range(task.frames)]
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        start = time.perf_counter()
        for step, action in calls:
            step(action)
        return time.perf_counter() - start

    return measure


class _OwnNetwork(nn.Module):
    """The same 64x64 network, as code that no shortcut knows."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(3, 64), nn.Linear(64, 64), nn.Linear(64, 1)
        self.log_scale = nn.Parameter(torch.zeros(1))

    def forward(self, observation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loc = self.last(self.second(self.first(observation).tanh()).tanh())
        return loc, self.log_scale.exp().expand_as(loc)


def own_actor() -> ProbabilisticActor:
    keys = ["loc", "scale"]
    return ProbabilisticActor(
        TensorDictModule(_OwnNetwork(), ["observation"], keys),
        keys,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
    )


def new_weights(policy: nn.Module) -> None:
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=1e-3)


def rounds_of(measures: Mapping[str, Callable[[], float]], policy: nn.Module, count: int) -> list[dict[str, float]]:
    """All contenders in turn, with new weights for each round, after one round that builds the envs."""
    times = []
    for _ in range(count + 1):
        new_weights(policy)
        times.append({name: measure() for name, measure in measures.items()})
    return times[1:]
