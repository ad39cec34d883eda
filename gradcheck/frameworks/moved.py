"""Lets the rest go on if a framework has moved a private name. Only what needs it stops."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

from gradcheck.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


class MovedError(UsageError):
    """A private name that gradcheck needs is not in this version of a framework."""

    def __init__(self, name: str) -> None:
        package = name.partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", "")
        super().__init__(
            f"{package} {version} has no {name}, which this needs: upgrade gradcheck, or install "
            f"an earlier {package}"
        )


class Private:
    """A module that is imported at the first use of one of its names."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def module(self) -> Any:
        try:
            return importlib.import_module(self._name)
        except ImportError:
            raise MovedError(self._name) from None

    def __getattr__(self, name: str) -> Any:
        """Looked up each time: TensorFlow swaps some of its functions while ops are listened to."""
        try:
            return getattr(self.module, name)
        except AttributeError:
            raise MovedError(f"{self._name}.{name}") from None


@contextmanager
def if_possible(make: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """For a hook that a check can do without."""
    with ExitStack() as stack:
        with suppress(MovedError):
            stack.enter_context(make())
        yield


def or_else(public: Callable[..., Any]) -> Callable[[F], F]:
    """For a shortcut that only saves time."""

    def decorate(shortcut: F) -> F:
        @functools.wraps(shortcut)
        def either(*args: Any) -> Any:
            try:
                return shortcut(*args)
            except (MovedError, AttributeError):
                return public(*args)

        return cast(F, either)

    return decorate
