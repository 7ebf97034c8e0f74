"""Notices that training's steps went back, even where nothing was evaluated at the step they went back to."""

import math


class Rewinds:
    """The training thread notes steps and takes marks. The engine's thread settles them, in the same order."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}  # by the call, since a loop may give each another count
        self._steps: list[int] = []
        self._marked = self._settled = 0

    def note(self, call: str, step: int) -> None:
        """The first step of a call counts too: the run may be a stored one that was further on."""
        if step < self._last.get(call, math.inf):
            self.add(step)
        self._last[call] = step

    def add(self, step: int) -> None:
        if len(self._steps) > self._marked:
            self._steps[-1] = min(step, self._steps[-1])
        else:
            self._steps.append(step)

    def mark(self) -> int:
        """For a request that is made now."""
        self._marked = len(self._steps)
        return self._marked

    def settle(self, mark: int) -> int | None:
        """The lowest step gone back to, between the result before and the request with this mark."""
        steps, self._settled = self._steps[self._settled : mark], max(mark, self._settled)
        return min(steps, default=None)
