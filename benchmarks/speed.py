"""Whole evaluations against TorchRL's, Stable-Baselines3's, and the bare env.step calls."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Evaluator as TorchRLEvaluator
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    GymEnv,
    GymWrapper,
    InitTracker,
    PendulumEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNormV2,
)
from torchrl.modules import MLP, LSTMModule, OneHotCategorical, ProbabilisticActor, TanhNormal

from benchmarks.timing import Figure, median_ratio, seconds
from rleval_nb import Evaluator

EPISODES = 20


class Task:
    """An env with a trained VecNormV2, and a 64x64 actor."""

    def __init__(self, name: str, recurrent: bool = False) -> None:
        self.name, self.recurrent = name, recurrent
        base = GymEnv(name)
        inputs, spec = base.observation_spec["observation"].shape[-1], base.action_spec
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
            GymEnv(self.name) if base is None else base, Compose(DoubleToFloat(), norm, *memory), auto_unwrap=False
        )

    def general_env(self, frozen: bool = False) -> TransformedEnv:
        return self.env(frozen=frozen).append_transform(Transform(in_keys=[], out_keys=[]))

    def new_weights(self) -> None:
        with torch.no_grad():
            for parameter in self.actor.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=1e-3)


def _limit(task: Task, cleanup: ExitStack) -> Callable[[], float]:
    """Times the env.step calls of our evaluation, with its very actions, and nothing else."""
    batches: list[Any] = []
    recorder = Evaluator(task.env, task.actor, train_env=task.training, metrics_fn=lambda b: batches.append(b) or {})
    cleanup.enter_context(recorder)
    envs = [gym.make(task.name, disable_env_checker=True) for _ in range(EPISODES)]

    def measure() -> float:
        lengths = recorder.evaluate().lengths.tolist()
        actions = batches.pop()["action"]
        rows = list(actions.numpy()) if actions.is_floating_point() else actions.argmax(-1).tolist()
        calls = [(envs[i].step, rows[i][t]) for t in range(max(lengths)) for i in range(EPISODES) if t < lengths[i]]
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        start = time.perf_counter()
        for step, action in calls:
            step(action)
        return time.perf_counter() - start

    return measure


def _torchrl(env: Any, policy: Any, max_steps: int, cleanup: ExitStack, **options: Any) -> Callable[[], float]:
    evaluator = TorchRLEvaluator(env, copy.deepcopy(policy), num_trajectories=EPISODES, max_steps=max_steps, **options)
    cleanup.callback(evaluator.shutdown)
    return lambda: seconds(lambda: evaluator.evaluate(policy))


def _stable_baselines(name: str) -> Callable[[], float]:
    env = VecNormalize(
        DummyVecEnv([lambda: gym.make(name, disable_env_checker=True)] * EPISODES), training=False, norm_reward=False
    )
    model = PPO("MlpPolicy", env, device="cpu")
    return lambda: seconds(lambda: evaluate_policy(model, env, EPISODES, warn=False))


def _compare(task: Task, label: str, rounds: int, slow_rounds: int, has_targets: bool) -> Iterator[Figure]:
    name, cap = task.name, gym.spec(task.name).max_episode_steps or 0
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())  # closing a SerialEnv raises the count
        ours, general = (
            cleanup.enter_context(Evaluator(env, task.actor, train_env=task.training))
            for env in (task.env, task.general_env)
        )
        quick = {"limit": _limit(task, cleanup), "ours": lambda: seconds(ours.evaluate)}
        if has_targets:  # elsewhere its own policy would play episodes of other lengths, or have no memory
            quick["Stable-Baselines3"] = _stable_baselines(name)
        vector = gym.vector.SyncVectorEnv(
            [lambda: gym.make(name, disable_env_checker=True)] * EPISODES, autoreset_mode="SameStep"
        )
        serial = SerialEnv(EPISODES, lambda: GymEnv(name))
        cleanup.callback(serial.close)
        batched = {"episode_sampling": "per_env"}  # its faster and unbiased way for batched envs
        slow = {
            "general": lambda: seconds(general.evaluate),
            "one env": _torchrl(
                task.general_env(frozen=True), task.actor, cap, cleanup, **({} if has_targets else batched)
            ),
            "SerialEnv": _torchrl(task.env(serial, True), task.actor, cap, cleanup, **batched),
            "SyncVectorEnv": _torchrl(task.env(GymWrapper(vector), True), task.actor, cap, cleanup, **batched),
        }
        first = quick["ours"]()
        for measure in (quick["limit"], slow["general"], slow["SerialEnv"], slow["SyncVectorEnv"]):
            measure()
        times: list[dict[str, float]] = []
        for index in range(rounds):
            task.new_weights()
            times.append({key: measure() for key, measure in (quick | slow if index < slow_rounds else quick).items()})
    best = min(("SerialEnv", "SyncVectorEnv"), key=lambda key: median_ratio(times, key, "ours"))

    def figure(text: str, top: str, bottom: str, target: str = "") -> Figure:
        return Figure(f"{label}: {text}", median_ratio(times, top, bottom), target if has_targets else "")

    yield Figure(f"{label}: one evaluation (ms)", 1e3 * sorted(each["ours"] for each in times)[rounds // 2])
    yield Figure(f"{label}: the first, which builds the envs (ms)", 1e3 * first)
    yield figure("time over the limit", "ours", "limit", "<= 1.5")
    if has_targets:
        yield figure("time over Stable-Baselines3's", "ours", "Stable-Baselines3", "<= 0.9")
    yield figure("speed-up over TorchRL, one env", "one env", "ours", ">= 20")
    for key in ("SerialEnv", "SyncVectorEnv"):
        yield figure(f"speed-up over TorchRL, {key}", key, "ours", ">= 2.5" if key == best else "")
    yield figure("general path's time over TorchRL's", "general", "one env", "<= 1")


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


def _partly_in_torch() -> Iterator[Figure]:
    task = Task("Pendulum-v1")
    variants: dict[str, dict[str, Any]] = {
        "a module of one's own": {"policy": own_actor()},
        "sampled actions": {"policy": task.actor, "exploration_type": "random"},
        "a metrics_fn": {"policy": task.actor, "metrics_fn": lambda _: {}},
    }
    with ExitStack() as cleanup:
        measures = {"limit": _limit(task, cleanup)}
        for name, options in variants.items():
            evaluator = cleanup.enter_context(Evaluator(task.env, train_env=task.training, **options))
            measures[name] = partial(seconds, evaluator.evaluate)
        times = [{name: measure() for name, measure in measures.items()} for _ in range(16)][1:]
    for name in variants:
        yield Figure(f"Pendulum with {name}: time over the limit", median_ratio(times, name, "limit"))


def _native() -> Iterator[Figure]:
    def make_env() -> TransformedEnv:
        return TransformedEnv(PendulumEnv(), StepCounter(200))

    policy = TensorDictSequential(
        TensorDictModule(lambda angle, speed: torch.stack([angle, speed], -1), ["th", "thdot"], ["state"]),
        TensorDictModule(MLP(2, 1, num_cells=[64, 64]), ["state"], ["action"]),
    )
    with ExitStack() as cleanup:
        ours = cleanup.enter_context(Evaluator(make_env, policy))
        theirs = _torchrl(make_env(), policy, 200, cleanup)
        ours.evaluate()
        times = [{"ours": seconds(ours.evaluate), "theirs": theirs()} for _ in range(3)]
    yield Figure("Native torch Pendulum: speed-up over TorchRL, one env", median_ratio(times, "theirs", "ours"))


def figures() -> Iterator[Figure]:
    yield from _compare(Task("Pendulum-v1"), "Pendulum", 31, 3, has_targets=True)
    yield from _compare(Task("HalfCheetah-v5"), "HalfCheetah", 7, 2, has_targets=True)
    yield from _compare(Task("CartPole-v1"), "CartPole, uneven lengths", 15, 3, has_targets=False)
    yield from _compare(Task("Pendulum-v1", recurrent=True), "Pendulum, LSTM", 9, 1, has_targets=False)
    yield from _partly_in_torch()
    yield from _native()
