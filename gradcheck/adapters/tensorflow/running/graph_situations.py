"""Calls a function as a graph, as real programs do: with unknown shapes, vectorized or saved."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from gradcheck.adapters.tensorflow.binding.tensors import is_differentiable
from gradcheck.adapters.tensorflow.failures import cannot_run
from gradcheck.adapters.tensorflow.running.autodiff import dense_vjp, trace
from gradcheck.calls import contexts
from gradcheck.calls.engine import passed_user_code, sources_of
from gradcheck.calls.situations import NotApplicableError, OfSources, Setup, Situation
from gradcheck.errors import first_line
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.numerics.layout import Array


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
                yield setup.giving(_raising(error))
                return
        else:
            yield setup.giving(found.copy)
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


def vectorized_map(setup: Setup) -> Iterator[Situation]:
    def vmap(one: OfSources, stacked: list[Any]) -> Any:
        return tf.vectorized_map(lambda each: one(each[1:]), [tf.range(2), *stacked], warn=False)

    _require_repeatable(setup)
    yield from contexts.mapped_examples(setup, "tf.vectorized_map", vmap)


def saved_model(setup: Setup) -> Iterator[Situation]:
    _require_repeatable(setup)
    call, module = setup.call, tf.Module()
    tensors, variables = setup.engine.load(setup.point), list(call.state.variables.values())
    with setup.unless_refused("tf.function cannot run it"):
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

    yield setup.giving(actual)
