"""Studies made from given numbers."""

import re
import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

from rleval_nb import Run
from rleval_nb.records import Failure
from rleval_nb.run.opening import opened
from tests.synthetic import evaluation_of


def frame_of(**groups):
    """Each group's scores as (task, run), or as (run,) for one task."""
    rows = [
        (group, f"task {task}", f"{task}-{run}", score)
        for group, tasks in groups.items()
        for task, scores in enumerate(tasks if np.ndim(tasks[0]) else [tasks])
        for run, score in enumerate(scores)
    ]
    return pd.DataFrame(rows, columns=["group", "task", "run", "return"])


def add_results(journal, means, steps=None, env="Synthetic", **settings):
    """A mean of None is a failure, and a dict has one for each task. The steps are 1,000, 2,000 and so on."""
    for step, mean in zip(steps or range(1000, 1000 * len(means) + 1, 1000), means, strict=True):
        tasks = mean if isinstance(mean, dict) else {None: mean}
        for task in (task for task, each in tasks.items() if each is None):
            journal.add(Failure(step, "The action is NaN.", "", task=task, aside=False))
        if next(iter(tasks.values())) is not None:
            parts = [evaluation_of([m - 1, m + 1], step, task=task) for task, m in tasks.items() if m is not None]
            first, *others = (replace(each, settings={**each.settings, "env": env, **settings}) for each in parts)
            journal.add_evaluation(replace(first, other_tasks=tuple(others)))
    journal.release()


def run_with(means, name=None, folder=None, tags=None, **options):
    with opened(folder, {}, name=name, tags=tags) as journal:
        add_results(journal, means, **options)
    return Run(journal)


def diverged_sweep(folder):
    """The high rate starts faster, and then only fails."""
    for seed in range(5):
        run_with([10 + seed, 20 + seed, 30 + seed, 40 + seed, 50 + seed], "low", folder / "low" / str(seed))
        run_with([80 + seed, 90 + seed, None, None, None], "high", folder / "high" / str(seed))
    return folder


def curves_frame(groups, tasks, runs, steps=12):
    """Learning curves that end higher for each group."""
    generator, progress, rows = np.random.default_rng(0), np.linspace(0, 1, steps), []
    for rank, group in enumerate(groups):
        for number, task in enumerate(tasks):
            for run in range(runs):
                top = 0.6 + 0.4 * rank / len(groups) + generator.normal(0, 0.07)
                curve = top * np.tanh(generator.uniform(2, 4) * progress) + generator.normal(0, 0.02, steps)
                returns = (500 * curve, 1000 * curve - 1200, 8 * curve)[number % 3]
                rows += [(group, task, run, 10_000 * step, value) for step, value in enumerate(returns)]
    return pd.DataFrame(rows, columns=["group", "task", "run", "step", "return"])


@contextmanager
def told():
    """Gives the warnings of the block, by their codes, once it has ended."""
    by_code = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield by_code
    for each in caught:
        by_code[re.search(r"\[([a-z-]+)\]$|$", str(each.message))[1]] = str(each.message)
