"""The `validate_ops` stage: checks that each op gives in float64 what it really gave.

The twin may speak for the real run only if it computes the same thing. So each op is run in float64
on its real inputs. One that gives another result there, or has no float64 kernel, becomes opaque:
the twin runs it in the widest type that does agree. That way, a kernel that is wrong only in its
own type is wrong in the twin too.

The same pass carries the backward pass through in float64, from the real activations. The gap
between that gradient and the real one becomes `Result.rounding`, and `lost_rows.py` looks at it op
by op.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck import clock, counting, memory
from gradcheck.counting import Stage
from gradcheck.frameworks.engine import Keep
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, Block
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.ordering import as_soon_as_possible
from gradcheck.program.program import Kind, Op, Program, Tensor, Trait, ancestors, walk
from gradcheck.twin.gaps import Gaps, measure_gaps
from gradcheck.twin.inner_precision import is_closed, measure_precision
from gradcheck.twin.lost_rows import Loss, LostRows
from gradcheck.twin.masks import with_moderate_masks
from gradcheck.twin.op_agreement import Fit, OpAgreement, may_widen
from gradcheck.twin.prove import Proved
from gradcheck.twin.record import RealRun
from gradcheck.twin.transients import is_a_view
from gradcheck.twin.wide_program import WideProgram


@dataclass(frozen=True, eq=False)
class ValidatedOps:
    """A program whose every op is known to repeat the real run, and what that run gave."""

    wide: WideProgram
    y: Array  # the recorded outputs
    gaps: dict[Block, Gaps]  # for each tensor of the derivative
    digits_lost_in: tuple[Op | None, ...]  # for each derivative, the op where its rounding starts
    losses: tuple[Loss | None, ...]  # for each derivative, an op before it that loses a row
    masked_rows: int  # of a softmax, which a mask covers whole
    choices: dict[int, Tensor]  # the flags and indices of the real run
    tensors: dict[int, Tensor]  # the inputs of groups and opaque ops, if `blame` asked for them


@counting.stage(Stage.VALIDATE)
def validate_ops(run: RealRun, proved: Proved) -> ValidatedOps | None:
    """None if there is nothing to replay, or an op cannot repeat its result in any type.

    It empties the recording's tensors, to make room for the twin's.
    """
    recording, program, real = run.recording, proved.program, run.problem
    if recording is None or program is None:
        return None
    clock.doing("running it in float64")
    kernels, tensors = real.engine.kernels, recording.tensors
    program, masks, masked_rows = with_moderate_masks(program, tensors, kernels)
    y = real.packed([kernels.numbers(tensors[k]) for k in program.outputs])
    made = {k for op in program.ops for k in op.outputs}
    given = {k: tensor for k, tensor in tensors.items() if k not in made}
    choices = {k: tensor for k, tensor in tensors.items() if program.values[k].is_choice}
    closed = (op for op in walk(program.body) if op.kind != Kind.OP or op.has(Trait.OPAQUE))
    inputs = {k: tensors[k] for op in closed for k in op.inputs if Keep.SOURCES in run.keep}
    wide = WideProgram(program, kernels, given, Width.DOUBLE)
    wide.replace_leaves(masks)
    replay = _Replay(wide, tensors)
    entries = sum(value.size for value in program.values)
    memory.release(entries)  # what the proof took
    try:
        gaps = measure_gaps(run, program.derivatives, replay.derivatives())
    except kernels.cannot_run():
        return None
    finally:
        tensors.clear()
        memory.release(entries)
    _compare_as_opaque_ops_round(wide)
    eps = max([real.precision.eps, *wide.inner_eps.values()])
    real.precision = replace(real.precision, eps=eps)
    losses = tuple(replay.lost_rows.behind.get(-1 if k is None else k) for k in program.derivatives)
    return ValidatedOps(
        wide, y, gaps, replay.origins_of_rounding(), losses, masked_rows, choices, inputs
    )


def _compare_as_opaque_ops_round(wide: WideProgram) -> None:
    """A rule may look for a maximum among its inputs, by `x == y`.

    If `y` comes from an opaque op it has been rounded, and `x` in the twin has not. So that test is
    made in the type of the opaque op.
    """
    if not wide.opaque:
        return
    program, widths, backward = wide.program, dict[int, Width](), _backward_ops(wide.program)
    for op in program.ops:
        inherited = next((widths[k] for k in op.inputs if k in widths), None)
        if op in wide.opaque:
            widths |= dict.fromkeys(program.floats(op.outputs), wide.opaque[op])
        elif inherited is not None and op.has(Trait.EXACT):
            widths |= dict.fromkeys(program.floats(op.outputs), inherited)
        elif inherited is not None and op in backward and program.values[op.outputs[0]].is_choice:
            wide.opaque[op] = inherited


def _backward_ops(program: Program) -> set[Op]:
    forward = set(ancestors(program.ops, program.outputs))
    return {op for op in program.ops if op not in forward and not op.has(Trait.REPLAYS)}


class _Replay:
    """One pass over a program, which validates each op and marks the opaque ones in `wide`.

    A forward op is only checked, and later ops read its real result. A backward op hands on its
    float64 result. In the interpreter's table, None stands for "the real value", which is widened
    only when an op needs it.
    """

    def __init__(self, wide: WideProgram, real: dict[int, Tensor]) -> None:
        self._wide, self._real = wide, real
        self._backward = _backward_ops(wide.program)
        self._program, self._kernels = wide.program, wide.kernels
        self._agreement = OpAgreement(wide, real)
        self._lost: dict[int, float] = {}  # the share of each backward value that rounding took
        self.lost_rows = LostRows(wide, real)
        self._overflowed: set[int] = set()  # the forward values that hold an infinity

    def derivatives(self) -> Iterator[tuple[int, Array, Array]]:
        """Each value of the derivative as it was recorded, and in float64.

        A real value is let go after its last use.
        """
        counting.count_runs()
        program, numbers = self._program, self._kernels.numbers
        gradients = self._wide.derivative_values
        in_order = as_soon_as_possible(
            program.ops, lambda op: op.outputs[0] in gradients and is_a_view(self._wide, op)
        )
        interpreter, wanted = Interpreter(in_order, program.results), set(program.derivatives)
        spent = list[int]()

        def apply(op: Op, carried: list[Tensor | None]) -> Sequence[Tensor | None]:
            while spent:  # only now, as the results of the last op were still to be compared
                if (k := spent.pop()) not in self.lost_rows.needed:
                    self._real.pop(k, None)
            spent.extend(interpreter.spent[op])
            return self._apply(op, carried)

        for k, carried in interpreter.stream(lambda _: None, apply):
            if k in wanted:
                yield k, numbers(self._real[k]), numbers(self._widened(k, carried))
            del carried

    def origins_of_rounding(self) -> tuple[Op | None, ...]:
        """For each derivative, goes back along the values that have lost much of their size."""
        makers = {k: op for op in self._backward for k in op.outputs}

        def origin(op: Op | None) -> Op | None:
            while op is not None:
                worst = max(op.inputs, key=lambda k: self._lost.get(k, 0.0), default=-1)
                if self._lost.get(worst, 0.0) < limits.LOST / 2:
                    break
                op = makers[worst]
            return op

        return tuple(origin(makers.get(k or -1)) for k in self._program.derivatives)

    def _widened(self, value: int, carried: Tensor | None) -> Tensor:
        if carried is not None:
            return carried
        return self._wide.cast(self._real[value], value, Width.DOUBLE)

    def _apply(self, op: Op, carried: list[Tensor | None]) -> Sequence[Tensor | None]:
        found = self._validated(op, carried)
        if is_closed(op) and op.outputs[0] in self._program.varying:
            measure_precision(self._wide, op, [self._real[k] for k in op.inputs])
        return found

    def _validated(self, op: Op, carried: list[Tensor | None]) -> Sequence[Tensor | None]:
        values = self._program.values
        # An op that rounds nothing, or already ran in float64, needs no check.
        trusted = op.has(Trait.EXACT) or max(values[k].eps for k in op.inputs + op.outputs) <= EPS64
        # A list of tensors cannot be cast later, so it is carried in float64 from the start.
        makes_a_list = any(values[k].dtype is None for k in op.outputs)
        overflows = self._meets_an_overflow(op)
        if op not in self._backward and not makes_a_list and not overflows:
            if not trusted:
                self._choose_width(op, carried)
            return [None] * len(op.outputs)
        found = self._in_float64(op, carried, trusted)
        if op in self._backward:
            self._note_rounding(op, found, trusted)
        if not makes_a_list:
            is_coefficient = op.outputs[0] not in self._wide.derivative_values
            self.lost_rows.note(op, found, trusted, is_coefficient)
        return found

    def _meets_an_overflow(self, op: Op) -> bool:
        """A forward op hands on its float64 result if it gives or reads an infinity in float16.

        Or else a row that the forward pass has lost, as in `rsqrt(mean(x * x))`, would look exact.
        """
        values, numbers = self._program.values, self._kernels.numbers
        reads_one = not self._overflowed.isdisjoint(op.inputs)
        floats = self._program.floats(op.outputs)
        suspects = (k for k in floats if reads_one or values[k].dtype == np.float16)
        infinite = {k for k in suspects if np.isinf(numbers(self._real[k])).any()}
        self._overflowed |= infinite
        return reads_one or bool(infinite)

    def _in_float64(self, op: Op, carried: list[Tensor | None], trusted: bool) -> list[Tensor]:
        inputs, found = list(map(self._widened, op.inputs, carried)), None
        if trusted or may_widen(op):
            found = self._agreement.attempt(op, inputs, Width.DOUBLE)
        if found is not None and (trusted or self._agreement.agrees(op, found)):
            return found
        # The gap may come from earlier rounding, so the op is checked on its real inputs.
        fit = self._choose_width(op, carried)
        if found is None or fit.width != Width.DOUBLE:
            found = self._wide.run(op, inputs)
        if fit.jumps is None:
            return found
        pairs = zip(map(self._kernels.numbers, found), fit.jumps, strict=True)
        return [self._kernels.tensor(numbers + jump) for numbers, jump in pairs]

    def _choose_width(self, op: Op, carried: list[Tensor | None]) -> Fit:
        values = self._program.values
        real_inputs = [
            self._real[k] if values[k].dtype is not None or tensor is None else tensor
            for k, tensor in zip(op.inputs, carried, strict=True)
        ]
        fit = self._agreement.widest_fit(op, real_inputs, op in self._backward)
        if fit.width != Width.DOUBLE:
            self._wide.opaque[op] = fit.width
        return fit

    def _note_rounding(self, op: Op, found: list[Tensor], trusted: bool) -> None:
        inherited = max((self._lost.get(k, 0.0) for k in op.inputs), default=0.0)
        for k, tensor in zip(op.outputs, found, strict=True):
            if trusted or not self._program.values[k].eps:
                self._lost[k] = inherited
            else:
                self._lost[k] = self._agreement.relative_gap(k, tensor)
