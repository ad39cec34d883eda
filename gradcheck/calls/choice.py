"""Decides which framework a call belongs to."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gradcheck.errors import UsageError, require_choice
from gradcheck.frameworks import loading, nests
from gradcheck.frameworks.discovery import packages_used
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.modules import is_module, module_of
from gradcheck.frameworks.protocol import Framework
from gradcheck.settings import BACKENDS, BACKENDS_OF, FRAMEWORKS


def framework_of(asked: str | None, fn: Any, arguments: Any = (), usual: str | None = None) -> str:
    """That of the tensors and modules; else the one `asked` for; else the one that `fn` is written
    in; else the `usual` one, Keras's back end, or the first that is installed."""
    __tracebackhide__ = True
    if asked is not None:
        require_choice("framework", asked, FRAMEWORKS)
    hints = {asked: f"framework={asked!r} is given"} if asked else {}
    for path, value in [("fn", module_of(fn)), *nests.leaves(arguments, "args")]:
        holds = nests.is_array(value) or nests.is_variable(value) or is_module(value)
        if holds and (owner := loading.owner(value)) is not None:
            through = " (Keras's back end, which KERAS_BACKEND sets)" if is_layer(value) else ""
            what = "fn" if path == "fn" else "an argument"
            hints.setdefault(owner.name, f"{what} belongs to {owner.title}{through}")
    if len(hints) > 1:
        raise UsageError(
            f"{', but '.join(hints.values())}: keep one call to one framework. NumPy arrays suit "
            "all of them, and only `reference` may be written in another"
        )
    return next(iter(hints), None) or _written_in(fn, usual)


def _written_in(fn: Any, usual: str | None) -> str:
    keras = loading.keras_backend()
    default = usual or (keras if keras in FRAMEWORKS else None) or loading.usual_framework()
    if all(name == default or name not in sys.modules for name in FRAMEWORKS):
        return default
    used = packages_used(fn)
    if "keras" in used and keras in FRAMEWORKS and usual not in used:
        return str(keras)
    return next((name for name in (default, *FRAMEWORKS) if name in used), default)


def choose(asked: str | None, fn: Any, arguments: Any = ()) -> Framework:
    __tracebackhide__ = True
    return loading.load(framework_of(asked, fn, arguments))


def require_backends(framework: str, backends: Iterable[str], option: str = "backend") -> None:
    for backend in backends:
        require_choice(option, backend, BACKENDS)
        if backend not in (own := BACKENDS_OF[framework]):
            raise UsageError(
                f"{option}={backend!r} has no meaning in {framework}: "
                f"use one of {', '.join(map(repr, own))}"
            )
