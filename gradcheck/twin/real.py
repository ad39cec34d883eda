"""The real function and its derivative as a `Problem`, in the types that they really run in.

It is judged where there is no twin, and it is what a twin is validated against.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradcheck.calls.defects import Defect
from gradcheck.calls.engine import Engine
from gradcheck.judge.problem import Precision
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Scales, signed_weights
from gradcheck.numerics.function import Function, RealFunction
from gradcheck.numerics.layout import Array, Block, Layout, sparse_dot, widen


class RealProblem:
    """Runs the user's function through an engine, each time that the judge asks for anything."""

    has_custom_rules = True  # that cannot be ruled out without a recording
    safe_move = limits.NEARBY_MOVE

    def __init__(self, engine: Engine) -> None:
        self.engine, self.forward_mode = engine, engine.mode == "forward"
        self.inputs = Layout((v.name, v.value.shape, v.value.dtype) for v in engine.leaves)
        self.outputs = Layout((name, y.shape, y.dtype) for name, y in engine.outputs)
        self.point, self.takes_cotangents = engine.point, engine.takes_cotangents
        self.x = self.inputs.pack(self.point)
        # An infinite output, such as a masked logit, has no slope. It reads as zero.
        self.masked = np.flatnonzero(np.isinf(self.outputs.pack([y for _, y in engine.outputs])))
        self.precision = Precision(max(self.inputs.eps, self.outputs.eps), 0.0)
        self.largest_rounding, self.costly = limits.TINY_JUMP, self.x.size > limits.COSTLY_WORK
        self.backward_draws_anew = False
        self.defects: dict[int, Defect] = {}  # by position among the leaves

    @property
    def derivative_layout(self) -> Layout:
        """A VJP is laid out like the inputs, and a JVP like the outputs."""
        return self.outputs if self.forward_mode else self.inputs

    @cached_property
    def scales(self) -> Scales:
        return Scales(self.inputs, self.x)

    @cached_property
    def y(self) -> Array:
        return self.run(self.x)

    @cached_property
    def function(self) -> Function:
        facts = self.precision.eps, self.largest_rounding, self.costly
        return RealFunction(self.run, self.x, self.run(self.x), self.outputs, *facts)

    def at(self, x: Array) -> RealProblem:
        moved = copy.copy(self)
        for name in ("scales", "y", "function"):
            vars(moved).pop(name, None)
        moved.point = self.inputs.unpack(x)
        moved.x = self.inputs.pack(moved.point)
        return moved

    def packed(self, outputs: Sequence[Array]) -> Array:
        return packed_outputs(outputs, self.outputs, self.masked)

    def run(self, x: Array) -> Array:
        """The outputs; NaN outside the domain."""
        try:
            return self.packed(
                self.engine.values(self.point if x is self.x else self.inputs.unpack(x))
            )
        except self.engine.kernels.outside_domain:
            return np.full(self.outputs.size, np.nan, self.outputs.dtype)

    def vectors(self, vector: Array) -> list[Array]:
        if self.forward_mode:
            return self.inputs.unpack(vector)
        return self.outputs.unpack(without(vector, self.masked))

    def derivative(self, vector: Array) -> Array:
        """The VJP or the JVP that is under test."""
        try:
            return self.laid_out(self.engine.derivatives(self.point, self.vectors(vector))[1])
        except self.engine.kernels.cannot_run:
            layout = self.derivative_layout
            return np.full(layout.size, 0.0 if self.engine.wanted == [] else np.nan, layout.dtype)

    def laid_out(self, found: Sequence[Array | None], note_defects: bool = False) -> Array:
        """The tensors of a derivative as one flat vector."""
        if self.forward_mode:
            return without(conformed(found, self.outputs), self.masked)
        return conformed(found, self.inputs, self.defects if note_defects else None)

    jvp = derivative

    def vjp(self, cotangent: Array) -> Array:
        if not self.forward_mode:
            return self.derivative(cotangent)
        reverse = self.at(self.x)
        reverse.engine, reverse.forward_mode = self.engine.eager(), False
        return reverse.derivative(cotangent)

    def built_in_vjp(self, cotangent: Array) -> Array | None:
        return None

    def rounding_estimate(self, cotangent: Array, vector: Array, step_size: float) -> float:
        """How much the analytic slope scatters among points a few ulps away.

        The user's own point is not among them, so a fault at exactly that point is not excused.
        """
        signs = np.sign(signed_weights(np.random.default_rng(0), self.x.size)).astype(self.x.dtype)
        found = []
        for ulps in limits.NUDGES:
            factor = 1 + (limits.OTHER_ROUNDING - 1) * ulps
            there = self.at(self.x * (1 + signs * (ulps * self.precision.eps)))
            if self.forward_mode:
                found.append(sparse_dot(cotangent, there.jvp(vector * factor)) / factor)
            else:
                found.append(sparse_dot(vector, there.vjp(cotangent * factor)) / factor)
        if not np.isfinite(found).all():
            return 0.0
        # A steady trend is the function's own curvature.
        trend = np.polynomial.Polynomial.fit(limits.NUDGES, found, 1)(np.array(limits.NUDGES))
        return limits.NOISE_MARGIN * float(np.ptp(found - trend))

    def first_run(self, vector: Array) -> Array:
        """The derivative at the user's point. If it raises, the inputs at fault become defects."""
        vectors = self.vectors(vector)
        try:
            outputs, found = self.engine.derivatives(self.point, vectors)
        except self.engine.kernels.cannot_run as error:
            self.defects |= self.engine.defects(error, vectors)
            self.engine = self.engine.eager()
            self.engine.wanted = [k for k in range(len(self.point)) if k not in self.defects]
            outputs, found = self.engine.derivatives(self.point, vectors)
        return self.take(outputs, found)

    def take(self, outputs: Sequence[Array], found: Sequence[Array | None]) -> Array:
        """Takes a run at the user's point as its first one, and returns that run's derivative."""
        self.y = self.packed(outputs)
        return self.laid_out(found, note_defects=True)


def without(flat: Array, positions: Array) -> Array:
    """`flat`, with zeros at some positions."""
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
) -> Array:
    """Packs gradients, each mended to its shape and type. What was mended goes into `defects`."""
    mended = [_conform(array, block) for array, block in zip(found, layout.blocks, strict=True)]
    if defects is not None:
        defects |= {k: defect for k, (_, defect) in enumerate(mended) if defect}
    return layout.pack([array for array, _ in mended])


def _conform(gradient: Array | None, block: Block) -> tuple[Array, Defect | None]:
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
