"""What a snapshot is scored on: one env or several, each with its own settings."""

import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any

from torchrl.envs import ExplorationType

from rleval_nb import options
from rleval_nb.records import Key
from rleval_nb.rollout.job import Settings, WorkerConfig

MAX_TASKS = 256


class _Default(Enum):
    EVALUATORS = "the evaluator's"

    def __repr__(self) -> str:
        return f"<{self.value}>"


_SAME = _Default.EVALUATORS

_CHECKS: dict[str, Callable[[Any], object]] = {
    "num_trajectories": partial(options.whole_number, "num_trajectories", minimum=1),
    "max_steps": partial(options.optional_number, "max_steps", minimum=1),
    "seed": partial(options.whole_number, "seed", minimum=0),
    "exploration_type": options.exploration_name,
    "success_key": lambda key: None if key is None else options.next_key("success_key", key),
    "reset_options": options.check_reset_options,
    "info_metrics": options.check_info_metrics,
    "timeout": options.check_time_limit,
}


class Task:
    """Gives an env evaluation settings of its own.

    A setting that you leave out comes from the evaluator's argument of the same name. Pass None to switch off an
    optional one that the evaluator has, such as its ``max_steps``.

    Args:
        env: This is a Gymnasium id, a function that builds an env, or an env, as for ``Evaluator``.
        num_trajectories: Each evaluation plays this many episodes of the task.
        max_steps: An episode is cut off after this many steps, unless the env ends it sooner.
        seed: Episode ``i`` starts from the seed ``seed + i``.
        exploration_type: This is a TorchRL ``ExplorationType`` or its name. Pass ``"random"`` to sample actions.
        success_key: This key of ``info``, or entry of a TorchRL env, marks success.
        reset_options: Gymnasium's ``reset`` gets these as its ``options``.
        info_metrics: This maps keys of ``info``, or entries of a TorchRL env, to ``"sum"``, ``"mean"``, ``"min"``,
            ``"max"`` or ``"last"`` over an episode's steps.
        timeout: The evaluation of the task fails after this many seconds.

    Raises:
        TypeError: An argument has the wrong type. The message names it.
        ValueError: An argument has a value that is not allowed. The message names it.
    """

    def __init__(
        self,
        env: object,
        *,
        num_trajectories: int | _Default | None = _SAME,
        max_steps: int | _Default | None = _SAME,
        seed: int | _Default | None = _SAME,
        exploration_type: ExplorationType | str | _Default | None = _SAME,
        success_key: Key | _Default | None = _SAME,
        reset_options: Mapping[str, Any] | _Default | None = _SAME,
        info_metrics: Mapping[Any, str] | _Default | None = _SAME,
        timeout: float | _Default | None = _SAME,
    ) -> None:
        needed = {"num_trajectories": num_trajectories, "seed": seed, "exploration_type": exploration_type}
        given: dict[str, object] = {name: value for name, value in needed.items() if value is not None}
        given |= {"max_steps": max_steps, "success_key": success_key, "reset_options": reset_options}
        given |= {"info_metrics": info_metrics, "timeout": timeout}
        self._env, self._given = env, checked({name: value for name, value in given.items() if value is not _SAME})

    def __repr__(self) -> str:
        return f"Task({', '.join([repr(self._env), *(f'{name}={value!r}' for name, value in self._given.items())])})"


def checked(arguments: Mapping[str, object]) -> dict[str, Any]:
    return {name: _CHECKS[name](value) for name, value in arguments.items()}


def _named(env: object) -> Mapping[Any, object]:
    if not isinstance(env, Mapping):
        return {None: env}
    if not env or not all(isinstance(name, str) and name.strip() for name in env):
        raise ValueError("A dict of tasks needs at least one, with strings as names, as in {'nominal': make_env}.")
    if len(env) > MAX_TASKS:
        raise ValueError(f"env has {len(env):,} tasks, and may have at most {MAX_TASKS}. Use several evaluators.")
    return {json.loads(json.dumps(name)): each for name, each in env.items()}  # as it is read back, if it is an enum


def resolve(env: object, backend: str, **defaults: object) -> dict[str | None, dict[str, Any]]:
    """By its name, the env and all the settings of each task. A single env has the name None."""
    common, tasks = checked(defaults), dict[str | None, dict[str, Any]]()
    for name, each in _named(env).items():
        task = each if isinstance(each, Task) else Task(each)
        try:
            tasks[name] = own = common | task._given
            own["env"] = options.checked_env(task._env, backend)
            options.check_metric_names(own["info_metrics"], own["success_key"])
        except (TypeError, ValueError) as error:
            raise error if name is None else type(error)(f"In task {name!r}: {error}") from None
    return tasks


def settings_of(name: str | None, task: Mapping[str, Any], num_envs: int | None, acts_on_rows: bool) -> Settings:
    batch_size = num_envs or (1 if acts_on_rows else options.default_batch_size(task["num_trajectories"]))
    own = {each: task[each] for each in ("num_trajectories", "seed", "max_steps", "exploration_type", "timeout")}
    return Settings(**own, task=name, num_envs=num_envs, batch_size=batch_size)


def config_of(task: Mapping[str, Any], common: Callable[..., WorkerConfig]) -> WorkerConfig:
    own = {each: task[each] for each in ("env", "success_key", "reset_options", "info_metrics")}
    return common(**own, recorded_options=options.as_recorded(task["reset_options"]))
