"""Finds the steps of a recording across which autodiff and the true slope part ways.

The replay gives a tangent at every tensor, and a backward sweep a gradient. Summed over a step's
inputs and over its outputs, their products agree if the step is right. A step that is wrong only
in directions that never reach it, or whose result has no effect, shows no jump.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.backends import dense
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.proof import Proof
from gradcheck.autodiff.replay import Replay, flatten
from gradcheck.autodiff.stacking import Moved
from gradcheck.autodiff.trace import Step
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, dot, norm, peak
from gradcheck.numerics.problem import Side


@dataclass
class Jump:
    """For each direction: the product after a step less that before it, and the products' scale."""

    size: Array
    scale: Array
    noise: float = 0.0  # that the tangents' own rounding brings
    not_finite: bool = False  # it receives a finite gradient, and hands on one that is not
    unusable: bool = False  # its backward pass raises, or gives the wrong shape or type


@dataclass
class Sweep:
    gradient: Array
    jumps: dict[Step, Jump] = field(default_factory=dict)


def _real(values: Any) -> Array:
    array = np.ravel(to_numpy(values))
    array = array.view(array.real.dtype) if array.dtype.kind == "c" else array
    return np.nan_to_num(
        array.astype(
            np.result_type(np.float32, array.real.dtype) if array.itemsize > 2 else np.float32
        ),
        posinf=0.0,
        neginf=0.0,
    )


class Attribution:
    def __init__(self, problem: FlatProblem, proof: Proof, vectors: Sequence[Array]) -> None:
        self.problem, self.steps, self.recording = problem, proof.steps, proof.recording
        self._vectors, self._noise = vectors, dict[int, float]()
        replay = Replay(proof, problem.inputs, problem.outputs, 0.0)
        self._tangents = [self._follow(replay, vector) for vector in vectors]

    def _follow(self, replay: Replay, vector: Array) -> dict[int, Array]:
        step, tangents = 2.0**limits.GLANCE_STEP, {}

        def seen(tensor: Any, moved: Moved) -> None:
            if is_differentiable(tensor.dtype) and moved[0].shape == moved[1].shape == tensor.shape:
                tangent = _real((moved[0] - moved[1]) / (2 * step))
                self._noise[id(tensor)] = EPS64 * peak(_real(moved[0])) / step
                tangents[id(tensor)] = tangent.astype(self.problem.inputs.dtype)

        replay.follow(vector, [step, -step], replay.held(Side.TENSORFLOWS), seen)
        for key, (position, _) in self.recording.origins.items():
            tangents[key] = vector[self.problem.inputs.blocks[position].span]
        return tangents

    def inputs_of(self, step: Step) -> list[Any]:
        """The float arguments that depend on the leaves, each once."""
        varying = self.recording.varying
        floats = (t for t in step.inputs if is_differentiable(t.dtype) and id(t) in varying)
        return list({id(tensor): tensor for tensor in floats}.values())

    def captured_by(self, step: Step) -> tuple[dict[int, Any], list[Any]]:
        """What a custom gradient's body uses besides: variables by leaf, and other tensors."""
        body = [inner for inner, _ in flatten(step.children)]
        known = set(map(id, step.inputs)) | {id(t) for inner in body for t in inner.outputs}
        used = [t for inner in body for t in self.inputs_of(inner) if id(t) not in known]
        leaves, origins = self.problem.program.leaves, self.recording.origins
        positions = [origins[id(t)][0] if id(t) in origins else None for t in used]
        variables = {
            k: leaves[k].variable
            for k in positions
            if k is not None and leaves[k].variable is not None
        }
        return variables, [t for t, k in zip(used, positions, strict=True) if k not in variables]

    def sweep(self, upstream: Array, mended: Collection[Step] = ()) -> Sweep:
        """One backward pass, a step at a time. Steps in `mended` get their body's true gradient."""
        problem, received = self.problem, dict[int, Any]()
        totals = [np.zeros(block.shape, block.dtype) for block in problem.inputs.blocks]

        def hand_on(tensor: Any, gradient: Any) -> None:
            known = received.get(id(tensor))
            received[id(tensor)] = gradient if known is None else known + gradient

        for output, seed in zip(
            self.recording.outputs, problem.outputs.unpack(upstream), strict=True
        ):
            hand_on(output, tf.constant(seed))
        parts = [
            part
            for s in self.steps
            for part in ([(i, True) for i, _ in flatten([s])] if s in mended else [(s, False)])
        ]
        sweep = Sweep(upstream)
        for step, opened in reversed(parts):
            given = [received.pop(id(tensor), None) for tensor in step.outputs]
            if all(gradient is None for gradient in given):
                continue
            clock.tick()
            tensors, variables = self.inputs_of(step), self.captured_by(step)[0]
            found, jump = self._pull(step, tensors, list(variables.values()), given, opened)
            ends = [
                ([t.get(id(y)) for t in self._tangents], g, 1)
                for y, g in zip(step.outputs, given, strict=True)
            ]
            for tensor, gradient in zip(tensors, found, strict=False):
                ends.append(
                    ([tangents.get(id(tensor)) for tangents in self._tangents], gradient, -1)
                )
                if gradient is not None:
                    hand_on(tensor, gradient)
            for k, gradient in zip(variables, found[len(tensors) :], strict=True):
                ends.append(
                    ([v[problem.inputs.blocks[k].span] for v in self._vectors], gradient, -1)
                )
                totals[k] = totals[k] if gradient is None else totals[k] + to_numpy(gradient)
            for tangents, gradient, sign in (end for end in ends if end[1] is not None):
                values = _real(gradient)
                for k, tangent in enumerate(tangents):
                    if tangent is not None:
                        jump.size[k] += sign * dot(values, tangent)
                        jump.scale[k] = np.hypot(jump.scale[k], norm(values * tangent))
            for tensor, gradient in zip([*step.outputs, *tensors], [*given, *found], strict=False):
                if gradient is not None:
                    jump.noise += self._noise.get(id(tensor), 0.0) * norm(_real(gradient))
            sweep.jumps[step] = jump
        for key, (position, _) in self.recording.origins.items():
            totals[position] = totals[position] + to_numpy(received.get(key, 0 * totals[position]))
        sweep.gradient = problem.inputs.pack(totals)
        return sweep

    def _pull(
        self, step: Step, tensors: list[Any], variables: list[Any], given: list[Any], opened: bool
    ) -> tuple[list[Any], Jump]:
        sources, jump = tensors + variables, Jump(*np.zeros((2, len(self._vectors))))
        try:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                through = opened and step.name in op_kinds.STOP_GRADIENTS
                outputs = [tf.identity(step.inputs[0])] if through else step.run(*step.inputs)
            live = [(y, g) for y, g in zip(outputs, given, strict=True) if g is not None]
            found = list(
                map(dense, tape.gradient([y for y, _ in live], sources, [g for _, g in live]))
            )
        except CANNOT_RUN:
            found, jump.unusable = [None] * len(sources), True
        for k, (source, gradient) in enumerate(zip(sources, found, strict=True)):
            if gradient is None:
                continue
            if (gradient.shape, gradient.dtype) != (source.shape, source.dtype):
                found[k], jump.unusable = None, True
            elif not (finite := np.isfinite(to_numpy(gradient))).all():
                found[k], jump.not_finite = (
                    tf.where(finite, gradient, tf.zeros_like(gradient)),
                    True,
                )
        return found, jump
