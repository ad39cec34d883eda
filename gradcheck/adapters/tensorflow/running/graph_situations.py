"""Calls a function as a graph, as real programs do: with unknown shapes, vectorized or saved."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.tape import dense
from gradcheck.adapters.tensorflow.binding.tensors import is_differentiable
from gradcheck.adapters.tensorflow.failures import cannot_run
from gradcheck.adapters.tensorflow.running.autodiff import dense_vjp, trace
from gradcheck.adapters.tensorflow.running.situations import Setup
from gradcheck.calls.engine import passed_user_code, sources_of
from gradcheck.calls.runs import or_zeros, state_variables
from gradcheck.calls.situations import Arrays, NotApplicableError, Situation
from gradcheck.errors import first_line
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.nests import to_numpy
from gradcheck.numerics.layout import Array
from gradcheck.numerics.sampling import random_like


def _require_repeatable(setup: Setup) -> None:
    if setup.call.draws and setup.call.draws.first:
        raise NotApplicableError("a graph would draw other numbers from the global random stream")


def dynamic_shapes(setup: Setup) -> Iterator[Situation]:
    """With as many unknown axes as the forward pass can take."""
    _require_repeatable(setup)
    call, fixed = setup.call, setup.call.fixed_arrays
    # The axes that are unknown, and whether those of integer arrays are too.
    levels = [(slice(None), True), (slice(-1), True), (slice(1), True), (slice(1), False)]

    def run(unknown: slice, integers: bool, backward: bool) -> list[Array]:
        def spec(tensor: Any) -> Any:
            axes = range(tensor.shape.rank)
            tokens = unknown.stop == -1 and not is_differentiable(tensor.dtype)  # have no channels
            hidden = axes if tokens else axes[unknown] or axes[:1]
            shape = [None if axis in hidden else n for axis, n in enumerate(tensor.shape)]
            return tf.TensorSpec(shape, tensor.dtype)

        def body(tensors: list[Any], others: dict[str, Any]) -> Any:
            sources, vectors = sources_of(call.leaves, tensors), map(tf.constant, setup.cotangents)
            with call.given.replaced(others):
                return dense_vjp(call, sources, list(vectors)) if backward else (call(sources), [])

        inputs = [setup.engine.load(setup.point), fixed if integers else {}]
        outputs, found = trace(call, body, tf.nest.map_structure(spec, inputs))(*inputs)
        return setup.gathered(outputs, found) if backward else []

    for level in levels[is_layer(call.fn) :]:  # a layer is built for its last axis
        try:
            found = run(*level, backward=True)
        except cannot_run() as error:
            why = first_line(error, 160)
            if passed_user_code(error) and _runs(run, *level, False) and _has_a_graph(setup):
                yield setup.like_plain(_raising(error))
                return
        else:
            yield setup.like_plain(found.copy)
            return
    raise NotApplicableError(f"it cannot be traced with unknown shapes ({why})")


def _runs(action: Callable[..., Any], *args: Any) -> bool:
    try:
        action(*args)
    except cannot_run():
        return False
    return True


def _has_a_graph(setup: Setup) -> bool:
    """Whether the backward pass can be traced when every shape is known."""
    inputs = [setup.engine.load(setup.point), list(map(tf.constant, setup.cotangents))]
    return _runs(trace, setup.call, setup.engine.differentiate, inputs)


def _raising(error: BaseException) -> Callable[[], list[Array]]:
    def again() -> list[Array]:
        raise error

    return again


def jacobian_rows(setup: Setup) -> Iterator[Situation]:
    """`tape.jacobian` of two weighted sums of the outputs, so that its size is no obstacle."""
    call, count = setup.call, len(setup.cotangents)
    cotangents = [*setup.cotangents, *random_like(call.outputs, setup.rng)]

    def weighted(outputs: Sequence[Any], vectors: Arrays) -> Any:
        terms = (tf.math.real(y * np.conj(u)) for y, u in zip(outputs, vectors, strict=True))
        return sum(tf.reduce_sum(tf.cast(term, tf.float64)) for term in terms)

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        rows = (
            setup.plain(point, vectors)[count:]
            for vectors in (cotangents[:count], cotangents[count:])
        )
        return [gradient for row in rows for gradient in row]

    sources = setup.sources(setup.point)
    with _within_tensorflows_limits("tape.jacobian"):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = call(sources)
            sums = tf.stack(
                [weighted(outputs, cotangents[:count]), weighted(outputs, cotangents[count:])]
            )
        found = tape.jacobian(sums, sources)
    rows = or_zeros(
        [g if g is None else dense(g)[k] for k in (0, 1) for g in found], setup.point * 2
    )
    yield Situation(setup.slots[count:] * 2, rows.copy, expected, setup.point, cotangents)


def vectorized_map(setup: Setup) -> Iterator[Situation]:
    """Over two examples, each of which is a whole set of arguments."""
    _require_repeatable(setup)
    call, count = setup.call, len(setup.cotangents)
    is_input = [leaf.variable is None for leaf in call.leaves]
    cotangents = [*setup.cotangents, *random_like(call.outputs, setup.rng)]
    setup.engine.values(setup.point)
    for variable in state_variables(call).values():
        if not np.array_equal(to_numpy(variable), call.state.saved_value(variable)):
            raise NotApplicableError("tf.vectorized_map has no order for its updates of state")

    def expected(point: Arrays, cotangents: Arrays) -> list[Array]:
        one = setup.plain(point, cotangents[:count])
        other = setup.plain(setup.other_inputs(point), cotangents[count:])
        parts = zip(one, other, [True] * count + is_input, strict=True)
        return [np.stack([a, b]) if apart else np.asarray(a + b) for a, b, apart in parts]

    pairs = zip(setup.point, setup.other_inputs(setup.point), is_input, strict=True)
    stacked = [tf.stack([a, b]) for a, b, apart in pairs if apart]
    vectors = [tf.stack(pair) for pair in zip(cotangents[:count], cotangents[count:], strict=True)]

    def mapped(_: Any) -> list[Any]:
        one = lambda e: call(sources_of(call.leaves, e[1:]))  # noqa: E731
        return list(tf.vectorized_map(one, [tf.range(2), *stacked], warn=False))

    setup.engine.load(setup.point)
    with _within_tensorflows_limits("tf.vectorized_map"):
        outputs, found = dense_vjp(mapped, sources := sources_of(call.leaves, stacked), vectors)
    actual = or_zeros([*outputs, *found], [to_numpy(t) for t in (*outputs, *sources)])
    yield Situation(setup.slots, actual.copy, expected, setup.point, cotangents)


@contextmanager
def _within_tensorflows_limits(what: str) -> Iterator[None]:
    try:
        yield
    except cannot_run() as error:
        raise NotApplicableError(f"{what} cannot run it ({first_line(error, 160)})") from error


def saved_model(setup: Setup) -> Iterator[Situation]:
    _require_repeatable(setup)
    call, module = setup.call, tf.Module()
    tensors, variables = setup.engine.load(setup.point), list(call.state.variables.values())
    with _within_tensorflows_limits("tf.function"):
        module.run = trace(call, lambda *given: call(sources_of(call.leaves, given)), tensors)
    module.state, handles = variables, {id(variable.handle) for variable in variables}
    if any(t.dtype == tf.resource and id(t) not in handles for t in module.run.captured_inputs):
        raise NotApplicableError("it uses a table or another resource that only its owner can save")
    position = {id(variable): k for k, variable in enumerate(variables)}

    def actual() -> list[Array]:
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder, signatures={})
            loaded, rest = tf.saved_model.load(folder), iter(tensors)
        sources = [
            next(rest) if leaf.variable is None else loaded.state[position[id(leaf.variable)]]
            for leaf in call.leaves
        ]
        vectors = list(map(tf.constant, setup.cotangents))
        return setup.gathered(*dense_vjp(lambda _: loaded.run(*tensors), sources, vectors))

    yield setup.like_plain(actual)
