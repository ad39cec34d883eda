"""Resolves tensors whose effect on the output is faint, as in the early layers of a deep model.

A random cotangent catches little of such an effect. One round of power iteration turns it towards
the outputs that these tensors do move, and the ladder is then read for that one weighted sum.
"""

from __future__ import annotations

import math

import numpy as np

from gradcheck.numerics.directions import Direction, power_of_two, signed_weights
from gradcheck.numerics.gauge import Gauge, projection, sparse_dot
from gradcheck.numerics.outcome import Outcome
from gradcheck.numerics.probe import Comparison, claimed_shares, summed_override
from gradcheck.numerics.problem import Array, Block, norm, peak
from gradcheck.numerics.slopes import Ladder, Windows

_FAINTEST = 256  # last places of the output, at a whole step: less cannot be resolved
_CLEAR = 32  # last places of the output: an error above this need not be rounding
_FIRST_STEPS = range(3, 9)


class Focus:
    def __init__(self, gauge: Gauge, free: Array, guide: Array) -> None:
        """`guide` is a cotangent whose magnitudes say how well each output can be measured."""
        self.gauge, self.free = gauge, free
        self.cotangent = guide / (peak(guide) or 1.0)
        self._reliability = np.square(self.cotangent)
        self._gradient = np.zeros_like(gauge.x)

    def aim(self, group: list[Outcome]) -> list[Outcome]:
        """Turns the cotangent towards `group`. Returns those within reach, strongest first."""
        if not (group := group and self._within_reach(group)):
            return []
        gauge = self.gauge
        vector, shares = self._aligned([outcome.block for outcome in group])
        step = min(norm(self.cotangent * gauge.y) / shares.sum(), len(group) ** -0.5) / 4
        moved = gauge.problem.evaluate(gauge.at(vector, float(step))) - gauge.y
        aimed = np.nan_to_num(moved * self._reliability, posinf=0.0, neginf=0.0)
        if not aimed.any():
            return group
        self.cotangent = aimed / peak(aimed)
        return self._within_reach(group)

    def _within_reach(self, group: list[Outcome]) -> list[Outcome]:
        gauge = self.gauge
        self._gradient = gauge.problem.pull(self.cotangent, gauge.x)
        reach = np.abs(self._gradient) * gauge.scales.even
        noise = gauge.eps * norm(self.cotangent * gauge.y)
        effects = (reach[o.block.span][self.free[o.block.span]].sum() for o in group)
        pairs = sorted(zip(group, effects, strict=True), key=lambda pair: -pair[1])
        return [outcome for outcome, effect in pairs if _FAINTEST * noise < effect < math.inf]

    def _aligned(self, blocks: list[Block]) -> tuple[Array, Array]:
        """A vector that follows the gradient's signs and gives each tensor a like share."""
        gauge, gradient = self.gauge, self._gradient
        weights, vector = signed_weights(gauge.rng, gauge.x.size), np.zeros_like(gauge.x)
        np.copysign(weights, gradient, out=weights, where=gradient != 0, casting="same_kind")
        for block in blocks:
            at = block.span
            vector[at] = weights[at] * gauge.scales.even[at] * self.free[at]
        shares = np.array([sparse_dot(vector[b.span], gradient[b.span]) for b in blocks])
        level = 1.5 * float(np.quantile(shares, 0.1))
        for k, block in enumerate(blocks):
            factor = power_of_two(min(level / shares[k], 1.0))
            vector[block.span] *= factor
            shares[k] *= factor
        return vector, shares

    def compare(self, blocks: list[Block], enough: float) -> tuple[Direction, Comparison]:
        """Measures one slope, no more precisely than resolving each tensor to `enough` takes."""
        gauge, cotangent = self.gauge, self.cotangent
        vector, shares = self._aligned(blocks)
        total = 0.0
        for k in np.argsort(-shares).tolist():  # shares that cancel let the steps stay long
            sign = -1 if total > 0 else 1
            vector[blocks[k].span] *= sign
            total += sign * shares[k]
        direction = gauge.scales.along(vector / gauge.scales.even, gauge.scales.even)
        numeric, bound = self._slope(direction, enough * float(shares.min()) / 4)
        claimed = claimed_shares(gauge, cotangent, vector, blocks, self._gradient)
        scale = norm(shares)
        gap = abs(sum(claimed) - numeric)
        return direction, Comparison(
            cotangent,
            self._gradient,
            claimed,
            math.inf if math.isnan(gap) else gap,
            bound + 128 * gauge.eps * scale,
            summed_override(gauge, cotangent, vector, scale),
            scale,
        )

    def _slope(self, direction: Direction, precision: float) -> tuple[float, float]:
        """Grows the ladder at whichever end its best window lies."""
        gauge = self.gauge
        project, steps = projection(self.cotangent, gauge.y), direction.close_steps(gauge.eps)
        level = np.array([norm(self.cotangent * gauge.y)])

        def changes(k: int) -> list[float]:
            points = (gauge.at(direction.vector, sign * steps[k]) for sign in (1, -1))
            return [project(gauge.problem.evaluate(point)) for point in points]

        taken = {k: changes(k) for k in _FIRST_STEPS}
        while True:
            first, last = min(taken), max(taken)
            up, down = np.array([taken[k] for k in range(first, last + 1)]).T[:, :, None]
            windows = Windows(Ladder(steps[first : last + 1], up, down, level), gauge.eps)
            value, bound = (float(a[0]) for a in windows.best())
            best = int(np.abs(windows.bound[:, 0] - bound).argmin())
            if bound <= precision:
                return value, bound
            # Among kinks the bound can stall over several steps, and then fall again.
            hopeful = best >= len(taken) - 5 or bound * steps[last] > _CLEAR * gauge.eps * level[0]
            if best == 0 and first > 0 and math.isfinite(bound):
                taken[first - 1] = changes(first - 1)
            elif hopeful and last < len(steps) - 1:
                taken[last + 1] = changes(last + 1)
            else:
                return value, bound
