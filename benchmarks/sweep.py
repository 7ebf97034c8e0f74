"""A study of many stored runs: 4 groups on 5 tasks, 100 evaluations of 20 episodes each. Timed in a new process.

Each run has what a real one does: the settings, the checks and the normaliser of an actual evaluation, and for each
result the record of a snapshot and a stretch of a training curve.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from torch import nn
from torchrl.envs import GymWrapper, TransformedEnv, VecNormV2

from benchmarks.timing import Figure
from rleval_nb import Evaluator
from rleval_nb.records import Evaluation, Opening, SnapshotFile, Snapshots, StoredEvent, Training
from rleval_nb.run.store import Store
from tests.helpers import trained
from tests.synthetic import learning_curve, write_sb3_log

EVALUATIONS = 100
_OPEN = """
import json, sys, time
start = time.perf_counter()
from rleval_nb import Study
imported = time.perf_counter()
study = Study(sys.argv[1])
assert study.aggregate().notna().all().all() and len(study.scores()) == int(sys.argv[2])
done = time.perf_counter()
peak = 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
size = study.to_html(sys.argv[1] + ".html").stat().st_size
print(json.dumps([done - start, done - imported, peak, time.perf_counter() - done, size, "torch" in sys.modules]))
"""


def _real_evaluation() -> Evaluation:
    def make_env() -> TransformedEnv:
        return TransformedEnv(GymWrapper(gym.make("Pendulum-v1")), VecNormV2(["observation"]))

    policy = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
    with Evaluator(make_env, policy, train_env=trained(make_env(), 1_000)) as evaluator:
        return replace(evaluator.evaluate(step=0)._evaluation, warnings=())


def _write_own(folder: Path, real: Evaluation, number: int, returns: np.ndarray) -> None:
    events: list[StoredEvent] = [Opening(f"group {number % 4}", {}, {}, number + 1, "0" * 12, is_named=True)]
    for index, own in enumerate(returns, 1):
        episodes = real.episodes.copy()
        episodes["return"] = own
        events.append(Training("return", 1000 * index + np.arange(20), own))
        events.append(replace(real, id=index, step=1000 * index, episodes=episodes, task=f"task {number % 5}"))
        events.append(Snapshots((SnapshotFile(index, f"{index}.safetensors", 1, 0),)))
    (folder := folder / str(number)).mkdir(parents=True)
    Store(folder).write_anew(events)


def _measured(folder: Path, count: int) -> list[float]:
    return json.loads(subprocess.check_output([sys.executable, "-c", _OPEN, str(folder), str(count)]))


def figures() -> Iterator[Figure]:
    real = _real_evaluation()
    for kind in ("own", "Stable-Baselines3"):
        with tempfile.TemporaryDirectory() as name:
            small, large = Path(name) / "small", Path(name) / "large"
            for folder, number in (
                (folder, n) for folder, count in ((small, 100), (large, 1000)) for n in range(count)
            ):
                returns = learning_curve(EVALUATIONS, seed=number)
                if kind == "own":
                    _write_own(folder, real, number, returns)
                else:
                    write_sb3_log(folder / f"algo{number % 4}" / f"Task{number % 5}-v0_{number}", returns)
            rounds = [(_measured(small, 100), _measured(large, 1000)) for _ in range(5)]
        seconds, _, peak, report, size, has_torch = map(statistics.median, zip(*(b for _, b in rounds), strict=True))
        name = f"Sweep of 1,000 {kind} runs"
        yield Figure(f"{name}: import, open and aggregate (s)", seconds, "<= 10")
        yield Figure(f"{name}: peak memory (MB)", peak / 1e6, "<= 1000")
        yield Figure(f"{name}: imports torch", has_torch, "<= 0")
        yield Figure(
            f"{name}: over 100 runs, imports aside", statistics.median(b[1] / a[1] for a, b in rounds), "<= 11"
        )
        yield Figure(f"{name}: over 100 runs, imports included", statistics.median(b[0] / a[0] for a, b in rounds))
        yield Figure(f"{name}: writing the report (s)", report)
        yield Figure(f"{name}: the report (MB)", size / 1e6)
