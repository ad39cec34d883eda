"""The real function and its derivative as a `Problem`, in the types that they really run in.

It is judged where there is no twin, and it is what a twin is validated against.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradcheck.calls.defects import Defect
from gradcheck.calls.engine import Engine
from gradcheck.calls.probes import Derivatives, Probes
from gradcheck.judge.problem import Precision
from gradcheck.judge.recurrence import gap_beyond_rounding
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.function import Function, RealFunction
from gradcheck.numerics.layout import Array, Block, Layout, finite, norm, sparse_dot, widen
from gradcheck.numerics.sampling import random_vector
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import LazyArrays, Parts, Vector, undefined


class RealProblem:
    """Runs the user's function through an engine, each time that the judge asks for anything."""

    has_custom_rules = True  # that cannot be ruled out without a recording
    safe_move, closed_entries = limits.NEARBY_MOVE, math.inf

    def __init__(self, engine: Engine) -> None:
        self.engine, self.forward_mode = engine, engine.mode == "forward"
        self.inputs = Layout((v.name, v.value.shape, v.value.dtype) for v in engine.leaves)
        self.outputs = Layout((name, y.shape, y.dtype) for name, y in engine.outputs)
        self.point: Sequence[Array] = engine.point
        self.x = Vector.of_arrays(self.inputs, self.point)
        # An infinite output, such as a masked logit, has no slope. It reads as zero.
        self.masked = np.flatnonzero(np.isinf(self.outputs.pack([y for _, y in engine.outputs])))
        self.precision = Precision(max(self.inputs.eps, self.outputs.eps), 0.0)
        self.largest_rounding = limits.TINY_JUMP
        self.work = 0  # of one forward pass, in entries computed, if a recording has shown it
        self.backward_draws_anew = False
        self.probes = Probes(engine)
        self.defects: dict[int, Defect] = {}  # by position among the leaves

    @property
    def derivative_layout(self) -> Layout:
        """A VJP is laid out like the inputs, and a JVP like the outputs."""
        return self.outputs if self.forward_mode else self.inputs

    @property
    def vector_layout(self) -> Layout:
        """That of the cotangents, or in forward mode of the tangents."""
        return self.inputs if self.forward_mode else self.outputs

    @cached_property
    def scales(self) -> Scales:
        return Scales(self.x)

    @cached_property
    def y(self) -> Array:
        return self.run(Vector.of(self.inputs, {}))

    @cached_property
    def function(self) -> Function:
        costly = self.work + self.inputs.size > limits.COSTLY_WORK
        facts = self.precision.eps, self.largest_rounding, costly
        return RealFunction(self.run, self.run(Vector.of(self.inputs, {})), self.outputs, *facts)

    def moved(self, move: Vector) -> RealProblem:
        moved = copy.copy(self)
        for name in ("scales", "y", "function"):
            vars(moved).pop(name, None)
        moved.point = self.point_after(move)
        moved.x = Vector.of_arrays(self.inputs, moved.point)
        return moved

    def point_after(self, move: Vector) -> Sequence[Array]:
        """Each tensor is moved, and rounded to its own type, only as the engine loads it."""
        x, point = self.x, self.point
        return LazyArrays(
            self.inputs, lambda b: b.shaped(x[b] + move[b]) if b in move else point[b.position]
        )

    def packed(self, outputs: Sequence[Array]) -> Array:
        return packed_outputs(outputs, self.outputs, self.masked)

    def run(self, move: Vector) -> Array:
        """The outputs after a move; NaN outside the domain."""
        try:
            return self.packed(self.probes.values(self.point_after(move)))
        except self.engine.kernels.outside_domain():
            return np.full(self.outputs.size, np.nan, self.outputs.dtype)

    def vectors(self, vector: Vector) -> list[Array]:
        """A cotangent, or in forward mode a tangent, as the engine takes it."""
        if self.forward_mode or not self.masked.size:
            return [block.shaped(vector[block]) for block in self.vector_layout.blocks]
        return self.outputs.unpack(without(vector.joined(), self.masked))

    def derivative(self, vector: Vector) -> Vector:
        """The VJP or the JVP that is under test."""
        try:
            return self.laid_out(self.probes.derivatives(self.point, self.vectors(vector))[1])
        except self.engine.kernels.cannot_run():
            layout = self.derivative_layout
            return Vector.of(
                layout, {} if self.engine.wanted == [] else dict(undefined(layout.blocks))
            )

    def laid_out(self, found: Sequence[Array | None], note_defects: bool = False) -> Vector:
        """The tensors of a derivative, each mended to its shape and type."""
        if self.forward_mode:
            flat = self.outputs.pack(conformed(found, self.outputs))
            return Vector.split(self.outputs, without(flat, self.masked))
        defects = self.defects if note_defects else None
        return Vector.of_arrays(self.inputs, conformed(found, self.inputs, defects))

    def jvp(self, tangent: Vector) -> Array:
        return self.derivative(tangent).joined()

    def vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        reverse = self
        if self.forward_mode:
            reverse = copy.copy(self)
            reverse.engine, reverse.forward_mode = self.engine.eager(), False
            reverse.probes = Probes(reverse.engine)
        return reverse.derivative(Vector.split(self.outputs, cotangent)).parts(blocks)

    def built_in_vjp(self, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        return undefined(blocks)

    def rounding_estimate(self, cotangent: Array, tangent: Vector, step_size: float) -> float:
        """How much the analytic slope scatters among points a few ulps away.

        The user's own point is not among them, so a fault at exactly that point is not excused.
        """
        signs = random_vector(self.inputs, np.random.default_rng(0))
        sizes, found = signs.map(lambda block, part: np.sign(part) * finite(self.x[block])), []
        for ulps in limits.NUDGES:
            factor = 1 + (limits.OTHER_ROUNDING - 1) * ulps
            there = self.moved(sizes * (ulps * self.precision.eps))
            if self.forward_mode:
                found.append(sparse_dot(cotangent, there.jvp(tangent * factor)) / factor)
            else:
                found.append(tangent.dot(there.vjp(cotangent * factor, tangent.blocks)) / factor)
        if not np.isfinite(found).all():
            return 0.0
        # A steady trend is the function's own curvature.
        trend = np.polynomial.Polynomial.fit(limits.NUDGES, found, 1)(np.array(limits.NUDGES))
        return limits.NOISE_MARGIN * float(np.ptp(found - trend))

    def first_run(self, vector: Vector, alike: Sequence[Array | None] = ()) -> Vector:
        """The derivative at the user's point. If it raises, the inputs at fault become defects.

        A tensor of it that equals its like in `alike` is not kept a second time.
        """
        vectors = self.vectors(vector)
        try:
            outputs, found = self.engine.derivatives(self.point, vectors)
        except self.engine.kernels.cannot_run() as error:
            self.defects |= self.engine.defects(error, vectors)
            self.engine = self.engine.eager()
            self.probes = Probes(self.engine)
            self.engine.wanted = [k for k in range(len(self.point)) if k not in self.defects]
            outputs, found = self.engine.derivatives(self.point, vectors)
        for position, other in enumerate(alike):
            if _are_identical(found[position], other):
                found[position] = other
        return self.take(outputs, found)

    def bound_probes(self, vector: Vector, derivative: Vector) -> None:
        """Probes are to run in a bounded form, if that gives the outputs and this derivative."""
        y, eps = self.y, self.precision.eps

        def is_faithful(run: Derivatives) -> bool:
            pairs = [(self.packed(run[0]), y)]
            if run[1]:
                pairs += [
                    (part, derivative[block]) for block, part in self.laid_out(run[1]).parts()
                ]
            # A gradient that is all rounding has no size of its own to compare with.
            noise = limits.rounding_of_a_sum(eps) * max(
                norm(finite(e)) for _, e in pairs[1:] or pairs
            )
            alike = all(np.array_equal(np.isfinite(f), np.isfinite(e)) for f, e in pairs)
            return alike and not any(gap_beyond_rounding(*pair, noise, eps) for pair in pairs)

        self.probes = Probes(self.engine, self.vectors(vector), is_faithful)

    def take(self, outputs: Sequence[Array], found: Sequence[Array | None]) -> Vector:
        """Takes a run at the user's point as its first one, and returns that run's derivative."""
        self.y = self.packed(outputs)
        return self.laid_out(found, note_defects=True)


def _are_identical(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.dtype != other.dtype:
        return False
    return np.array_equal(one, other)


def without(flat: Array, positions: Array, block: Block | None = None) -> Array:
    """`flat`, with zeros at some positions. With a `block`, it is that tensor's part alone."""
    if block is not None:
        positions = (
            positions[(positions >= block.start) & (positions < block.span.stop)] - block.start
        )
    if positions.size:
        flat = flat.copy()
        flat[positions] = 0
    return flat


def packed_outputs(outputs: Sequence[Array], layout: Layout, masked: Array) -> Array:
    """All NaN if a shape has changed, as it may at a moved point."""
    if [y.shape for y in outputs] != [block.shape for block in layout.blocks]:
        return np.full(layout.size, np.nan, layout.dtype)
    return without(layout.pack(outputs), masked)


def conformed(
    found: Sequence[Array | None], layout: Layout, defects: dict[int, Defect] | None = None
) -> list[Array]:
    """Gradients, each mended to its shape and type. What was mended goes into `defects`."""
    mended = [conform(array, block) for array, block in zip(found, layout.blocks, strict=True)]
    if defects is not None:
        defects |= {k: defect for k, (_, defect) in enumerate(mended) if defect}
    return [array for array, _ in mended]


def conform(gradient: Array | None, block: Block) -> tuple[Array, Defect | None]:
    """The gradient in the shape and type that it should have, and what had to be mended."""
    if gradient is None:
        return np.zeros(block.shape, block.dtype), None
    if gradient.shape != block.shape:
        text = f"the gradient has shape {gradient.shape}, not {block.shape}"
        padded = (1,) * (gradient.ndim - len(block.shape)) + block.shape
        pairs = list(zip(padded, gradient.shape, strict=False))
        if len(padded) == gradient.ndim and all(own in (1, got) for own, got in pairs):
            axes = tuple(axis for axis, (own, got) in enumerate(pairs) if own != got)
            summed = widen(gradient).sum(axis=axes).reshape(block.shape).astype(block.dtype)
            return summed, Defect("shape", text, unsummed=bool(axes))
        return np.zeros(block.shape, block.dtype), Defect("shape", text)
    if gradient.dtype != block.dtype:
        text = f"the gradient has dtype {gradient.dtype}, not {block.dtype}"
        values = gradient if block.width == 2 else gradient.real
        return values.astype(block.dtype), Defect("dtype", text)
    return gradient, None
