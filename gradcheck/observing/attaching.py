"""Attaches an observer to each framework, now or as soon as the training code imports it.

None is imported before that, as a script may first set its environment, or choose a back end.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradcheck.frameworks.loading import keras_backend, load
from gradcheck.observing.observer import Observer
from gradcheck.settings import FRAMEWORKS

OnObserver = Callable[[Observer], None]
# The packages that have optimizers, each with its framework. That of Keras is its back end.
_PACKAGES = {"torch": "torch", "optax": "jax", "tf_keras": "tensorflow", "keras": None}


class _Attacher:
    def __init__(self, stack: ExitStack, on_pause: OnObserver, on_attached: OnObserver) -> None:
        self._stack, self._on_pause, self._on_attached = stack, on_pause, on_attached
        self._observers: dict[str, Observer] = {}
        self._done: set[str] = set()

    def attach(self, only: str | None = None) -> None:
        new = {only: self._observer(only)} if only else {}
        for package, framework in _PACKAGES.items():
            if package in self._done or sys.modules.get(package) is None:
                continue
            self._done.add(package)
            name = framework or keras_backend()
            if name not in FRAMEWORKS or only not in (None, name):
                continue
            if name not in self._observers:
                new[name] = self._observer(name)
            self._stack.enter_context(self._observers[name].attached_to(package))
        for observer in new.values():
            self._on_attached(observer)

    def _observer(self, name: str) -> Observer:
        module = importlib.import_module(f"gradcheck.adapters.{name}.observing.observer")
        self._observers[name] = observer = module.OBSERVER(load(name), self._on_pause)
        self._stack.enter_context(observer.attached())
        return self._observers[name]


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `action` once one of those packages, and any that is importing it, has been run."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._thread = action, threading.get_ident()
        self._is_looking, self._depth = False, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_wanted = name in _PACKAGES or name in FRAMEWORKS
        if not is_wanted or self._is_looking or threading.get_ident() != self._thread:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or (loader := spec.loader) is None:
            return spec

        def exec_module(module: Any) -> None:
            del vars(loader)["exec_module"]
            self._depth += 1
            try:
                loader.exec_module(module)
                if self._depth == 1 and self in sys.meta_path:
                    self._action()
            finally:
                self._depth -= 1

        vars(loader)["exec_module"] = exec_module
        return spec


@contextmanager
def attached_on_import(on_pause: OnObserver, on_attached: OnObserver) -> Iterator[None]:
    with ExitStack() as stack:
        attacher = _Attacher(stack, on_pause, on_attached)
        attacher.attach()
        sys.meta_path.insert(0, finder := _AfterImport(attacher.attach))
        stack.callback(sys.meta_path.remove, finder)
        yield


@contextmanager
def attached_to(framework: str) -> Iterator[Observer]:
    """One observer, for a caller that runs the training code itself."""
    found: list[Observer] = []
    with ExitStack() as stack:
        _Attacher(stack, lambda _: None, found.append).attach(only=framework)
        stack.callback(found[0].disarm)
        yield found[0]
