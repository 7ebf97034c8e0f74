"""Brings tensors to the CPU without waiting for their device."""

from collections.abc import Mapping
from typing import Any

import torch


def is_elsewhere(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


class Transfer:
    """Copies of the values as they are now. Read ``values`` only once it ``is_done``."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.values = {
            name: self._send(each) if isinstance(each, torch.Tensor) else each for name, each in values.items()
        }
        self._events = [
            self._mark(device) for device in {each.device for each in values.values() if is_elsewhere(each)}
        ]

    @staticmethod
    def _send(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", non_blocking=True, copy=True)

    @staticmethod
    def _mark(device: torch.device) -> Any:
        return torch.accelerator.current_stream(device).record_event()

    def is_done(self, waits: bool) -> bool:
        for event in self._events if waits else ():
            event.synchronize()
        return waits or all(event.query() for event in self._events)
