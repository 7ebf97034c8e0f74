"""Runs made from given numbers, without any rollout."""

import time
from pathlib import Path

import numpy as np

from rleval_nb import Result, Run
from rleval_nb.records import EPISODE, Evaluation, Normalizer
from rleval_nb.run.opening import opened

SAMPLE = Path(__file__).parent / "data" / "run_format_1"


def evaluation_of(returns, step=0, seed=0, **fields):
    episodes = np.zeros(len(returns), EPISODE)
    episodes["return"], episodes["seed"], episodes["length"] = returns, seed + np.arange(len(returns)), 200
    episodes["truncated"] = True
    settings = {"env": "Synthetic", "num_trajectories": len(returns), "seed": seed}
    provenance = {"path": "fast", "backend": "thread", "batch_size": len(returns)}
    return Evaluation(step, episodes, settings, provenance, **{"time": time.time(), "seconds": 0.1, **fields})


def result_of(returns, **options):
    return Result(evaluation_of(returns, **options))


def drifting_normalizer(features, progress):
    loc = np.sin(np.arange(features, dtype=np.float32)) * progress
    ones = np.ones(features, np.float32)
    inputs = np.stack([loc / 4, ones, loc - 3, loc + 3])
    return Normalizer("env.transform[0]", "observation", 1000 * progress, loc, ones, "VecNormV2", inputs=inputs)


def journal_of(name="synthetic", folder=None):
    with opened(folder, {}, name=name) as journal:
        return journal


def run_of(returns_by_evaluation, steps=None, name="synthetic", features=0, folder=None):
    journal = journal_of(name, folder)
    for index, returns in enumerate(returns_by_evaluation):
        normalizers = (drifting_normalizer(features, 2 * (index + 1) / len(returns_by_evaluation)),) * bool(features)
        step = steps[index] if steps else 1000 * index
        journal.add_evaluation(evaluation_of(returns, step, normalizers=normalizers))
    journal.release()
    return Run(journal)


def learning_curve(evaluations, episodes=20, seed=0):
    noise = np.random.default_rng(seed).normal(0, 60, (evaluations, episodes))
    return -1200 + 1000 * np.tanh(np.linspace(0, 3, evaluations))[:, None] + noise


def write_sb3_log(folder, returns, steps=None, **arrays):
    """As EvalCallback does."""
    folder.mkdir(parents=True, exist_ok=True)
    steps = 1000 * np.arange(1, len(returns) + 1) if steps is None else steps
    lengths = np.full(np.shape(returns)[:2], 200)
    np.savez(folder / "evaluations.npz", **{"timesteps": steps, "results": returns, "ep_lengths": lengths, **arrays})
    return folder
