"""Presents a program to the numerics as a function of flat arrays."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass

import numpy as np

from gradcheck.autodiff.anatomy import inspect_program
from gradcheck.autodiff.backends import Engine, lacks_kernel, lacks_rule
from gradcheck.autodiff.call import Program
from gradcheck.autodiff.discovery import is_library
from gradcheck.errors import first_line
from gradcheck.numerics.problem import Anatomy, Array, Block, Layout

_ABOUT_SHAPE = re.compile(r"shape|dimension|broadcast|size.incompatible|\brank\b", re.IGNORECASE)
_ABOUT_DTYPE = re.compile(
    r"dtype(?!=variant)|expected to be a \w+ tensor|has type \w+", re.IGNORECASE
)


class UnsupportedError(Exception):
    """TensorFlow has no kernel or rule for what the check needs."""


@dataclass(frozen=True)
class Defect:
    """A gradient that is unusable whatever its values are."""

    cause: str  # "shape", "dtype", "error", or "missing" for an op with no registered gradient
    explanation: str
    unsummed: bool = False  # it has the shape of the input after broadcasting
    raised_by_library: bool = False


class FlatProblem:
    def __init__(self, program: Program, backend: str, mode: str) -> None:
        self.program, self.forward_mode = program, mode == "forward"
        self.engine = Engine(program, backend, mode)
        self.inputs = Layout((v.name, v.value.shape, v.value.dtype) for v in program.leaves)
        named = zip(program.output_names, program.outputs, strict=True)
        self.outputs = Layout((name, y.shape, y.dtype) for name, y in named)
        self.x = self.inputs.pack(self.engine.point)
        self.defects: dict[int, Defect] = {}  # by position among the leaves
        self._anatomy: Anatomy | None = None

    def evaluate(self, x: Array) -> Array:
        try:
            values = self.engine.values(self.inputs.unpack(x))
        except Exception:
            values = []
        if [value.shape for value in values] != [block.shape for block in self.outputs.blocks]:
            return np.full(self.outputs.size, np.nan, self.outputs.dtype)
        return self.outputs.pack(values)

    def pull(self, cotangent: Array, x: Array) -> Array:
        if self.forward_mode:  # only a guide to good directions
            engine = Engine(self.program)
            return self._or_fill(engine, cotangent, x, 0.0)
        return self._or_fill(self.engine, cotangent, x, np.nan)

    def push(self, tangent: Array, x: Array) -> Array:
        return self._or_fill(self.engine, tangent, x, np.nan)

    def anatomy(self) -> Anatomy:
        self._anatomy = self._anatomy or inspect_program(self.program)
        return self._anatomy

    def _or_fill(self, engine: Engine, seed: Array, x: Array, fill: float) -> Array:
        try:
            return self._derivative(engine, seed, x)
        except Exception:
            fill = 0.0 if engine.wanted == [] else fill
            layout = self.inputs if engine.mode == "reverse" else self.outputs
            return np.full(layout.size, fill, layout.dtype)

    def _derivative(self, engine: Engine, seed: Array, x: Array, first: bool = False) -> Array:
        reverse = engine.mode == "reverse"
        given, wanted = (self.outputs, self.inputs) if reverse else (self.inputs, self.outputs)
        found = engine.derivatives(self.inputs.unpack(x), given.unpack(seed))[1]
        arrays = []
        for position, (block, array) in enumerate(zip(wanted.blocks, found, strict=True)):
            array, defect = _conform(array, block)
            if defect and first and reverse:
                self.defects[position] = defect
            arrays.append(array)
        return wanted.pack(arrays)

    def first_derivative(self, seed: Array) -> Array:
        """One pull or push at the user's point, which also sorts out what cannot run."""
        try:
            return self._derivative(self.engine, seed, self.x, first=True)
        except Exception as error:
            uncompilable = self.engine.backend == "xla" and lacks_kernel(error)
            if uncompilable or self.forward_mode or self.program is not self.program.root:
                raise UnsupportedError(first_line(error)) from error
            compiled, self.engine = self.engine.backend != "eager", Engine(self.program)
            self.engine.wanted = [k for k in range(len(self.inputs.blocks)) if self._works(k, seed)]
            if self.defects and not self.engine.wanted:  # even the taped forward pass may raise
                return np.zeros(self.inputs.size, self.inputs.dtype)
            gradient = self._derivative(self.engine, seed, self.x, first=True)
            if compiled and "between op input and calculated input gradient" in str(error):
                self.defects = self.defects or {0: Defect("shape", first_line(error))}
            if not self.defects:
                raise UnsupportedError(first_line(error)) from error
            return gradient

    def _works(self, position: int, seed: Array) -> bool:
        """Tries the backward pass to one leaf alone, and notes why it raises."""
        self.engine.wanted = [position]
        try:
            self._derivative(self.engine, seed, self.x)
        except Exception as error:
            text = first_line(error)
            if lacks_rule(error):
                self.defects[position] = Defect("missing", text)
                return False
            if lacks_kernel(error):
                raise UnsupportedError(text) from error
            cause = "shape" if _ABOUT_SHAPE.search(text) else "error"
            cause = "dtype" if _ABOUT_DTYPE.search(text) else cause
            self.defects[position] = Defect(
                cause,
                f"the backward pass raises {text}",
                raised_by_library=not _passed_user_code(error),
            )
            return False
        return True


def _passed_user_code(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return not all(is_library(frame.f_globals.get("__name__")) for frame, _ in frames)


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
            summed = gradient.sum(axis=axes).reshape(block.shape).astype(block.dtype)
            return summed, Defect("shape", text, unsummed=bool(axes))
        return np.zeros(block.shape, block.dtype), Defect("shape", text)
    if gradient.dtype != block.dtype:
        text = f"the gradient has dtype {gradient.dtype}, not {block.dtype}"
        values = gradient if block.width == 2 else gradient.real
        return values.astype(block.dtype), Defect("dtype", text)
    return gradient, None
