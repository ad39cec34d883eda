"""Settles the audit's known faults with plain central differences, apart from gradcheck's own.

Run it to print the table in docs/tensorflow-faults.md.
"""

import importlib
import pkgutil

import numpy as np
import tensorflow as tf

import gradcheck.audit
from gradcheck.registry.cases import cases_of
from gradcheck.registry.drawing import cast
from gradcheck.registry.subject import subject
from gradcheck.settings import Settings


def audited_ops():
    names = [module.name for module in pkgutil.iter_modules(gradcheck.audit.__path__)]
    modules = [importlib.import_module(f"gradcheck.audit.{name}") for name in names]
    return [op for module in modules for op in vars(module).get("__gradcheck_ops__", {}).values()]


def fault_cases():
    return [
        case
        for op in audited_ops()
        for case in cases_of(op, Settings())
        if case.example is not None
    ]


def as_real(array):
    array = np.ravel(array)
    return array.view(array.real.dtype).astype(float)


def worst_entry(case):
    """(argument, its flat entry, flat output, right value, autodiff's value or exception)."""
    args = cast(tuple(case.known_fault.args), case.dtype)

    def forward(values):
        fn = subject(case.op.fn, case.op.inputs, case.dtype, args, 0)  # with fresh state
        tensors = [tf.constant(v) if isinstance(v, np.ndarray) else v for v in values]
        with tf.GradientTape() as tape:
            tape.watch([t for t in tensors if tf.is_tensor(t) and not t.dtype.is_integer])
            y = tf.nest.flatten(fn(*tensors))[0]
            y = tf.reshape(y.values if isinstance(y, tf.SparseTensor) else y, [-1])
            if y.dtype.is_complex:
                y = tf.reshape(tf.stack([tf.math.real(y), tf.math.imag(y)], 1), [-1])
        return tape, tensors, y

    def difference(k, entry, step):
        ends = []
        for sign in (1, -1):
            moved = np.array(args[k])
            moved.reshape(-1).view(moved.real.dtype)[entry] += sign * step
            ends.append(as_real(forward([*args[:k], moved, *args[k + 1 :]])[2]))
        return (ends[0] - ends[1]) / (2 * step)

    def row(k, output):
        tape, tensors, y = forward(args)
        found = tape.gradient(y, tensors[k], tf.one_hot(output, len(y), dtype=y.dtype), "zero")
        return as_real(tf.convert_to_tensor(found))

    candidates = []
    for k, arg in enumerate(args):
        if not isinstance(arg, np.ndarray) or arg.dtype.kind not in "fc":
            continue
        step = (1e-2 if case.dtype == "float32" else 1e-3) * min(np.abs(arg).max() or 1, 1)
        right, coarser = (
            np.array([difference(k, entry, h) for entry in range(as_real(arg).size)]).T
            for h in (step, 2 * step)
        )
        np.testing.assert_allclose(right, coarser, atol=1e-3, rtol=1e-2)  # so the slope exists
        try:
            claimed = np.array([row(k, output) for output in range(len(right))])
        except (LookupError, TypeError) as error:
            output, entry = np.unravel_index(np.abs(right).argmax(), right.shape)
            return k, entry, output, right[output, entry], error
        gap = np.nan_to_num(np.abs(claimed - right), nan=1e9) + 1e-3 * np.abs(right)
        output, entry = np.unravel_index(gap.argmax(), gap.shape)
        candidates.append(
            (gap.max(), k, entry, output, right[output, entry], claimed[output, entry])
        )
    return max(candidates)[1:]


def show(arg):
    if not isinstance(arg, np.ndarray):
        return repr(arg)
    if arg.size > 3 and np.ptp(arg) == 0:
        return f"full({arg.shape}, {arg.flat[0]:g})"
    if arg.size > 6:
        return f"{' '.join(f'{v:.3g}' for v in arg.flat)} as {arg.shape}"
    return str(arg.tolist()).replace(".0,", ",").replace(".0]", "]")


if __name__ == "__main__":
    print("| Op | Fault | Arguments | Entry | Right | TensorFlow |\n|---|---|---|---|---|---|")
    for case in fault_cases():
        k, entry, output, right, wrong = worst_entry(case)
        wrong = type(wrong).__name__ if isinstance(wrong, Exception) else f"{wrong + 0:.3g}"
        given = ", ".join(map(show, case.known_fault.args))
        cells = [f"`{case.op.name}` ({case.dtype})", case.known_fault.reason, f"`{given}`"]
        print(
            "|",
            " | ".join([*cells, f"{output}, {k}, {entry}", f"{round(right, 6) + 0:.3g}", wrong]),
            "|",
        )
