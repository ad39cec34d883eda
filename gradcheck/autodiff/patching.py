"""Stands between a thread and one function of TensorFlow or Keras, for a while."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
# For each patched function: the original, and each thread's handlers, outermost first.
_patches: dict[tuple[Any, str], tuple[Any, dict[int, list[Any]]]] = {}


@contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Routes this thread's calls of `owner.name` through `around(original, *args, **kwargs)`.

    Threads may enter and leave in any order, as the replicas of a strategy do.
    """
    thread = threading.get_ident()
    with _lock:
        if (owner, name) not in _patches:
            _patches[owner, name] = getattr(owner, name), defaultdict(list)
            setattr(owner, name, _router(*_patches[owner, name]))
        original, handlers = _patches[owner, name]
        handlers[thread].append(functools.partial(around, (handlers[thread] or [original])[-1]))
    try:
        yield
    finally:
        with _lock:
            handlers[thread].pop()
            if not any(handlers.values()):
                setattr(owner, name, _patches.pop((owner, name))[0])


def _router(original: Any, handlers: dict[int, list[Any]]) -> Callable[..., Any]:
    def routed(*args: Any, **kwargs: Any) -> Any:
        own = handlers.get(threading.get_ident())
        return (own[-1] if own else original)(*args, **kwargs)

    routed.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph must leave it alone
    return routed
