"""Diagnoses a fault: names the kind of mistake, such as a lost sign or a mean in place of a sum.

Each hypothesis predicts what autodiff would give if it had made that mistake. It holds only if the
prediction matches at several wrong entries, under random cotangents. If none holds, the cause is
"unknown".
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from gradcheck import counting
from gradcheck.counting import Stage
from gradcheck.explain.evidence import Evidence
from gradcheck.explain.factors import axis_groups, name_factor
from gradcheck.explain.patterns import name_patch
from gradcheck.judge.fault import Diagnosis, Extent
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import power_of_two
from gradcheck.numerics.layout import Array, Layout, norm, peak
from gradcheck.numerics.sampling import signed_weights

Prediction = tuple[Array, Array] | None  # values at the sampled entries, and their bounds


@counting.stage(Stage.DIAGNOSE)
def diagnose(evidence: Evidence, extent: Extent) -> Diagnosis:
    """The first hypothesis that holds. The more specific ones are tested first."""
    if not math.isfinite(evidence.fault.analytic):
        return Diagnosis(
            "non_finite", "the value and its slopes are finite here, yet autodiff is not"
        )
    if evidence.block.width == 1 and (quick := evidence.from_sample()) is not None:
        plain = _Hypotheses(quick, extent)
        if found := plain.fresh_randomness() or plain.sign() or plain.scale():
            return found
    case = _Hypotheses(evidence, extent)

    def transposed() -> Diagnosis | None:
        """It concerns the whole tensor, so it must hold at right entries too."""
        return case.transposed() and _Hypotheses(evidence, extent, widely=True).transposed()

    tests = [case.missing, case.sign, case.scale]
    if evidence.thorough:
        tests = [case.fresh_randomness, case.inexact, case.not_linear, case.missing, case.conjugate]
        tests += [case.sign, case.scale, case.broadcast, case.repeated_indices, transposed]
        tests += [case.dropped_outputs, case.one_cotangent_entry]
    return next(filter(None, (test() for test in tests)), Diagnosis())


def _map_blocks(layout: Layout, flat: Array, change: Callable[[Array], Array]) -> Array:
    return layout.pack([np.ascontiguousarray(change(part)) for part in layout.unpack(flat)])


class _Hypotheses:
    """A method for each kind of mistake, all tested on one sample of entries."""

    def __init__(self, evidence: Evidence, extent: Extent, widely: bool = False) -> None:
        """`widely` samples right entries too, for a hypothesis about the whole tensor."""
        block, fault = evidence.block, evidence.fault
        self.evidence, self.extent, self.block, self.fault = evidence, extent, block, fault
        self.outputs = evidence.problem.outputs
        self.output = self.outputs.find(fault.output)
        self.entries = list(extent.sample)
        if widely:
            others = evidence.rng.choice(block.size, min(block.size, limits.SAMPLE), replace=False)
            self.entries = list(dict.fromkeys([*self.entries, *(block.start + others).tolist()]))
        self.cotangents = evidence.cotangents(self.entries)
        self.analytic = np.array([evidence.analytic(u, self.entries) for u in self.cotangents])
        self.right, self.bounds = np.stack(
            [evidence.true(u, self.entries) for u in self.cotangents], axis=1
        )

    def holds(self, predict: Callable[[Array], Prediction]) -> bool:
        """Whether `predict` matches autodiff everywhere, and sharply enough to mean it."""
        sharp = False
        for cotangent, found, right in zip(self.cotangents, self.analytic, self.right, strict=True):
            prediction = predict(cotangent)
            if prediction is None or not (np.abs(found - prediction[0]) <= prediction[1]).all():
                return False
            sharp |= bool((np.abs(found - right) > limits.DECISIVE * prediction[1]).any())
        return sharp

    def _true(self, cotangent: Array, factor: Array | float = 1.0) -> Prediction:
        value, bound = self.evidence.true(cotangent, self.entries)
        return value * factor, bound * np.maximum(np.abs(factor), 1)

    def fresh_randomness(self) -> Diagnosis | None:
        if self.evidence.problem.backward_draws_anew:
            return Diagnosis(
                "random_mask",
                (
                    "the backward pass draws other random numbers than the forward pass did "
                    "(dropout in a block that is computed again?)"
                ),
            )
        return None

    def not_linear(self) -> Diagnosis | None:
        """A right backward pass is linear in its cotangent: it commutes with sums and scaling."""
        evidence, (first, second), shown = self.evidence, self.cotangents, self.fault.cotangent
        if evidence.problem.forward_mode:
            return None

        def analytic(cotangent: Array, factor: float = 1.0) -> Array:
            return evidence.analytic(cotangent * factor, self.entries) / factor

        fixed = np.array_equal(*self.analytic) and self.analytic.any()
        if fixed and np.array_equal(analytic(first, 2) * 2, self.analytic[0]):
            return Diagnosis("upstream", "the backward pass ignores the upstream gradient")

        def differs(got: Array, expected: Array, cotangent: Array) -> bool:
            true, bound = evidence.true(cotangent, self.entries)
            error = max(norm(got - true), norm(expected - true))
            noise = limits.rounding_of_a_run(evidence.problem.precision.eps) * norm(
                expected
            ) + norm(bound)
            return norm(got - expected) > max(error / limits.DECISIVE, noise)

        at_fault = analytic(shown)
        small = limits.SMALL_COTANGENT**2 / peak(shown)
        reversal = -1 / power_of_two(peak(shown))  # to a size near 1, where nothing is flushed
        gentle = analytic(
            shown, small if evidence.problem.precision.takes_a_tiny_cotangent else 1.0
        )
        if differs(gentle, at_fault, shown):
            true, bound = evidence.true(shown, self.entries)
            if (np.abs(gentle - true) <= bound).all() and norm(at_fault) < norm(true):
                return Diagnosis(
                    "upstream",
                    (
                        "the backward pass clips the upstream gradient: "
                        "it is right for a small one, and too small for a large one"
                    ),
                )
        elif not differs(analytic(shown, reversal), at_fault, shown) and not differs(
            analytic(first + second), self.analytic.sum(axis=0), first + second
        ):
            return None
        return Diagnosis("upstream", "the backward pass is not linear in the upstream gradient")

    def missing(self) -> Diagnosis | None:
        if self.fault.analytic != 0 or self.analytic.any():
            return None
        if self.extent.region is not None and (where := name_patch(self.extent.region)):
            return Diagnosis(
                "missing", f"autodiff gives zero in {where}, where the function has a slope"
            )
        return Diagnosis("missing", "autodiff gives zero or None where the function has a slope")

    def conjugate(self) -> Diagnosis | None:
        flips = np.array([-1.0 if self.block.part(i) == "imag" else 1.0 for i in self.entries])
        if self.block.width == 1 and all(b.width == 1 for b in self.outputs.blocks):
            return None

        def conjugated(u: Array) -> Array:
            return _map_blocks(self.outputs, u, np.conj)

        variants: list[Callable[[Array], Prediction]] = [
            lambda u: self._true(conjugated(u), flips),
            lambda u: self._true(u, flips),
            lambda u: self._true(conjugated(u)),
        ]
        # For a purely imaginary derivative a lost sign looks the same: another point decides.
        if not any(map(self.holds, variants)) or (self.sign() and self._factor_elsewhere(-1.0)):
            return None
        return Diagnosis("conjugate", "a complex conjugate is missing, or one too many")

    def sign(self) -> Diagnosis | None:
        if self.holds(lambda u: self._true(u, -1.0)):
            return Diagnosis("sign", "autodiff gives the negative of the true value")
        return None

    @functools.cached_property
    def factor(self) -> float:
        """By which autodiff exceeds the truth in every sample; 0 if there is no one factor."""
        weights = np.nan_to_num(self.right / (self.bounds + np.finfo(float).tiny), posinf=0.0)
        weights = (weights / (peak(weights) or 1.0)) ** 2
        ratios = np.where(weights > 0, self.analytic / self.right, 0)
        factor = float(np.sum(weights * ratios) / (weights.sum() or 1.0))
        fits = np.abs(self.analytic - factor * self.right) <= self.bounds * max(abs(factor), 1)
        return factor if fits.all() else 0.0

    def scale(self) -> Diagnosis | None:
        if not (factor := self.factor):
            return None
        # Bounds allow for constants that 16 bits rounded, yet a factor may be plain within them.
        misfit, fault = (norm(np.ravel(self.analytic - f * self.right)) for f in (factor, 1))
        plain = misfit < limits.NEGLIGIBLE * fault
        if not plain and not self.holds(lambda u: self._true(u, factor)):
            return None
        # Any one number is a multiple of another, so the factor must recur.
        everywhere = self.extent.count == math.prod(self.block.shape)
        if len(self.entries) < 2 and not everywhere:
            return None
        recurs = self._factor_elsewhere(factor) if self.evidence.thorough else None
        if recurs is False or (recurs is None and len(self.entries) < 3):
            return None
        precision = float(np.nanmin(np.abs(self.bounds / self.right)))
        spread = float(np.nanmedian(np.abs(self.analytic / (factor * self.right) - 1)))
        scatter = limits.DECISIVE * spread + self.evidence.problem.precision.beside_neighbours
        which = "every entry" if everywhere else "every wrong entry"
        if self.extent.count is None or self.extent.count > len(self.entries):
            which = f"each of {len(self.entries)} sampled entries"
        name = name_factor(factor, precision, scatter, self.block, self.output)
        return Diagnosis("scale", f"{which} is {name}")

    def _factor_elsewhere(self, factor: float) -> bool | None:
        """Whether the factor recurs at another point. None if no entry can tell."""
        for analytic, value, bound in filter(None, map(self.evidence.elsewhere, self.entries[:3])):
            if abs(value * (factor - 1)) > 2 * bound:
                return bool(abs(analytic - factor * value) <= 2 * bound * max(abs(factor), 1))
        return None

    def transposed(self) -> Diagnosis | None:
        if self.holds(self._jacobian_transposed):
            return Diagnosis(
                "transposed", "the backward pass applies the Jacobian, not its transpose"
            )
        shape, block = self.block.shape, self.block
        if len(shape) >= 2:
            places = np.arange(block.start, block.span.stop).reshape(*shape, block.width)
            backwards = places.reshape(*shape[:-2], shape[-1], shape[-2], block.width)
            for order in (places.swapaxes(-2, -3), backwards.swapaxes(-2, -3)):
                sources = order.ravel()[np.array(self.entries) - block.start].tolist()
                value, bound = self.evidence.true(self.cotangents[0], sources[:1])
                if not abs(self.analytic[0, 0] - value[0]) <= bound[0]:
                    continue  # before the other columns are measured
                if self.holds(lambda u, at=sources: self.evidence.true(u, at)):  # type: ignore[misc]
                    return Diagnosis("transposed", "the gradient has its last two axes swapped")

        def swap(part: Array) -> Array:
            return part.swapaxes(-1, -2).reshape(part.shape) if part.ndim > 1 else part

        if self.holds(lambda u: self._true(_map_blocks(self.outputs, u, swap))):
            return Diagnosis("transposed", "the upstream gradient has its last two axes swapped")
        return None

    def _jacobian_transposed(self, cotangent: Array) -> Prediction:
        if self.output.size != self.block.size:
            return None
        value, bound = self.evidence.along(cotangent[self.output.span])
        at = np.array(self.entries) - self.block.start + self.output.start
        return value[at], bound[at]

    def _fed(self, entry: int) -> Array:
        """Flags the outputs that one entry acts on."""
        value, bound = self.evidence.column(entry)
        return np.asarray(np.abs(value) > bound)

    def broadcast(self) -> Diagnosis | None:
        """Autodiff takes one slice of the upstream gradient, where the input feeds them all."""
        output = self.output
        if output.size <= self.block.size:
            return None
        fed = output.entries(self._fed(self.fault.entry)[output.span])
        for axes, end in itertools.product(axis_groups(len(output.shape)), (0, -1)):
            others = tuple(a for a in range(fed.ndim) if a not in axes)
            if min(fed.shape[a] for a in axes) < 2 or fed.any(axis=others).mean() <= 0.5:
                continue
            if not self._broadcast_along(axes):
                continue
            kept = np.zeros(output.shape, bool)
            kept[tuple(end if a in axes else slice(None) for a in range(kept.ndim))] = True
            mask = np.ones(self.outputs.size, bool)
            mask[output.span] = np.repeat(kept.ravel(), output.width)
            if self.holds(lambda u, mask=mask: self._true(u * mask)):  # type: ignore[misc]
                where = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
                return Diagnosis(
                    "broadcast", f"one slice is taken where a sum over output {where} is needed"
                )
        return None

    def _broadcast_along(self, axes: tuple[int, ...]) -> bool:
        """Whether the input lacks `axes` of the output, rather than being indexed along them."""
        shape, span = self.output.shape, self.output.span
        rest = [n for a, n in enumerate(shape) if a not in axes and n > 1]
        own = [n for n in self.block.shape if n > 1]
        lacks = len(self.block.shape) < len(shape) or 1 in self.block.shape
        if own == rest[len(rest) - len(own) :] or (lacks and set(own) <= set(rest)):
            return True
        slices = (self._fed(k)[span].reshape(shape[0], -1).any(axis=1) for k in self.entries)
        return bool(own) and own[-1:] == rest[-1:] and axes == (0,) and all(map(np.all, slices))

    def repeated_indices(self) -> Diagnosis | None:
        """Each wrong entry is copied to several outputs, and only one copy is counted."""
        fed = np.flatnonzero(self._fed(self.entries[0]))
        if len(fed) < 2:
            return None
        for end in (-1, 0):

            def one_use(u: Array, end: int = end) -> Prediction:
                terms = []
                for entry, found in zip(
                    self.entries, self.evidence.analytic(u, self.entries), strict=True
                ):
                    value, bound = self.evidence.column(entry)
                    uses = np.flatnonzero(np.abs(value) > bound)
                    if len(uses) < 2:
                        return None
                    terms.append((u[uses[end]] * value[uses[end]], 2 * bound[uses[end]]))
                    if not abs(found - terms[-1][0]) <= terms[-1][1]:
                        return None  # before the other columns are measured
                return np.array(terms)[:, 0], np.array(terms)[:, 1]

            if self.holds(one_use) and self._feeds_alone(self.entries[0], fed):
                return Diagnosis(
                    "repeated_indices", "an entry used several times is overwritten, not summed"
                )
        return None

    def _feeds_alone(self, entry: int, outputs: Array) -> bool:
        values = signed_weights(self.evidence.rng, self.block.size)
        values[entry - self.block.start] = 0
        value, bound = self.evidence.along(values)
        return bool((np.abs(value) <= bound)[outputs].all())

    def dropped_outputs(self) -> Diagnosis | None:
        """Nothing comes back from one output entry, or from the tail of an axis that holds it."""
        output, fault = self.output, self.fault
        if self.evidence.analytic(fault.cotangent, self.entries).any() or len(self.entries) < 2:
            return None
        kept = self.outputs.one_hot(fault.output) == 0
        if self.holds(lambda u: self._true(u * kept)):
            return Diagnosis("missing", "the upstream gradient of one output entry is dropped")
        for axis, known in enumerate(output.index(fault.output)):
            position = np.zeros(self.outputs.size, int) - 1
            grid = np.indices(output.shape)[axis]
            position[output.span] = np.repeat(grid.ravel(), output.width)

            def is_dead(start: int, position: Array = position) -> bool:
                tail = self.cotangents[0] * (position >= start)
                return not self.evidence.analytic(tail, self.entries).any()

            start = bisect.bisect_left(range(known), True, key=is_dead)
            if start and self.holds(lambda u, k=position < start: self._true(u * k)):  # type: ignore[misc]
                tail = f"from {start} on along output axis {axis}"
                return Diagnosis("missing", f"the upstream gradient is dropped {tail}")
        return None

    def one_cotangent_entry(self) -> Diagnosis | None:
        """The first entry, or row, of the upstream gradient stands in for all."""
        output = self.output
        if output.width > 1 or output.size < 2:
            return None
        for count, which in ((1, "entry"), (output.size // output.shape[0], "row")):

            def repeated(u: Array, count: int = count) -> Prediction:
                spread = u.copy()
                spread[output.span] = np.tile(u[output.span][:count], output.size // count)
                return self._true(spread)

            if self.holds(repeated):
                return Diagnosis(
                    "upstream", f"the first {which} of the upstream gradient is used for all"
                )
        return None

    def inexact(self) -> Diagnosis | None:
        """A small error that is spread over the entries, as an iterative solver leaves."""
        size = math.prod(self.block.shape)
        if self.extent.count is not None and self.extent.count < size / 2 or size < 2:
            return None
        errors = np.abs(self.analytic - self.right) / np.abs(self.right).max(axis=1, keepdims=True)
        at_fault = abs(np.divide(self.fault.analytic, self.fault.numeric) - 1)
        if not max(errors.max(), at_fault) <= limits.SOLVER_ERROR or self.factor:
            return None
        explanation = (
            f"each of {len(self.entries)} sampled entries is off by at most {errors.max():.1e} of "
            "the largest, as an iterative solver or a series leaves it"
        )
        return Diagnosis("inexact", explanation, float(max(errors.max(), at_fault)))
