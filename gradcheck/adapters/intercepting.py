"""What the interceptors of all frameworks share.

An interceptor runs a call, and offers each stop, custom gradient, layer and listed op to a function
`around`, which may run it or put something else in its place. That is how `intended` cuts ops out.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gradcheck.adapters.listening import Listener
from gradcheck.calls.source_lines import calling_line
from gradcheck.frameworks.engine import BoundCall
from gradcheck.frameworks.modules import path_of, title_of
from gradcheck.frameworks.protocol import STOP, Around, Site
from gradcheck.frameworks.tensors import Named


class Interceptor(Listener, ABC):
    """An adapter says how a call is run with its hooks in place, and they call `offer`."""

    def __init__(self, call: BoundCall, items: Sequence[Any]) -> None:
        """`items` are those of `intended`."""
        self.call, self.items = call, items

    def __call__(self, sources: Sequence[Any], around: Around) -> Named:
        __tracebackhide__ = True
        self._around = around
        return self.run(sources)

    @abstractmethod
    def run(self, sources: Sequence[Any]) -> Named:
        """The call's outputs."""

    def offer(self, site: Site, arguments: Any, proceed: Callable[[], Any]) -> Any:
        return self._around(site, arguments, proceed)

    def offer_stop(self, name: str, proceed: Callable[[], Any]) -> Any:
        """`name` is the framework's own for this kind of stop."""
        return self.offer(Site((STOP, name), code=calling_line() or STOP), (), proceed)

    def on_module(self, arguments: Any, proceed: Callable[[], Any]) -> Any:
        return self.offer(self.module_site(), arguments, proceed)

    def module_site(self) -> Site:
        """Of the innermost module that is running."""
        module = self.layers[-1]
        return Site((title_of(module), path_of(self.layers)), module)
