"""Finds the ops of a backward pass that lose a row of their result, in the types that they run in.

One norm over a whole gradient would hide that: a row of zeros among a thousand is 3% of it. So each
result is compared with its float64 value row by row. A row that is far off may only have inherited
its error, or be the rest of terms that cancel. So the op is run again in float64, from its real
inputs and from inputs an ulp away, and is named only if those explain nothing.

An op counts together with those that compute its coefficient, as `rsqrt(x * x + 1)` does for
`arcsinh`. A custom rule counts as one op.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import CHUNK, EPS64, Array, finite, norm, thinned, widen
from gradcheck.numerics.noise import jitter
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.program import Op, Tensor, flatten, walk
from gradcheck.twin.wide_program import WideProgram


class Loss(NamedTuple):
    """An op whose result is further off than its input and output types explain."""

    op: Op  # a kernel, or the custom gradient whose rule it is
    share: float  # of the largest entry of its worst row
    overflow: Op | None  # the op inside that gives an infinity, if that is how it comes about


class LostRows:
    """Finds the ops of a replay that lose a row to rounding, and the values that depend on them."""

    def __init__(self, wide: WideProgram, real: dict[int, Tensor]) -> None:
        self._wide, self._real, self._values = wide, real, wide.program.values
        rules = [op for op in walk(wide.program.body) if op.rule_of in wide.program.owners]
        # A rule that runs inside another belongs to the outer one, which comes first.
        self._rule_of = {op: rule for rule in reversed(rules) for op in flatten(rule.body)}
        # For a value inside a rule, or a coefficient: when its op ran, and that op.
        self._inner: dict[int, tuple[int, Op]] = {}
        self._coefficients: set[Op] = set()
        self.needed: set[int] = set()  # the real values that an op may be run on again
        self.behind: dict[int, Loss] = {}  # by value: the first loss that it stems from

    def note(self, op: Op, found: list[Tensor], is_exact: bool, is_coefficient: bool) -> None:
        """A coefficient's op counts only together with the op that applies it to a cotangent."""
        rule = self._rule_of.get(op)
        if is_coefficient:
            self._coefficients.add(op)
        if rule is not None or is_coefficient:
            self._inner.update(dict.fromkeys(op.outputs, (len(self._inner), op)))
            self.needed.update(op.inputs + op.outputs)
        inherited = next((self.behind[k] for k in op.inputs if k in self.behind), None)
        for k, tensor in zip(op.outputs, found, strict=True):
            is_a_result = k in rule.outputs if rule else not is_exact
            loss = inherited
            if loss is None and is_a_result and not is_coefficient and self._values[k].eps > EPS64:
                loss = self._loss_in(op, k, tensor)
            if loss is not None:
                self.behind[k] = loss

    def _loss_in(self, op: Op, value: int, carried: Tensor) -> Loss | None:
        kernels, described = self._wide.kernels, self._values[value]
        real = kernels.numbers(self._real[value])
        # A first look, at the error that has built up, spares most ops the rest.
        if not _worst_share(real, kernels.numbers(carried), described.eps, overflows=True):
            return None
        ops = self._with_inner_ops(op)
        eps = max(self._values[k].eps for each in ops for k in each.outputs)
        overflow = next((each for each in ops if self._overflows(each)), None)
        try:
            exact = self._run(ops, value)
            if not _worst_share(real, exact, eps, overflow is not None):
                return None
            rng = np.random.default_rng(0)
            moved = [np.abs(self._run(ops, value, rng) - exact) for _ in range(2)]
        except kernels.cannot_run():
            return None
        share = _worst_share(real, exact, eps, overflow is not None, np.fmax(*moved))
        if (rule := self._rule_of.get(op)) is not None:
            op = self._wide.program.owners[rule.rule_of]
        return Loss(op, share, overflow) if share else None

    def _overflows(self, op: Op) -> bool:
        numbers = self._wide.kernels.numbers
        floats = (k for k in op.outputs if self._values[k].eps)
        return any(np.isinf(numbers(self._real[k])).any() for k in floats)

    def _with_inner_ops(self, op: Op) -> list[Op]:
        """In the order that they ran."""
        rule, places, pending = self._rule_of.get(op), {op: math.inf}, list(op.inputs)
        while pending:
            place, maker = self._inner.get(pending.pop(), (0, op))
            if maker in places:
                continue
            if maker in self._coefficients or self._rule_of[maker] is rule:
                places[maker] = place
                pending += maker.inputs
        return sorted(places, key=places.__getitem__)

    def _run(self, ops: list[Op], value: int, rng: np.random.Generator | None = None) -> Array:
        """In float64, from the real inputs. With `rng`, those that vary are an ulp off."""
        wide = self._wide

        def given(k: int) -> Tensor:
            tensor = wide.cast(self._real[k], k, Width.DOUBLE)
            if rng is None or not wide.program.floats([k]):
                return tensor
            return wide.kernels.tensor(
                jitter(wide.kernels.numbers(tensor), self._values[k].eps, rng)
            )

        return wide.kernels.numbers(Interpreter(ops, [value]).run(given, wide.run)[value])


def _worst_share(
    real: Array, exact: Array, eps: float, overflows: bool, moved: Array | None = None
) -> float:
    """How far the worst of the lost rows is off, as a share of its largest entry. 0 if none is.

    `moved` is how far an ulp in the inputs moves each entry.
    """
    if real.shape != exact.shape or not real.size:
        return 0.0
    typical = _typical(exact) if moved is None else max(_typical(exact), _typical(moved) / eps)
    # A faint row may round away, but an overflow is no rounding.
    faint = eps if overflows else max(limits.FAINTEST_ROW_ULPS * eps, limits.WORST_RESOLUTION)
    floor = faint * typical + float(ml_dtypes.finfo(real.dtype).tiny)
    length, worst = real.shape[-1] if real.ndim else 1, 0.0
    rows = [np.reshape(array, (-1, length)) for array in (real, exact)]
    for start in range(0, len(rows[0]), count := max(CHUNK // length, 1)):
        span = slice(start, start + count)
        gaps = finite(np.abs(widen(rows[0][span]) - rows[1][span]))
        if gaps.max() <= floor:
            continue
        gaps, sizes = gaps.max(axis=1), finite(np.abs(rows[1][span])).max(axis=1)
        allowed = np.maximum(limits.lost_share(eps) * sizes, floor)
        if moved is not None:
            response = np.reshape(moved, (-1, length))[span].max(axis=1)
            allowed = np.maximum(allowed, limits.SUM_ULPS * response)
        lost = gaps > allowed
        worst = max(worst, float((gaps / np.maximum(sizes, gaps))[lost].max(initial=0.0)))
    return worst


def _typical(values: Array) -> float:
    """The root mean square of the entries that are not zero, or of a sample of them."""
    sample = finite(np.abs(thinned(np.ravel(values))))
    if not sample.any():
        sample = finite(np.abs(values[values != 0]))
    return norm(sample) / math.sqrt(max(int(np.count_nonzero(sample)), 1))
