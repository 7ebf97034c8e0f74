"""Turns saved weights into requests, one file at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rleval_nb import options
from rleval_nb.agents import registry as agents
from rleval_nb.agents.acting import Acting
from rleval_nb.engine.requests import Checkpoint, Score, Tasks
from rleval_nb.errors import EvaluationError, listed, message_of
from rleval_nb.records import Finding, is_reward
from rleval_nb.run.curve import Curve
from rleval_nb.snapshot import checkpoint_files, checkpoint_steps
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.contents import Contents
from rleval_nb.snapshot.snapshot import Snapshot

Load = Callable[[Path], object]

_NEWER = Finding(
    "newer-statistics",
    "The checkpoint has no normaliser statistics, so its weights were scored with those that training has now. Save "
    "evaluator.snapshot(), which holds both. Or have load give those of that time too: in a dict as for weights_dict, "
    "or as the env of a Stable-Baselines3 model.",
)
_RAW = (
    "The checkpoint was trained under a VecNormalize, and it was given raw observations. Have load give the model with "
    "its statistics, as in PPO.load(path, VecNormalize.load(statistics_path, venv)). If they were raw, mute this."
)


def _is_model_id(key: object) -> bool:
    return key in ("policy", "env") or (isinstance(key, str) and key.startswith("env."))


def _is_of_training(loaded: Mapping[Any, Any]) -> bool:
    """Whether it has an optimiser or plain values beside one or more state dicts."""
    groups = [each for name, each in loaded.items() if isinstance(each, Mapping) and "_extra_state" not in str(name)]
    return any("param_groups" in each for each in groups) or (
        bool(groups) and any(isinstance(each, int | float) for each in loaded.values())
    )


def _lacks_statistics(contents: Contents, given: Given, sources: Sources) -> bool:
    """Whether a running normaliser of training's stands in for the file's own, and nothing has said so yet."""
    has_own_env = not sources.has_train_env and agents.training_env(given.policy) is not None
    if isinstance(given.policy, Snapshot) or has_own_env or any(each.code == _NEWER.code for each in contents.findings):
        return False
    running = [each for each in contents.statistics if each.count is not None and not is_reward(each.key)]
    own = {each.model_id for each in running if each.addressed} | contents.states.keys()
    return len({each.model_id for each in running if not each.addressed}) > len(own)


class Series:
    """The files of one call, in the order of their steps. Those without a step come first, to fail."""

    def __init__(self, paths: checkpoint_files.Paths, load: Load | None, step: Callable[[Path], Any] | None) -> None:
        options.check_callables(load=load, step=step)
        self._load = load or checkpoint_files.default_load
        found = checkpoint_files.find(paths)
        self._folder = Path(os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in found]))
        prefix = checkpoint_steps.shared_words(found)
        step_of = step or partial(checkpoint_steps.default_step, folder=self._folder, prefix=prefix)
        self._steps: dict[Path, int] = {}
        self._errors: dict[Path, Exception] = {}
        for path in found:
            try:
                self._steps[path] = options.whole_number("its step", step_of(path), 0)
            except Exception as error:
                self._errors[path] = error
        if not self._steps and found[0].exists():
            cause = self._errors[found[0]]
            raise ValueError(f"No checkpoint has a step. For '{found[0].name}': {message_of(cause)}") from cause
        self._paths = sorted(found, key=lambda path: self._steps.get(path, -1))

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._folder)

    def shared_steps(self) -> Finding | None:
        """The sign that the last number is something else, such as a seed."""
        for step, count in Counter(self._steps.values()).most_common(1):
            if count > 1:
                names = listed([self._name(path) for path, each in self._steps.items() if each == step])
                cure = "If that is not meant, pass a narrower pattern, or step=, a function from the path to its step."
                return Finding("shared-step", f"The checkpoints {names} all have the step {step:,}. {cure}")
        return None

    def __len__(self) -> int:
        return len(self._paths)

    def _given(self, path: Path, sources: Sources) -> Given:
        if path in self._errors:
            raise self._errors[path]
        loaded, own = self._load(path), sources.policy.state if isinstance(sources.policy, Acting) else None
        # A dict that is act's own state may look like anything.
        is_state = isinstance(own, Mapping) and isinstance(loaded, dict) and own.keys() <= loaded.keys()
        entries = loaded if isinstance(loaded, dict) and not is_state else {}
        if not (is_by_model := bool(entries) and all(map(_is_model_id, entries))) and _is_of_training(entries):
            groups = (name for name, each in entries.items() if isinstance(each, Mapping))
            name = min(groups, key=lambda name: "param_groups" in entries[name])
            raise EvaluationError(
                f"It holds more than weights: {listed(list(map(str, entries)))}. Say which are the policy's, as in "
                f"load=lambda path: torch.load(path, weights_only=True)[{name!r}]."
            )
        given = sources.given(None, entries) if is_by_model else sources.given(loaded, None)
        if given.policy is None:
            raise EvaluationError("load gave no weights for the policy. Return them, or a dict with them as 'policy'.")
        return given

    def _request(self, index: int, sources: Sources, tasks: Tasks, last_trained: int | None) -> Score:
        path, sources = self._paths[index], sources.apart()
        step, checkpoint = self._steps.get(path, 0), Checkpoint(self._name(path), (index, len(self)))
        try:
            given = self._given(path, sources)
        except Exception as error:
            return Score(snapshot=error, step=step, counted=False, tasks=tasks, sources=sources, checkpoint=checkpoint)
        score = Score.of(sources, given, step, tasks)
        if isinstance(score.snapshot, Snapshot):
            contents = score.snapshot._contents
            if _lacks_statistics(contents, given, sources):
                contents = replace(contents, findings=(*contents.findings, _NEWER))
            elif not contents.statistics and checkpoint_files.had_vec_normalize(path):
                contents = replace(contents, doubt=_RAW)
            score = replace(score, snapshot=Snapshot(contents, step))
        is_old = last_trained is not None and (
            min(self._steps.values()) <= last_trained or isinstance(given.policy, Snapshot)
        )
        return replace(score, is_old=is_old, checkpoint=checkpoint)

    def requests(self, sources: Sources, tasks: Tasks, curve: Curve) -> Iterator[Callable[[], Score]]:
        """Each function reads one file. They make the curve, unless that would push aside results of training."""
        trained = (each.step for each in curve.results if not (each.aside or each.counted or each.is_checkpoint))
        last_trained = max(trained, default=0) or None
        for index in range(len(self)):
            yield partial(self._request, index, sources, tasks, last_trained)
