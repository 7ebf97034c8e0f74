"""Events as a kind, a JSON text and a blob of arrays. docs/stored-runs.md describes the format."""

import json
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from rleval_nb import records
from rleval_nb.records import EPISODE, Evaluation, Normalizer, Recording, StoredEvent, Training, Unknown, as_key

Row = tuple[str, str, bytes]
Body = dict[str, Any]
T = TypeVar("T")

_KINDS: dict[str, type[Any]] = {
    "opening": records.Opening,
    "evaluation": Evaluation,
    "failure": records.Failure,
    "replay": Recording,
    "pin": records.Pin,
    "baseline": records.Baseline,
    "snapshots": records.Snapshots,
    "missed": records.Missed,
    "dropped": records.Dropped,
    "training": Training,
    "rewind": records.Rewind,
    "stop_rule": records.StopRule,
    "stop": records.Stop,
}
_KIND_NAMES = {cls: kind for kind, cls in _KINDS.items()}
_DTYPES = {"episode": EPISODE, **{name: np.dtype(f"<{name}") for name in ("u1", "i8", "f2", "f4", "f8")}}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_UNREAD: Body = {"agent_returns": {}, "normalizers": (), "info": {}, "unmeasured": {}}
_NORMALIZER_ARRAYS = ("loc", "scale", "data_scale", "inputs")


def _own_fields(record: Any, *left_out: str) -> Body:
    return {field.name: getattr(record, field.name) for field in fields(record) if field.name not in left_out}


def _evaluation_body(evaluation: Evaluation, arrays: list[np.ndarray | None]) -> Body:
    """Appends the evaluation's arrays to ``arrays``."""
    arrays += [evaluation.episodes, *evaluation.agent_returns.values()]
    arrays += [getattr(each, name) for each in evaluation.normalizers for name in _NORMALIZER_ARRAYS]
    arrays += evaluation.info.values()
    return {
        **_own_fields(evaluation, "episodes"),
        "agent_returns": list(evaluation.agent_returns),
        "normalizers": [_own_fields(each, *_NORMALIZER_ARRAYS) for each in evaluation.normalizers],
        "info": list(evaluation.info),
        "other_tasks": [_evaluation_body(each, arrays) for each in evaluation.other_tasks],
    }


def encode(event: StoredEvent) -> Row:
    arrays: list[np.ndarray | None] = []
    match event:
        case Unknown():
            return event.kind, event.body, event.arrays
        case Evaluation():
            body = _evaluation_body(event, arrays)
        case Recording():
            body, arrays = _own_fields(event, "rewards", "video"), [event.rewards, np.frombuffer(event.video, np.uint8)]
        case Training():
            event = event.whole()
            body, arrays = _own_fields(event, "steps", "values"), [event.steps, event.values]
        case _:
            body = asdict(event)
    stored = [a if a is None or a.dtype in _DTYPE_NAMES else a.astype("<f8") for a in arrays]
    body["arrays"] = [None if a is None else [_DTYPE_NAMES[a.dtype], *a.shape] for a in stored]
    text = json.dumps(body, separators=(",", ":"), default=str)  # one odd value must not hold up all later events
    return _KIND_NAMES[type(event)], text, b"".join(a.tobytes() for a in stored if a is not None)


def _arrays(layout: list[Any], blob: bytes) -> Iterator[Any]:
    offset = 0
    for entry in layout:
        if entry is None:
            yield None
        else:
            array = np.frombuffer(blob, _DTYPES[entry[0]], math.prod(entry[1:]), offset)
            offset += array.nbytes
            yield array if len(entry) == 2 else array.reshape(entry[1:])


def _record(cls: type[T], body: Body) -> T:
    """Fields that a later version added are left out, and those that an earlier one lacked get their defaults."""
    known = cls.__dataclass_fields__  # type: ignore[attr-defined]
    return cls(**(body if body.keys() <= known.keys() else {name: body[name] for name in body if name in known}))


def _complete(body: Body) -> None:
    body["warnings"], body["notes"] = tuple(body["warnings"]), tuple(body["notes"])
    body.setdefault("aside", body["provenance"].get("weights") == "snapshot")  # format 1 says it only there
    if not (type(body["id"]) is type(body["step"]) is type(body["segment"]) is int and len(body["episodes"])):
        raise ValueError("an evaluation lacks its id, its step or its episodes")


def _evaluation(body: Body, arrays: Iterator[Any]) -> Evaluation:
    body["episodes"] = next(arrays)
    body["agent_returns"] = {group: next(arrays) for group in body["agent_returns"]}
    for each in body["normalizers"]:
        each.update({name: next(arrays) for name in _NORMALIZER_ARRAYS}, key=as_key(each["key"]))
        each.update({name: tuple(each.get(name) or ()) or None for name in ("feature_names", "whole_shape")})
    body["normalizers"] = tuple(_record(Normalizer, each) for each in body["normalizers"])
    body["info"] = {key: next(arrays) for key in body.get("info", ())}
    body["other_tasks"] = tuple(_evaluation(each, arrays) for each in body.get("other_tasks", ()))
    _complete(body)
    evaluation = _record(Evaluation, body)
    return evaluation.numbered(evaluation.id, evaluation.segment) if evaluation.other_tasks else evaluation


def decode(kind: str, text: str, blob: bytes) -> StoredEvent:
    if kind not in _KINDS:
        return Unknown(kind, text, blob)
    body = json.loads(text)
    arrays = _arrays(body.pop("arrays"), blob)
    match kind:
        case "evaluation":
            return _evaluation(body, arrays)
        case "replay":
            body.update(rewards=next(arrays), video=next(arrays).tobytes())
        case "training":
            body.update(steps=next(arrays), values=next(arrays))
            if body["steps"].shape != body["values"].shape or body["steps"].ndim != 1:
                raise ValueError("a training curve's steps and values do not pair up")
        case "snapshots":
            saved = tuple(_record(records.SnapshotFile, each) for each in body["saved"])
            body.update(saved=saved, discarded=tuple(body["discarded"]))
        case "dropped":
            body["steps"] = tuple(body["steps"])
    return _record(_KINDS[kind], body)


def _scores(body: Body, arrays: Iterator[Any], is_followed: bool) -> Evaluation:
    episodes, others = next(arrays), body.get("other_tasks", ())
    if is_followed or others:
        unread = len(body["agent_returns"]) + len(_NORMALIZER_ARRAYS) * len(body["normalizers"])
        deque(islice(arrays, unread + len(body.get("info", ()))), maxlen=0)
    body.update(_UNREAD, episodes=episodes, other_tasks=tuple([_scores(each, arrays, True) for each in others]))
    _complete(body)
    vars(evaluation := object.__new__(Evaluation)).update(body)  # a frozen class sets its fields slowly
    return evaluation


def decode_scores(kind: str, text: str, blob: bytes) -> StoredEvent:
    """As ``decode``, but faster, since an evaluation gets no arrays other than its episodes."""
    if kind != "evaluation":
        return decode(kind, text, blob)
    body = json.loads(text)
    return _scores(body, _arrays(body.pop("arrays"), blob), False)
