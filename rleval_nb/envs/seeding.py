"""Makes TorchRL's own reset start each row from its seed, with a random stream of its own."""

from collections.abc import Callable, Sequence
from functools import partial

import gymnasium as gym
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, PettingZooWrapper, VecGymEnvTransform

from rleval_nb.adapters import stacks
from rleval_nb.adapters.isolation import Draws, Stream, seed_process
from rleval_nb.envs import infos, vmas
from rleval_nb.envs.instances import Instances
from rleval_nb.errors import EvaluationError

_STREAM = "_rleval_stream"


def _seed_worker(env: EnvBase, draws: Draws | None, options: infos.Options, seeds: Sequence[int]) -> None:
    if draws is None:
        seed_process(seeds[0])
        _seed_rows(env, None, options, seeds)
        return
    with draws.using(stream := Stream(seeds[0])):
        _seed_rows(env, draws, options, seeds)
    current, new = stacks.attached(env, _STREAM)
    current["stream"] = stream

    def in_stream(method: Callable[..., object], *args: object, **kwargs: object) -> object:
        with draws.using(current["stream"]):
            return method(*args, **kwargs)

    for name in ("_step", "_reset") if new else ():
        stacks.override(env, name, partial(in_stream, getattr(env, name)))


def _seed_rows(env: EnvBase, draws: Draws | None, options: infos.Options, seeds: Sequence[int]) -> None:
    """Makes the next reset start each row from its seed, or a batch that cannot do so from the first.

    ``draws`` is None in the worker process of a batched env, which has its generators to itself.
    """
    stack = stacks.unwrap(env)
    for layer in stack.layers:
        if isinstance(layer.target, VecGymEnvTransform):
            layer.target._memo.clear()  # or it would put observations from the last step into a full reset
    if stack.gym_env is not None:
        each = isinstance(stack.core, gym.vector.VectorEnv) and stack.is_container
        infos.seed_and_watch(stack.gym_env, list(seeds) if each else seeds[0], options)
    elif isinstance(stack.base, PettingZooWrapper):
        infos.seed_next_reset(stack.base, seeds[0], options)
    elif stack.is_container:
        size = len(seeds) // stacks.count_workers(stack)
        shares = [seeds[start : start + size] for start in range(0, len(seeds), size)]
        stacks.map_workers(stack, _seed_worker, None if stack.is_remote else draws, options, each=shares)
    elif options is not None:
        cure = "Set those things in the env's factory instead."
        raise EvaluationError(
            f"reset_options are for Gymnasium's reset, which {type(stack.base).__name__} lacks. {cure}"
        )
    elif draws is None:
        env.set_seed(seeds[0])
    else:
        vmas.isolate(stack.base)
        with draws.guarding_seeds():
            env.set_seed(seeds[0])


def start(instances: Instances, env: EnvBase, seeds: Sequence[int]) -> TensorDictBase:
    """Resets the env. The draws that follow go on from those of the reset."""
    instances.check_cancelled()
    instances.draws.start_env(seeds[0])
    _seed_rows(env, instances.draws, instances.reset_options, seeds)
    return env.reset()


def stream_of(worker: object) -> Stream | None:
    """That of a SerialEnv's worker, after ``start``."""
    return vars(worker).get(_STREAM, {}).get("stream")
