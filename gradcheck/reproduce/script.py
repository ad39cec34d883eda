"""Writes the program that shows a wrong entry with its framework alone."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradcheck.calls.call import LOSS, BoundFunction, Call
from gradcheck.calls.engine import Derivative, Engine
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.emitter import Emitter, UnwritableError, Verbatim
from gradcheck.numerics.layout import Array, epsilon, widen
from gradcheck.results.message import format_entry
from gradcheck.results.result import Finding
from gradcheck.text import printable

_RESERVED = (
    "inputs upstream call added_losses derivative_1 derivative_2 weighted autodiff moved step "
    "sources output k change gradient own vectors found target slope tensor numbers shift reverse "
    "forward outer weights function"
)
_CALL = """\
def call(sources, target={fn}):
{start}    output = target({arguments})
    return [{outputs}]
"""
_LOSSES = """\
import keras

added_losses = []
keras.Layer.add_loss = lambda layer, loss: added_losses.extend(keras.tree.flatten(loss))
"""
_DERIVATIVE = """\
def {name}(sources, *target):
    return {mode}(lambda own: {below}(own, *target), sources[:{count}], sources[{count}:])
"""
_SCRIPT = """\
# {title}
{definitions}


{functions}

def sources():
    restore()
    return [{sources}]


{fn}({first_arguments})  # builds layers
k = {position}
change = np.zeros_like(numbers(sources()[k]))
change[{index}] = {unit}
upstream = [np.zeros_like(numbers(y)) for y in {program}(sources())]
{upstream}


def weighted(tensors):
    pairs = zip(tensors, upstream)
    return sum(np.vdot(u.astype(complex), numbers(t).astype(complex)).real for t, u in pairs)


{decorator}def autodiff(inputs, vectors, *target):
    def function(own):
        return {program}([*inputs[:k], *own, *inputs[k + 1 :]], *target)

    return {outer}(function, [inputs[k]], vectors)


def slope(*target):
{slope}


def moved(step, *target):
    inputs = sources()
    shift(inputs, k, (step * change).astype(change.dtype))
    return weighted({program}(inputs, *target))


print({entry!r})
print({label!r}, {expected})
print("autodiff ", slope() / {weight!r})
"""
_SLOPE = {
    "reverse": """\
    gradient = numbers(autodiff(sources(), [tensor(u) for u in upstream], *target)[0])
    if gradient.shape != change.shape or gradient.dtype != change.dtype:
        print("the gradient is", gradient.dtype, gradient.shape, "not", change.dtype, change.shape)
        return float("nan")
    return complex(gradient.astype(complex)[{index}]).{part}""",
    "forward": "    return weighted(autodiff(sources(), [tensor(change)], *target))",
}


@contextlib.contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except UnwritableError as error:
        raise UsageError(
            f"no script can be written, as {error}. Define fn at the top level of a module"
        ) from None


@_explaining_refusals()
def reproduction(
    engine: Engine,
    finding: Finding,
    upstream: list[Array] | None,
    reference: tuple[BoundFunction, bool] | None,
) -> str:
    """`reference` comes with whether its values are differenced."""
    program, call, mode = engine.function, engine.function.root, engine.mode
    orders = _orders_of(program)
    if reference and reference[0].root.framework is not call.framework:
        reference = None  # the slope stands in for a port
    emitter = call.framework.emitter_class(call.state, reserved=_RESERVED)
    fn, dialect = emitter.function(call.fn), emitter.dialect
    sources = [emitter.source_of_leaf(leaf) for leaf in program.leaves]
    bodies = {each: getattr(dialect, each) for each in (mode, *(order.mode for order in orders))}
    if special := dialect.special.get((engine.backend, mode)):
        bodies["outer"] = special
    functions = [f"def {name}(function, own, vectors):\n{body}" for name, body in bodies.items()]
    functions += [dialect.helpers, *_call_functions(call, orders, emitter, fn)]
    position = [leaf.name for leaf in program.leaves].index(finding.input)
    cotangent = upstream or [np.ones_like(y) for y in program.outputs]
    if reference is None or reference[1]:
        step_size = _step_size(
            Engine(reference[0] if reference else program), finding, position, cotangent
        )
        target = f", {emitter.function(inspect.unwrap(reference[0].root.fn))}" if reference else ""
        moves = f"moved({step_size!r}{target}) - moved({-step_size!r}{target})"
        expected = f"({moves}) / {2 * step_size * finding.upstream!r}"
    else:
        expected = f"slope({emitter.function(reference[0].root.fn)}) / {finding.upstream!r}"
    decorator = dialect.decorators.get(engine.backend)
    return _SCRIPT.format(
        title=printable(
            f"A wrong derivative of {call.name}: {finding.mode} mode, {engine.backend}"
        ),
        first_arguments=_arguments(call, emitter, None),
        upstream="\n".join(_upstream(cotangent, emitter)),
        definitions=emitter.definitions(),
        functions="\n\n".join(functions),
        sources=", ".join(sources),
        fn=fn,
        position=position,
        index=finding.input_index,
        unit="1j" if finding.input_part == "imag" else "1",
        program=f"derivative_{len(orders)}" if orders else "call",
        decorator=f"{decorator}\n" if decorator else "",
        outer="outer" if special else mode,
        slope=_SLOPE[mode].format(index=finding.input_index, part=finding.input_part or "real"),
        entry=format_entry(finding),
        label=finding.labels[1],
        expected=expected,
        weight=finding.upstream,
    )


def _orders_of(program: BoundFunction) -> list[Derivative]:
    """The derivatives that a function is made of, from the first."""
    if isinstance(program, Derivative):
        return [*_orders_of(program.inner), program]
    if program is not program.root:
        raise UsageError(
            "no script can be written with ops taken at their word: `blame` names the faulty "
            "one, so check that alone"
        )
    return []


def _call_functions(call: Call, orders: list[Derivative], emitter: Emitter, fn: str) -> list[str]:
    adds_losses = any(name.startswith(LOSS) for name in call.output_names)
    clearing = "    added_losses.clear()\n" if adds_losses else ""
    own = _CALL.format(
        fn=fn,
        start=clearing + emitter.start_of_call(call.leaves),
        arguments=_arguments(call, emitter, "sources"),
        outputs=", ".join(name + call.output_accessors.get(name, "") for name in call.output_names),
    )
    names = ["call", *(f"derivative_{order.order}" for order in orders)]
    above = [
        _DERIVATIVE.format(name=name, mode=order.mode, below=below, count=len(order.inner.leaves))
        for order, below, name in zip(orders, names, names[1:], strict=False)
    ]
    return [_LOSSES, own, *above] if adds_losses else [own, *above]


def _arguments(call: Call, emitter: Emitter, sources: str | None) -> str:
    """The argument list, with the leaves taken from `sources`, or else written out."""
    places = {id(leaf): k for k, leaf in enumerate(call.leaves)}

    def fill(leaf: Any, like: Any, tensor: Any) -> Any:
        if sources is None and id(leaf) in places:
            return Verbatim(emitter.source_for(like, emitter.source_of_leaf(leaf)))
        if id(leaf) in places:
            return Verbatim(emitter.source_for(like, f"{sources}[{places[id(leaf)]}]"))
        return nests.with_values(like, tensor)

    args, kwargs = call.given.filled(fill)
    named = [f"**{emitter.expression(kwargs)}"] if kwargs else []
    return ", ".join([*map(emitter.expression, args), *named])


def _upstream(cotangent: list[Array], emitter: Emitter) -> list[str]:
    lines = []
    for k, part in enumerate(cotangent):
        if np.count_nonzero(part) == 1:
            index = tuple(map(int, np.unravel_index(np.abs(part).argmax(), part.shape)))
            lines.append(f"upstream[{k}][{index}] = {part[index].item()!r}")
        elif part.any():
            lines.append(f"upstream[{k}] = {emitter.expression(part)}")
    return lines


def _step_size(engine: Engine, finding: Finding, position: int, cotangent: list[Array]) -> float:
    """The step size at which a plain central difference, in the function's own type, is nearest to
    the measured slope."""
    point, call = engine.point, engine.function.root
    value, eps = point[position], epsilon(point[position].dtype)
    size = float(abs(widen(value)[finding.input_index])) if value.size else 0.0
    unit = 2.0 ** math.ceil(math.log2(size)) if 0 < size < math.inf else 1.0
    step_sizes = [unit * 2.0**-k for k in range(-2, round(-math.log2(eps)))]
    usual = min(step_sizes, key=lambda step_size: abs(math.log(step_size / unit / eps ** (1 / 3))))

    def weighted(step_size: float) -> float:
        moved = widen(value).copy()
        moved[finding.input_index] += step_size * (1j if finding.input_part == "imag" else 1)
        outputs = engine.values(
            [*point[:position], moved.astype(value.dtype), *point[position + 1 :]]
        )
        pairs = zip(cotangent, outputs, strict=True)
        return sum(float(np.vdot(widen(u), widen(y)).real) for u, y in pairs)

    def miss(step_size: float) -> float:
        try:
            slope = (weighted(step_size) - weighted(-step_size)) / (
                2 * step_size * finding.upstream
            )
        except engine.kernels.outside_domain():
            return math.inf
        return gap if math.isfinite(gap := abs(slope - finding.numeric)) else math.inf

    if not value.size or not np.isfinite(finding.numeric):
        return usual
    with call.resumed(), np.errstate(all="ignore"):
        return min([usual, *step_sizes], key=miss)
