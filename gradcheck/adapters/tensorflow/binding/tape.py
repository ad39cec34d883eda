"""One interface over `tf.GradientTape` and graph-mode `tf.gradients`."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from gradcheck.errors import UsageError, require_choice


def unwrap(source: Any) -> Any:
    """The TensorFlow variable behind a Keras one, which tapes refuse; anything else as it is."""
    return source.value if isinstance(source, keras.Variable) else source


def dense(gradient: Any) -> Any:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient


class AbstractGradientTape:
    """Records with a tape, or, with `use_tape=False`, differentiates the enclosing graph."""

    def __init__(self, use_tape: bool = True, persistent: bool = False) -> None:
        self._tape = tf.GradientTape(persistent=persistent) if use_tape else None

    def __enter__(self) -> AbstractGradientTape:
        if self._tape is not None:
            self._tape.__enter__()
        elif tf.executing_eagerly():
            raise UsageError(
                "use_tape=False needs a graph: enter the tape inside a tf.function or "
                "tf.Graph().as_default(), or pass use_tape=True"
            )
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._tape is not None:
            self._tape.__exit__(*exception)

    def watch(self, sources: Any) -> None:
        """Marks a tensor, a variable or a nest of them for differentiation."""
        if self._tape is not None:
            self._tape.watch([unwrap(source) for source in tf.nest.flatten(sources)])

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = "none",
    ) -> Any:
        """The gradient of the sum of the targets, in the structure of `sources`."""
        unconnected = getattr(unconnected_gradients, "value", unconnected_gradients)
        require_choice("unconnected_gradients", unconnected, ("none", "zero"))
        targets = [unwrap(t) for t in tf.nest.flatten(target)]
        flat = [unwrap(source) for source in tf.nest.flatten(sources)]
        cotangents = None
        if output_gradients is not None:
            given = tf.nest.flatten(output_gradients) if tf.nest.is_nested(target) else None
            if given is None:
                wrapped = isinstance(output_gradients, list | tuple) and len(output_gradients) == 1
                wrapped = wrapped and hasattr(output_gradients[0], "shape")
                given = [output_gradients[0] if wrapped else output_gradients]
            if len(given) != len(targets):
                raise UsageError(
                    f"output_gradients has {len(given)} tensors for {len(targets)} targets: "
                    "pass one for each target"
                )
            cotangents = [
                g if g is None or tf.is_tensor(g) else tf.convert_to_tensor(g, t.dtype)
                for g, t in zip(given, targets, strict=True)
            ]
        differentiate = tf.gradients if self._tape is None else self._tape.gradient
        if self._tape is not None and len(targets) == len(flat) == 1:
            # A tape rebuilds each list that it is given, which costs as much as a small op.
            alone = targets[0], flat[0], cotangents and cotangents[0]
            gradients = [differentiate(*alone, unconnected_gradients=unconnected)]
        else:
            gradients = differentiate(targets, flat, cotangents, unconnected_gradients=unconnected)
        if type(sources) is list and not any(map(tf.nest.is_nested, sources)):
            return gradients  # packing costs as much as a small op's whole backward pass
        return tf.nest.pack_sequence_as(sources, gradients)
