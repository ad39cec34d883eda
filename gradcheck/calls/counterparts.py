"""Another function on a call's arguments: a reference, or a copy in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.choice import framework_of
from gradcheck.calls.engine import Engine
from gradcheck.errors import UsageError, first_line
from gradcheck.fatal import passing_over
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Keep, Leaf
from gradcheck.frameworks.keras.private import sublayers
from gradcheck.frameworks.modules import KERAS_LAYERS, layer_of
from gradcheck.numerics.layout import Array, widen
from gradcheck.program.program import Trait
from gradcheck.settings import NARROW

_REMEDY = "pass a float32 version of the function as `reference`"


class NoCopyError(Exception):
    """The function cannot be run in float32."""


@contextmanager
def counterpart(
    call: Call, fn: Any, cast: Callable[[Array], Array] | None = None, framework: str | None = None
) -> Iterator[Call]:
    """`fn` on the same arguments, with leaves and outputs in the same order."""
    __tracebackhide__ = True
    call.state.restore()
    arguments = call.cast_arguments(cast) if cast else call.arguments({})
    framework = framework or framework_of(None, fn, usual=call.framework.name)
    foreign = framework != call.framework.name
    args, kwargs = nests.detached(arguments) if foreign else arguments
    own_stream = bool(call.state.streams)
    with bind(fn, args, kwargs, own_stream=own_stream, framework=framework) as other:
        other.leaves, other.draws = _matched(call, other), None if foreign else call.draws
        if len(other.outputs) != len(call.outputs) or not call.with_losses:
            for each in (call, other):
                each.drop_losses("the reference has other ones")
        shapes = [[output.shape for output in each.outputs] for each in (other, call)]
        if shapes[0] != shapes[1]:
            raise UsageError(
                f"reference returns shapes {shapes[0]} and fn {shapes[1]}: they must match"
            )
        yield other


def _matched(call: Call, other: Call) -> list[Leaf]:
    """Its weights are the call's own, or stand in for them one by one. A port's stand in for none,
    as frameworks lay a weight out in different ways."""
    matched = dict(zip(call.candidates, other.candidates, strict=True))
    if other.framework is not call.framework:
        return [matched.get(leaf, leaf) for leaf in call.leaves]
    shared = {id(leaf.variable): leaf for leaf in other.weights}
    own = {id(leaf.variable) for leaf in call.weights}
    spare = [leaf for leaf in other.weights if id(leaf.variable) not in own]
    for leaf in dict.fromkeys(call.weights + call.leaves):
        fits = (w for w in spare if w.value.shape == leaf.value.shape)
        match = matched.get(leaf) or shared.get(id(leaf.variable)) or next(fits, None)
        if match is None:  # the other function does not read it: its gradient is zero
            other.state.add([leaf.variable])
        spare = [weight for weight in spare if weight is not match]
        matched[leaf] = match or leaf
    return [matched[leaf] for leaf in call.leaves]


def _on_arrays(reference: Any) -> Any:
    @functools.wraps(reference, updated=())
    def in_numpy(*args: Any, **kwargs: Any) -> Any:
        given, named = nests.detached((args, kwargs))
        return reference(*given, **named)

    return in_numpy


def _returns_arrays(call: Call) -> bool:
    returned = [leaf for _, leaf in nests.leaves(call.raw(), "")]
    call.state.restore()
    return any(isinstance(leaf, np.ndarray | np.inexact | float | complex) for leaf in returned)


@contextmanager
def as_reference(call: Call, reference: Any) -> Iterator[tuple[Call, bool]]:
    """With whether it is written in NumPy. Then it gets arrays, in float64 if it takes them."""
    __tracebackhide__ = True
    on_arrays = functools.partial(counterpart, call, _on_arrays(reference))
    with ExitStack() as stack:
        try:
            other = stack.enter_context(counterpart(call, reference))
            in_numpy = _returns_arrays(other)
        except (AttributeError, TypeError, IndexError, RuntimeError) as error:  # no array
            try:
                other, in_numpy = stack.enter_context(on_arrays(None, call.framework.name)), True
            except (AttributeError, TypeError):
                raise error from None
        if in_numpy:
            with passing_over(call.framework.kernels.cannot_run):
                other = stack.enter_context(on_arrays(widen, call.framework.name))
        yield other, in_numpy


def narrow_dtype(call: Call) -> str | None:
    """The 16-bit type among the call's leaves, outputs and layers, if there is one."""
    names = [array.dtype.name for array in (*(leaf.value for leaf in call.leaves), *call.outputs)]
    if (layer := layer_of(call.fn)) is not None:
        names += [part.compute_dtype for part in sublayers(layer)]
    return next((name for name in names if name in NARROW), None)


def computes_in(call: Call) -> set[str]:
    """The 16-bit types of the forward pass. Casting an argument up is no such work."""
    (engine := Engine(call)).wanted = []
    program = engine.record(engine.point, [], Keep(0)).program
    working = [op for op in program.ops if not op.has(Trait.COPIES)]
    used = [k for op in working for k in op.outputs]
    used += [k for op in working if not op.has(Trait.CASTS) for k in op.inputs]
    return {str(program.values[k].dtype) for k in (*used, *program.outputs)} & set(NARROW)


def _to_float32(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in NARROW else array


def _in_float32(call: Call) -> Any:
    kind = call.framework.modules if layer_of(call.fn) is None else KERAS_LAYERS
    return kind.in_float32(call.fn)


@contextmanager
def widened(call: Call, reference: Any = None) -> Iterator[Call]:
    """A float32 copy of a call, on the same (already rounded) values."""
    __tracebackhide__ = True
    if reference is not None:
        with counterpart(call, reference, _to_float32) as copy:
            if copy.framework is not call.framework:
                call.leaves = [leaf for leaf in call.leaves if leaf not in copy.leaves]
                copy.leaves = [leaf for leaf in copy.leaves if leaf in copy.candidates]
            yield copy
        return
    with ExitStack() as stack:
        try:
            call.state.restore()
            bound = counterpart(call, _in_float32(call), _to_float32, call.framework.name)
            still_narrow = computes_in(copy := stack.enter_context(bound))
        except call.framework.kernels.cannot_run() as error:
            why = first_line(error, 160)
            raise NoCopyError(f"fn cannot run in float32 ({why}): {_REMEDY}") from error
        if still_narrow:
            raise NoCopyError(f"fn still computes in 16 bits on float32 arguments: {_REMEDY}")
        yield copy
