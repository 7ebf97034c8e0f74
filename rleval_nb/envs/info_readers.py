"""Runs a GymWrapper's info_dict_readers on a batch: the stock one once, and any other for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.envs import GymWrapper, default_info_dict_reader

from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs import rowwise
from rleval_nb.envs.base import Unsupported
from rleval_nb.envs.batch import ArrayBatch, Infos


def of(base: GymWrapper) -> list[Any]:
    """Without the one that only undoes a vector env's auto-resets."""
    return [reader for reader in base.info_dict_reader or () if type(reader).__name__ != "terminal_obs_reader"]


def groups(base: GymWrapper) -> list[str]:
    """The names at the root under which they write, as far as they declare them."""
    return [name for reader in of(base) for name in getattr(reader, "info_spec", None) or ()]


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
