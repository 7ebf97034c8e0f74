"""What people really pass, each against the least that it could cost: transforms, containers, other libraries."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs as rl
from torchrl.modules import MLP, TanhModule

from benchmarks.tasks import EPISODES, Task, limit_of, own_actor, rounds_of
from benchmarks.timing import Figure, median_ratio, seconds
from rleval_nb import Evaluator

OBSERVATION = ["observation"]
ROUNDS = {"Pendulum-v1": 21, "HalfCheetah-v5": 5}


class Squash(rl.Transform):
    """Three lines of the user's own."""

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(next_tensordict)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set("observation", torch.tanh(next_tensordict["observation"] * 0.5))

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict_reset)


STOCK: dict[str, Callable[[], list[rl.Transform]]] = {
    "ClipTransform": lambda: [rl.ClipTransform(OBSERVATION, low=-5.0, high=5.0)],
    "TimeMaxPool": lambda: [rl.TimeMaxPool(OBSERVATION, T=3)],
    "RenameTransform and CatTensors": lambda: [
        rl.RenameTransform(OBSERVATION, ["x"]),
        rl.CatTensors(["x"], "observation"),
    ],
    "UnsqueezeTransform and FlattenObservation": lambda: [
        rl.UnsqueezeTransform(-1, in_keys=OBSERVATION),
        rl.FlattenObservation(-2, -1, in_keys=OBSERVATION),
    ],
    "SignTransform": lambda: [rl.SignTransform()],
    "NoopResetEnv": lambda: [rl.NoopResetEnv(3)],
    "TrajCounter": lambda: [rl.TrajCounter()],
}


def _over_limit(task: Task, label: str, target: str = "", **options: Any) -> Figure:
    with ExitStack() as cleanup:
        evaluator = cleanup.enter_context(Evaluator(task.env, task.actor, train_env=task.training, **options))
        limit = limit_of(task, cleanup, **{name: value for name, value in options.items() if name != "metrics_fn"})
        times = rounds_of({"limit": limit, "ours": partial(seconds, evaluator.evaluate)}, task.actor, ROUNDS[task.name])
    return Figure(
        f"{task.name.partition('-')[0]}{label}: time over the limit", median_ratio(times, "ours", "limit"), target
    )


def _transforms(found: Mapping[str, Callable[[], list[rl.Transform]]], *targets: str) -> Iterator[Figure]:
    for name, target in zip(ROUNDS, targets, strict=False):
        for label, extra in found.items():
            yield _over_limit(Task(name, extra=extra), f" with {label}", f"<= {target}")


def _by_hand(task: Task) -> Callable[[], float]:
    """The same network in NumPy around the same envs, with no snapshot, no check and no record."""
    envs = [gym.make(task.name, disable_env_checker=True) for _ in range(EPISODES)]
    *hidden, last = [
        (m.weight.detach().numpy().T, m.bias.detach().numpy()) for m in task.actor.modules() if isinstance(m, nn.Linear)
    ]
    space, norm = envs[0].action_space, task.training.transform[1]

    def play() -> None:
        loc, scale = (each["observation"].numpy() for each in (norm.loc, norm.scale))
        observations, live = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)], list(range(EPISODES))
        while live:
            x = (np.array(observations, np.float32) - loc) / scale
            for weight, bias in hidden:
                x = np.tanh(x.dot(weight) + bias)
            x = x.dot(last[0]) + last[1]
            actions = np.tanh(x[:, : space.shape[0]]) * space.high if space.shape else x.argmax(-1).tolist()
            for row in list(live):
                observations[row], _, terminated, truncated, _ = envs[row].step(actions[row])
                if terminated or truncated:
                    live.remove(row)

    return partial(seconds, play)


def _beside_a_bare_loop(task: Task, label: str, target: str, rounds: int) -> Iterator[Figure]:
    with ExitStack() as cleanup:
        evaluator = cleanup.enter_context(Evaluator(task.env, task.actor, train_env=task.training))
        measures = {
            "limit": limit_of(task, cleanup),
            "ours": partial(seconds, evaluator.evaluate),
            "loop": _by_hand(task),
        }
        times = rounds_of(measures, task.actor, rounds)
    yield Figure(f"{label}: time over the limit", median_ratio(times, "ours", "limit"), f"<= {target}")
    yield Figure(f"{label}: the same for a bare NumPy loop", median_ratio(times, "loop", "limit"))


def _stock() -> Iterator[Figure]:
    yield from _beside_a_bare_loop(Task("Pendulum-v1"), "Pendulum", "1.3", 61)
    yield from _beside_a_bare_loop(Task("HalfCheetah-v5"), "HalfCheetah", "1.15", 9)


def _short_cartpole() -> Task:
    """It always pushes left, so an episode has about ten steps."""
    task = Task("CartPole-v1")
    nn.init.constant_(list(task.actor.parameters())[-1][:1], 5.0)
    return task


def _policies() -> Iterator[Figure]:
    task = Task("Pendulum-v1")
    yield _over_limit(task, " with sampled actions", exploration_type="random")
    network = TensorDictModule(MLP(3, 1, num_cells=[64, 64]), OBSERVATION, ["param"])
    squashed = TensorDictSequential(network, TanhModule(["param"], ["action"], low=-2.0, high=2.0))
    for label, task.actor in {"a TanhModule": squashed, "a module of one's own": own_actor()}.items():
        yield _over_limit(task, f" with {label}")


def _with_reader(name: str) -> rl.GymEnv:
    return rl.GymEnv(name).set_info_dict_reader(rl.default_info_dict_reader(["x_velocity", "reward_ctrl"]))


def _wrappers() -> Iterator[Figure]:
    def nested(name: str) -> rl.EnvBase:
        return rl.TransformedEnv(rl.GymEnv(name), rl.StepCounter())

    yield _over_limit(Task("Pendulum-v1", base=nested), " in nested TransformedEnvs")
    yield _over_limit(Task("Pendulum-v1", base=partial(rl.GymEnv, frame_skip=2), frames=2), " with frame_skip=2")
    skipping = Task("Pendulum-v1", extra=lambda: [rl.FrameSkipTransform(2)], frames=2)
    yield _over_limit(skipping, " with FrameSkipTransform(2)")
    yield _over_limit(Task("HalfCheetah-v5", base=_with_reader), " with an info reader")
    vector = Task("HalfCheetah-v5")
    vector.base = lambda _: rl.GymWrapper(vector.vector(EPISODES))
    yield _over_limit(vector, " in a SyncVectorEnv")


def _parallel() -> Iterator[Figure]:
    task = Task("Pendulum-v1")
    for workers in (EPISODES, 4):
        task.base = lambda name: rl.ParallelEnv(workers, partial(rl.GymEnv, name), mp_start_method="fork")  # noqa: B023
        yield _over_limit(task, f" in a ParallelEnv of {workers}")


def _batch_of_one() -> Iterator[Figure]:
    task, name = Task("Pendulum-v1"), "Pendulum-v1"
    factories = {
        "unbatched": task.env,
        "SerialEnv": lambda: task.env(rl.SerialEnv(1, partial(rl.GymEnv, name))),
        "ParallelEnv": lambda: task.env(rl.ParallelEnv(1, partial(rl.GymEnv, name), mp_start_method="fork")),
        "SyncVectorEnv": lambda: task.env(rl.GymWrapper(task.vector(1))),
    }
    with ExitStack() as cleanup:
        make = partial(Evaluator, policy=task.actor, train_env=task.training)
        measures = {
            key: partial(seconds, cleanup.enter_context(make(each)).evaluate) for key, each in factories.items()
        }
        times = rounds_of(measures, task.actor, 31)
    for key in list(factories)[1:]:
        yield Figure(f"A {key} of one, over the unbatched env", median_ratio(times, key, "unbatched"), "<= 1.1")


def _over_rollout(
    label: str, make_env: Callable[[], rl.EnvBase], policy: nn.Module, steps: int, target: str = ""
) -> Figure:
    env = make_env()

    def rollout() -> None:
        with torch.no_grad(), rl.set_exploration_type(rl.ExplorationType.DETERMINISTIC):
            env.rollout(steps, policy, break_when_any_done=False, break_when_all_done=True)

    with Evaluator(make_env, policy, num_trajectories=env.batch_size[0], max_steps=steps) as evaluator:
        times = rounds_of(
            {"ours": partial(seconds, evaluator.evaluate), "theirs": partial(seconds, rollout)}, policy, 15
        )
    return Figure(f"{label}, over TorchRL's rollout", median_ratio(times, "ours", "theirs"), target)


def _vmas() -> Iterator[Figure]:
    make_env = partial(rl.VmasEnv, "navigation", num_envs=100, max_steps=100, n_agents=3)
    size = make_env().observation_spec["agents", "observation"].shape[-1]
    network = MLP(size, 2, num_cells=[64, 64], activate_last_layer=True)
    policy = TensorDictModule(network, [("agents", "observation")], [("agents", "action")])
    yield _over_rollout("VMAS with 100 envs", make_env, policy, 100, "<= 1.0")


def _native_batch() -> Iterator[Figure]:
    def make_env() -> rl.EnvBase:
        def on_reset(_: TensorDictBase, first: TensorDictBase) -> TensorDictBase:
            return first.expand(100).clone()

        return rl.TransformedEnv(rl.PendulumEnv(), rl.BatchSizeTransform(batch_size=[100], reset_func=on_reset))

    policy = TensorDictSequential(
        TensorDictModule(lambda angle, speed: torch.stack([angle, speed], -1), ["th", "thdot"], ["state"]),
        TensorDictModule(MLP(2, 1, num_cells=[64, 64]), ["state"], ["action"]),
    )
    yield _over_rollout("TorchRL's PendulumEnv with 100 rows", make_env, policy, 200)


def _stable_baselines() -> Iterator[Figure]:
    def make_env(count: int, **options: Any) -> VecNormalize:
        return VecNormalize(
            DummyVecEnv([partial(gym.make, "Pendulum-v1", disable_env_checker=True)] * count), **options
        )

    for algorithm in (PPO, SAC):
        model, theirs = (
            algorithm("MlpPolicy", make_env(1), device="cpu"),
            make_env(EPISODES, training=False, norm_reward=False),
        )
        model.get_env().reset()
        with Evaluator("Pendulum-v1", model) as evaluator:
            peer = partial(evaluate_policy, model, theirs, EPISODES, warn=False)
            times = rounds_of(
                {"ours": partial(seconds, evaluator.evaluate), "theirs": partial(seconds, peer)}, model.policy, 21
            )
        ratio = median_ratio(times, "ours", "theirs")
        yield Figure(f"Stable-Baselines3's {algorithm.__name__}, over its evaluate_policy on 20 envs", ratio, "<= 0.9")


def _pong() -> gym.Env[Any, Any]:
    gym.register_envs(ale_py)
    env = gym.make("ALE/Pong-v5", frameskip=1, disable_env_checker=True)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


class _NatureCNN(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels / 255).argmax(-1)


def _atari(steps: int = 200) -> Iterator[Figure]:
    envs, policy = [_pong() for _ in range(EPISODES)], _NatureCNN(6)

    def bare() -> float:
        """Resets count here, since one takes as long as a few hundred steps."""
        start = time.perf_counter()
        observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
        for _ in range(steps):
            with torch.no_grad():
                actions = policy(torch.from_numpy(np.stack(observations))).tolist()
            observations = [env.step(action)[0] for env, action in zip(envs, actions, strict=True)]
        return time.perf_counter() - start

    with Evaluator(_pong, policy, max_steps=steps) as evaluator:
        times = rounds_of({"ours": partial(seconds, evaluator.evaluate), "bare": bare}, policy, 3)
    yield Figure(
        "An Atari CNN, over bare steps and batched forward passes", median_ratio(times, "ours", "bare"), "<= 1.25"
    )


def _metrics() -> Iterator[Figure]:
    def metrics_fn(batch: TensorDictBase) -> dict[str, object]:
        return {"effort": batch["action"].abs().mean()}

    yield _over_limit(Task("Pendulum-v1"), " with a metrics_fn", "<= 2", metrics_fn=metrics_fn)


ROWS: dict[str, Callable[[], Iterator[Figure]]] = {
    "stock": _stock,
    "catframes": partial(_transforms, {"CatFrames": lambda: [rl.CatFrames(4, -1, OBSERVATION)]}, "2.5", "1.7"),
    "other_stock": partial(_transforms, STOCK, "2.5"),
    "own_transform": partial(_transforms, {"a transform of one's own": lambda: [Squash()]}, "5", "2.3"),
    "metrics_fn": _metrics,
    "cartpole": lambda: _beside_a_bare_loop(_short_cartpole(), "CartPole's short episodes", "3", 199),
    "policies": _policies,
    "wrappers": _wrappers,
    "parallel": _parallel,
    "batch_of_one": _batch_of_one,
    "vmas": _vmas,
    "native_batch": _native_batch,
    "sb3": _stable_baselines,
    "atari": _atari,
}
