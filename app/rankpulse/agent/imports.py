"""Runs a callback once a module has been imported by someone else."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankpulse.agent import guard

Callback = Callable[[Any], None]


class _Loader:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        with guard.harmless():
            self._callback(module)


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, Callback] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        # Other tools' finders delegate in the same way, and would call back into this one.
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader, self.callbacks[name])  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


_finder = _Finder()


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules:
        with guard.harmless():
            callback(sys.modules[name])
        return
    _finder.callbacks[name] = callback
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
