"""Where in a training env the task's own reward can still be had. It only reads the env."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
from torchrl import envs as rl

from rleval_nb.adapters import pipes, source, stacks
from rleval_nb.adapters.references import is_library
from rleval_nb.envs import recorders
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Key, is_reward

# What has become of the reward. These are stored with a run's training return.
OWN, NORMALIZED, CHANGED, UNKNOWN = "own", "normalised", "changed", "unknown"


class Route(NamedTuple):
    """The state of the reward as it leaves the env, and as it passes the layers that sum it."""

    final: str = OWN
    recorded: str | None = None  # by the Monitor or RecordEpisodeStatistics whose figure is in the info
    sums: tuple[tuple[Key, Key, str], ...] = ()  # for each RewardSum, innermost first: a reward, its sum, and its state


def _written(transform: rl.Transform) -> Iterator[Key]:
    if not isinstance(transform, rl.DTypeCastTransform | rl.RenameTransform | rl.TensorDictPrimer):
        yield from stacks.keys_of(transform.out_keys)
    for method in (getattr(type(transform), name) for name in ("_step", "_call")):
        yield from () if is_library(method) else source.keys_written(method) or ()


def _effect(target: Any) -> str | None:
    if kind := kind_of(target):
        return NORMALIZED if any(is_reward(written) for _, written in kind.keys(target)) else None
    if isinstance(target, rl.Transform):
        return CHANGED if any(map(is_reward, _written(target))) else None
    return CHANGED if isinstance(target, gym.RewardWrapper | gym.vector.VectorRewardWrapper) else None


def _through(route: Route, target: Any) -> Route:
    if (effect := _effect(target)) is not None:
        return route._replace(final=NORMALIZED if route.final == NORMALIZED else effect)
    if isinstance(target, rl.RewardSum):
        return route._replace(sums=(*route.sums, *((*pair, route.final) for pair in stacks.key_pairs(target))))
    if isinstance(target, rl.FrameSkipTransform):  # a sum beneath it sees only some of the frames
        return route._replace(sums=())
    if type(target).__name__ == "VecMonitor":  # which writes over a Monitor's figure
        return route._replace(recorded=route.final)
    return route._replace(recorded=route.recorded or route.final) if recorders.sums_returns(target) else route


def read_route(env: object) -> Route | None:
    """The first worker's stands for all. None if the workers cannot be asked."""
    stack = stacks.unwrap(env)
    if stack.is_container and (stack.is_closed or (stack.is_remote and pipes.obstacle(stack.core))):
        return None
    route = stacks.map_workers(stack, read_route)[0] if stack.is_container else Route()
    for layer in stack.layers:
        route = route and _through(route, layer.target)
    return route


def after_collector(route: Route | None, collector: object) -> Route | None:
    """With a ``postproc`` that is a transform."""
    settings = getattr(collector, "__dict__", {})
    postproc = settings.get("postproc", settings.get("postprocs"))
    for layer in stacks.transform_layers(postproc, "postproc") if isinstance(postproc, rl.Transform) else ():
        route = route and _through(route, layer.target)
    return route
