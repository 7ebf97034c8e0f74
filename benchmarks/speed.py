"""Whole evaluations against TorchRL's and Stable-Baselines3's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Evaluator as TorchRLEvaluator
from torchrl.envs import (
    GymEnv,
    GymWrapper,
    PendulumEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import MLP

from benchmarks.tasks import EPISODES, Task, new_weights, rounds_of
from benchmarks.timing import Figure, median_ratio, seconds
from rleval_nb import Evaluator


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
        quick = {"ours": lambda: seconds(ours.evaluate)}
        if has_targets:  # elsewhere its own policy would play episodes of other lengths, or have no memory
            quick["Stable-Baselines3"] = _stable_baselines(name)
        serial = SerialEnv(EPISODES, lambda: GymEnv(name))
        cleanup.callback(serial.close)
        batched = {"episode_sampling": "per_env"}  # its faster and unbiased way for batched envs
        slow = {
            "general": lambda: seconds(general.evaluate),
            "one env": _torchrl(task.env(frozen=True), task.actor, cap, cleanup, **({} if has_targets else batched)),
            "SerialEnv": _torchrl(task.env(serial, True), task.actor, cap, cleanup, **batched),
            "SyncVectorEnv": _torchrl(
                task.env(GymWrapper(task.vector(EPISODES)), True), task.actor, cap, cleanup, **batched
            ),
        }
        first = quick["ours"]()
        for measure in (slow["general"], slow["SerialEnv"], slow["SyncVectorEnv"]):
            measure()
        times: list[dict[str, float]] = []
        for index in range(rounds):
            new_weights(task.actor)
            times.append({key: measure() for key, measure in (quick | slow if index < slow_rounds else quick).items()})
    best = min(("SerialEnv", "SyncVectorEnv"), key=lambda key: median_ratio(times, key, "ours"))

    def figure(text: str, top: str, bottom: str, target: str = "") -> Figure:
        return Figure(f"{label}: {text}", median_ratio(times, top, bottom), target if has_targets else "")

    yield Figure(f"{label}: one evaluation (ms)", 1e3 * sorted(each["ours"] for each in times)[rounds // 2])
    yield Figure(f"{label}: the first, which builds the envs (ms)", 1e3 * first)
    if has_targets:
        yield figure("time over Stable-Baselines3's", "ours", "Stable-Baselines3", "<= 0.9")
    yield figure("speed-up over TorchRL, one env", "one env", "ours", ">= 20")
    for key in ("SerialEnv", "SyncVectorEnv"):
        yield figure(f"speed-up over TorchRL, {key}", key, "ours", ">= 2.5" if key == best else "")
    yield figure("general path's time over TorchRL's", "general", "one env", "<= 1")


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
        times = rounds_of({"ours": partial(seconds, ours.evaluate), "theirs": theirs}, policy, 3)
    yield Figure("Native torch Pendulum: speed-up over TorchRL, one env", median_ratio(times, "theirs", "ours"))


ROWS: dict[str, Callable[[], Iterator[Figure]]] = {
    "peers_pendulum": lambda: _compare(Task("Pendulum-v1"), "Pendulum", 31, 3, has_targets=True),
    "peers_halfcheetah": lambda: _compare(Task("HalfCheetah-v5"), "HalfCheetah", 7, 2, has_targets=True),
    "peers_cartpole": lambda: _compare(Task("CartPole-v1"), "CartPole, uneven lengths", 15, 3, has_targets=False),
    "peers_lstm": lambda: _compare(Task("Pendulum-v1", recurrent=True), "Pendulum, LSTM", 9, 1, has_targets=False),
    "peers_native": _native,
}
