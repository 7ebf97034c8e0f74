"""Runs a GymWrapper's info_dict_readers on a batch: the stock one once, and any other for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.data import Unbounded
from torchrl.envs import GymWrapper, default_info_dict_reader
from torchrl.envs.libs.gym import terminal_obs_reader

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import rowwise
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch, Infos


def of(base: GymWrapper) -> list[Any]:
    """Without the one that TorchRL gives to each vector env."""
    return [reader for reader in base.info_dict_reader or () if type(reader) is not terminal_obs_reader]


def groups(base: GymWrapper) -> list[str]:
    """The names at the root under which all of them write, as far as they declare them."""
    return [name for reader in base.info_dict_reader or () for name in getattr(reader, "info_spec", None) or ()]


def vector_blanks(base: GymWrapper) -> dict[str, np.ndarray]:
    """TorchRL makes entries of a vector env's info unasked. These are one row's, where its info lacks them."""
    readers = [reader for reader in base.info_dict_reader or () if type(reader) is terminal_obs_reader]
    specs = {key: spec for each in readers for key, spec in each.info_spec.items() if key != each.name}
    if odd := [key for key, spec in specs.items() if not isinstance(spec, Unbounded) or spec.dtype is None]:
        raise Unsupported(f"the vector env's info has '{odd[0]}', which is no array of numbers")
    return {key: as_array(spec.zero())[0] for key, spec in specs.items()}


def filled(blanks: Mapping[str, np.ndarray], infos: Infos) -> dict[str, np.ndarray]:
    try:
        return {key: np.array([info.get(key, zero) for info in infos], zero.dtype) for key, zero in blanks.items()}
    except (TypeError, ValueError):
        raise Unsupported("an entry of the info differs in shape or kind between episodes") from None


def _stacked(reader: default_info_dict_reader, infos: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """As a vector env would give them."""
    found: dict[str, np.ndarray] = {}
    for key in (key for key in reader.keys if key in reader.info_spec):
        zero = None if all(key in info for info in infos) else as_array(reader.info_spec[key].zero())
        try:
            found[key] = np.stack([info.get(key, zero) for info in infos])
        except ValueError:
            raise Unsupported(f"the info's '{key}' differs in shape between episodes") from None
    return found


def _read(reader: Any, info: Mapping[str, object], data: Any) -> Any:
    return data if (output := reader(info, data)) is None else output


def run(bases: Mapping[int, GymWrapper], infos: Infos, outcome: ArrayBatch, rows: Sequence[int]) -> None:
    """``rows`` are the live ones."""
    first, live = bases[rows[0]], set(rows)
    for index, reader in enumerate(first.info_dict_reader):
        if type(reader) is default_info_dict_reader and reader.keys is not None and reader.info_spec is not None:
            stacked = _stacked(reader, [infos[row if row in live else rows[0]] for row in range(len(infos))])
            whole = rowwise.Whole(outcome, first.device)
            whole.take_back(reader(stacked, whole.data))
        else:
            given = rowwise.Rows(outcome, rows, torch.Size(), first.device)
            pairs = zip(rows, given.data, strict=True)
            given.take_back([_read(bases[row].info_dict_reader[index], infos[row], data) for row, data in pairs])
