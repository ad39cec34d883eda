"""Decides whether one op, run again in a wider type, gives the result that it really gave.

The two results differ by the real run's rounding, and the question is whether they differ by more.
An op may round at the size of its result, of its inputs, or of terms that cancel inside it, so
each of those scales is tried.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import local_scale
from gradcheck.numerics.layout import Array, norm, peak, thinned, widen
from gradcheck.numerics.noise import jitter
from gradcheck.numerics.sampling import signed_weights
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op, Tensor, Trait
from gradcheck.twin.wide_program import WideProgram


class NoTwinError(LookupError):
    """An op does not give its recorded result again, even in its own type."""


@dataclass(frozen=True, eq=False)
class Fit:
    """The widest type in which an op repeats its real result."""

    width: Width
    # Where the real run landed on the other side of a jump, the height of that jump in each
    # output. It is added to the float64 result, so that it does not count as rounding.
    jumps: list[Array] | None = None


def may_widen(op: Op) -> bool:
    """Python code that is handed float64 may round to float32 out of sight, so it is not."""
    return op.kind == Kind.OP and not (op.has(Trait.OPAQUE) and op.has(Trait.FOREIGN))


class OpAgreement:
    """Compares the results of single ops with the values of the real run."""

    def __init__(self, wide: WideProgram, real: dict[int, Tensor]) -> None:
        self._wide, self._real, program = wide, real, wide.program
        self._values, self._kernels = program.values, wide.kernels
        # A kernel may leave an output unwritten if nothing reads it, so only these are compared.
        self._read = set(program.results).union(*(op.inputs for op in program.ops))
        self._read -= {op.outputs[-1] for op in program.ops if op.has(Trait.SCRATCH)}

    def widest_fit(self, op: Op, real_inputs: list[Tensor], is_backward: bool) -> Fit:
        """Raises `NoTwinError` if no type fits."""
        for width in self._widths(op):
            inputs = self._wide.narrowed(op, real_inputs, width)
            if (found := self.attempt(op, inputs, width)) is None:
                continue
            scales = self._rounding_scales(op, inputs, found, width, is_backward)
            if any(self.agrees(op, found, scale) for scale in scales):
                return Fit(width)
            if width == Width.DOUBLE and (jumps := self._jumps(op, inputs, found)) is not None:
                return Fit(width, jumps)
        raise NoTwinError(op.name)

    def _widths(self, op: Op) -> Iterator[Width]:
        if may_widen(op):
            yield Width.DOUBLE
        if any(limits.is_half(self._values[k].eps) for k in op.inputs + op.outputs):
            yield Width.SINGLE
        yield Width.OWN

    def attempt(self, op: Op, inputs: Sequence[Tensor], width: Width) -> list[Tensor] | None:
        """The op's results, or None if it cannot run in this width or returns another type."""
        try:
            found = self._wide.prepared(op, width)(*inputs)
        except self._kernels.cannot_run():
            return None
        described = [self._values[k] for k in op.outputs]
        typed = len(found) == len(described) and all(
            value.dtype is None or self._kernels.numbers(tensor).dtype == width.dtype(value)
            for tensor, value in zip(found, described, strict=True)
        )
        return found if typed else None

    def agrees(self, op: Op, found: list[Tensor], scale: float = 0.0) -> bool:
        """Whether `found` is the real result, up to rounding at its own size or at `scale`.

        Overflow and underflow count as rounding. Integers must be equal. A kernel of the user's
        own is held to a tighter bound than the framework's, and is compared in every entry.
        """
        foreign = op.has(Trait.FOREIGN) or op.kind != Kind.OP
        eps = max(self._values[k].eps for k in op.inputs + op.outputs)
        share = limits.rounding_of_a_sum(eps) if foreign else limits.other_arithmetic(eps)
        for k, tensor in zip(op.outputs, found, strict=True):
            if (value := self._values[k]).dtype is None or k not in self._read:
                continue
            if (pair := self._real_and(k, tensor, whole=foreign or not value.eps)) is None:
                return False
            allowed = 0.0
            if value.eps:
                smallest = float(ml_dtypes.finfo(value.dtype).tiny)
                allowed = smallest + share * max(peak(pair[1]), scale)
            if peak(pair[0] - pair[1]) > allowed:
                return False
        return True

    def relative_gap(self, value: int, tensor: Tensor) -> float:
        """How far a real value lies from its float64 version, as a share of the latter."""
        if (pair := self._real_and(value, tensor, whole=False)) is None:
            return 0.0
        gap, size = norm(np.abs(pair[0] - pair[1])), norm(np.abs(pair[1]))
        if not gap:
            return 0.0
        return gap / size if size and math.isfinite(gap) else math.inf

    def _real_and(self, value: int, tensor: Tensor, whole: bool) -> tuple[Array, Array] | None:
        """A real value and `tensor`, flat, and unless `whole` sampled. None if shapes differ."""
        real, found = map(self._kernels.numbers, (self._real[value], tensor))
        if real.shape != found.shape:
            return None
        real, found = (np.ravel(a) if whole else thinned(np.ravel(a)) for a in (real, found))
        return widen(real), widen(found)

    def _rounding_scales(
        self, op: Op, inputs: list[Tensor], found: list[Tensor], width: Width, is_backward: bool
    ) -> Iterator[float]:
        """The sizes at which an op may round, besides that of its result, the cheapest first."""
        yield 0.0
        numbers, values = self._kernels.numbers, self._values
        floats = [j for j, k in enumerate(op.inputs) if values[k].eps]
        if not op.has(Trait.FOREIGN) and op.kind == Kind.OP:
            if not is_backward:  # at its inputs, as cross-entropy does in `probability - label`
                yield max((peak(numbers(inputs[j])) for j in floats), default=0.0)
            if op.has(Trait.SUMS) and limits.is_half(values[op.outputs[0]].eps):
                yield math.inf  # a 16-bit sum may stall, and that is rounding too
        # Terms that cancel are as large as the result's response to a small move of the inputs.
        rng, moved, move = np.random.default_rng(0), list(inputs), limits.CANCELLATION_MOVE
        for j in floats:
            moved[j] = self._kernels.tensor(jitter(numbers(inputs[j]), move, rng))
        if (there := self.attempt(op, moved, width)) is not None:
            rows = zip(op.outputs, there, found, strict=True)
            pairs = [
                (numbers(a), numbers(b)) for k, a, b in rows if values[k].eps and k in self._read
            ]
            yield max((peak(a - b) for a, b in pairs if a.shape == b.shape), default=0.0) / move

    def _jumps(self, op: Op, inputs: list[Tensor], found: list[Tensor]) -> list[Array] | None:
        """The jumps that explain the gap to the real result, or None if none do.

        A kernel may choose by a value that it has rounded, as a sampler chooses its cell, and so
        land across a jump. Each real entry then lies among the results of inputs a few ulps away.
        """
        values, numbers = self._values, self._kernels.numbers
        kinds = [values[k].dtype for k in op.outputs]
        if not op.has(Trait.JUMPS) or any(kind is None or kind.kind not in "fV" for kind in kinds):
            return None
        exact, reals = list(map(numbers, found)), [numbers(self._real[k]) for k in op.outputs]
        if [real.shape for real in reals] != [array.shape for array in exact]:
            return None
        rng, low, high = np.random.default_rng(0), list(exact), list(exact)

        def moved(tensor: Tensor, value: int) -> Tensor:
            if not (eps := values[value].eps):
                return tensor
            x = numbers(tensor)
            signs = signed_weights(rng, x.size).reshape(x.shape)
            return self._kernels.tensor(x + limits.FEW_ULPS * eps * local_scale(x) * signs)

        for _ in range(limits.JITTERED_RUNS):
            there = self.attempt(op, list(map(moved, inputs, op.inputs)), Width.DOUBLE)
            for j, array in enumerate(map(numbers, there or ())):
                low[j], high[j] = np.fmin(low[j], array), np.fmax(high[j], array)
        nearest = list(map(np.clip, map(widen, reals), low, high))
        if not self.agrees(op, list(map(self._kernels.tensor, nearest))):
            return None
        return list(map(np.subtract, nearest, exact))
