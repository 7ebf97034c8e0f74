"""What training's own curves cost: in a tick, in memory, in the dashboard's updates and when a run is opened."""

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymEnv, StepCounter, TransformedEnv

from benchmarks.timing import Figure, seconds
from rleval_nb import Evaluator, load_run

_MILLION = 1_000_000


def _tick(evaluator: Evaluator, step: int, batch: object = None) -> None:
    scalars = {"loss": 1 / (1 + step), "value": 0.37 * step, "entropy": step % 97 / 97, "lr": 3e-4, "updates": step}
    evaluator.tick(step, batch, scalars)


def _mean_microseconds(evaluator: Evaluator, action: Callable[[int], object], count: int) -> float:
    """With the background thread's work, which shares the interpreter."""
    return 1e6 * seconds(lambda: (any(map(action, range(count))), evaluator.wait())) / count


def _calls() -> Iterator[Figure]:
    env = TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter()))
    env.set_seed(0)
    collector = Collector(env, frames_per_batch=1_000, total_frames=10_000)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    rounds: list[dict[str, float]] = []
    for _ in range(7):
        with tempfile.TemporaryDirectory() as folder, Evaluator("Pendulum-v1", nn.Linear(3, 1), run_dir=folder) as e:
            e.dashboard()
            e.tick(0, batches[-1])
            actions = {
                "scalars": (partial(_tick, e), 50_000),
                "batch": (lambda step: _tick(e, step, batches[step % 10]), 5_000),
                "stop": (lambda _: e.should_stop(target=0, patience=10), 50_000),
            }
            rounds.append({name: _mean_microseconds(e, *each) for name, each in actions.items()})
    more = statistics.median(each["batch"] - each["scalars"] for each in rounds)
    yield Figure("tick with five numbers (µs)", statistics.median(each["scalars"] for each in rounds), "<= 20")
    yield Figure("tick with a batch of 1,000 frames and some 45 episodes, more (µs)", more, "<= 200")
    yield Figure("should_stop (µs)", statistics.median(each["stop"] for each in rounds))


def _million() -> Iterator[Figure]:
    memory = psutil.Process().memory_info
    make = partial(Evaluator, "Pendulum-v1", nn.Linear(3, 1), every=_MILLION // 10)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as first_million,
        make(run_dir=folder) as evaluator,
    ):
        sizes: list[int] = []
        evaluator.evaluate(step=0)
        evaluator.dashboard().observe(lambda change: sizes.append(len(change["new"].encode())), "_update")
        idle, peaks = memory().rss, [0, 0]
        for step in range(2 * _MILLION):
            _tick(evaluator, step)
            if step % 5_000 == 0:
                peaks[step // _MILLION] = max(peaks[step // _MILLION], memory().rss - idle)
            if step + 1 == _MILLION:
                evaluator.wait()
                # It is opened later, so that this does not count towards the memory.
                shutil.copytree(folder, first_million, dirs_exist_ok=True)
        evaluator.wait()
        stored = Path(first_million, "run.sqlite").stat().st_size
        opening = statistics.median(seconds(lambda: load_run(first_million).results) for _ in range(3))
    yield Figure("A million ticks of five numbers: peak memory over an idle evaluator (MB)", peaks[0] / 1e6)
    yield Figure("The same in a second million (MB)", peaks[1] / 1e6)
    yield Figure("A million ticks: the database (MB)", stored / 1e6)
    yield Figure("A million ticks: the largest dashboard update (KB)", max(sizes) / 1e3, "<= 10")
    yield Figure("A million ticks: load_run (s)", opening, "<= 3")


ROWS = {"ticks": _calls, "million_ticks": _million}
