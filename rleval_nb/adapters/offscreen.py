"""Keeps pygame's display from any thread but the main one. On macOS, touching it elsewhere aborts the process.

SDL's dummy driver would not do: there is one display for the whole process, and it may be the user's window.
"""

import ctypes
import gc
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from rleval_nb.adapters.event_queue import EventQueue
from rleval_nb.adapters.imports import once_imported
from rleval_nb.adapters.patches import patched

_SIZE = (1280, 720)  # of the screen that is not there
_NO_WINDOW = "The env's pygame window stays hidden during evaluations. Watch a replay, or use backend='process'."
_IGNORED = {
    "display": ("init", "quit", "flip", "update", "set_caption", "set_icon", "iconify", "toggle_fullscreen"),
    "event": ("pump", "set_allowed", "set_blocked", "set_grab"),
    "joystick": ("init", "quit"),
    "key": ("set_repeat",),
    "mouse": ("set_visible", "set_cursor", "set_pos"),
}


def _giving(make: Callable[[], object]) -> Callable[..., object]:
    return lambda *_, **__: make()


def _instead(function: Callable[..., object], _original: object, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


class _Methods:
    """Lets ``patched`` at the methods of a class that is written in C."""

    def __init__(self, cls: type) -> None:
        vars(self).update(_class=cls, _methods=gc.get_referents(vars(cls))[0])

    def __getattr__(self, name: str) -> Any:
        return self._methods[name]

    def __setattr__(self, name: str, value: object) -> None:
        _replaced, self._methods[name] = self._methods[name], value  # the class's cache points to it until it is told
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._class))


def _converted(pygame: Any, layout: str, original: Callable[..., Any], surface: Any, *args: object) -> Any:
    """``Surface.convert`` takes its format from the window, and raises without one."""
    with suppress(pygame.error):
        return original(surface, *args)
    copy = pygame.Surface(surface.get_size(), pygame.SRCALPHA if layout == "RGBA" else 0, 32)
    pixels = pygame.image.frombuffer(pygame.image.tobytes(surface, layout), surface.get_size(), layout)
    copy.blit(pixels, (0, 0), special_flags=pygame.BLEND_RGBA_MAX)
    if layout == "RGB":
        copy.set_colorkey(surface.get_colorkey())
    return copy


def _init(pygame: Any, _original: object) -> tuple[int, int]:
    """All that an env might need, but for the display and its input."""
    pygame.time.wait(0)  # which starts the clock behind get_ticks
    started, names = 0, ("font", "freetype", "mixer")
    for name in names:
        with suppress(ImportError, NotImplementedError, pygame.error):
            import_module(f"pygame.{name}").init()
            started += 1
    return started, len(names) - started


class Offscreen:
    """The display of one worker's envs: a plain surface, with no events but the envs' own, which nothing closes."""

    def __init__(self) -> None:
        self._window: Any = None
        self._events: EventQueue | None = None

    def _stand_in(self, patch: Callable[..., None], pygame: Any) -> None:
        def allow_converting() -> None:
            patch(_Methods(pygame.Surface), "convert", partial(_converted, pygame, "RGB"))
            patch(_Methods(pygame.Surface), "convert_alpha", partial(_converted, pygame, "RGBA"))

        def set_mode(_original: object, size: Sequence[int] = (0, 0), *_: object, **__: object) -> Any:
            if self._window is None:
                allow_converting()
                warnings.warn(_NO_WINDOW, stacklevel=1)  # which becomes a note of the result
            wanted = tuple(size) if all(size) else _SIZE
            if self._window is None or self._window.get_size() != wanted:  # as in pygame, envs share the one window
                self._window = pygame.Surface(wanted, 0, 32)
            return self._window

        if self._window is not None:
            allow_converting()
        patch(pygame, "init", partial(_init, pygame))
        patch(pygame.display, "set_mode", set_mode)
        answers: dict[tuple[object, str], Callable[[], object]] = {
            **{(getattr(pygame, part), name): lambda: None for part, names in _IGNORED.items() for name in names},
            (pygame, "quit"): lambda: None,
            (pygame, "get_init"): lambda: True,
            (pygame.display, "get_init"): lambda: True,
            (pygame.display, "get_surface"): lambda: self._window,
            (pygame.display, "Info"): lambda: SimpleNamespace(current_w=_SIZE[0], current_h=_SIZE[1]),
            (pygame.display, "get_desktop_sizes"): lambda: [_SIZE],
            (pygame.display, "get_window_size"): lambda: self._window.get_size(),
            (pygame.joystick, "get_count"): int,
            (pygame.key, "get_mods"): int,
            (pygame.mouse, "get_rel"): lambda: (0, 0),
            (pygame.key, "get_pressed"): lambda: defaultdict(bool),
            (pygame.mouse, "get_pos"): lambda: (0, 0),
            (pygame.mouse, "get_pressed"): lambda: (False, False, False),
        }
        for (module, name), answer in answers.items():
            patch(module, name, _giving(answer))
        self._events = self._events or EventQueue(pygame)
        for (module, name), function in self._events.functions().items():
            patch(module, name, partial(_instead, function))

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """For this thread, unless it is the main one, as in a worker process."""
        with ExitStack() as patches, ExitStack() as watching:
            thread = threading.get_ident()

            def patch(owner: object, name: str, replacement: Callable[..., Any]) -> None:
                patches.enter_context(patched(owner, name, replacement, thread))

            if threading.current_thread() is not threading.main_thread():
                watching.enter_context(once_imported("pygame", partial(self._stand_in, patch)))
            yield
