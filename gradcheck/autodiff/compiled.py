"""Makes up for a graph that rounds otherwise than its recording.

In a large model, one last place moves some activation across its kink. The graph's gradient is then
that of a neighbouring point, and no slope at the recorded point can judge it. Such a gap is told
from a fault by moving the point a little: a fault comes along, and rounding is drawn anew.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradcheck.autodiff.flat import FlatProblem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, dot, norm
from gradcheck.text import short


def without_optimiser(problem: FlatProblem, seed: Array, first: Array) -> Array:
    """The derivative `first` again, with the optimiser off if all that it changes is rounding."""
    engine = problem.engine
    if engine.backend == "xla" or not _differs(problem):
        return first
    derivative = problem.push if problem.forward_mode else problem.pull
    blocks = (problem.outputs if problem.forward_mode else problem.inputs).blocks
    again = derivative(seed, x := _nudged(problem))
    engine.optimised = False
    plain = problem.first_derivative(seed)
    if problem.ran_as_recorded:
        gaps, slight = (first - plain, again - derivative(seed, x)), _slight(first, plain, blocks)
        if not (_recurs(*gaps, list(slight)) or _recurs(*gaps, [*set(blocks) - set(slight)])):
            _note(problem, slight, "the graph was judged with TensorFlow's optimiser off")
            return plain
    engine.optimised = True
    return problem.first_derivative(seed)


class Realigned:
    """The graph's gradient, with each tensor that is close to the recording's replaced by that.

    `doubt` has the largest share by which each was moved, which its resolution must take on.
    """

    def __init__(self, problem: FlatProblem) -> None:
        self.problem, self.doubt = problem, dict[Block, float]()

    @classmethod
    def if_due(cls, problem: FlatProblem, upstream: Array, first: Array) -> Realigned | None:
        if problem.forward_mode or not _differs(problem) or problem.replay is None:
            return None
        recorded = problem.second_opinion(upstream)
        slight = _slight(first, recorded, problem.inputs.blocks)
        if max(slight.values(), default=0.0) <= limits.SUSPICION * limits.allowance(problem.eps):
            return None
        x = _nudged(problem)
        again = problem.pull(upstream, x) - problem.second_opinion(upstream, x)
        if _recurs(first - recorded, again, list(slight)):
            return None
        _note(problem, slight, "the resolution allows for that, and an eager check is sharper")
        return cls(problem)

    def pull(self, upstream: Array) -> Array:
        found = self.problem.pull(upstream, self.problem.x).copy()
        recorded = self.problem.second_opinion(upstream)
        for block, share in _slight(found, recorded, self.problem.inputs.blocks).items():
            found[block.span] = recorded[block.span]
            self.doubt[block] = max(self.doubt.get(block, 0.0), share)
        return found


def _differs(problem: FlatProblem) -> bool:
    """In a small input, each disagreement is cheap to hear on its own."""
    compiled = problem.engine.backend != "eager" or problem.program.root.runs_graphs
    usable = problem.guides_itself and not problem.defects and problem.x.size > limits.SMALL_INPUT
    return compiled and usable and not problem.ran_as_recorded


def _nudged(problem: FlatProblem) -> Array:
    """Further than rounding reaches. Each entry moves by its own digits, so ties and zeros stay."""
    digits = 4 * np.frexp(np.abs(problem.x))[0] - 3
    return np.asarray(problem.x * (1 + digits * limits.places_of_a_run(problem.inputs.eps)))


def _slight(found: Array, base: Array, blocks: Sequence[Block]) -> dict[Block, float]:
    """The tensors that differ by no more than rounding can, with the share by which they do."""
    sizes = ((b, norm(found[b.span] - base[b.span]), norm(base[b.span])) for b in blocks)
    return {block: gap / size for block, gap, size in sizes if gap < limits.ONLY_NOISE * size}


def _recurs(gap: Array, again: Array, blocks: Sequence[Block]) -> bool:
    """Whether `again` is nearer to `gap` than to zero. What is not finite counts as recurring."""
    overlap = sum(dot(gap[block.span], again[block.span]) for block in blocks)
    return not overlap <= sum(norm(gap[block.span]) ** 2 for block in blocks) / 2


def _note(problem: FlatProblem, shares: dict[Block, float], remedy: str) -> None:
    if (share := max(shares.values(), default=0.0)) > limits.allowance(problem.eps):
        problem.program.root.notes.append(
            f"compiled, it rounds otherwise, which moves a gradient by {short(share, 1)} of its "
            f"size: {remedy}"
        )
