"""Findings about a rollout that gave a number, but not quite on the usual terms."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rleval_nb.adapters import envs
from rleval_nb.findings import Finding
from rleval_nb.records import Key
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.snapshot import references

_ENTRY_POINTS = frozenset(
    {"forward", "__call__", "step", "reset", "_step", "_reset", "_set_seed", "_call", "_apply_transform"}
    | {"observation", "action", "reward"}
)

UNDID_SEEDING = Finding(
    "global-seed",
    "The env or a factory seeds torch's global generator. That was undone at once, but a draw by training within "
    "those microseconds would differ. backend='process' rules it out.",
    is_note=True,
)


def _global_generator(item: Any) -> str | None:
    if not callable(item) or isinstance(item, torch.nn.Module):
        return None
    owner = getattr(item, "__self__", None)
    if item is np.random.seed or owner is getattr(np.random.rand, "__self__", ...):
        return f"np.random.{item.__name__}"
    return f"random.{item.__name__}" if owner is getattr(random.random, "__self__", ...) else None


def about_generators(env: Any, *others: Any) -> list[Finding]:
    """Warns about user code that mentions NumPy's or Python's global generator."""
    stacks = [stack for stack in envs.local_stacks(env) if not stack.is_remote][:2]  # one worker stands for all
    parts = [part for stack in stacks for part in (stack.core, *(layer.target for layer in stack.layers))]
    findings = []
    for owner in (*(part for part in parts if not isinstance(part, envs.CONTAINER_TYPES)), *others):
        if used := sorted(filter(None, map(_global_generator, references.reachable(owner, _ENTRY_POINTS)))):
            name = getattr(owner, "__name__", type(owner).__name__)
            findings.append(
                Finding(
                    "global-generator",
                    f"{name} uses a global random generator ({', '.join(used)}), which a thread cannot isolate. "
                    "Evaluations may not repeat, and they change the numbers that training draws. "
                    "Use backend='process', or give it a generator of its own.",
                )
            )
    return findings


def about_live_modules(env: Any, held: Iterable[Any]) -> Iterator[Finding]:
    """``held`` is what the env's factory could reach before it ran."""
    transforms = [layer.target for layer in envs.unwrap(env).layers]
    if (live := references.trainable(held)) and live & references.trainable(references.reachable(transforms)):
        yield Finding(
            "live-module",
            "The evaluation env uses a trainable module from outside its factory, which no snapshot holds. "
            "Make it part of the policy, or build it in the factory and pass its weights in weights_dict.",
        )


def about_outcome(job: Job, outcome: Outcome, reward_keys: Sequence[Key], cap: int | None) -> Iterator[Finding]:
    if cap != job.settings.max_steps and any(episode.length == cap for episode in outcome.episodes):
        yield Finding(
            "step-limit",
            f"Episodes were cut off at the limit of {cap:,} steps, because nothing else caps them. "
            "Pass max_steps= to choose the cap yourself.",
        )
    if job.settings.num_envs and (width := outcome.provenance["batch_size"]) != job.settings.batch_size:
        reason = "a batched env keeps its own size, and an env instance or a VideoRecorder runs alone"
        yield Finding("num-envs", f"num_envs={job.settings.batch_size} became {width}: {reason}.", is_note=True)
    for key in reward_keys if outcome.episodes else ():
        if isinstance(key, str) and len(parts := outcome.episodes[0].agent_returns.get(key, ())) > 1:
            yield Finding("vector-reward", f"'{key}' has {len(parts)} components. The return is their mean.")
