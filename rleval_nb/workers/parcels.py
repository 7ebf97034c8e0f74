"""A job on its way to a worker. Its large tensors travel beside the pickle, which would copy each several times."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch

from rleval_nb.rollout.job import Job

Parcel = tuple[bytes, list[np.ndarray]]

_LARGE_BYTES = 2**20


def _is_large(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return False
    is_plain = value.is_cpu and value.is_contiguous() and not (value.requires_grad or value.is_conj() or value.is_neg())
    return is_plain and value.nbytes >= _LARGE_BYTES


def pack(job: Job) -> Parcel:
    arrays: list[np.ndarray] = []

    def set_aside(value: Any) -> object:
        if not _is_large(value):
            return None
        arrays.append(value.view(-1).view(torch.uint8).numpy())
        return len(arrays) - 1, value.dtype, tuple(value.shape)

    pickler = cloudpickle.Pickler(file := io.BytesIO())
    pickler.persistent_id = set_aside
    pickler.dump(job)
    return file.getvalue(), arrays


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: list[np.ndarray]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = arrays

    def persistent_load(self, pid: Any) -> torch.Tensor:
        index, dtype, shape = pid
        return torch.from_numpy(np.require(self._arrays[index], requirements="W")).view(dtype).view(shape)


def unpack(parcel: Parcel) -> Job:
    return _Unpickler(*parcel).load()
