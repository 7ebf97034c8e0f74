"""The static summary beside each live output: what a saved notebook shows once its kernel has gone.

It is an output of its own, because a front end builds a widget's view anew whenever that widget's output is updated.
A view hides it for as long as the view is on the page.
"""

import math
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.display import display

from rleval_nb.view import assets

Bundle = dict[str, Any]

NOTHING: Bundle = {"text/html": "", "text/plain": ""}
_PAUSE_SECONDS = 0.5
_REST = 100  # times as long as it took, since training shares the interpreter


class SavedOutputs:
    def __init__(
        self, key: str, version: Callable[[], object], render: Callable[[], Bundle], relay: Callable[[Bundle], None]
    ) -> None:
        """``relay`` takes each new summary to reloaded pages, which have forgotten the outputs' ids."""
        self._key, self._version, self._render, self._relay = key, version, render, relay
        self._lock = threading.RLock()
        self._outputs: dict[str, Any] = {}  # by display id, the publisher, which %%capture would swap
        self._shown: object = None
        self._is_wanted = False
        self._due = -math.inf

    def _bundle(self) -> Bundle:
        self._shown, bundle = self._version(), self._render()
        return {**bundle, "text/html": assets.template("saved.html").render(key=self._key, html=bundle["text/html"])}

    def display(self, execution: str | None) -> str:
        """Those of one execution of a cell share an id, because a loop may display and clear thousands."""
        display_id = f"{self._key}-{execution or uuid.uuid4().hex}"
        with self._lock:
            self.refresh(at_once=True)
            display(self._bundle(), raw=True, display_id=display_id)
            self._outputs[display_id], self._is_wanted = get_ipython().display_pub, True
        return display_id

    def _update(self, display_id: str, bundle: Bundle) -> None:
        self._outputs[display_id].publish(bundle, transient={"display_id": display_id}, update=True)

    def remove(self, display_id: str) -> None:
        with self._lock:
            if display_id in self._outputs:
                self._update(display_id, NOTHING)
                del self._outputs[display_id]

    def refresh(self, at_once: bool = False) -> bool:
        """Whether it has yet to."""
        with self._lock:
            if not self._is_wanted or self._shown == self._version():
                return False
            if time.monotonic() < self._due and not at_once:
                return True
            start, bundle = time.thread_time(), self._bundle()
            for display_id in self._outputs:
                self._update(display_id, bundle)
            self._relay(bundle)
            self._due = time.monotonic() + max(_PAUSE_SECONDS, _REST * (time.thread_time() - start))
            return False
