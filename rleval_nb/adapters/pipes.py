"""Calls a function on the env in each worker process of a batched env or a collector."""

import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.vector.async_vector_env import AsyncState
from torchrl.collectors import MultiAsyncCollector, MultiCollector
from torchrl.envs import EnvBase, ParallelEnv

from rleval_nb.adapters import sb3
from rleval_nb.errors import EvaluationError, WorkerError, message_of, traceback_of

_ENTRY = "_rleval_call"
_SIDE_THREAD = "rleval-side-line"
_STEP_SECONDS = 30

_side_lines: "weakref.WeakKeyDictionary[object, list[Connection]]" = weakref.WeakKeyDictionary()


def _call(env: object, _installed: None, payload: bytes) -> bytes:
    # An exception would end the worker, and tensors would travel as shared memory: hence bytes.
    try:
        function, args = pickle.loads(payload)
        return cloudpickle.dumps((function(env, *args), None))
    except Exception as error:
        return pickle.dumps((None, (message_of(error), traceback_of(error))))


def _install_entry() -> None:
    for env_type in (EnvBase, gym.Env, gym.vector.VectorEnv):
        setattr(env_type, _ENTRY, _call)


class _InstallsEntry:
    """Workers can only be asked to call a method of their env. Unpickling this gives them ours."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _install_entry, ()


def _collects_by_itself(owner: object) -> bool:
    # Such a worker drops its batch and stalls if a message reaches its own pipe meanwhile.
    if not isinstance(owner, MultiCollector):
        return False
    return bool(vars(owner).get("_running_free") or (isinstance(owner, MultiAsyncCollector) and owner.running))


def obstacle(owner: object) -> str | None:
    """Why the running workers of ``owner`` cannot be asked now."""
    if threading.current_thread().name == _SIDE_THREAD:
        return f"its {type(owner).__name__} is inside a collector that collects by itself"
    if _collects_by_itself(owner) and owner not in _side_lines:
        return "the collector was already collecting by itself when the evaluator was created"
    if isinstance(owner, sb3.SubprocVecEnv) and owner.waiting:
        return "its SubprocVecEnv is in the middle of a step"
    return None


def _open_side_line(env: object) -> bytes:
    ours, theirs = Pipe()

    def serve() -> None:
        with suppress(EOFError, OSError):
            while True:
                ours.send_bytes(_call(env, None, ours.recv_bytes()))

    threading.Thread(target=serve, name=_SIDE_THREAD, daemon=True).start()
    return bytes(ForkingPickler.dumps(theirs))


def open_side_lines(collector: MultiCollector) -> None:
    """Gives each worker of an idle collector a second pipe, for reading while it collects by itself."""
    if collector not in _side_lines and not _collects_by_itself(collector):
        ends = call_each(collector, _open_side_line, [()] * collector.num_workers)
        _side_lines[collector] = [pickle.loads(end) for end in ends]


class _Answered:
    """Stands for a pipe of an AsyncVectorEnv until its owner has fetched the answer that was taken out of it."""

    def __init__(self, pipes: list[Any], index: int) -> None:
        self._pipes, self._index, self.pipe = pipes, index, pipes[index]
        if not self.pipe.poll(_STEP_SECONDS):
            raise EvaluationError(f"A worker of train_env has not finished its step_async within {_STEP_SECONDS} s.")
        self._answer = self.pipe.recv()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pipe, name)

    def poll(self, timeout: float | None = 0) -> bool:
        return True

    def recv(self) -> Any:
        self._pipes[self._index] = self.pipe
        return self._answer


def _free_lines(env: Any) -> list[Connection]:
    """Between ``step_async`` and ``step_wait``, the answers to the step have to be set aside first."""
    pipes = env.parent_pipes
    for index, pipe in enumerate(pipes) if env._state is not AsyncState.DEFAULT else ():
        if not isinstance(pipe, _Answered):
            pipes[index] = _Answered(pipes, index)
    return [pipe.pipe if isinstance(pipe, _Answered) else pipe for pipe in pipes]


def _ask(owner: Any, payloads: list[bytes]) -> list[bytes]:
    calls = [(_InstallsEntry(), payload) for payload in payloads]
    if _collects_by_itself(owner):
        for line, payload in zip(_side_lines[owner], payloads, strict=True):
            line.send_bytes(payload)
        return [line.recv_bytes() for line in _side_lines[owner]]
    if isinstance(owner, MultiCollector):
        return list(owner.map_fn(f"env.{_ENTRY}", list_of_args=calls))
    if isinstance(owner, ParallelEnv):
        for channel, call in zip(owner.parent_channels, calls, strict=True):
            channel.send((_ENTRY, (call, {})))
        return [channel.recv()[1] for channel in owner.parent_channels]
    if isinstance(owner, sb3.SubprocVecEnv):
        for remote, call in zip(owner.remotes, calls, strict=True):
            remote.send(("env_method", (_ENTRY, call, {})))
        return [remote.recv() for remote in owner.remotes]
    lines = _free_lines(owner)
    for line, call in zip(lines, calls, strict=True):
        line.send(("_call", (_ENTRY, call, {})))
    return [line.recv()[0] for line in lines]


def call_each(owner: object, function: Callable[..., object], arguments: Sequence[tuple[object, ...]]) -> list[Any]:
    replies = [pickle.loads(reply) for reply in _ask(owner, [cloudpickle.dumps((function, own)) for own in arguments])]
    for _, error in replies:
        if error:
            raise WorkerError(*error)
    return [value for value, _ in replies]
