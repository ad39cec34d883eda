"""Writes a short script for each cause, to paste into a report to TensorFlow or Keras."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradcheck.adapters.tensorflow.binding.state import TensorFlowState
from gradcheck.adapters.tensorflow.scripts.emitter import TensorFlowEmitter
from gradcheck.audit.catalogue import fault_cases
from gradcheck.audit.faults.shown import SCRIPTS
from gradcheck.audit.segments import UNINITIALISED
from gradcheck.calls.bind import bind
from gradcheck.errors import UsageError
from gradcheck.registry.cases import Case, run_case
from gradcheck.registry.declaration import KnownFault
from gradcheck.registry.drawing import cast
from gradcheck.registry.subject import is_factory, subject
from gradcheck.results.result import Finding
from gradcheck.settings import NARROW

_HEAD = "# {fault.fault_class}: {fault.reason}\n# Seen in {fault.versions}, on a CPU.\n"
_SCRIPT = """\
{definitions}


{gradient}def value(x):
{seeding}    return {value}


{decorator}def autodiff(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = value(x)
    return tape.gradient(y, x)


x = {x}
{comparison}"""
_GRADIENT = """\
def gradient({parameters}, upstream):
    with tf.GradientTape() as tape:
        tape.watch({source})
        y = {call}
    return tape.gradient(y, {source}, upstream, "zero")


"""
_SLOPES = """\
index = {index}
step = np.zeros(x.shape, {wide!r})
step[index] = {step!r}
above, below = ({value}(tf.constant(x + change)) for change in (step, -step))
print("true:", float(above - below) / {width!r})
try:
    found = autodiff(tf.constant(x))
    print("observed:", found if found is None else float(tf.convert_to_tensor(found)[index].numpy(){part}))
except Exception as error:
    print("observed:", type(error).__name__, error)
"""
_SHAPES = """\
print("true: a gradient of shape", x.shape)
print("observed: a gradient of shape", tuple(autodiff(tf.constant(x)).shape))
"""


def write_scripts(folder: Path) -> Iterator[str]:
    """Yields a line for each cause, as its script is written."""
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty: name a new folder")
    folder.mkdir(parents=True, exist_ok=True)

    def written(name: str, fault: KnownFault, text: str) -> str:
        path = folder / f"{fault.fault_class}_{name}.py"
        path.write_text(_HEAD.format(fault=fault) + text, encoding="utf-8")
        return f"{path}: {fault.reason}"

    first: dict[str, tuple[Case, KnownFault]] = {}
    for _, case in sorted(fault_cases(), key=lambda pair: is_factory(pair[1].op.fn)):
        if fault := case.known_fault:
            first.setdefault(fault.reason, (case, fault))
    for case, fault in first.values():
        name = "_".join(dict.fromkeys([case.op.name, case.check, case.dtype, case.backend]))
        if findings := run_case(case).findings:
            by_hand = SCRIPTS.get(case.op.name)
            yield written(name, fault, by_hand or _script(case, fault, findings[0]))
        else:
            yield f"no script, as it does not show here: {case.id}: {fault.reason}"
    yield written("sparse_segment_sum", UNINITIALISED, SCRIPTS["sparse_segment_sum"])


def _script(case: Case, fault: KnownFault, finding: Finding) -> str:
    """One entry of one derivative, by the tape and by a central difference."""
    op, args = case.op, list(cast(tuple(fault.args or ()), case.dtype))
    with bind(subject(op.fn, op.inputs, case.dtype, args, 0, op.kwargs, "tensorflow"), args, op.kwargs) as call:
        floats = [k for k, arg in enumerate(args) if _is_float(arg)]
        places = dict(zip((leaf.name for leaf in call.leaves), floats, strict=False))
        output, outputs = call.output_names[0].removeprefix("output"), call.outputs
    emitter = TensorFlowEmitter(TensorFlowState(), reserved="x value gradient autodiff index step above below found")
    fn = emitter.function(op.fn)
    if is_factory(op.fn):
        fn += f"(dtype={case.dtype!r})"
    keywords = [f"{name}={emitter.expression(value)}" for name, value in op.kwargs.items()]

    def called(arguments: list[str]) -> str:
        return f"{fn}({', '.join([*arguments, *keywords])}){output}"

    gradient, names = "", [f"x{k}" for k in range(len(args))]
    if case.order == 2:
        if finding.cause == "non_finite" and finding.input in places:  # NaN spreads to other entries
            finding = replace(finding, output=f"gradient({finding.input})", output_index=finding.input_index)
        source = names[places[finding.output.removeprefix("gradient(").removesuffix(")")]]
        gradient = _GRADIENT.format(parameters=", ".join(names), source=source, call=called(names))
        args.append(np.arange(outputs[0].size, 0, -1).reshape(outputs[0].shape).astype(outputs[0].dtype))
    moved = places.get(finding.input, len(args) - 1)
    texts = [emitter.expression(arg) for arg in args]
    arguments = [f"tf.constant({t})" if isinstance(a, np.ndarray) else t for a, t in zip(args, texts, strict=True)]
    arguments[moved] = "x"
    value = f"gradient({', '.join(arguments)})" if gradient else called(arguments)
    value = f"{value}[{', '.join(map(str, finding.output_index))}]" if finding.output_index else f"tf.reduce_sum({value})"
    return _SCRIPT.format(
        definitions=emitter.module_text(),
        gradient=gradient,
        seeding="    keras.utils.set_random_seed(0)\n" if op.name.startswith("keras_Random") else "",
        value=f"tf.math.{finding.output_part}({value})" if finding.output_part else value,
        decorator="@tf.function(jit_compile=True)\n" if case.backend == "xla" else "",
        x=texts[moved],
        comparison=_SHAPES if finding.cause == "shape" else _slopes(case, finding, args[moved]),
    )


def _is_float(arg: object) -> bool:
    return isinstance(arg, np.ndarray) and arg.dtype.kind not in "biu"


def _slopes(case: Case, finding: Finding, x: np.typing.NDArray[np.generic]) -> str:
    widest = "float64" if "float64" in (case.op.dtypes or ()) else "float32"
    wide = widest if case.dtype in NARROW else x.dtype.name
    step_size = float(f"{(1e-2 if wide == 'float32' else 1e-5) * min(float(np.abs(x).max()) or 1, 1):.0e}")
    return _SLOPES.format(
        index=finding.input_index,
        wide=wide,
        step=step_size * 1j if finding.input_part == "imag" else step_size,
        value="tf.function(value, jit_compile=True)" if case.backend == "xla" else "value",
        width=2 * step_size,
        part=f".{finding.input_part}" if finding.input_part else "",
    )
