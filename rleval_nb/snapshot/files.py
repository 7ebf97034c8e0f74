"""Snapshots as safetensors: arrays as tensors, and the structure around them as JSON metadata."""

import json
from collections.abc import Set
from dataclasses import fields
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.adapters.weights import Weights
from rleval_nb.errors import EvaluationError, StoreError, message_of, warn_caller
from rleval_nb.normalizers.statistics import Statistics
from rleval_nb.records import Finding
from rleval_nb.snapshot.snapshot import Contents, Snapshot

_METADATA = "rleval_nb"


class _Encoder:
    """Turns nested values into JSON. Each container becomes ``{tag: content}``, so nothing is ambiguous."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.left_out: list[str] = []

    def _store(self, tensor: torch.Tensor, name: str) -> str:
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor.contiguous()
        return name

    def value(self, value: Any, name: str) -> object:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            return {"tensor": self._store(value, name)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            tag = "array" if isinstance(value, np.ndarray) else "number"
            return {tag: self._store(torch.from_numpy(np.array(value)), name)}
        if isinstance(value, TensorDictBase):
            return {"tensordict": [self.value(value.to_dict(), name), list(value.batch_size)]}
        if isinstance(value, dict):
            return {"dict": [[self.value(k, name), self.value(v, f"{name}/{k}")] for k, v in value.items()]}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.value(item, f"{name}/{i}") for i, item in enumerate(value)]}
        raise TypeError(type(value).__name__)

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
        }


def to_bytes(snapshot: Snapshot) -> tuple[bytes, list[Finding]]:
    """The file's content, and a warning if extra state had to be left out."""
    contents, encoder = snapshot._contents, _Encoder()
    structure = {
        "step": snapshot.step,
        "policy": contents.policy and encoder.weights(contents.policy, "policy"),
        "states": {model_id: encoder.weights(state, model_id) for model_id, state in contents.states.items()},
        "statistics": [
            encoder.value({field.name: getattr(each, field.name) for field in fields(each)}, each.model_id)
            for each in contents.statistics
        ],
        "sources": dict(contents.sources),
        "findings": [{"text": str(finding), "quiet": finding.is_note} for finding in contents.findings],
        "left_out": encoder.left_out,
    }
    text = f"The extra state of {', '.join(encoder.left_out)} is neither tensors nor JSON, so it stays in memory "
    text += "and the stored snapshot lacks it."
    content = safetensors.torch.save(encoder.tensors, {_METADATA: json.dumps(structure)})
    return content, [Finding("unstored-state", text)] if encoder.left_out else []


def _decode(value: Any, file: safetensors.safe_open) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("tensor", "array", "number"):
        tensor = file.get_tensor(content).clone()
        return tensor if tag == "tensor" else tensor.numpy() if tag == "array" else tensor.numpy()[()]
    if tag == "tensordict":
        return TensorDict(_decode(content[0], file), batch_size=content[1])
    if tag == "dict":
        return {_decode(key, file): _decode(item, file) for key, item in content}
    return {"list": list, "tuple": tuple}[tag](_decode(item, file) for item in content)


def _decode_weights(structure: dict[str, Any], file: safetensors.safe_open) -> Weights:
    extra_state = {name: _decode(state, file) for name, state in structure["extra_state"].items()}
    return Weights(_decode(structure["tensors"], file), extra_state, _decode(structure["attributes"], file))


def opened(kept: object, mute: Set[str]) -> Snapshot:
    """What a run has kept: a snapshot, or the path of its file. Warns of extra state that the file lacks."""
    if isinstance(kept, Snapshot):
        return kept
    try:
        with safetensors.safe_open(path := str(kept), "pt") as file:
            structure = json.loads(file.metadata()[_METADATA])
            contents = Contents(
                policy=structure["policy"] and _decode_weights(structure["policy"], file),
                statistics=tuple(Statistics(**_decode(each, file)) for each in structure["statistics"]),
                states={key: _decode_weights(state, file) for key, state in structure["states"].items()},
                sources=structure["sources"],
                findings=tuple(Finding.parse(each["text"], each["quiet"]) for each in structure["findings"]),
            )
            snapshot, left_out = Snapshot(contents, structure["step"]), ", ".join(structure["left_out"])
    except FileNotFoundError:  # the writer has just deleted it
        raise EvaluationError(f"The snapshot {path} was not kept. Raise keep_best, or pin results in time.") from None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise StoreError(f"The snapshot {path} is damaged ({message_of(error)}). Restore it from a backup.") from error
    if left_out and "unstored-state" not in mute:
        text = f"This stored snapshot lacks the extra state of {left_out}."
        warn_caller(str(Finding("unstored-state", text)), UserWarning)
    return snapshot
