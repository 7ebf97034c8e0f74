"""Carries the models of a snapshot through TorchRL's weight sync schemes.

Each scheme moves all arrays of its model, extra state included, into a mailbox module in the worker.
The job travels without them, and takes its copy from there when it starts.
"""

import io
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict
from torch import multiprocessing, nn
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme, WeightSyncScheme

from rleval_nb.rollout.job import Job
from rleval_nb.workers import scheme_internals

Array = torch.Tensor | np.ndarray
_SERVED = (MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme)


def check_schemes(schemes: object) -> None:
    if not isinstance(schemes, Mapping):
        raise TypeError("weight_sync_schemes must map model ids to schemes, as in {'policy': scheme}.")
    for model_id, scheme in schemes.items():
        if not isinstance(scheme, _SERVED):
            raise ValueError(
                f"weight_sync_schemes['{model_id}'] is a {type(scheme).__name__}, which this evaluator cannot "
                "serve. Use MultiProcessWeightSyncScheme or SharedMemWeightSyncScheme, or pass no scheme."
            )
        if model_id != "policy" and not str(model_id).startswith("env"):
            cure = "Use 'policy' or 'env.transform[i]'."
            raise ValueError(f"weight_sync_schemes has the unknown model id {model_id!r}. {cure}")
    if len(set(map(id, schemes.values()))) < len(schemes):
        raise ValueError("weight_sync_schemes uses one scheme for two models. Give each model its own.")


def _arrays_in(value: object) -> Iterator[Array]:
    if type(value) is torch.Tensor or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)


def _model_arrays(job: Job, model_id: str) -> list[Array]:
    contents = job.contents
    states = {"policy": contents.policy, **contents.states}
    parts = [vars(state) for key, state in states.items() if state and key.startswith(model_id)]
    parts += [each.raw for each in contents.statistics if each.model_id.startswith(model_id)]
    return list(_arrays_in(parts))


def _as_weights(arrays: list[Array]) -> TensorDict:
    return TensorDict({f"array{i}": torch.as_tensor(array).clone() for i, array in enumerate(arrays)})


class Sender:
    """Serves one generation of workers."""

    def __init__(self, schemes: Mapping[str, WeightSyncScheme], job: Job, workers: int) -> None:
        self._model_ids, self._workers = list(schemes), workers
        self._shapes = self._shapes_in(job)
        self._schemes = {key: scheme_internals.usable(scheme) for key, scheme in schemes.items() if self._shapes[key]}
        devices, spawn = [torch.device("cpu")] * workers, multiprocessing.get_context("spawn")
        for model_id, scheme in self._schemes.items():
            weights = _as_weights(_model_arrays(job, model_id)).share_memory_()
            scheme.init_on_sender(model_id=model_id, weights=weights, devices=devices, num_workers=workers, ctx=spawn)

    def _shapes_in(self, job: Job) -> dict[str, list[tuple[tuple[int, ...], torch.dtype]]]:
        arrays = {model_id: map(torch.as_tensor, _model_arrays(job, model_id)) for model_id in self._model_ids}
        return {model_id: [(tuple(each.shape), each.dtype) for each in found] for model_id, found in arrays.items()}

    def fits(self, job: Job) -> bool:
        return self._shapes_in(job) == self._shapes

    def for_worker(self) -> tuple[bytes, list[int]]:
        return scheme_internals.pickle_for_child((self._schemes, self._shapes))

    def connect(self) -> None:
        for scheme in self._schemes.values():
            scheme.connect()

    def _send(self, scheme: WeightSyncScheme, weights: TensorDict, is_alive: Callable[[int], bool]) -> None:
        errors: list[Exception] = []

        def send() -> None:
            try:
                scheme.send(weights)
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=send, name="rleval-weights", daemon=True)
        thread.start()
        while thread.join(0.1) or thread.is_alive():  # type: ignore[func-returns-value]
            for worker in range(self._workers):
                if not is_alive(worker):
                    scheme_internals.excuse(scheme, worker)
        if errors:
            raise errors[0]

    def send(self, job: Job, is_alive: Callable[[int], bool]) -> bytes:
        """Sends the models, and returns the rest of the job."""
        carried = {}
        for model_id, scheme in self._schemes.items():
            arrays = _model_arrays(job, model_id)
            self._send(scheme, _as_weights(arrays), is_alive)
            carried.update({id(a): (model_id, i, isinstance(a, np.ndarray)) for i, a in enumerate(arrays)})
        pickler = cloudpickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = lambda value: carried.get(id(value))
        pickler.dump(job)
        return file.getvalue()

    def close(self) -> None:
        with ExitStack() as closing:
            for scheme in self._schemes.values():
                closing.callback(scheme.shutdown)


def receiver(pickled: bytes, worker: int) -> Callable[[bytes], Job]:
    """Connects the worker's side of the schemes, and gives the function that unpacks a job."""
    schemes, shapes = pickle.loads(pickled)
    mailboxes = {model_id: nn.Module() for model_id in schemes}
    for model_id, scheme in schemes.items():
        for index, (shape, dtype) in enumerate(shapes[model_id]):
            mailboxes[model_id].register_buffer(f"array{index}", torch.zeros(shape, dtype=dtype))
        scheme.init_on_receiver(model_id=model_id, model=mailboxes[model_id], worker_idx=worker)
        scheme.connect(worker_idx=worker)

    class Unpickler(pickle.Unpickler):
        connected = schemes  # kept alive for as long as jobs are unpacked

        def persistent_load(self, address: tuple[str, int, bool]) -> Array:
            model_id, index, as_numpy = address
            tensor = mailboxes[model_id].get_buffer(f"array{index}").detach().clone()
            return tensor.numpy() if as_numpy else tensor

    return lambda parcel: Unpickler(io.BytesIO(parcel)).load()
