"""Checks the evaluator's arguments."""

import copy
import json
import math
import numbers
import re
import reprlib
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch
from tensordict import unravel_key
from torch import nn
from torchrl.envs import ExplorationType

from rleval_nb.adapters.torch_internals import innermost
from rleval_nb.agents.acting import Acting
from rleval_nb.agents.base import Agent
from rleval_nb.agents.hints import how_to_act
from rleval_nb.agents.registry import kind_of
from rleval_nb.checks.registry import all_codes
from rleval_nb.envs.registry import is_env
from rleval_nb.records import Key, Tags, as_key, key_label, key_parts
from rleval_nb.result import BUILT_IN_METRICS, EPISODE_COLUMNS, SUCCESS_RATES
from rleval_nb.rollout.info_metrics import REDUCTIONS

MAX_BATCH_SIZE = 32
_MAX_RECORDED = 32  # elements of an array among reset_options
MAX_WHOLE = 2**63 - 1  # what a table's column holds, for seeds and steps
LIMITS = {"num_trajectories": 1_000_000, "num_envs": 65_536}
MAX_WORKERS = {"thread": MAX_WHOLE, "process": 256, "ray": 4_096}  # the thread back end has an error of its own

# These change how a collector moves data, and not what it collects.
_HARMLESS_COLLECTOR_KWARGS = {
    *("device", "storing_device", "policy_device", "env_device", "use_buffers", "no_cuda_sync", "trust_policy"),
    *("compile_policy", "cudagraph_policy", "return_same_td", "num_threads", "num_sub_threads", "cat_results"),
    *("reset_at_each_iter", "track_policy_version", "set_truncated", "split_trajs"),
}


def _scalar(value: object) -> object:
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value


def whole_number(name: str, value: object, minimum: int, limit: float | None = None) -> int:
    """``limit`` defaults to that of the name in LIMITS, or else to MAX_WHOLE."""
    number, limit = _scalar(value), limit or LIMITS.get(name, MAX_WHOLE)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    is_huge = isinstance(number, int) and number.bit_length() > 256  # Python refuses to print the largest
    shown = "a number of that size" if is_huge else repr(value)
    if not (is_huge or math.isfinite(number)) or number != math.floor(number) or number < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {shown}.")
    if not number <= limit:
        raise ValueError(f"{name} must be at most {limit:,}, not {shown}. Choose a smaller one.")
    return int(number)  # type: ignore[call-overload]


def optional_number(name: str, value: object, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, choices))}.")
    return str(value)


def check_callables(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be callable, and a {type(function).__name__} is not.")


def acting(policy: object, act: Any, batched: object, **excluded: object) -> object:
    """The policy, together with ``act`` if there is one. ``excluded`` are the arguments that cannot go with it."""
    check_callables(act=act)
    if not isinstance(batched, bool) or (batched and act is None):
        raise TypeError("batched must be True or False, and goes with act=. Any other policy always gets batches.")
    for name in (name for name, value in excluded.items() if value and act is not None):
        raise ValueError(f"act cannot be combined with {name}. Pass the state that act needs as policy.")
    return policy if act is None else Acting.of(policy, act, batched)


def _lacks_forward(policy: object) -> bool:
    inner = innermost(policy)
    is_bare = (
        isinstance(inner, nn.Module) and not isinstance(inner, torch.jit.ScriptModule) and "forward" not in vars(inner)
    )
    return is_bare and type(inner).forward is nn.Module.forward and type(inner).__call__ is nn.Module.__call__


def agent_for(policy: object, policy_factory: object) -> type[Agent] | None:
    """The policy's kind. That of a factory's is known only in the worker."""
    # Programs written for TorchRL match on the key phrases of its errors, here and below.
    if policy is None and policy_factory is None:
        raise ValueError("Either `policy` or `policy_factory` must be provided. Pass policy or policy_factory, or act.")
    if policy is not None and policy_factory is not None:
        raise ValueError("Provide either `policy` or `policy_factory`, not both. Pass policy or policy_factory.")
    check_callables(policy_factory=policy_factory)
    if isinstance(policy, str):
        raise TypeError("policy must be callable, and a str is not. The env comes first: Evaluator(env, policy).")
    if (kind := kind_of(policy)) is None and policy is not None:
        raise TypeError(f"policy must be callable, and this {type(policy).__name__} is not. {how_to_act(policy)}")
    if _lacks_forward(policy):
        raise TypeError(
            f"The policy's class, {type(innermost(policy)).__name__}, has no forward. {how_to_act(innermost(policy))}"
        )
    return kind


def exploration_name(value: object) -> str:
    name = getattr(value, "value", value)
    choices = [each.value for each in ExplorationType]
    return one_of("exploration_type", name.lower() if isinstance(name, str) else name, choices)


def next_key(name: str, key: object) -> Key:
    """The key inside a step's ``next`` entry."""
    try:
        parts = key_parts(unravel_key(key))
    except Exception:
        parts = ()
    if not parts:
        raise TypeError(f"{name} must be a string or a tuple of strings, not {key!r}.")
    return as_key(parts[1:] if parts[0] == "next" and len(parts) > 1 else parts)


def next_keys(name: str, value: object, default: str) -> tuple[Key, ...] | None:
    """None for the default, which stands for the env's own entries wherever they are nested."""
    keys = tuple(next_key(name, key) for key in (value if isinstance(value, list) else [value]))
    return None if keys in ((default,), ()) else keys


def checked_env(env: object, backend: str) -> object:
    """A Gymnasium id becomes its spec, so that a worker needs no registration of its own."""
    if isinstance(env, str):
        try:
            return gym.spec(env)
        except gym.error.Error as error:
            if ":" not in env and not any(known.startswith(f"{env}-v") for known in gym.registry):
                raise ValueError(f"env={env!r} is not a registered Gymnasium id. {error}") from None
    elif is_env(env) and backend != "thread":
        cure = "That requires `env` to be a callable (factory function). Pass a function that builds the env."
        raise ValueError(f"An env instance cannot be sent to backend={backend!r}. {cure}")
    elif not (is_env(env) or callable(env)):
        given, several = type(env).__name__, " For several, pass a dict by name." * isinstance(env, list | tuple)
        raise TypeError(f"env must be a function that builds an env, a Gymnasium id or an env, not {given}.{several}")
    return env


def check_feature_names(names: Mapping[Key, Sequence[str]] | Sequence[str] | None) -> dict[str, tuple[str, ...]]:
    """By the key's label. A plain list is for 'observation'."""
    by_key = names if isinstance(names, Mapping) else {} if names is None else {"observation": names}
    if any(isinstance(each, str) or not hasattr(each, "__len__") for each in by_key.values()):
        raise TypeError("feature_names must map each key to a list of names, as in {'observation': ['x', 'v']}.")
    return {key_label(next_key("feature_names", key)): tuple(map(str, each)) for key, each in by_key.items()}


def check_keep_best(keep_best: object) -> int | None:
    return None if keep_best is None else min(whole_number("keep_best", keep_best, 0, math.inf), MAX_WHOLE)


def check_keep_mb(keep_mb: object) -> float | None:
    if (number := _scalar(keep_mb)) is None:
        return None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"keep_mb must be a number of megabytes, not {keep_mb!r}.")
    if not number >= 0:
        raise ValueError(f"keep_mb must be at least 0, not {keep_mb!r}.")
    return min(number, MAX_WHOLE)


def check_tags(tags: object) -> Tags | None:
    if tags is None:
        return None
    if not isinstance(tags, Mapping) or not all(isinstance(name, str) for name in tags):
        raise TypeError("tags must be a dict with strings as keys, as in {'algo': 'ppo', 'seed': 1}.")
    checked: dict[str, str | float] = {}
    for name, given in tags.items():
        if not isinstance(value := _scalar(given), str | int | float):
            raise TypeError(
                f"tags[{name!r}] must be a string or a number, not a {type(given).__name__}. Pass its str()."
            )
        if not isinstance(value, str) and not abs(value) <= sys.float_info.max:
            raise ValueError(f"tags[{name!r}] must be a finite number. Pass its str().")
        checked[name] = json.loads(json.dumps(value))  # as it will be read back, should it be an enum
    return checked


def check_timeout(timeout: object) -> float | None:
    if (number := _scalar(timeout)) is None or (isinstance(number, int | float) and number > threading.TIMEOUT_MAX):
        return None
    if not isinstance(number, int | float) or number != number:
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    return number


def _real(name: str, value: object, kind: str) -> float:
    if isinstance(number := _scalar(value), bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be {kind} or None, not {reprlib.repr(value)}.")
    return float(number)


def check_time_limit(timeout: object) -> float | None:
    if timeout is None or (seconds := _real("timeout", timeout, "a number of seconds")) == math.inf:
        return None
    if not seconds > 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}. For no limit, pass None.")
    return seconds


def check_target(target: object) -> float | None:
    if target is None:
        return None
    if not math.isfinite(number := _real("target", target, "a number")):
        raise ValueError(f"target must be a finite number, not {target!r}. For no target, pass None.")
    return number


def check_best_by(key: object, log_prefix: str, headline: str | None) -> str:
    if not isinstance(key, str) or not key:
        raise TypeError(f"best_by must be a key of a result, such as 'reward' or 'success_rate', not {key!r}.")
    key = key.removeprefix(f"{log_prefix}/")
    return key if headline is None else key.removeprefix(f"{headline}/")


def check_reset_options(given: object) -> dict[str, Any] | None:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"reset_options must be a dict, as for Gymnasium's reset(options=...), not {given!r}.")
    try:
        return None if given is None else copy.deepcopy(dict(given))
    except Exception as error:
        raise TypeError(f"reset_options cannot be copied for each episode ({error}). Pass plain values.") from error


def as_recorded(value: Any) -> object:
    """In JSON, and the same in every process, so that results under equal options belong together."""
    if isinstance(value, Mapping):
        return {str(key): as_recorded(each) for key, each in value.items()}
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) > _MAX_RECORDED:
        return f"an array of shape {tuple(value.shape)}, with checksum {zlib.crc32(repr(value.tolist()).encode())}"
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        return [as_recorded(each) for each in (value if isinstance(value, list | tuple) else sorted(value, key=repr))]
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def check_info_metrics(metrics: object) -> dict[Key, str]:
    if not isinstance(metrics := {} if metrics is None else metrics, Mapping):
        raise TypeError(f"info_metrics must map keys to reductions, as in {{'cost': 'sum'}}, not {metrics!r}.")
    choices = list(REDUCTIONS)
    return {next_key("info_metrics", k): one_of(f"info_metrics[{k!r}]", how, choices) for k, how in metrics.items()}


def check_metric_names(metrics: Iterable[Key], success_key: object) -> None:
    taken = BUILT_IN_METRICS | EPISODE_COLUMNS | (SUCCESS_RATES.keys() if success_key else set())
    for name in (name for name in map(key_label, metrics) if name in taken):
        cure = "Give it another name in a wrapper."
        raise ValueError(f"info_metrics names {name!r}, which is a key or a column that results have already. {cure}")


def check_mute(mute: Iterable[str]) -> frozenset[str]:
    if not isinstance(mute, Iterable):
        raise TypeError(f"mute must be a list of codes, as in ['constant-feature'], not {mute!r}.")
    codes = [mute] if isinstance(mute, str) else mute
    return frozenset(one_of("code in mute", code, sorted(all_codes())) for code in codes)


def ignored_arguments(cls: object, kwargs: Iterable[str] | None, episode_sampling: str | None) -> Iterator[str]:
    """TorchRL's evaluator takes these for its collector. There is none here, so say where that matters."""
    if episode_sampling is not None:
        one_of("episode_sampling", episode_sampling, ("first_done", "per_env"))
    if episode_sampling == "first_done":
        yield "episode_sampling='first_done' is ignored: it favours short episodes. They are chosen beforehand."
    if ignored := sorted(set(kwargs or ()) - _HARMLESS_COLLECTOR_KWARGS):
        yield f"collector_kwargs {ignored} are ignored, though they could change TorchRL's result."
    if cls is not None and not getattr(cls, "__module__", "torchrl").startswith("torchrl"):
        yield f"collector_cls={getattr(cls, '__name__', cls)} is ignored, though it could change TorchRL's result."


def default_batch_size(episodes: int) -> int:
    """Rounds of equal size, of at most MAX_BATCH_SIZE."""
    return math.ceil(episodes / math.ceil(episodes / MAX_BATCH_SIZE))
