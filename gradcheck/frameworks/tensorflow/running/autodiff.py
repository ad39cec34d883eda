"""TensorFlow's reverse and forward modes, and its tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheck.calls.call import Call, Function
from gradcheck.frameworks.tensorflow.private import identity, with_autograph
from gradcheck.frameworks.tensorflow.running.tape import AbstractGradientTape, dense


def vjp(
    function: Callable[[Sequence[Any]], list[Any]],
    sources: Sequence[Any],
    cotangents: Sequence[Any],
    use_tape: bool = True,
    wanted: Sequence[int] | None = None,
    densify: Callable[[Any], Any] = dense,
) -> tuple[list[Any], list[Any]]:
    """Outputs, and the gradient to each source: None where there is none, or it is not wanted."""
    positions = range(len(sources)) if wanted is None else wanted
    if not positions:  # even under a tape, a graph may raise for a gradient that it lacks
        return list(map(identity, function(sources))), [None] * len(sources)
    with AbstractGradientTape(use_tape) as tape:
        tape.watch([sources[k] for k in positions])
        # A target that is also a source, or is listed twice, needs a tensor of its own.
        outputs = [identity(output) for output in function(sources)]
    targets = [y for y in outputs if y.dtype.is_floating or y.dtype.is_complex]
    found = tape.gradient(targets, [sources[k] for k in positions], cotangents)
    gradients = dict(zip(positions, found, strict=True))
    return outputs, [densify(gradients.get(k)) for k in range(len(sources))]


def jvp(
    function: Function, sources: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    with tf.autodiff.ForwardAccumulator(list(sources), list(tangents)) as accumulator:
        outputs = function(sources)
    return outputs, [dense(accumulator.jvp(output)) for output in outputs]


def trace(call: Call, body: Callable[..., Any], inputs: list[Any], jit: bool = False) -> Any:
    """A concrete function. AutoGraph is slow, so it is used only if the user's code needs it."""

    def attempt() -> Any:
        function = tf.function(lambda *a: body(*a), autograph=False, jit_compile=jit or None)
        return function.get_concrete_function(*inputs)

    try:
        return attempt()
    except (TypeError, NotImplementedError):  # a symbolic tensor met `if`, `len`, `range` or so
        original = call.fn
        call.fn = with_autograph(original)
        try:
            return attempt()
        finally:
            call.fn = original
