"""The wrappers of a Stable-Baselines3 VecEnv: read from training, built again for evaluation, and run on a batch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rleval_nb.adapters import sb3, stacks
from rleval_nb.adapters.spaces import observation_key
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import Key

Recipe = tuple[tuple[str, dict[str, Any]], ...]  # each wrapper's name and arguments, innermost first
# From a batch of observations, and the rows that have begun a new life if any have, to the wrapper's.
Step = Callable[[Any, np.ndarray | None], Any]

_PASSIVE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")  # they record or watch, and are left out


def _stacks_of(wrapper: Any) -> dict[str | None, Any]:
    return vars(wrapper.stacked_obs).get("sub_stacked_observations") or {None: wrapper.stacked_obs}


def _stacking_arguments(wrapper: Any) -> dict[str, Any]:
    orders = {name: "first" if each.channels_first else "last" for name, each in _stacks_of(wrapper).items()}
    return {"n_stack": int(wrapper.stacked_obs.n_stack), "channels_order": orders.get(None, orders)}


def _stacking(wrapper: Any) -> Step:
    """Pads with zeros. A VecEnv does so after a lost life too, which for it is the end of an episode."""
    stacks, frames = _stacks_of(wrapper), dict[str | None, np.ndarray]()

    def push(name: str | None, values: np.ndarray, restarted: np.ndarray | None) -> np.ndarray:
        axis, shape = stacks[name].stack_dimension, (len(values), *stacks[name].stacked_shape)
        earlier = frames[name] if name in frames else np.zeros(shape, stacks[name].observation_space.dtype)
        kept = np.split(earlier, [values.shape[axis]], axis)[1]
        if restarted is not None:
            kept = kept.copy()
            kept[restarted] = 0
        frames[name] = np.concatenate([kept, values], axis, dtype=earlier.dtype, casting="unsafe")
        return frames[name]

    if None in stacks:
        return lambda values, restarted: push(None, values, restarted)
    return lambda values, restarted: {name: push(name, each, restarted) for name, each in values.items()}


def _normalizing_arguments(wrapper: Any) -> dict[str, Any]:
    keys = list(wrapper.norm_obs_keys) if wrapper.norm_obs and wrapper.norm_obs_keys is not None else None
    return {"norm_obs": bool(wrapper.norm_obs), "norm_reward": bool(wrapper.norm_reward), "norm_obs_keys": keys}


class _Kind(NamedTuple):
    arguments: Callable[[Any], dict[str, Any]]
    step: Callable[[Any], Step]  # for one round


_KINDS = {
    "VecNormalize": _Kind(_normalizing_arguments, lambda wrapper: lambda values, _: wrapper.normalize_obs(values)),
    "VecFrameStack": _Kind(_stacking_arguments, _stacking),
    "VecTransposeImage": _Kind(
        lambda wrapper: {"skip": bool(wrapper.skip)},
        lambda wrapper: lambda values, _: wrapper.transpose_observations(values),
    ),
    "VecExtractDictObs": _Kind(
        lambda wrapper: {"key": wrapper.key}, lambda wrapper: lambda values, _: values[wrapper.key]
    ),
}


def wrappers_of(env: object, whose: str = "The evaluation env") -> list[Any]:
    """Those that change observations, innermost first. Raises EvaluationError for one that is unknown."""
    found = [layer.target for layer in stacks.unwrap(env).layers if isinstance(layer.target, sb3.VecEnvWrapper)]
    for cls in map(type, found):
        if not sb3.is_stock(cls) or cls.__name__ not in (*_KINDS, *_PASSIVE):
            raise EvaluationError(
                f"{whose} has the VecEnv wrapper {cls.__name__}, which the evaluator cannot follow. It knows "
                f"{', '.join([*_KINDS, *_PASSIVE])}. Make it a Gymnasium wrapper, in both envs. If it changes neither "
                "observations nor actions, leave it out of the evaluation env, and pass its venv as train_env."
            )
    return [wrapper for wrapper in found if type(wrapper).__name__ in _KINDS]


def recipe_of(wrappers: Sequence[Any]) -> Recipe:
    return tuple((type(each).__name__, _KINDS[type(each).__name__].arguments(each)) for each in wrappers)


def steps_of(wrappers: Sequence[Any]) -> list[Step]:
    return [_KINDS[type(each).__name__].step(each) for each in wrappers]


def moves_of(wrapper: Any) -> dict[Key, tuple[Key, int | None]]:
    """Where it puts each entry's newest values: under which key, and at which offset in the last dimension."""
    if (name := type(wrapper).__name__) == "VecExtractDictObs":
        return {observation_key(wrapper.key): ("observation", None)}
    moves: dict[Key, tuple[Key, int | None]] = {}
    for part, each in _stacks_of(wrapper).items() if name == "VecFrameStack" else ():
        key, shape = observation_key(part or "observation"), each.observation_space.shape
        moves[key] = key, each.stacked_shape[-1] - shape[-1]
    return moves


def _covers(training: Recipe, own: Recipe) -> bool:
    """Whether training has each wrapper that the evaluation env has. ``predict`` transposes images by itself."""
    idle = {"VecTransposeImage"} | {name for name, arguments in own if arguments.get("norm_obs") is False}
    return {name for name, _ in own} - idle <= {name for name, _ in training}


def keeps_statistics(env: object, training: Recipe) -> bool:
    """Whether ``wrap`` copies those of the env's own VecNormalize."""
    own = wrappers_of(env)
    return any(isinstance(each, sb3.VecNormalize) for each in own) and not _covers(training, recipe_of(own))


def wrap(venv: Any, own: Sequence[Any], training: Recipe) -> Any:
    """Puts new wrappers around ``venv``: training's, unless the evaluation env's ``own`` go beyond those."""
    from stable_baselines3.common import vec_env

    follows = _covers(training, recipe_of(own))
    for position, (name, arguments) in enumerate(training if follows else recipe_of(own)):
        try:
            venv = getattr(vec_env, name if name in _KINDS else "")(venv, **arguments)
        except Exception as error:
            raise EvaluationError(
                f"Training's {name} does not fit the evaluation env, whose observations are {venv.observation_space} "
                f"({message_of(error)}). Build the evaluation env as the one beneath training's VecEnv wrappers."
            ) from error
        if isinstance(venv, sb3.VecNormalize) and not follows:
            kept = ("obs_rms", "ret_rms", "clip_obs", "clip_reward", "epsilon")
            vars(venv).update({k: copy.deepcopy(v) for k, v in vars(own[position]).items() if k in kept})
    return venv
