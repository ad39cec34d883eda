"""Writes the program that shows a wrong entry with plain TensorFlow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradcheck.autodiff import nests
from gradcheck.autodiff.backends import Derivative
from gradcheck.autodiff.call import LOSS, Call, Program
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.errors import UsageError
from gradcheck.numerics.outcome import Fault
from gradcheck.reproduce.emitter import Emitter, UnwritableError, Verbatim
from gradcheck.result import Finding
from gradcheck.text import format_entry, printable

_RESERVED = (
    "inputs upstream call added_losses derivative_1 derivative_2 "
    "weighted autodiff moved step sources output tape "
    "outputs k change gradient tangents accumulator own seeds found target dense expected"
)
_CALL = """\
def call(sources, target={fn}):
{start}    output = target({arguments})
    return [{outputs}]
"""
_LOSSES = """\
added_losses = []
keras.Layer.add_loss = lambda layer, loss: added_losses.extend(tf.nest.flatten(loss))
"""
_INNER = {
    "reverse": """\
    with tf.GradientTape() as tape:
        tape.watch(own)
        outputs = [tf.identity(y) for y in {below}(own, *target)]
    found = tape.gradient(outputs, own, seeds, unconnected_gradients="zero")
""",
    "forward": """\
    with tf.autodiff.ForwardAccumulator(own, seeds) as accumulator:
        outputs = {below}(own, *target)
    found = accumulator.jvp(outputs, unconnected_gradients="zero")
""",
}
_DERIVATIVE = """\
def {name}(sources, *target):
    own, seeds = sources[:{count}], sources[{count}:]
{inner}    return [tf.convert_to_tensor(g) for g in found]
"""
_OUTER = {
    "reverse": """\
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = [tf.identity(y) for y in {program}(sources, *target)]
    return tape.gradient(outputs, sources[k], upstream, unconnected_gradients="zero")
""",
    "graph": """\
    outputs = {program}(sources, *target)
    return tf.gradients(outputs, sources[k], upstream, unconnected_gradients="zero")[0]
""",
    "forward": """\
    with tf.autodiff.ForwardAccumulator(sources[k], tf.constant(change)) as accumulator:
        outputs = {program}(sources, *target)
    return accumulator.jvp(outputs, unconnected_gradients="zero")
""",
}
_SCRIPT = """\
# {title}
{definitions}


{functions}

def sources():
    restore()
    return [{sources}]


{fn}({first_arguments})  # builds layers
k = {position}
change = np.zeros({shape}, {dtype!r})
change[{index}] = {unit}
upstream = [np.zeros(y.shape, y.dtype.as_numpy_dtype) for y in {program}(sources())]
{upstream}
upstream = [tf.constant(u) for u in upstream]


def weighted(tensors, weights):
    pairs = zip(tensors, weights)
    return sum(np.vdot(np.asarray(w) + 0j, np.asarray(t) + 0j).real for t, w in pairs)


{decorator}def autodiff(sources, *target):
{outer}

def slope(*target):
    found = autodiff(sources(), *target)
{slope}


def moved(step):
    inputs = sources()
    if isinstance(inputs[k], tf.Variable):
        inputs[k].assign_add(step * change)
    else:
        inputs[k] += step * change
    return weighted({program}(inputs), upstream)


print({entry!r})
{expected}
print("autodiff ", slope() / {weight!r})
"""
_SLOPE = {
    "reverse": """\
    gradient = tf.convert_to_tensor(found).numpy()
    if gradient.shape != change.shape or gradient.dtype != change.dtype:
        print("the gradient is", gradient.dtype, gradient.shape, "not", change.dtype, change.shape)
        return float("nan")
    return gradient[{index}].{part}""",
    "forward": "    return weighted(found, upstream)",
}
_DECORATORS = {"eager": "", "xla": "@tf.function(jit_compile=True)\n"}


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
    problem: FlatProblem,
    backend: str,
    finding: Finding,
    fault: Fault | None,
    reference: Program | None,
) -> str:
    program, call = problem.program, problem.program.root
    emitter = Emitter(call.state, reserved=_RESERVED + " slope")
    fn = emitter.function(call.fn)
    sources = [
        emitter.expression(leaf.variable, "weight")
        if leaf.variable is not None
        else f"tf.constant({emitter.expression(leaf.value)})"
        for leaf in program.leaves
    ]
    adds_losses = any(name.startswith(LOSS) for name in call.output_names)
    functions = ["import keras\n\n" + _LOSSES] * adds_losses + [
        _CALL.format(
            fn=fn,
            start="    added_losses.clear()\n" * adds_losses,
            arguments=_arguments(call, emitter, "sources"),
            outputs=", ".join(_dense_outputs(call)),
        )
    ]
    name = _define_derivatives(program, functions)
    position = [leaf.name for leaf in program.leaves].index(finding.input)
    value, mode = program.leaves[position].value, "forward" if problem.forward_mode else "reverse"
    cotangent = np.ones(problem.outputs.size) if fault is None else fault.upstream
    if reference is None:
        step = _step(finding, value)
        expected = f"(moved({step!r}) - moved({-step!r})) / {2 * step * finding.upstream!r}"
    else:
        expected = f"slope({emitter.function(reference.root.fn)}) / {finding.upstream!r}"
    parts = {
        "first_arguments": _arguments(call, emitter, None),
        "upstream": "\n".join(_upstream(problem, cotangent, emitter)),
        "outer": _OUTER["graph" if (backend, mode) == ("graph", "reverse") else mode].format(
            program=name
        ),
        "slope": _SLOPE[mode].format(index=finding.input_index, part=finding.input_part or "real"),
        "expected": f"print({finding.labels[1]!r}, {expected})",
    }
    return _SCRIPT.format(
        title=printable(f"A wrong derivative of {call.name}: {finding.mode} mode, {backend}"),
        definitions=emitter.definitions(),
        functions="\n\n".join(functions),
        sources=", ".join(sources),
        fn=fn,
        position=position,
        shape=value.shape,
        dtype=value.dtype.name,
        index=finding.input_index,
        unit="1j" if finding.input_part == "imag" else "1",
        program=name,
        decorator=_DECORATORS.get(backend, "@tf.function\n"),
        entry=format_entry(finding),
        weight=finding.upstream,
        **parts,
    )


def _define_derivatives(program: Program, functions: list[str]) -> str:
    """Adds a function for each order of `program`, and returns the name of the highest."""
    if not isinstance(program, Derivative):
        return "call"
    inner = _INNER[program.mode].format(below=_define_derivatives(program.inner, functions))
    name = f"derivative_{program.order}"
    functions.append(_DERIVATIVE.format(name=name, count=len(program.inner.leaves), inner=inner))
    return name


def _arguments(call: Call, emitter: Emitter, sources: str | None) -> str:
    """The argument list, with the leaves taken from `sources`, or else written out."""
    places = {id(leaf): k for k, leaf in enumerate(call.leaves)}

    def fill(leaf: Any, like: Any, tensor: Any) -> Any:
        given = nests.with_values(like, tensor)
        if sources is None or id(leaf) not in places:
            return given
        text = f"{sources}[{places[id(leaf)]}]"
        if isinstance(given, type(tensor)):
            return Verbatim(text)
        method = "with_flat_values" if hasattr(given, "flat_values") else "with_values"
        return Verbatim(f"{emitter.expression(given)}.{method}({text})")

    args, kwargs = call.filled(fill)
    named = [f"**{emitter.expression(kwargs)}"] if kwargs else []
    return ", ".join([*map(emitter.expression, args), *named])


def _dense_outputs(call: Call) -> list[str]:
    return [name + call.output_accessors.get(name, "") for name in call.output_names]


def _upstream(problem: FlatProblem, cotangent: Any, emitter: Emitter) -> list[str]:
    lines = []
    for k, part in enumerate(problem.outputs.unpack(cotangent)):
        if np.count_nonzero(part) == 1:
            index = tuple(map(int, np.unravel_index(np.abs(part).argmax(), part.shape)))
            lines.append(f"upstream[{k}][{index}] = {part[index].item()!r}")
        elif part.any():
            lines.append(f"upstream[{k}] = {emitter.expression(part)}")
    return lines


def _step(finding: Finding, value: Any) -> float:
    """A step at which a plain central difference is close to the measured slope."""
    gap = abs(finding.analytic - finding.numeric)
    if finding.steps and np.isfinite(gap):
        return min(finding.steps, key=lambda point: abs(point[1] - gap))[0]
    size = abs(value[finding.input_index]) if value.size else 0.0
    return float(np.finfo(value.dtype).eps ** (1 / 3) * (size or 1.0))
