"""Weights and normaliser statistics from one instant."""

import os
from pathlib import Path
from typing import cast

from torch import nn

from rleval_nb.adapters import stacks
from rleval_nb.adapters.states import State
from rleval_nb.adapters.torch_internals import uncompiled
from rleval_nb.agents.function import FunctionAgent
from rleval_nb.agents.registry import kind_of, training_env
from rleval_nb.errors import EvaluationError, warn_caller
from rleval_nb.normalizers.freezing import write_env
from rleval_nb.normalizers.matching import match_statistics
from rleval_nb.normalizers.statistics import TrainingStatistics, by_model
from rleval_nb.records import Evaluation, Finding, Normalizer, is_reward
from rleval_nb.run.exports import exporting
from rleval_nb.run.journal import Journal
from rleval_nb.snapshot import files
from rleval_nb.snapshot.contents import Contents


class Snapshot:
    """Holds a copy of a policy's state and of its normalisers' statistics, both from the same moment.

    Get one from ``evaluator.snapshot()``, ``run.snapshot(result)`` or ``Snapshot.load(path)``.

    Attributes:
        step: This is the training step at which it was taken, or None if no step had been given.
    """

    def __init__(self, contents: Contents, step: int | None) -> None:
        self._contents = contents
        self.step = step

    def load_into(self, policy: object, env: object = None, *, freeze: bool = True) -> None:
        """Restores the weights and the normaliser statistics together.

        Args:
            policy: The weights are written into this policy, in place. It must have the structure of the one that was
                evaluated.
            env: The statistics are written into the normalisers of this env or collector. For a Stable-Baselines3
                model, the default is the model's env. If there are statistics and no env, you get a warning.
            freeze: If true, the normalisers are left frozen, as in evaluation. Pass False to train on from here.

        Raises:
            EvaluationError: The weights do not fit ``policy``, or the statistics do not fit ``env``.
        """
        contents, weights, policy = self._contents, self._contents.policy, uncompiled(policy)
        if (kind := FunctionAgent if isinstance(weights, State) else kind_of(policy)) is None and weights is not None:
            raise TypeError(f"policy must be a module or a model, not a {type(policy).__name__}.")
        if kind is not None and weights is not None:
            kind.check_fit(weights, policy)
        elif isinstance(policy, nn.Module) and list(policy.parameters()):
            raise EvaluationError("This snapshot has no weights: policy_factory's own were evaluated. Call it again.")
        elif kind is None and policy is not None and contents.outside:
            raise EvaluationError("This snapshot has no state, since act had no policy. Pass act's tables as policy.")
        env = training_env(policy) if env is None else env
        if env is not None:
            env = TrainingStatistics(env).env
            stacks.start_workers(stacks.unwrap(env))
            match = match_statistics(env, contents.statistics, contents.states, bool(contents.statistics), None)
            write_env(env, "env", by_model(match.applied), contents.states, freeze)
        if kind is not None and weights is not None:
            kind.load(weights, policy)
        if env is None and any(each.count is not None and not is_reward(each.key) for each in contents.statistics):
            text = "The snapshot has normaliser statistics, which were not restored, so the policy will get other "
            text += "inputs than it was scored with. Pass the env too: load_into(policy, env)."
            warn_caller(str(Finding("unrestored-statistics", text)), UserWarning)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the snapshot as one safetensors file with a checksum, and returns its path.

        Args:
            path: This is the file to write. Missing folders are made.

        Raises:
            EvaluationError: The snapshot has a tensor that safetensors cannot hold.
            FileExistsError: The path is one of a stored run's own files.
        """
        encoded, target = files.Encoded(self._contents, self.step), Path(path).expanduser()
        with exporting(target, "policy.safetensors") as draft:
            encoded.write(draft)
        if encoded.omission is not None:
            warn_caller(str(encoded.omission), UserWarning)
        return target

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Snapshot":
        """Reads a snapshot from a file. Nothing in the file is unpickled.

        Args:
            path: This is a file that ``save`` or a stored run has written.

        Raises:
            FileNotFoundError: There is no such file.
            RuntimeError: The file is damaged, or is not a snapshot.
        """
        if not (source := Path(path).expanduser()).is_file():
            raise FileNotFoundError(f"There is no file {source}. For a run's folder, use load_run(path).snapshot.")
        return Snapshot(*files.read(source))

    def __repr__(self) -> str:
        contents = self._contents
        tensors = len(contents.policy.tensors) if contents.policy else 0
        return f"Snapshot(step={self.step}, tensors={tensors}, normalised keys={len(contents.statistics)})"


def kept_snapshot(journal: Journal, evaluation: Evaluation) -> Snapshot:
    with journal.snapshots.opened(evaluation) as kept:
        return Snapshot(*files.read(kept, journal.mute)) if isinstance(kept, Path) else cast(Snapshot, kept)


def kept_normalizers(journal: Journal, evaluation: Evaluation) -> tuple[Normalizer, ...]:
    """Those that the run's records only summarise."""
    with journal.snapshots.opened(evaluation) as kept:
        return files.read_normalizers(kept) if isinstance(kept, Path) else cast(Snapshot, kept)._contents.normalizers
