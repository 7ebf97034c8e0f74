"""Snapshots as safetensors: arrays as tensors, and the structure around them as JSON metadata."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.adapters.states import State
from rleval_nb.adapters.tables import stacked
from rleval_nb.adapters.weights import Weights, join
from rleval_nb.errors import EvaluationError, StoreError, listed, message_of, warn_caller
from rleval_nb.normalizers.statistics import Statistics
from rleval_nb.records import Finding, Normalizer
from rleval_nb.snapshot.contents import Contents

_METADATA = "rleval_nb"
_CHECKSUM = "rleval_nb_checksum"
_MAX_STRUCTURE = 64_000_000  # characters. safetensors reads a header of 100 MB, in which quotes are escaped

_Tensors = Mapping[str, torch.Tensor]


@cache
def _is_storable(dtype: torch.dtype) -> bool:
    try:
        return safetensors.torch.load(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))[""].dtype == dtype
    except Exception:
        return False


def _checksum(structure: str, tensors: _Tensors) -> str:
    checksum = zlib.crc32(structure.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), checksum)
        flat = tensor.as_strided((tensor.numel(),), (1,))
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return str(checksum)


class _Encoder:
    """Turns nested values into JSON. Each container becomes ``{tag: content}``, so nothing is ambiguous."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.left_out: list[str] = []
        self._storages: set[int] = set()

    def _store(self, tensor: torch.Tensor, name: str) -> str:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if not is_dense or tensor.is_quantized or not _is_storable(tensor.dtype):
            raise TypeError(f"{tensor.dtype if is_dense else tensor.layout} tensor, '{name}'")
        while name in self.tensors:
            name += "'"
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        self.tensors[name] = (
            tensor.clone() if (storage := tensor.untyped_storage().data_ptr()) in self._storages else tensor
        )
        self._storages.add(storage)
        return name

    def _dict(self, value: dict[Any, Any], name: str) -> object:
        if (rows := stacked(value.values())) is not None:
            return {"table": [self.value(list(value), name), self.value(rows, name)]}
        return {"dict": [[self.value(k, name), self.value(v, f"{name}/{k}")] for k, v in value.items()]}

    def value(self, value: Any, name: str) -> object:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            return {"tensor": self._store(value, name)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self._store(torch.from_numpy(np.array(value, value.dtype.name)), name)}
        if isinstance(value, np.generic) and type(value.item()) in (bool, int, float):
            return {"scalar": [value.dtype.name, value.item()]}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, TensorDictBase):
            return {"tensordict": [self.value(value.to_dict(), name), list(value.batch_size)]}
        if isinstance(value, dict):
            return self._dict(value, name)
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.value(item, f"{name}/{i}") for i, item in enumerate(value)]}
        raise TypeError(type(value).__name__)

    def record(self, record: Statistics | Normalizer, name: str) -> object:
        return self.value({field.name: getattr(record, field.name) for field in fields(record)}, name)

    def weights(self, weights: Weights, model_id: str) -> dict[str, object]:
        extra_state = {}
        for name, state in weights.extra_state.items():
            try:
                extra_state[name] = self.value(state, f"{model_id}/extra_state/{name}")
            except TypeError as error:
                self.left_out.append(f"'{f'{model_id}.{name}'.rstrip('.')}' (it holds a {error})")
        return {
            "tensors": self.value(weights.tensors, model_id),
            "attributes": self.value(weights.attributes, f"{model_id}/attributes"),
            "extra_state": extra_state,
            **({"unstored": list(weights.unstored)} if isinstance(weights, State) else {}),
        }


def _unstored(contents: Contents) -> str:
    names = contents.policy.unstored if isinstance(contents.policy, State) else ()
    return listed([join("policy", name) for name in names])


class Encoded:
    """A snapshot that is ready for its file, and shares its tensors. Raises EvaluationError if no file can hold it."""

    def __init__(self, contents: Contents, step: int | None) -> None:
        encoder = _Encoder()
        try:
            structure = {
                "step": step,
                "policy": contents.policy and encoder.weights(contents.policy, "policy"),
                "states": {model_id: encoder.weights(state, model_id) for model_id, state in contents.states.items()},
                "statistics": [encoder.record(each, each.model_id) for each in contents.statistics],
                "normalizers": [encoder.record(each, f"{each.model_id}/applied") for each in contents.normalizers],
                "sources": dict(contents.sources),
                "unreached": contents.unreached,
                "vec_wrappers": contents.vec_wrappers,
                "doubt": contents.doubt,
                "outside": dict(contents.outside),
                "findings": [{"text": str(finding), "quiet": finding.is_note} for finding in contents.findings],
                "left_out": encoder.left_out,
            }
        except TypeError as error:
            cure = "Keep it dense and in a common dtype, or rebuild it in the policy's forward."
            raise EvaluationError(f"The snapshot has a {error}, which safetensors cannot hold. {cure}") from None
        self._structure, self._tensors = json.dumps(structure), encoder.tensors
        if len(self._structure) > _MAX_STRUCTURE:
            raise EvaluationError("The snapshot has too many separate values for safetensors. Keep them in an array.")
        text = f"The extra state of {', '.join(encoder.left_out)} is neither tensors nor JSON, so it stays in memory "
        text += "and the stored snapshot lacks it."
        self.omission = Finding("unstored-state", text) if encoder.left_out else None
        if not self.omission and (names := _unstored(contents)):
            text = f"The policy has state that is not arrays, tensors or JSON, in {names}. It stays in memory, "
            self.omission = Finding("unstored-state", f"{text}and the stored snapshot lacks it.", is_note=True)

    def write(self, path: Path) -> None:
        metadata = {_METADATA: self._structure, _CHECKSUM: _checksum(self._structure, self._tensors)}
        try:
            safetensors.torch.save_file(self._tensors, path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def _decode(value: Any, tensor_at: Callable[[str], torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("tensor", "array", "number"):
        tensor = tensor_at(content)
        return tensor if tag == "tensor" else tensor.numpy() if tag == "array" else tensor.numpy()[()]
    if tag == "scalar":
        return np.dtype(content[0]).type(content[1])
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag == "table":
        keys, rows = (_decode(each, tensor_at) for each in content)
        return {key: rows[index, ...] for index, key in enumerate(keys)}
    if tag == "tensordict":
        return TensorDict(_decode(content[0], tensor_at), batch_size=content[1])
    if tag == "dict":
        return {_decode(key, tensor_at): _decode(item, tensor_at) for key, item in content}
    return {"list": list, "tuple": tuple}[tag](_decode(item, tensor_at) for item in content)


def _decode_weights(structure: dict[str, Any], tensor_at: Callable[[str], torch.Tensor]) -> Weights:
    extra_state = {name: _decode(state, tensor_at) for name, state in structure["extra_state"].items()}
    tensors, attributes = (_decode(structure[part], tensor_at) for part in ("tensors", "attributes"))
    if "unstored" in structure:
        return State(tensors, extra_state, attributes, unstored=dict.fromkeys(structure["unstored"]))
    return Weights(tensors, extra_state, attributes)


def _normalizers(structure: dict[str, Any], tensor_at: Callable[[str], torch.Tensor]) -> tuple[Normalizer, ...]:
    return tuple(Normalizer(**_decode(each, tensor_at)) for each in structure.get("normalizers", ()))


@contextmanager
def _reading(path: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            if _METADATA not in (file.metadata() or {}):
                cure = "For a state dict, pass safetensors.torch.load_file(path) as the weights."
                raise StoreError(f"{path} is no snapshot, or its header is damaged. {cure}")
            yield file
    except FileNotFoundError:  # the writer has just deleted it
        raise EvaluationError(f"The snapshot {path} was not kept. Raise keep_mb, or pin results in time.") from None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"is damaged, or is no safetensors file ({message_of(error)})"
        raise StoreError(f"The snapshot {path} {cause}. Restore it from a backup.") from error


def read(path: Path, mute: Set[str] = frozenset()) -> tuple[Contents, int | None]:
    """The contents and the step. Warns of extra state that the file lacks."""
    with _reading(path) as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
        structure, tensor_at = json.loads(metadata[_METADATA]), tensors.__getitem__
        is_checked = "normalizers" in structure or len(metadata) > 1  # format 1 has no checksum
        if is_checked and metadata.get(_CHECKSUM) != _checksum(metadata[_METADATA], tensors):
            raise StoreError(f"The snapshot {path} is damaged: its checksum is wrong. Restore it from a backup.")
        contents = Contents(
            policy=structure["policy"] and _decode_weights(structure["policy"], tensor_at),
            statistics=tuple(Statistics(**_decode(each, tensor_at)) for each in structure["statistics"]),
            states={key: _decode_weights(state, tensor_at) for key, state in structure["states"].items()},
            sources=structure["sources"],
            unreached=structure.get("unreached"),
            vec_wrappers=tuple((name, dict(arguments)) for name, arguments in structure.get("vec_wrappers", ())),
            findings=tuple(Finding.parse(each["text"], each["quiet"]) for each in structure["findings"]),
            normalizers=_normalizers(structure, tensor_at),
            doubt=structure.get("doubt"),
            outside=dict(structure.get("outside", {})),
        )
        step, left_out = structure["step"], ", ".join(filter(None, [*structure["left_out"], _unstored(contents)]))
    if left_out and "unstored-state" not in mute:
        text = f"This stored snapshot lacks the extra state of {left_out}."
        warn_caller(str(Finding("unstored-state", text)), UserWarning)
    return contents, step


def read_normalizers(path: Path) -> tuple[Normalizer, ...]:
    """Leaves the weights unread, so it is for a file that has passed its run's checksum."""
    with _reading(path) as file:
        return _normalizers(json.loads(file.metadata()[_METADATA]), file.get_tensor)


def is_snapshot(path: Path) -> bool:
    with safetensors.safe_open(path, "pt", backend="pread") as file:
        return _METADATA in (file.metadata() or {})


def read_step(path: Path) -> int | None:
    with _reading(path) as file:
        return json.loads(file.metadata()[_METADATA])["step"]
