"""The only place that uses ipykernel's internals. Where they differ, messages arrive the ordinary way.

A busy kernel leaves widget messages queued until the cell ends. So ours are read early, without
consuming or reordering anything, and the dashboard ignores them when they arrive the second time.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

Callback: TypeAlias = "weakref.WeakMethod[Callable[[], object]]"

_MARK = b"rleval_command"
_PEEK_SECONDS = 0.05

_receivers: dict[str, Callable[[object], None]] = {}
_watched: "weakref.WeakSet[object]" = weakref.WeakSet()


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def current() -> Any:
    """The kernel that this code runs in, or None."""
    return getattr(_shell(), "kernel", None)


def cell_identity() -> tuple[str, str] | None:
    """Which cell is running, and which execution of it."""
    with suppress(AttributeError, KeyError, TypeError):
        parent = current().get_parent()
        return parent["metadata"].get("cellId") or parent["content"]["code"], parent["header"]["msg_id"]
    return None


def main_cell() -> tuple[str, str] | None:
    """As ``cell_identity``, but None on other threads, whose loops outlast cells."""
    return cell_identity() if current() and threading.current_thread() is threading.main_thread() else None


def _inspect(kernel: Any, frames: list[object]) -> None:
    with suppress(Exception):  # the kernel must get the message, whatever is in it
        session = kernel.session
        _, parts = session.feed_identities(frames, copy=False)
        if _MARK not in parts[4].bytes:
            return
        # Without the content, this checks the signature but does not use it up.
        message = session.deserialize(list(parts), content=False, copy=False)
        if message["header"]["msg_type"] == "comm_msg":
            content = session.unpack(message["content"])
            _receivers[content["comm_id"]](content["data"]["content"])


def _watch_shell_thread(kernel: Any) -> None:
    stream = kernel.shell_stream

    def install() -> None:
        deliver = stream._recv_callback

        def on_recv(frames: list[object]) -> object:
            if _receivers:
                _inspect(kernel, frames)
            return deliver(frames)

        stream.on_recv(on_recv, copy=False)

    if getattr(stream, "_recv_callback", None) is not None:
        kernel.shell_channel_thread.io_loop.add_callback(install)


def listen(comm_id: str, receive: Callable[[object], None]) -> None:
    """Gives ``receive`` the commands for one widget early, on whichever thread sees them."""
    if (kernel := current()) is None:
        return
    _receivers[comm_id] = receive
    if kernel not in _watched and getattr(kernel, "shell_channel_thread", None) is not None:
        _watched.add(kernel)
        with suppress(AttributeError):
            _watch_shell_thread(kernel)


def stop_listening(comm_id: str) -> None:
    _receivers.pop(comm_id, None)


class Connection:
    """Ties one evaluator to the kernel's cells, without keeping it alive."""

    def __init__(self, on_close: Callable[[], None], on_new_cell: Callback, on_cell_end: Callback) -> None:
        self._shell, self._kernel = _shell(), current()
        self._on_close, self._on_new_cell, self._on_cell_end = on_close, on_new_cell, on_cell_end
        self._is_open = True
        self._has_queue = hasattr(self._kernel, "msg_queue") and not getattr(self._kernel, "shell_channel_thread", None)
        self._next_peek = 0.0
        self._peeked = -1
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, _result: object = None) -> None:
        if self._is_open and (callback := self._on_cell_end()):
            callback()

    def _before_cell(self, _info: object = None) -> None:
        if self._is_open and (callback := self._on_new_cell()):
            callback()
        else:
            self.close()

    def close(self) -> None:
        """On any other thread than the main one, this takes effect at the next cell."""
        self._is_open = False
        if threading.current_thread() is threading.main_thread():
            with suppress(ValueError):
                self._shell.events.unregister("pre_run_cell", self._before_cell)
                self._shell.events.unregister("post_run_cell", self._after_cell)
                self._on_close()

    def when_idle(self, callback: Callback) -> None:
        """Calls back on the main thread, as soon as no cell is computing."""
        with suppress(AttributeError):
            self._kernel.io_loop.add_callback(lambda: (method := callback()) and method())

    def look_for_commands(self) -> None:
        """On ipykernel 6 only the main thread reads the socket, so it has to look for itself."""
        if not self._has_queue or (now := time.monotonic()) < self._next_peek:
            return
        self._next_peek = now + _PEEK_SECONDS
        if _receivers and threading.current_thread() is threading.main_thread():
            with suppress(Exception):
                import zmq

                self._kernel.shell_stream.flush(zmq.POLLIN)
                for number, _, arguments in list(self._kernel.msg_queue._queue):
                    if number > self._peeked and arguments:
                        self._peeked = number
                        _inspect(self._kernel, arguments[0])
