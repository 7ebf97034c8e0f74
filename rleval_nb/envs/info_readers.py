"""Puts what a GymWrapper's info_dict_readers read into a batch. The user's own run for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Composite, NonTensor
from torchrl.envs import GymWrapper, default_info_dict_reader
from torchrl.envs.libs.gym import terminal_obs_reader

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import rowwise
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch, Infos

Blanks = dict[str, np.ndarray]  # what a row gets whose info lacks the entry


def of(base: GymWrapper) -> list[Any]:
    """Without the one that TorchRL gives to each vector env."""
    return [reader for reader in base.info_dict_reader or () if type(reader) is not terminal_obs_reader]


def groups(base: GymWrapper) -> list[str]:
    """The names at the root under which all of them write, as far as they declare them."""
    return [name for reader in base.info_dict_reader or () for name in getattr(reader, "info_spec", None) or ()]


def _blanks(reader: Any) -> Blanks | None:
    """If it is a stock reader of arrays, which only copies them."""
    if type(reader) not in (default_info_dict_reader, terminal_obs_reader):
        return None
    if reader.keys is None or reader.info_spec is None:
        return None
    specs = {key: reader.info_spec.get(key, None) for key in reader.keys}
    if any(spec is None or isinstance(spec, Composite | NonTensor) for spec in specs.values()):
        return None
    return {key: as_array(spec.zero()) for key, spec in specs.items()}


def vector_blanks(base: GymWrapper) -> Blanks:
    """TorchRL makes entries of a vector env's info unasked."""
    found = [_blanks(reader) for reader in base.info_dict_reader or () if type(reader) is terminal_obs_reader]
    if None in found:
        raise Unsupported("the vector env's info has entries that are not arrays of numbers")
    return {key: zeros[0] for blanks in filter(None, found) for key, zeros in blanks.items()}


def copy(blanks: Blanks, infos: Infos, batch: ArrayBatch) -> None:
    for key, blank in blanks.items():
        try:
            batch[key] = np.array([info.get(key, blank) for info in infos])
        except ValueError:
            raise Unsupported(f"the info's '{key}' differs in shape between episodes") from None
        if batch[key].dtype.kind not in "biuf":
            raise Unsupported(f"the info's '{key}' is not always a number")


class Readers:
    """Those of one round's single envs, which are by row."""

    def __init__(self, bases: Mapping[int, GymWrapper]) -> None:
        first = next(iter(bases.values()))
        self._bases, self._device, self._blanks = bases, first.device, list(map(_blanks, first.info_dict_reader))

    def _read(self, index: int, row: int, info: Mapping[str, object], data: Any) -> Any:
        return data if (output := self._bases[row].info_dict_reader[index](info, data)) is None else output

    def run(self, infos: Infos, outcome: ArrayBatch, rows: Sequence[int]) -> None:
        """``rows`` are the live ones."""
        for index, blanks in enumerate(self._blanks):
            if blanks is not None:
                copy(blanks, infos, outcome)
            else:
                given = rowwise.Rows(outcome, rows, torch.Size(), self._device)
                pairs = zip(rows, given.data, strict=True)
                given.take_back([self._read(index, row, infos[row], data) for row, data in pairs])
