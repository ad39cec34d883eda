"""Presents a program to the numerics as a function of flat arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import failures
from gradcheck.autodiff.backends import Engine, KeptTape
from gradcheck.autodiff.backward import BackwardPass
from gradcheck.autodiff.call import Program
from gradcheck.autodiff.failures import CANNOT_RUN, OUTSIDE_DOMAIN, UnsupportedError
from gradcheck.autodiff.inside import Ops
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.proof import Proof, Recording
from gradcheck.autodiff.replay import Replay
from gradcheck.errors import first_line
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare, local_scale
from gradcheck.numerics.directions import Scales
from gradcheck.numerics.layout import Array, Block, Layout
from gradcheck.numerics.problem import RealFunction


@dataclass(frozen=True)
class Defect:
    """A gradient that is unusable whatever its values are."""

    cause: str  # "shape", "dtype", "error", or "missing" for an op with no registered gradient
    explanation: str
    unsummed: bool = False  # it has the shape of the input after broadcasting
    raised_by_library: bool = False


class FlatProblem:
    guides_itself = True  # whether `guide` is `pull`

    def __init__(self, program: Program, backend: str, mode: str, places: bool = False) -> None:
        """With `places`, the recording says where each step comes from."""
        self.program, self.forward_mode, self._places = program, mode == "forward", places
        self.engine = Engine(program, backend, mode)
        self.inputs = Layout((v.name, v.value.shape, v.value.dtype) for v in program.leaves)
        named = zip(program.output_names, program.outputs, strict=True)
        self.outputs = Layout((name, y.shape, y.dtype) for name, y in named)
        self.x = self.inputs.pack(self.engine.point)
        self.scales = Scales(self.inputs, self.x)
        self.defects: dict[int, Defect] = {}  # by position among the leaves
        self._seen: Array | None = None  # the outputs, as autodiff's own run had them

    @property
    def y(self) -> Array:
        if self._seen is None:
            self._seen = self.run(self.x)
        return self._seen

    @cached_property
    def ops(self) -> Ops:
        # The recorder opens graphs, and a tape would then take their ops' rules for their own.
        as_called = self.program is self.program.root and not self.program.root.runs_graphs
        return Ops(self.program, self._places, tape=as_called and self._pulls_eagerly)

    @property
    def _pulls_eagerly(self) -> bool:
        return self.guides_itself and self.engine.backend == "eager" and not self.forward_mode

    @cached_property
    def eps(self) -> float:
        return max(self.inputs.eps, self.outputs.eps, self.ops.eps)

    @cached_property
    def proof(self) -> Proof | None:
        def agrees(x: Array, moved: Recording) -> bool:
            return self.engine.backend == "eager" or self._matches(moved, self.run(x))

        recording = self.ops.recording
        return (
            self.ops.proof(self.scales, agrees)
            if recording and self._matches(recording, self.y)
            else None
        )

    @cached_property
    def replay(self) -> Replay | None:
        if self.proof is None or not self.proof.complete:
            return None
        largest = self.ops.largest_rounding(True)
        return Replay(self.proof, self.inputs, self.outputs, largest, self.engine.backend == "xla")

    @cached_property
    def replay_is_pinned(self) -> bool:
        """Whether it passes through the very activations that autodiff saw."""
        return self.replay is not None and self.ran_as_recorded

    @property
    def ran_as_recorded(self) -> bool:
        recording = self.ops.recording
        return recording is not None and np.array_equal(self._packed(recording.outputs), self.y)

    def real_function(self) -> RealFunction:
        largest = self.ops.largest_rounding(complete=self.replay is not None)
        costly = self.ops.work + self.inputs.size > limits.COSTLY_WORK
        y = self.y if self.replay_is_pinned else self.evaluate(self.x)
        return RealFunction(self.evaluate, self.x, y, self.outputs, self.eps, largest, costly)

    def _matches(self, recording: Recording, y: Array) -> bool:
        if np.array_equal(recorded := self._packed(recording.outputs), y):
            return True
        rounding = min(limits.OTHER_ARITHMETIC * self.eps, 1 / 4) * local_scale(y)
        return not compare(recorded, y, rounding).disagrees

    def _packed(self, tensors: Sequence[tf.Tensor | Array]) -> Array:
        if [tuple(t.shape) for t in tensors] != [block.shape for block in self.outputs.blocks]:
            return np.full(self.outputs.size, np.nan, self.outputs.dtype)
        return self.outputs.pack([to_numpy(tensor) for tensor in tensors])

    def _point(self, x: Array) -> list[Array]:
        return self.engine.point if x is self.x else self.inputs.unpack(x)

    def run(self, x: Array) -> Array:
        """The outputs of the function itself; NaN outside its domain."""
        return self._values(self.engine.values, x)

    def evaluate(self, x: Array) -> Array:
        """The same, from its recorded ops where they are proved to be all of it."""
        if self.replay and self.replay_is_pinned and self.engine.backend == "eager":
            return self._values(self.replay.in_own_types, x)
        return self.run(x)

    def _values(self, function: Callable[[list[Array]], Sequence[Any]], x: Array) -> Array:
        try:
            return self._packed(function(self._point(x)))
        except OUTSIDE_DOMAIN:
            return np.full(self.outputs.size, np.nan, self.outputs.dtype)

    def pull(self, upstream: Array, x: Array) -> Array:
        return self._or_nan(self.engine, upstream, x)

    def push(self, tangent: Array, x: Array) -> Array:
        return self._or_nan(self.engine, tangent, x)

    def guide(self, upstream: Array) -> Array:
        return self._or_nan(
            Engine(self.program) if self.forward_mode else self.engine, upstream, self.x
        )

    @property
    def has_second_opinion(self) -> bool:
        return self.replay is not None

    def second_opinion(self, upstream: Array, x: Array | None = None) -> Array:
        assert self.replay is not None
        seeds = [tf.constant(u) for u in self.outputs.unpack(upstream)]
        try:
            found = self.replay.gradients(seeds, None if x is None else self.inputs.unpack(x))
        except CANNOT_RUN:  # an op has no rule of its own
            return np.full(self.inputs.size, np.nan, self.inputs.dtype)
        return _conformed([g if g is None else to_numpy(g) for g in found], self.inputs)

    def _backward_pass(self, upstream: Array, opened: bool = False) -> BackwardPass | None:
        engine, seeds = (
            Engine(self.program),
            [tf.constant(u) for u in self.outputs.unpack(upstream)],
        )
        engine.wanted, tensors = self.engine.wanted, engine.load(engine.point)
        try:
            if opened and (replay := self.replay):
                return BackwardPass(lambda: ([], replay.gradients(seeds)))
            return BackwardPass(lambda: engine.differentiate(tensors, seeds))
        except CANNOT_RUN:  # only the mode or backend under test can run it
            return None

    def roundings(self, upstream: Array, opened: bool) -> Iterator[Array]:
        costly = self.ops.work > limits.COSTLY_WORK
        count = limits.ROUNDING_RUNS_COSTLY if costly else limits.ROUNDING_RUNS
        # A graph rounds otherwise than the recording, whose slopes are then those of a neighbour.
        carried = self.replay is not None and not self.replay_is_pinned
        opened = opened or self.ops.has_graphs  # under a tape, their forward pass stays closed
        for use_replay in {False, opened and self.replay is not None}:
            backward = self._backward_pass(upstream, use_replay)
            for changes in backward.roundings(count, carried) if backward else ():
                yield _conformed(changes, self.inputs)

    @cached_property
    def backward_draws(self) -> tuple[bool, bool]:
        """Whether the backward pass draws random numbers, and whether they are new ones."""
        ones = np.ones(self.outputs.size, self.outputs.dtype)
        backward = self._backward_pass(ones) if self.ops.draws_random else None
        return backward.draws() if backward else (False, False)

    def backward_draws_anew(self) -> bool:
        return self.backward_draws[1]

    def _or_nan(self, engine: Engine, seed: Array, x: Array) -> Array:
        try:
            return self._derivative(engine, seed, x)
        except CANNOT_RUN:
            layout = self.inputs if engine.mode == "reverse" else self.outputs
            return np.full(layout.size, 0.0 if engine.wanted == [] else np.nan, layout.dtype)

    def _derivative(self, engine: Engine, seed: Array, x: Array, first: bool = False) -> Array:
        reverse = engine.mode == "reverse"
        given, wanted = (self.outputs, self.inputs) if reverse else (self.inputs, self.outputs)
        if engine.kept and not first and self.replay is None:
            engine.kept = None  # what the recording missed may have any rule
        outputs, found = engine.derivatives(self._point(x), given.unpack(seed))
        if first:
            self._seen = self._packed(outputs)
        return _conformed(found, wanted, self.defects if first and reverse else None)

    def keep_tape(self) -> None:
        """Spares the forward pass of each pull, where that is safe and costs little memory."""
        recording = self.ops.recording if self._pulls_eagerly else None
        if recording is None or not self.ops.has_plain_backward:
            return
        if recording.taped or self.ops.work <= limits.COSTLY_WORK:
            self.engine.kept = KeptTape(self.engine, recording.taped, record=self.ops.are_small)

    def first_derivative(self, seed: Array) -> Array:
        """One pull or push at the user's point, which also sorts out what cannot run."""
        try:
            return self._derivative(self.engine, seed, self.x, first=True)
        except CANNOT_RUN as error:
            uncompilable = self.engine.backend == "xla" and failures.lacks_kernel(error)
            if uncompilable or self.forward_mode or self.program is not self.program.root:
                raise UnsupportedError(first_line(error)) from error
            compiled, self.engine = self.engine.backend != "eager", Engine(self.program)
            self.engine.wanted = [k for k in range(len(self.inputs.blocks)) if self._works(k, seed)]
            if self.defects and not self.engine.wanted:  # even the taped forward pass may raise
                return np.zeros(self.inputs.size, self.inputs.dtype)
            gradient = self._derivative(self.engine, seed, self.x, first=True)
            if compiled and failures.refuses_gradient_shape(error):
                self.defects = self.defects or {0: Defect("shape", first_line(error))}
            if not self.defects:
                raise UnsupportedError(first_line(error)) from error
            return gradient

    def _works(self, position: int, seed: Array) -> bool:
        """Tries the backward pass to one leaf alone, and notes why it raises."""
        self.engine.wanted = [position]
        try:
            self._derivative(self.engine, seed, self.x)
        except CANNOT_RUN as error:
            text = first_line(error)
            if failures.lacks_kernel(error):
                raise UnsupportedError(text) from error
            self.defects[position] = Defect("missing", text)
            if not failures.lacks_rule(error):
                self.defects[position] = Defect(
                    failures.subject_of(text),
                    f"the backward pass raises {text}",
                    raised_by_library=not failures.passed_user_code(error),
                )
            return False
        return True


def _conformed(
    found: Sequence[Array | None], layout: Layout, defects: dict[int, Defect] | None = None
) -> Array:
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
            summed = gradient.sum(axis=axes).reshape(block.shape).astype(block.dtype)
            return summed, Defect("shape", text, unsummed=bool(axes))
        return np.zeros(block.shape, block.dtype), Defect("shape", text)
    if gradient.dtype != block.dtype:
        text = f"the gradient has dtype {gradient.dtype}, not {block.dtype}"
        values = gradient if block.width == 2 else gradient.real
        return values.astype(block.dtype), Defect("dtype", text)
    return gradient, None
