"""What the live widgets share: plotly.js, a summary to be saved, and commands that arrive while a cell is busy."""

import uuid
from collections import deque
from typing import Any, ClassVar

import anywidget
import ipywidgets
import traitlets

from rleval_nb.view import assets, kernel
from rleval_nb.view.saved import Bundle, SavedOutputs


class _Plotly(ipywidgets.Widget):
    """Carries plotly.js to the browser, once for all widgets of a kernel."""

    _model_name = traitlets.Unicode("WidgetModel").tag(sync=True)
    _model_module = traitlets.Unicode("@jupyter-widgets/base").tag(sync=True)
    _model_module_version = traitlets.Unicode("2.0.0").tag(sync=True)
    gzipped = traitlets.Bytes().tag(sync=True)
    _shared: ClassVar["_Plotly | None"] = None

    @classmethod
    def shared(cls) -> "_Plotly":
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(gzipped=assets.gzipped_plotly())
        return cls._shared


class LiveWidget(anywidget.AnyWidget):
    _comm_id = traitlets.Unicode().tag(sync=True)
    _plotly_model = traitlets.Unicode().tag(sync=True)

    def __init__(self, hears_early: bool, **state: object) -> None:
        self._seen: deque[str] = deque(maxlen=10_000)
        comm_id = uuid.uuid4().hex
        self.pages = 0  # how often a page has asked for the whole state
        self.saved = SavedOutputs(comm_id, self._saved_version, self._saved_bundle, self._relay)
        super().__init__(model_id=comm_id, _comm_id=comm_id, _plotly_model=_Plotly.shared().model_id, **state)
        self.on_msg(lambda _widget, content, _buffers: self._receive(content))
        if hears_early:
            kernel.listen(comm_id, self._receive)

    def get_state(self, key: str | None = None, drop_defaults: bool = False) -> dict[str, Any]:
        self.pages += key is None
        return super().get_state(key, drop_defaults)

    def _saved_version(self) -> object:
        """Changes whenever the summary would."""
        raise NotImplementedError

    def _saved_bundle(self) -> Bundle:
        raise NotImplementedError

    def _relay(self, bundle: Bundle) -> None:
        if self.pages > 1:
            self.send({"reply": None, "kind": "saved", "bundle": bundle})

    def _receive(self, command: object) -> None:
        """Runs on whichever thread saw the message, perhaps twice for one click."""
        if isinstance(command, dict) and "rleval_command" in command and command.get("id") not in self._seen:
            self._seen.append(str(command.get("id")))
            self._on_command(command)

    def _on_command(self, command: dict[str, Any]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self.comm is not None:
            kernel.stop_listening(self._comm_id)
            self.layout.close()
        super().close()
