"""Makes up for a function that rounds otherwise than its recording, or than its reference.

In a large model, one last place moves some activation across its kink, and the gradient becomes
that of a neighbouring point. Such a gap is told from a fault by moving the point a little: a fault
comes along, and rounding is drawn anew.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.trace import functions_opened
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import Array, Block, dot, norm
from gradcheck.text import short


def without_optimiser(problem: FlatProblem, seed: Array, first: Array) -> Array:
    """The derivative `first` again, with the optimiser off if all that it changes is rounding."""
    engine = problem.engine
    if engine.backend == "xla" or not (_may_cross_kinks(problem) and _left_recording(problem)):
        return first
    derivative, blocks = _under_test(problem)

    def gap(x: Array) -> Array:
        engine.optimised = True
        optimised = derivative(seed, x)
        engine.optimised = False
        return np.asarray(optimised - derivative(seed, x))

    engine.optimised = False
    plain = problem.first_derivative(seed)
    slight = _slight(first, plain, blocks)
    # Among the rest are gradients that are nothing but rounding, and must weigh little.
    pools = {b: norm(plain[b.span]) for b in slight}, {b: 1.0 for b in blocks if b not in slight}
    if problem.ran_as_recorded and not _recurs(problem, first - plain, gap, pools):
        _note(problem, slight, "an eager run", "it was judged with the graph optimiser off")
        return plain
    engine.optimised = True
    return problem.first_derivative(seed)


class Realigned:
    """The derivative under test, with each tensor that is close to the standard's replaced by that.

    `doubt` has the largest share by which each input's was moved, which its resolution takes on.
    """

    def __init__(self, problem: FlatProblem, reference: FlatProblem | None) -> None:
        """Without a reference, the standard is TensorFlow's gradient of the recording, or in
        forward mode an eager run."""
        self.problem, self.reference, self.doubt = problem, reference, dict[Block, float]()
        self._tested, self._blocks = _under_test(problem)
        self._most = 0.0  # a wider gap is no longer that rounding, under another seed

    @cached_property
    def _eager_forward(self) -> FlatProblem:
        return FlatProblem((self.reference or self.problem).program, "eager", "forward")

    def _standard(self, seed: Array, x: Array) -> Array:
        if self.problem.forward_mode:
            with functions_opened():
                return self._eager_forward.push(seed, x)
        if self.reference is None:
            return self.problem.second_opinion(seed, x)
        return self.reference.pull(seed, self.reference.x if x is self.problem.x else x)

    def start_if_due(self, upstream: Array) -> bool:
        """Whether the two differ by rounding, and by enough to be taken for a fault."""
        problem, reference, seed = self.problem, self.reference, upstream
        if not _may_cross_kinks(problem) or limits.is_half(problem.eps):
            return False
        if reference is None and (not _left_recording(problem) or problem.replay is None):
            return False
        if reference is not None and np.array_equal(problem.y, reference.y):
            return False
        if problem.forward_mode:
            seed = problem.scales.units * signed_weights(np.random.default_rng(0), problem.x.size)
        found, standard = self._tested(seed, problem.x), self._standard(seed, problem.x)
        slight = _slight(found, standard, self._blocks)
        largest, eps = max(slight.values(), default=0.0), problem.eps
        # A reference is compared entry by entry, which shows far smaller gaps than a probe does.
        unseen = (
            limits.places_of_a_sum(eps) if reference else limits.SUSPICION * limits.allowance(eps)
        )
        if largest <= unseen:
            return False

        def gap(x: Array) -> Array:
            return np.asarray(self._tested(seed, x) - self._standard(seed, x))

        if _recurs(problem, found - standard, gap, [{b: norm(standard[b.span]) for b in slight}]):
            return False
        self._most = largest / limits.EXPLAINS
        other = "the reference" if reference else "an eager run"
        _note(problem, slight, other, "the resolution allows for that")
        return True

    def derivative(self, seed: Array) -> Array:
        """The pull of an upstream gradient, or the push of a tangent, at the user's point."""
        problem = self.problem
        found, standard = self._tested(seed, problem.x).copy(), self._standard(seed, problem.x)
        for block, share in _slight(found, standard, self._blocks).items():
            if share > self._most:
                continue
            found[block.span] = standard[block.span]
            inputs = [block]
            if problem.forward_mode:  # the whole gap may be that of any one tensor which moved
                inputs = [b for b in problem.inputs.blocks if seed[b.span].any()]
            for each in inputs:
                self.doubt[each] = max(self.doubt.get(each, 0.0), share * math.sqrt(len(inputs)))
        return found


def _under_test(problem: FlatProblem) -> tuple[Callable[[Array, Array], Array], Sequence[Block]]:
    """The derivative of the problem's mode, and the tensors of its result."""
    if problem.forward_mode:
        return problem.push, problem.outputs.blocks
    return problem.pull, problem.inputs.blocks


def _may_cross_kinks(problem: FlatProblem) -> bool:
    """In a small input that is unlikely, and each disagreement is cheap to hear on its own."""
    return problem.guides_itself and not problem.defects and problem.x.size > limits.SMALL_INPUT


def _left_recording(problem: FlatProblem) -> bool:
    compiled = problem.engine.backend != "eager" or problem.program.root.runs_graphs
    return compiled and not problem.ran_as_recorded


def _slight(found: Array, base: Array, blocks: Sequence[Block]) -> dict[Block, float]:
    """The tensors that differ by no more than rounding can, with the share by which they do."""
    sizes = ((b, norm(found[b.span] - base[b.span]), norm(base[b.span])) for b in blocks)
    return {block: gap / size for block, gap, size in sizes if gap < limits.ONLY_NOISE * size}


def _recurs(
    problem: FlatProblem,
    here: Array,
    gap: Callable[[Array], Array],
    pools: Sequence[dict[Block, float]],
) -> bool:
    """Whether the gap `here` comes back at every nearby point, in one pool of tensors or another.

    A pool gives each tensor's unit. One point would not do, as its own rounding can be far larger.
    """

    def comes_back(there: Array, pool: dict[Block, float]) -> bool:
        overlap, whole = (
            sum(dot(here[b.span], other[b.span]) / unit**2 for b, unit in pool.items())
            for other in (there, here)
        )
        return bool(whole) and not abs(overlap - whole) > whole / 2  # so does what is not finite

    # Each entry moves by its own low digits, so ties stay, and so do round numbers such as 0 or 6.
    digits = np.modf(np.frexp(np.abs(problem.x))[0] * 2**limits.ROUND_DIGITS)[0]
    move = 2 * (digits - digits.round()) * limits.places_of_a_run(problem.inputs.eps)
    gaps = (gap(problem.x * (1 + move * factor)) for factor in limits.NUDGES[: limits.RECURRENCES])
    return all(any(comes_back(there, pool) for pool in pools) for there in gaps)


def _note(problem: FlatProblem, shares: dict[Block, float], other: str, remedy: str) -> None:
    if (share := max(shares.values(), default=0.0)) > limits.allowance(problem.eps):
        problem.program.root.notes.append(
            f"fn rounds otherwise than {other}, which moves a gradient by {short(share, 1)} of "
            f"its size: {remedy}"
        )
