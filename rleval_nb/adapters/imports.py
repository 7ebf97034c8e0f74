"""Acts on a module as soon as anyone has imported it, without being the one to import it."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that leaves the finding to the others."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action = name, action
        self.lock, self.is_waiting = threading.Lock(), True

    def act(self, module: ModuleType) -> None:
        with self.lock:
            if self.is_waiting:
                self.is_waiting = False
                self._action(module)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = sys.meta_path
        if name != self._name or self not in finders:
            return None
        later = (each for each in finders[finders.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:  # some loaders serve many modules
                    self.act(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def once_imported(name: str, action: Callable[[Any], object]) -> Iterator[None]:
    """Calls ``action`` with the module at once, or on whichever thread imports it before the block ends."""
    if name in sys.modules:
        if sys.modules[name] is not None:
            action(importlib.import_module(name))  # which waits for an import that is under way
        yield
        return
    # The list is replaced and not changed, since another thread may be going through it.
    sys.meta_path = [watcher := _Watcher(name, action), *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not watcher]
        with watcher.lock:
            watcher.is_waiting = False
