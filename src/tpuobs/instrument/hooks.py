"""Puts a hook into a library while any run listens, and takes it out again afterwards."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar


class Listener(Protocol):
    """A run's side of a hook. It is called inside the job's own calls, on the job's threads."""

    def hook_failed(self, what: str, error: Exception) -> None:
        """The hook could not be installed, or raised. The job goes on without it."""


L = TypeVar("L", bound=Listener)

_ABSENT = object()


class Hook(Generic[L]):
    """One hook, shared by every run in the process.

    This is the guard round other libraries' private names: if `install` raises, what it had done
    is undone, and the listeners are told. The wrappers that it installs run on the job's threads,
    read `listeners`, and pass any error of their own to `failed`.
    """

    def __init__(self, what: str, module: str, install: Callable[[Any], None]) -> None:
        self.listeners: tuple[L, ...] = ()
        self._what, self._module, self._install = what, module, install
        self._undo: list[Callable[[], object]] = []
        self.is_installed = False
        self._changing = threading.RLock()
        os.register_at_fork(after_in_child=self._forget_listeners)

    def add(self, listener: L) -> None:
        with self._changing:
            self.listeners = (*self.listeners, listener)
        if self._module in sys.modules:
            # This waits if another thread is still importing it.
            self._install_once(importlib.import_module(self._module))
        elif len(self.listeners) == 1:
            watch = _ImportWatch(self._module, self._install_once)
            sys.meta_path.insert(0, watch)
            self.on_removal(lambda: sys.meta_path.remove(watch))

    def remove(self, listener: L) -> None:
        with self._changing:
            self.listeners = tuple(other for other in self.listeners if other is not listener)
            if not self.listeners:
                self._uninstall()

    def patch(self, owner: object, name: str, replacement: object) -> None:
        """Sets an attribute until the hook is removed. A later patch by someone else is kept."""
        is_inherited = isinstance(owner, type) and name not in vars(owner)
        original = getattr(owner, name)
        setattr(owner, name, replacement)

        def restore() -> None:
            if getattr(owner, name, _ABSENT) is not replacement:
                return
            if is_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_removal(restore)

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def failed(self, error: Exception) -> None:
        for listener in self.listeners:
            listener.hook_failed(self._what, error)

    def _install_once(self, module: ModuleType) -> None:
        with self._changing:
            if self.is_installed or not self.listeners:
                return
            try:
                self._install(module)
                self.is_installed = True
            except Exception as error:
                self._uninstall()
                self.failed(error)

    def _uninstall(self) -> None:
        self.is_installed = False
        while self._undo:
            try:
                self._undo.pop()()
            except Exception as error:
                self.failed(error)

    def _forget_listeners(self) -> None:
        self.listeners, self._changing = (), threading.RLock()


class _ImportWatch:
    """An entry of `sys.meta_path` that calls back when one module has been imported."""

    def __init__(self, name: str, on_import: Callable[[ModuleType], None]) -> None:
        self._name, self._on_import = name, on_import
        self._is_asking = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__"):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._on_import(module)

            loader.exec_module = exec_module
        return spec
