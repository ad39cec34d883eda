"""What differs between Keras 3 and Keras 2 (`tf_keras`), which is used only if it is loaded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from gradcheck.autodiff.patching import patched
from gradcheck.errors import UsageError


def layer_classes() -> tuple[type[Any], ...]:
    legacy = getattr(sys.modules.get("tf_keras"), "layers", None)
    return (keras.Layer,) if legacy is None else (keras.Layer, legacy.Layer)


def is_layer(value: Any) -> bool:
    return isinstance(value, layer_classes())


def layer_of(fn: Any) -> Any:
    """The layer that `fn` is, or is a method or partial application of; else None."""
    if isinstance(fn, functools.partial):
        return layer_of(fn.func)
    owner = getattr(fn, "__self__", fn)
    return owner if is_layer(owner) else None


def require_tensorflow_backend() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"Keras is using its {backend} backend, whose layers TensorFlow cannot differentiate: "
            "set KERAS_BACKEND=tensorflow before Keras is imported"
        )


@contextmanager
def added_losses() -> Iterator[list[Any]]:
    """The tensors that layers pass to `add_loss`, unless they belong to an inner graph."""
    found: list[Any] = []
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def add_loss(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        for loss in tf.nest.flatten([args, kwargs]):
            own = isinstance(loss, tf.Tensor) and getattr(loss, "graph", None) is graph
            found.extend([loss] if own and loss.dtype.is_floating else [])
        return original(layer, *args, **kwargs)

    with ExitStack() as stack:
        for kind in layer_classes():
            stack.enter_context(patched(kind, "add_loss", add_loss))
        yield found
