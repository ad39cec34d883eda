"""What the ops inside a function say about it, and a replay of them if one can be proved."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.call import Program
from gradcheck.autodiff.discovery import is_library
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.private import rule_module
from gradcheck.autodiff.proof import Proof, Recording, prove
from gradcheck.autodiff.trace import Kind, operations
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Scales
from gradcheck.numerics.layout import Array, epsilon, peak


class Ops:
    """One eager run. A function that only a graph can run shows nothing."""

    def __init__(self, program: Program, places: bool = False, tape: bool = False) -> None:
        self._program, self.recording = program, None
        point = [leaf.value for leaf in program.leaves]
        try:
            self.recording = Recording(program, point, places, tape)
        except CANNOT_RUN:
            self._steps = []
        else:
            self._steps = operations(self.recording.steps)
        types = {t.dtype for step in self._steps for t in step.outputs}
        narrow = (epsilon(t.as_numpy_dtype) for t in types if is_differentiable(t))
        self.eps = max(narrow, default=0.0)  # of the narrowest type that the inputs pass through
        entries = sum(t.shape.num_elements() or 0 for step in self._steps for t in step.outputs)
        launches = limits.OP_OVERHEAD * len(self._steps)
        self.work, self.are_small = entries + launches, entries <= launches

    @property
    def draws_random(self) -> bool:
        steps = operations(self.recording.everything) if self.recording else []
        return any(op_kinds.is_random(step.name) for step in steps)

    @property
    def has_plain_backward(self) -> bool:
        """Whether only TensorFlow's own rules run, which read nothing but what the tape saved."""
        return self.recording is not None and all(
            step.repeatable and is_library(rule_module(step.name)) for step in self.recording.steps
        )

    @property
    def has_graphs(self) -> bool:
        return any(s.kind == Kind.GRAPH for s in (self.recording.steps if self.recording else ()))

    def largest_rounding(self, complete: bool) -> float:
        """The share of an output's swing up to which a jump is taken for rounding."""
        discrete = [
            s for s in self._steps if any(not is_differentiable(t.dtype) for t in s.outputs)
        ]
        if any(op_kinds.rounds(s.name) for s in self._steps) or any(
            s.name == "Cast" for s in discrete
        ):
            return limits.SLOW_CONVERGENCE * self.eps
        unknown = (s.kind != Kind.OP or not op_kinds.is_built_in(s.name) for s in self._steps)
        jumps = discrete or any(unknown) or any(op_kinds.may_jump(s.name) for s in self._steps)
        return limits.TINY_JUMP if jumps or not complete else math.inf

    @property
    def faintest_activation(self) -> float:
        """The smallest peak, other than zero, of what a dense or convolutional layer computes."""
        tensors = (s.outputs[0] for s in self._steps if op_kinds.applies_weights(s.name))
        peaks = (peak(to_numpy(t).astype(float)) for t in tensors if t.dtype.is_floating)
        return min((size for size in peaks if size), default=1.0)

    def proof(self, scales: Scales, agrees: Callable[[Array, Recording], bool]) -> Proof | None:
        """`agrees(x, recording)` says whether the function under test gives those outputs at x."""
        if self.recording is None:
            return None
        rng, layout, proof = np.random.default_rng(0), scales.layout, None
        for size in limits.PROOF_MOVES:
            x = scales.along((b, scales.random(rng, b), size) for b in layout.blocks).vector
            x += scales.x
            try:
                moved = Recording(self._program, layout.unpack(x))
            except CANNOT_RUN:  # outside the domain
                continue
            self._program.root.state.restore()
            if (proof := prove(self.recording, moved)).same_path:
                proof.complete = proof.complete and agrees(x, moved)
                break
        return proof
