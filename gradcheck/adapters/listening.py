"""The base of all that listens to a run: the recorders, and the interceptors of `intended`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Listener:
    """Follows which layers and modules are running, so that an op can be named by them."""

    layers: tuple[Any, ...] = ()  # outermost first

    def around_module(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        """The hook for `__call__` of a layer or a module."""
        with self.setting("layers", (*self.layers, module)):
            return self.on_module((args, kwargs), functools.partial(call, module, *args, **kwargs))

    def on_module(self, arguments: Any, proceed: Callable[[], Any]) -> Any:
        """The module is the last of `layers`."""
        return proceed()

    @contextmanager
    def setting(self, name: str, value: Any) -> Iterator[None]:
        """Gives one of its own attributes another value for a while."""
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)
