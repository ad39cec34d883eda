"""Keeps the entries of a replay that lie on a kink on one side of it, as a rule TensorFlow's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.stacking import Moved
from gradcheck.autodiff.trace import Step
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array
from gradcheck.numerics.problem import Side

if TYPE_CHECKING:
    from gradcheck.autodiff.replay import Node


class Holder:
    def __init__(self, side: Side) -> None:
        self._side = side
        self.start()

    def start(self) -> None:
        self._counts: dict[Node, tuple[int, int]] = {}  # entries that were held, and all

    @property
    def ties(self) -> int:
        return sum(held for held, _ in self._counts.values())

    @property
    def ties_in_custom_rules(self) -> int:
        return sum(held for node, (held, _) in self._counts.items() if node.in_custom_rule)

    @property
    def rule_ranks_ties(self) -> bool:
        tied = (node for node, (held, _) in self._counts.items() if held and node.in_custom_rule)
        return any(node.step.name == op_kinds.SORT for node in tied)

    @property
    def all_tied(self) -> bool:
        return 0 < self.ties == sum(size for _, size in self._counts.values())

    @staticmethod
    def can_hold(step: Step) -> bool:
        return step.name in op_kinds.KINKED or _is_discrete(step)

    def hold(self, node: Node, given: list[Moved | None], found: list[Moved]) -> list[Moved]:
        """The outputs of `node` at each step. Steps come in pairs: one, then its mirror image."""
        step, count = node.step, len(found[0])
        if not self.can_hold(step) or (node.in_custom_rule and self._side == Side.NEITHER):
            return found
        if node.run is None or count % 2:
            return found
        tied = [_tied(step, [m[k : k + 2] for m in found]) for k in range(0, count, 2)]
        ties = max(int(np.count_nonzero(np.any(tied, axis=0))), self._counts.get(node, (0, 0))[0])
        self._counts[node] = ties, tied[0].size
        if not np.any(tied):
            return found
        pairs = zip(step.outputs, found, strict=True)
        held: list[Moved] = [[tf.cast(tensor, moved[0].dtype)] * count for tensor, moved in pairs]
        if not _is_discrete(step):
            held[0] = _along_the_rule(node, given, found[0], [t for t in tied for _ in range(2)])
        if node.in_custom_rule and self._side == Side.OTHER:
            held[0] = _on_the_other_side(step, held[0], found[0], tied)
        return held


def _on_the_other_side(step: Step, held: Moved, free: Moved, tied: list[Array]) -> Moved:
    if any(value.shape != step.outputs[0].shape for value in free):
        return held
    here, found = tf.cast(step.outputs[0], free[0].dtype), []
    for k, value in enumerate(held):
        own, mirror = free[k], free[k ^ 1]
        if _is_discrete(step):
            other = tf.where(own == here, mirror, own)
        else:  # the slopes of the two sides add up to the odd difference
            other = here + (own - mirror) - (value - here)
        found.append(tf.where(tied[k // 2], other, value))
    return found


def _tied(step: Step, pairs: list[Moved]) -> Array:
    """Flags the outputs that a step or its mirror image takes across a kink or a jump."""
    tied = np.zeros(step.outputs[0].shape, bool)
    for recorded, pair in zip(step.outputs, pairs, strict=True):
        here, there, back = map(to_numpy, (recorded, *pair))
        if not here.shape == there.shape == back.shape == tied.shape:
            tied |= not np.array_equal(here, there) or not np.array_equal(here, back)
        elif _is_discrete(step) or not is_differentiable(recorded.dtype):
            tied |= (there != here) | (back != here)
        else:
            up, down = there - here, back - here
            rounding = limits.PLACES_OF_A_SUM * EPS64 * np.abs(there)
            tied |= np.abs(up + down) > limits.SHARP * np.abs(up - down) + rounding
    return tied


def _is_discrete(step: Step) -> bool:
    """A comparison, a choice of index or a staircase: constant, except where it jumps."""
    if step.name in op_kinds.STAIRCASES:
        return not step.outputs[0].dtype.is_complex
    floats = [any(is_differentiable(t.dtype) for t in side) for side in (step.inputs, step.outputs)]
    return floats == [True, False]


def _along_the_rule(
    node: Node, given: list[Moved | None], found: Moved, tied: list[Array]
) -> Moved:
    """`found`, with the tied entries moved by the op's own gradient rule."""
    if not np.any(tied) or node.run is None:
        return found
    inputs = [node.recorded(k) for k in range(len(given))]
    moving = [(t, m) for t, m in zip(inputs, given, strict=True) if m and t.dtype.is_floating]
    upstream = tf.zeros_like(found[0])
    # The rule is linear in the upstream gradient, so its own gradient is the tangent.
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(upstream)
        with tf.GradientTape() as inner:
            inner.watch([tensor for tensor, _ in moving])
            here = node.run(*inputs)[0]
        pulled: list[Any] = inner.gradient(here, [tensor for tensor, _ in moving], upstream)
        pulled = [tf.convert_to_tensor(g) for g in pulled]
    held = []
    for k, (value, flags) in enumerate(zip(found, tied, strict=True)):
        try:
            tangent = outer.gradient(pulled, upstream, [moved[k] - t for t, moved in moving])
        except (LookupError, tf.errors.NotFoundError):  # the rule has no float64 gradient
            return found
        change = tf.convert_to_tensor(tangent)
        held.append(tf.where(flags, tf.cast(node.step.outputs[0], value.dtype) + change, value))
    return held
