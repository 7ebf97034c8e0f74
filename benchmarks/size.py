"""What large observations and large policies cost on disk and in memory. Each figure is from a process of its own."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import VecNormV2

from benchmarks.timing import Figure
from rleval_nb import Evaluator
from tests.helpers import Countdown, linear, trained, transformed

_SHAPE = (84, 84, 3)


class _Pixels(Countdown):
    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 255, _SHAPE, np.float32)

    def observe(self) -> np.ndarray:
        return 255 * self.np_random.random(_SHAPE, np.float32)


def _pixels(folder: Path) -> list[float]:
    """The bytes that an evaluation adds to the database, and to memory in each half of the run."""

    def make_env() -> object:
        return transformed(VecNormV2(["pixels"]), env=_Pixels)

    policy, marks = nn.Sequential(nn.Flatten(-3), nn.Linear(int(np.prod(_SHAPE)), 1)), []
    with Evaluator(make_env, policy, train_env=trained(make_env()), run_dir=folder) as evaluator:
        for step in range(901):
            evaluator.evaluate(step=step)
            if step and step % 300 == 0:
                marks.append(psutil.Process().memory_info().rss)
    return [(folder / "run.sqlite").stat().st_size / 901, *np.diff(marks) / 300]


def _peak(process: psutil.Process) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def _large(folder: Path, backend: str) -> list[float]:
    """Peak memory over the weights' size, beyond that of the live policy and of an evaluator with a tiny one."""
    me = psutil.Process()
    with Evaluator(Countdown, linear(), run_dir=folder / "tiny", backend=backend) as evaluator:
        evaluator.evaluate()
        idle_worker = sum(map(_peak, me.children()))
    policy = nn.Sequential(nn.Linear(3, 5_000), *(nn.Linear(5_000, 5_000) for _ in range(4)), nn.Linear(5_000, 1))
    size, before = sum(each.nbytes for each in policy.parameters()), me.memory_info().rss + idle_worker
    with Evaluator(
        Countdown, policy, run_dir=folder / "large", backend=backend, every=1, num_trajectories=2
    ) as evaluator:
        step = 0
        while len(evaluator.run.results) < 12:  # requests come faster than they are served
            evaluator.tick(step := step + 1)
        evaluator.wait()
        evaluator.confirm(evaluator.run.results[0], 2)
        assert not evaluator.run.failures
        return [(sum(map(_peak, [me, *me.children()])) - before) / size]


def _apart(*arguments: str) -> list[float]:
    return [
        float(each)
        for each in subprocess.check_output([sys.executable, "-W", "ignore", "-m", __name__, *arguments]).split()
    ]


class _Frames(Countdown):
    """Lasts 200 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 255, _SHAPE, np.uint8)

    def observe(self) -> np.ndarray:
        return np.full(_SHAPE, self.steps, np.uint8)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        self.steps += 1
        return self.observe(), 0.0, self.steps == 200, False, {}


def _metrics() -> list[float]:
    """Peak memory beyond an evaluator that has played without a metrics_fn, over the batch that one is given."""
    policy, sizes, own = TensorDictModule(lambda x: x[:, 0, 0, :1] / 255, ["pixels"], ["action"]), [], psutil.Process()
    with Evaluator(_Frames, policy) as evaluator:
        evaluator.evaluate()
    before = own.memory_info().rss
    with Evaluator(_Frames, policy, metrics_fn=lambda batch: sizes.append(batch.bytes()) or {}) as evaluator:
        for _ in range(3):
            evaluator.evaluate()
    return [(_peak(own) - before) / sizes[0]]


def _metrics_memory() -> Iterator[Figure]:
    yield Figure("A metrics_fn on pixels: peak memory over its batch", _apart("metrics")[0], "<= 2.5")


def _pixel_normalizer() -> Iterator[Figure]:
    stored, early, late = (each / 1e3 for each in _apart())
    yield Figure("Pixel normaliser: database for each evaluation (KB)", stored, "<= 20")
    yield Figure("Pixel normaliser: memory for each of evaluations 300 to 600 (KB)", early)
    yield Figure("Pixel normaliser: memory for each of evaluations 600 to 900 (KB)", late)


def _large_policy() -> Iterator[Figure]:
    for backend in ("thread", "process"):
        yield Figure(f"100M parameters: peak memory over the weights, {backend}", _apart(backend)[0], "<= 4")


ROWS = {"metrics_memory": _metrics_memory, "pixel_normalizer": _pixel_normalizer, "large_policy": _large_policy}

if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        match sys.argv[1:]:
            case ["metrics"]:
                print(*_metrics())
            case [backend]:
                print(*_large(Path(name), backend))
            case _:
                print(*_pixels(Path(name)))
