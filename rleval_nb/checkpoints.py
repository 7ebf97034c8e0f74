"""Turns saved weights into requests, one file at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rleval_nb import options
from rleval_nb.agents.acting import Acting
from rleval_nb.engine.requests import Checkpoint, Score, Tasks
from rleval_nb.errors import EvaluationError, listed, message_of
from rleval_nb.run.curve import Curve
from rleval_nb.snapshot import checkpoint_files
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.snapshot import Snapshot

Load = Callable[[Path], object]


def _is_model_id(key: object) -> bool:
    return key in ("policy", "env") or (isinstance(key, str) and key.startswith("env."))


def _is_of_training(loaded: Mapping[Any, Any]) -> bool:
    """Whether it has an optimiser or plain values beside one or more state dicts."""
    groups = [each for name, each in loaded.items() if isinstance(each, Mapping) and "_extra_state" not in str(name)]
    return any("param_groups" in each for each in groups) or (
        bool(groups) and any(isinstance(each, int | float) for each in loaded.values())
    )


class Series:
    """The files of one call, in the order of their steps. Those without a step come first, to fail."""

    def __init__(self, paths: checkpoint_files.Paths, load: Load | None, step: Callable[[Path], Any] | None) -> None:
        options.check_callables(load=load, step=step)
        self._load = load or checkpoint_files.default_load
        self._steps: dict[Path, int | Exception] = {}
        for path in (found := checkpoint_files.find(paths)):
            try:
                self._steps[path] = options.whole_number("its step", (step or checkpoint_files.default_step)(path), 0)
            except Exception as error:
                self._steps[path] = error
        steps = {path: each for path, each in self._steps.items() if isinstance(each, int)}
        if not steps and isinstance(first := self._steps[found[0]], Exception) and found[0].exists():
            raise ValueError(f"No checkpoint has a step. For '{found[0].name}': {message_of(first)}") from first
        self._paths, self._first_step = (
            sorted(found, key=lambda path: steps.get(path, -1)),
            min(steps.values(), default=0),
        )
        self._folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in found])

    def __len__(self) -> int:
        return len(self._paths)

    def _given(self, path: Path, sources: Sources) -> Given:
        if isinstance(step := self._steps[path], Exception):
            raise step
        loaded, own = self._load(path), sources.policy.state if isinstance(sources.policy, Acting) else None
        # A dict that is act's own state may look like anything.
        is_state = isinstance(own, Mapping) and isinstance(loaded, dict) and own.keys() <= loaded.keys()
        entries = loaded if isinstance(loaded, dict) and not is_state else {}
        if not (is_by_model := bool(entries) and all(map(_is_model_id, entries))) and _is_of_training(entries):
            name = next(name for name, each in entries.items() if isinstance(each, Mapping))
            raise EvaluationError(
                f"It holds more than weights: {listed(list(map(str, entries)))}. Say which are the policy's, as in "
                f"load=lambda path: torch.load(path, weights_only=True)[{name!r}]."
            )
        given = sources.given(None, entries) if is_by_model else sources.given(loaded, None)
        if given.policy is None:
            raise EvaluationError("load gave no weights for the policy. Return them, or a dict with them as 'policy'.")
        return given

    def _request(self, index: int, sources: Sources, tasks: Tasks, last_trained: int | None) -> Score:
        path = self._paths[index]
        step = found if isinstance(found := self._steps[path], int) else 0
        checkpoint = Checkpoint(os.path.relpath(path, self._folder), (index, len(self)))
        try:
            given = self._given(path, sources)
        except Exception as error:
            return Score(snapshot=error, step=step, counted=False, tasks=tasks, sources=sources, checkpoint=checkpoint)
        is_old = last_trained is not None and (self._first_step <= last_trained or isinstance(given.policy, Snapshot))
        return replace(Score.of(sources, given, step, tasks), is_old=is_old, checkpoint=checkpoint)

    def requests(self, sources: Sources, tasks: Tasks, curve: Curve) -> Iterator[Callable[[], Score]]:
        """Each function reads one file. They make the curve, unless that would push aside results of training."""
        trained = (each.step for each in curve.results if not (each.aside or each.counted or each.is_checkpoint))
        last_trained = max(trained, default=0) or None
        for index in range(len(self)):
            yield partial(self._request, index, sources, tasks, last_trained)
