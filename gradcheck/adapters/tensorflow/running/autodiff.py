"""TensorFlow's reverse and forward modes, and its tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.tape import AbstractGradientTape, dense
from gradcheck.adapters.tensorflow.private import identity, with_autograph
from gradcheck.frameworks.engine import BoundCall, Engine, Function


def vjp(
    function: Callable[[Sequence[Any]], list[Any]],
    sources: Sequence[Any],
    cotangents: Sequence[Any],
    backend: str = "eager",
    wanted: Sequence[int] | None = None,
    inner: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Outputs, and the gradient to each source: None where there is none, or it is not wanted.

    Unless it is `inner`, a gradient may stay sparse.
    """
    positions = range(len(sources)) if wanted is None else wanted
    if not positions:  # even under a tape, a graph may raise for a gradient that it lacks
        return list(map(identity, function(sources))), [None] * len(sources)
    with AbstractGradientTape(use_tape=backend != "graph" or tf.executing_eagerly()) as tape:
        tape.watch([sources[k] for k in positions])
        # A target that is also a source, or is listed twice, needs a tensor of its own.
        outputs = [identity(output) for output in function(sources)]
    targets = [y for y in outputs if y.dtype.is_floating or y.dtype.is_complex]
    found = tape.gradient(targets, [sources[k] for k in positions], cotangents)
    gradients = dict(zip(positions, map(dense, found) if inner else found, strict=True))
    return outputs, [gradients.get(k) for k in range(len(sources))]


dense_vjp = functools.partial(vjp, inner=True)


def jvp(
    function: Function, sources: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    with tf.autodiff.ForwardAccumulator(list(sources), list(tangents)) as accumulator:
        outputs = function(sources)
    return outputs, [dense(accumulator.jvp(output)) for output in outputs]


def converted(value: Any) -> Any:
    """A tensor, from whatever TensorFlow's own functions take for one."""
    return tf.convert_to_tensor(np.array(value) if isinstance(value, np.ndarray) else value)


def sparse(rows: Any, values: Any, shape: tuple[int, ...]) -> Any:
    """The tensor for a matrix of SciPy's, whose entries stand in `rows` of two indices."""
    return tf.sparse.reorder(tf.SparseTensor(rows, values, shape))


def compiled(engine: Engine, tensors: list[Any], vectors: list[Any]) -> Any:
    call, jit = engine.function.root, engine.backend == "xla"
    return trace(call, engine.differentiate, [tensors, vectors], jit)


def trace(call: BoundCall, body: Callable[..., Any], inputs: list[Any], jit: bool = False) -> Any:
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
