"""Routes one thread's calls of a framework's function through a hook, for a while."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from gradcheck.frameworks.moved import MovedError

# A check assigns to variables and puts them back, so two at once would undo each other's work.
ONE_AT_A_TIME = threading.RLock()
_lock = threading.Lock()


@dataclass
class _Patch:
    """One attribute that is replaced, for as long as any thread has a hook on it."""

    original: Any
    function: Any  # that calls it
    inherited: bool  # the owner is a class that has no such attribute of its own
    users: int = 0


_patches: dict[tuple[Any, str], _Patch] = {}
_handlers: dict[tuple[Any, str], ContextVar[Any]] = {}


@contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Routes this thread's calls of `owner.name` through `around(original, *args, **kwargs)`.

    Other threads get the original, unless they run in a copy of this thread's context. A class
    method is handed its class first, and a property is read through `around(original, instance)`.
    """
    key = owner, name
    with _lock:
        if key not in _handlers:
            _handlers[key] = ContextVar(name, default=None)
        if key not in _patches:
            _patches[key] = _install(owner, name, _handlers[key])
        patch, handler = _patches[key], _handlers[key]
        patch.users += 1
    token = handler.set(functools.partial(around, handler.get() or patch.function))
    try:
        yield
    finally:
        handler.reset(token)
        with _lock:
            patch.users -= 1
            if not patch.users:
                del _patches[key]
                delattr(owner, name) if patch.inherited else setattr(owner, name, patch.original)


@contextmanager
def all_of(contexts: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def _install(owner: Any, name: str, handler: ContextVar[Any]) -> _Patch:
    if not hasattr(owner, name):
        within = f"{owner.__module__}." if isinstance(owner, type) else ""
        raise MovedError(f"{within}{owner.__name__}.{name}")
    found = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    patch = _Patch(found, found, name not in vars(owner))

    def routed(*args: Any, **kwargs: Any) -> Any:
        return (handler.get() or patch.function)(*args, **kwargs)

    routed.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph must leave it alone
    stand_in: Any = routed
    if isinstance(found, classmethod | types.ClassMethodDescriptorType):
        patch.function = lambda cls, *args, **kwargs: found.__get__(None, cls)(*args, **kwargs)
        stand_in = classmethod(routed)
    elif inspect.isdatadescriptor(found):
        descriptor: Any = found
        patch.function, stand_in = descriptor.__get__, property(routed, descriptor.__set__)
    elif isinstance(owner, type):
        patch.function = getattr(owner, name)
    setattr(owner, name, stand_in)
    return patch
