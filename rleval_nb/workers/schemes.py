"""Carries the models of a snapshot through TorchRL's weight sync schemes.

Each scheme moves all arrays of its model, extra state included, into a mailbox module in the worker.
The job travels without them, and takes its copy from there when it starts.
"""

import io
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict
from torch import multiprocessing, nn
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme

from rleval_nb.rollout.job import Job
from rleval_nb.workers import scheme_internals

_SERVED = (MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme)


def check_schemes(schemes: Any) -> None:
    if not isinstance(schemes, Mapping):
        raise TypeError("weight_sync_schemes must map model ids to schemes, as in {'policy': scheme}.")
    for model_id, scheme in schemes.items():
        if not isinstance(scheme, _SERVED):
            raise ValueError(
                f"weight_sync_schemes['{model_id}'] is a {type(scheme).__name__}, which this evaluator cannot "
                "serve. Use MultiProcessWeightSyncScheme or SharedMemWeightSyncScheme, or pass no scheme."
            )
        if model_id != "policy" and not str(model_id).startswith("env"):
            raise ValueError(
                f"weight_sync_schemes has the unknown model id {model_id!r}. Use 'policy' or 'env.transform[i]'."
            )
    if len(set(map(id, schemes.values()))) < len(schemes):
        raise ValueError("weight_sync_schemes uses one scheme for two models. Give each model its own.")


def _arrays_in(value: Any) -> Iterator[Any]:
    if type(value) is torch.Tensor or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)


def _model_arrays(job: Job, model_id: str) -> list[Any]:
    contents = job.contents
    states = {"policy": contents.policy, **contents.states}
    parts = [vars(state) for key, state in states.items() if state and key.startswith(model_id)]
    parts += [each.raw for each in contents.statistics if each.model_id.startswith(model_id)]
    return list(_arrays_in(parts))


def _as_weights(arrays: list[Any]) -> TensorDict:
    return TensorDict({f"array{i}": torch.as_tensor(array).clone() for i, array in enumerate(arrays)})


class _JobPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, carried: Mapping[int, tuple[str, int, bool]]) -> None:
        super().__init__(file)
        self._carried = carried

    def persistent_id(self, value: Any) -> Any:
        return self._carried.get(id(value))


class Sender:
    """Serves one generation of workers."""

    def __init__(self, schemes: Mapping[str, Any], job: Job, workers: int) -> None:
        self._model_ids, self._workers = list(schemes), workers
        self._shapes = self._shapes_in(job)
        self._schemes = {key: scheme_internals.usable(scheme) for key, scheme in schemes.items() if self._shapes[key]}
        for model_id, scheme in self._schemes.items():
            scheme.init_on_sender(
                model_id=model_id,
                weights=_as_weights(_model_arrays(job, model_id)).share_memory_(),
                devices=[torch.device("cpu")] * workers,
                num_workers=workers,
                ctx=multiprocessing.get_context("spawn"),
            )

    def _shapes_in(self, job: Job) -> dict[str, list[tuple[tuple[int, ...], torch.dtype]]]:
        return {
            model_id: [(tuple(a.shape), torch.as_tensor(a).dtype) for a in _model_arrays(job, model_id)]
            for model_id in self._model_ids
        }

    def fits(self, job: Job) -> bool:
        return self._shapes_in(job) == self._shapes

    def for_worker(self) -> tuple[bytes, list[int]]:
        return scheme_internals.pickle_for_child((self._schemes, self._shapes))

    def connect(self) -> None:
        for scheme in self._schemes.values():
            scheme.connect()

    def _send(self, scheme: Any, weights: TensorDict, is_alive: Callable[[int], bool]) -> None:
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
        file = io.BytesIO()
        _JobPickler(file, carried).dump(job)
        return file.getvalue()

    def close(self) -> None:
        for scheme in self._schemes.values():
            with suppress(Exception):
                scheme.shutdown()


class Receiver:
    def __init__(self, pickled: bytes, worker: int) -> None:
        self._schemes, shapes = pickle.loads(pickled)
        self._mailboxes = {}
        for model_id, scheme in self._schemes.items():
            mailbox = self._mailboxes[model_id] = nn.Module()
            for index, (shape, dtype) in enumerate(shapes[model_id]):
                mailbox.register_buffer(f"array{index}", torch.zeros(shape, dtype=dtype))
            scheme.init_on_receiver(model_id=model_id, model=mailbox, worker_idx=worker)
            scheme.connect(worker_idx=worker)

    def load_job(self, parcel: bytes) -> Job:
        mailboxes = self._mailboxes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, address: tuple[str, int, bool]) -> Any:
                model_id, index, as_numpy = address
                tensor = mailboxes[model_id].get_buffer(f"array{index}").detach().clone()
                return tensor.numpy() if as_numpy else tensor

        return Unpickler(io.BytesIO(parcel)).load()
