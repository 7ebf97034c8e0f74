"""Notices that training's steps went back, even where nothing was evaluated at the step they went back to."""

from collections.abc import Callable, Mapping


class Rewinds:
    """The training thread notes steps and takes marks. The engine's thread settles them, in the same order."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}  # by the call, since a loop may give each another count
        self._steps: list[tuple[int, bool]] = []  # each with whether it was only the first step of a call
        self._marked = self._settled = 0
        self._requested = 0  # the step of the last request that can join the curve
        self.on_back: Callable[[], object] = bool  # called on the training thread

    def note(self, call: str, step: int) -> None:
        """The first step of a call may go back too: the run may be a stored one that was further on."""
        if (last := self._last.get(call)) is None:
            if step < self._requested:
                self.on_back()
            self._add(step, is_first=True)
        elif step < last:
            self._add(step, is_first=False)
            self._last = {}
        self._last[call] = step

    def restore(self, step: int, last: Mapping[str, int]) -> None:
        """What was evaluated after a checkpoint's ``step`` is an earlier attempt."""
        self._add(step + 1, is_first=False)
        self._last = dict(last)

    def _add(self, step: int, is_first: bool) -> None:
        if not is_first:
            self._requested = 0
            self.on_back()
        if len(self._steps) > self._marked:
            self._steps[-1] = min((step, is_first), self._steps[-1])
        else:
            self._steps.append((step, is_first))

    def mark(self, step: int | None) -> int:
        """For a request that is made now, with its ``step`` if that is training's."""
        self._requested = self._requested if step is None else step
        self._marked = len(self._steps)
        return self._marked

    def settle(self, mark: int, final: int) -> int | None:
        """The lowest step gone back to, between the result at the step ``final`` and the request with this mark."""
        steps, self._settled = self._steps[self._settled : mark], max(mark, self._settled)
        return min((step for step, is_first in steps if step < final or not is_first), default=None)
