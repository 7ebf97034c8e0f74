"""Events as a kind, a JSON text and a blob of arrays. docs/stored-runs.md describes the format."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from rleval_nb import records
from rleval_nb.records import EPISODE, Evaluation, Normalizer, Recording, StoredEvent, as_key

Row = tuple[str, str, bytes]

_PLAIN = {"failure": records.Failure, "opening": records.Opening, "pin": records.Pin, "baseline": records.Baseline}
_DTYPES = {"episode": EPISODE, "u1": np.dtype("u1"), **{name: np.dtype(f"<{name}") for name in ("f2", "f4", "f8")}}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_NORMALIZER_ARRAYS = ("loc", "scale", "data_scale", "inputs")


def _own_fields(record: Evaluation | Normalizer | Recording, *left_out: str) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record) if field.name not in left_out}


def _row(kind: str, body: dict[str, Any], arrays: Sequence[np.ndarray | None]) -> Row:
    stored = [a if a is None or a.dtype in _NAMES else a.astype("<f8") for a in arrays]
    body["arrays"] = [None if a is None else [_NAMES[a.dtype], *a.shape] for a in stored]
    return (kind, json.dumps(body, separators=(",", ":")), b"".join(a.tobytes() for a in stored if a is not None))


def encode(event: StoredEvent) -> Row:
    if isinstance(event, Evaluation):
        body = _own_fields(event, "episodes")
        body["agent_returns"] = list(event.agent_returns)
        body["normalizers"] = [_own_fields(each, *_NORMALIZER_ARRAYS) for each in event.normalizers]
        statistics = [getattr(each, name) for each in event.normalizers for name in _NORMALIZER_ARRAYS]
        return _row("evaluation", body, [event.episodes, *event.agent_returns.values(), *statistics])
    if isinstance(event, Recording):
        arrays = [event.rewards, np.frombuffer(event.video, np.uint8)]
        return _row("replay", _own_fields(event, "rewards", "video"), arrays)
    return _row(next(kind for kind, cls in _PLAIN.items() if type(event) is cls), asdict(event), [])


def _arrays(layout: list[Any], blob: bytes) -> Iterator[Any]:
    offset = 0
    for entry in layout:
        if entry is None:
            yield None
        else:
            array = np.frombuffer(blob, _DTYPES[entry[0]], math.prod(entry[1:]), offset)
            offset += array.nbytes
            yield array if len(entry) == 2 else array.reshape(entry[1:])


def decode(kind: str, text: str, blob: bytes) -> StoredEvent:
    body = json.loads(text)
    arrays = _arrays(body.pop("arrays"), blob)
    if kind == "replay":
        return Recording(**body, rewards=next(arrays), video=next(arrays).tobytes())
    if kind != "evaluation":
        return _PLAIN[kind](**body)
    body["episodes"] = next(arrays)
    body["agent_returns"] = {group: next(arrays) for group in body["agent_returns"]}
    for each in body["normalizers"]:
        each.update({name: next(arrays) for name in _NORMALIZER_ARRAYS})
        each["key"], each["feature_names"] = as_key(each["key"]), tuple(each["feature_names"] or ()) or None
    body["normalizers"] = tuple(Normalizer(**each) for each in body["normalizers"])
    body["warnings"], body["notes"] = tuple(body["warnings"]), tuple(body["notes"])
    if not (type(body["id"]) is type(body["step"]) is type(body["segment"]) is int and len(body["episodes"])):
        raise ValueError("an evaluation lacks its id, its step or its episodes")
    return Evaluation(**body)
