"""Settles the audit's known faults with plain central differences, apart from gradcheck's own.

Run it to print the tables in docs/tensorflow-faults.md.
"""

import numpy as np
import tensorflow as tf

from gradcheck.audit.catalogue import audited_ops, fault_cases
from gradcheck.audit.segments import UNINITIALISED
from gradcheck.registry.drawing import cast
from gradcheck.registry.subject import subject
from gradcheck.settings import FAULT_CLASSES
from gradcheck.versions import are_installed


def as_real(array):
    array = np.ravel(array)
    return (array.view(array.real.dtype) if array.dtype.kind == "c" else array).astype(float)


def is_float(value):
    return tf.is_tensor(value) and (value.dtype.is_floating or value.dtype.is_complex)


def flat(tensor):
    tensor = tf.reshape(tensor, [-1])
    if tensor.dtype.is_complex:
        return tf.reshape(tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], 1), [-1])
    return tensor


def pulled_back(fn, tensors, sources, upstream):
    with tf.GradientTape() as tape:
        tape.watch(list(filter(is_float, tensors)))
        y = tf.identity(flat(fn(*tensors)))
    return [tf.convert_to_tensor(g) for g in tape.gradient(y, sources, upstream, "zero")]


def value(fn, tensors):
    return fn(*tensors)


class Subject:
    """A case's function in one dtype, with one dense output, and its arguments."""

    def __init__(self, case, dtype, fn=None):
        self.case, self.dtype, self.fn = case, dtype, fn or case.op.fn
        self.compiled = {}
        self.own = self.args = cast(tuple(case.known_fault.args), dtype)
        if case.check == "second_order":
            y = self.run(lambda fn, tensors: flat(fn(*tensors)), self.own)
            self.args = (*self.own, np.arange(1, y.size + 1, dtype=y.dtype))

    def run(self, action, values, *more):
        """`action(fn, tensors, *more)` on the case's backend, with fresh state."""
        op = self.case.op
        made = subject(self.fn, op.inputs, self.dtype, self.own, 0, op.kwargs, "tensorflow")

        def fn(*tensors):
            if len(tensors) == len(self.own):
                y = tf.nest.flatten(made(*tensors, **op.kwargs))[0]
                return y.values if isinstance(y, tf.SparseTensor) else y
            *own, upstream = tensors
            gradients = pulled_back(fn, own, list(filter(is_float, own)), upstream)
            return tf.concat([flat(gradient) for gradient in gradients], 0)

        def body(arrays, *more):
            return action(fn, [arrays.get(k, given) for k, given in enumerate(values)], *more)

        if self.case.backend == "xla":
            compiled = tf.function(body, jit_compile=True, autograph=False)
            body = self.compiled.setdefault(action, compiled)
        arrays = {k: tf.constant(v) for k, v in enumerate(values) if isinstance(v, np.ndarray)}
        return np.asarray(body(arrays, *more))

    def differences(self, k, step):
        """The Jacobian by argument `k`, from one side."""

        def at(entry, step):
            moved = np.array(self.args[k])
            moved.reshape(-1).view(moved.real.dtype)[entry] += step
            values = [*self.args[:k], moved, *self.args[k + 1 :]]
            return as_real(self.run(value, values))

        ends = np.array([at(entry, step) for entry in range(as_real(self.args[k]).size)])
        return (ends - at(0, 0)).T / step

    def gradient_size(self):
        def gradient(fn, tensors):
            x, upstream = tensors
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = fn(x)
            return tape.gradient(y, x, upstream)

        y = self.run(value, self.args)
        return self.run(gradient, [*self.args, y]).size

    def autodiff(self, k, outputs):
        """A run for each row or column, so that a random layer draws the same in all of them."""

        def row(fn, tensors, upstream):
            return flat(*pulled_back(fn, tensors, [tensors[k]], upstream))

        def column(fn, tensors, entry):
            tangent = np.zeros_like(self.args[k])
            tangent.reshape(-1).view(tangent.real.dtype)[entry] = 1
            with tf.autodiff.ForwardAccumulator(tensors[k], tf.constant(tangent)) as accumulator:
                y = flat(fn(*tensors))
            return accumulator.jvp(y, "zero")

        if "forward" in self.case.modes:
            entries = range(as_real(self.args[k]).size)
            return np.array([self.run(column, self.args, j) for j in entries], float).T
        basis = tf.eye(outputs, dtype=tf.as_dtype(self.run(value, self.args).dtype).real_dtype)
        return np.array([self.run(row, self.args, upstream) for upstream in basis], float)


def worst_entry(case):
    """(argument, its flat entry, flat output, right value, autodiff's value or exception, spread).

    The spread is how far the differences vary between the two sides and two step sizes.
    """
    tested = Subject(case, case.dtype)
    widest = "float64" if "float64" in case.op.dtypes else "float32"
    wide = Subject(case, widest) if case.check == "precision" else tested
    if case.op.reference and case.check == "forward":  # the slope is a convention, not a limit
        wide = Subject(case, case.dtype, case.op.reference)
    candidates = []
    for k, arg in enumerate(wide.args):
        if not isinstance(arg, np.ndarray) or arg.dtype.kind not in "fc":
            continue
        if not arg.size:
            return k, "-", "-", 0, tested.gradient_size(), 0
        step = (1e-2 if wide.dtype == "float32" else 1e-5) * min(np.abs(arg).max() or 1, 1)
        up, down, far_up, far_down = (wide.differences(k, h * step) for h in (1, -1, 2, -2))
        right = (up + down) / 2
        # Curvature doubles with the step, and drops out; a kink stays.
        spread = np.abs(2 * (up - down) - (far_up - far_down)) + np.abs(
            (far_up + far_down) / 2 - right
        )
        try:
            claimed = tested.autodiff(k, len(right))
            gap = np.nan_to_num(np.abs(claimed - right), nan=1e9, posinf=1e9)
        except (LookupError, TypeError, ValueError, tf.errors.OpError) as error:
            claimed, gap = np.full(right.shape, error), 1e9
        weight = 1 + 1e-3 * np.minimum(np.abs(right), 1e3)  # capped, or garbage would outrun spread
        score = np.nan_to_num(gap * weight - 10 * spread, nan=-np.inf)
        at = np.unravel_index(score.argmax(), score.shape)
        candidates.append((score[at], k, at[1], at[0], right[at], claimed[at], spread[at]))
    return max(candidates)[1:]


def show(arg):
    if not isinstance(arg, np.ndarray):
        return repr(arg)
    if arg.size > 3 and np.ptp(arg) == 0:
        return f"full({arg.shape}, {arg.flat[0]:g})"
    if arg.size > 6:
        return f"{' '.join(f'{v:.3g}' for v in arg.flat)} as {arg.shape}"
    return str(arg.tolist()).replace(".0,", ",").replace(".0]", "]")


def table_row(heading, case):
    k, entry, output, right, wrong, spread = worst_entry(case)
    raised = isinstance(wrong, Exception)
    digits = 8 if not raised and abs(wrong - right) < 1e-3 else 3
    if not raised and wrong == 0 and abs(right) > 10 * spread:  # it counts, however small
        digits = 3
    else:
        right = round(right, digits + 2)
    wrong = type(wrong).__name__ if raised else f"{wrong + 0:.{digits}g}"
    given = ", ".join(map(show, case.known_fault.args))
    cells = [f"`{case.op.name}` ({case.dtype})", case.known_fault.reason, heading, f"`{given}`"]
    cells += [f"{output}, {k}, {entry}", f"{right + 0:.{digits}g}", wrong]
    return f"| {' | '.join(cells)} |"


def causes():
    """The distinct reasons of each class, whether or not they come with an input."""
    faults = [UNINITIALISED, *(fault for op in audited_ops() for fault in op.known_faults)]
    faults = [fault for fault in faults if are_installed(fault.versions)]
    return {name: {f.reason for f in faults if f.fault_class == name} for name in FAULT_CLASSES}


if __name__ == "__main__":
    cases = sorted(fault_cases(), key=lambda pair: pair[1].known_fault.reason)
    for name, reasons in causes().items():
        print(f"### {name} ({len(reasons)})\n")
        print(
            "| Op | Fault | Found in | Arguments | Entry | Right | TensorFlow |",
            "|---" * 7 + "|",
            sep="\n",
        )
        print(
            *(table_row(*pair) for pair in cases if pair[1].known_fault.fault_class == name),
            "",
            sep="\n",
        )
