"""Names the kind of mistake behind a fault, by testing each hypothesis on fresh samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from gradcheck.numerics.outcome import Fault
from gradcheck.numerics.problem import Array, Block, Layout, norm
from gradcheck.numerics.truth import Truth

Prediction = tuple[Array, Array] | None  # values at the sampled entries, and their bounds
Diagnosis = tuple[str, str] | None  # cause and explanation


def diagnose(truth: Truth, block: Block, fault: Fault) -> None:
    if not math.isfinite(fault.analytic):
        fault.cause = "non_finite"
        fault.explanation = "the function is differentiable here, yet autodiff is not finite"
        return
    case = _Case(truth, block, fault)
    tests = (
        case.upstream,
        case.missing,
        case.conjugate,
        case.sign,
        case.scale,
        case.broadcast,
        case.repeated_indices,
        lambda: case.transposed() and _Case(truth, block, fault, with_others=True).transposed(),
        case.dropped_output,
    )
    for test in tests:
        if found := test():
            fault.cause, fault.explanation = found
            return


def _map_blocks(layout: Layout, flat: Array, change: Callable[[Array], Array]) -> Array:
    return layout.pack([np.ascontiguousarray(change(part)) for part in layout.unpack(flat)])


class _Case:
    def __init__(self, truth: Truth, block: Block, fault: Fault, with_others: bool = False) -> None:
        """`with_others` samples right entries too, for a hypothesis about the whole tensor."""
        self.truth, self.block, self.fault = truth, block, fault
        self.outputs = truth.problem.outputs
        self.entries = fault.sample or [fault.entry]
        if with_others:
            others = block.start + truth.rng.choice(block.size, min(block.size, 6), replace=False)
            self.entries = list(dict.fromkeys([*self.entries, *others.tolist()]))
        self.cotangents = [truth.cotangent(self.entries) for _ in range(2)]
        self.claims = np.array([truth.claimed(u, self.entries) for u in self.cotangents])
        self.right, self.bounds = np.stack(
            [truth.gradient(u, self.entries) for u in self.cotangents], axis=1
        )

    def holds(self, predict: Callable[[Array], Prediction]) -> bool:
        """Whether `predict` matches autodiff everywhere, and sharply enough to mean it."""
        sharp = False
        for cotangent, claim, right in zip(self.cotangents, self.claims, self.right, strict=True):
            prediction = predict(cotangent)
            if prediction is None:
                return False
            value, bound = prediction
            if not (np.abs(claim - value) <= bound).all():
                return False
            sharp |= bool((np.abs(claim - right) > 4 * bound).any())
        return sharp

    def _true(self, cotangent: Array, factor: Array | float = 1.0) -> Prediction:
        value, bound = self.truth.gradient(cotangent, self.entries)
        return value * factor, bound * np.maximum(np.abs(factor), 1)

    def upstream(self) -> Diagnosis:
        """A linear backward pass commutes with sums and with scaling by -128."""
        if self.truth.problem.forward_mode:
            return None
        first, second = self.cotangents
        shown = self.fault.cotangent
        at_fault = self.truth.claimed(shown, self.entries)
        gap = norm((self.claims - self.right).ravel())
        fault_gap = abs((self.fault.analytic - self.fault.numeric) * shown[self.fault.output])
        fixed = np.array_equal(*self.claims) and self.claims.any()
        if fixed and np.array_equal(self.truth.claimed(first * 2, self.entries), self.claims[0]):
            return "upstream", "the backward pass ignores the upstream gradient"
        trials = [
            (first + second, self.claims.sum(axis=0), 1.0, gap),
            (first, self.claims[0], -1.0, gap),
            (shown, at_fault, -1.0, fault_gap),
            (shown, at_fault, 2.0**7, fault_gap),
            (shown, at_fault, 2.0**-7, fault_gap),
        ]
        for cotangent, expected, factor, size in trials:
            got = self.truth.claimed(cotangent * factor, self.entries) / factor
            noise = 64 * self.outputs.eps * norm(expected) + norm(self.bounds.ravel()) * (
                size == gap
            )
            if not norm(got - expected) <= max(size / 8, noise):
                return "upstream", "the backward pass is not linear in the upstream gradient"
        return None

    def missing(self) -> Diagnosis:
        if self.fault.analytic == 0 and not self.claims.any():
            return "missing", "autodiff gives zero or None where the function has a slope"
        return None

    def conjugate(self) -> Diagnosis:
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
        if not any(map(self.holds, variants)):
            return None
        # For a purely imaginary derivative the two mistakes coincide: another point decides.
        if self.sign() and self._factor_elsewhere(-1.0):
            return None
        return "conjugate", "a complex conjugate is missing, or one too many"

    def sign(self) -> Diagnosis:
        if self.holds(lambda u: self._true(u, -1.0)):
            return "sign", "autodiff gives the negative of the true value"
        return None

    def scale(self) -> Diagnosis:
        weights = np.nan_to_num(self.right / (self.bounds + 1e-300)) ** 2
        if not weights.any():
            return None
        weights /= weights.max()
        ratios = np.where(weights > 0, self.claims / self.right, 0)
        factor = float(np.sum(weights * ratios) / weights.sum())
        if factor == 0 or not self.holds(lambda u: self._true(u, factor)):
            return None
        # Any one number is a multiple of another, so the factor must recur.
        everywhere = self.fault.count == math.prod(self.block.shape)
        if len(self.entries) < 2 and not everywhere:
            return None
        recurs = self._factor_elsewhere(factor)
        if recurs is False or (recurs is None and len(self.entries) < 3):
            return None
        precision = float(np.nanmin(np.abs(self.bounds / self.right)))
        which = "every entry" if everywhere or self.fault.count is None else "every wrong entry"
        return "scale", f"{which} is {self._name_factor(factor, precision)}"

    def _factor_elsewhere(self, factor: float) -> bool | None:
        other = self.truth.elsewhere()
        if other is None:
            return None
        entries = self.entries[:3]
        cotangent = other.cotangent(entries)
        value, bound = other.gradient(cotangent, entries)
        if not (np.abs(value * (factor - 1)) > 2 * bound).any():
            return None
        gap = np.abs(other.claimed(cotangent, entries) - factor * value)
        return bool((gap <= 2 * bound * max(abs(factor), 1)).all())

    def _name_factor(self, factor: float, precision: float) -> str:
        def near(candidate: float) -> bool:
            return abs(candidate / factor - 1) <= max(precision, 1e-9) < abs(candidate - 1) / 4

        shape = self.outputs.find(self.fault.output).shape
        sizes = [(n, f"axis {a} has size {n}") for a, n in enumerate(shape)]
        sizes += [(n, f"input axis {a} has size {n}") for a, n in enumerate(self.block.shape)]
        for whose, extents in (("", shape), ("input ", self.block.shape)):
            for axes in _axis_groups(len(extents)):
                count = math.prod(extents[a] for a in axes)
                sizes.append((count, f"{whose}axes {axes} hold {count} entries"))
        for n, fact in sizes:
            if n > 1 and near(1 / n):
                return f"1/{n} of the true value, and {fact} (a mean in place of a sum?)"
            if n > 1 and near(n):
                return f"{n} times the true value, and {fact} (a sum in place of a mean?)"
        for n, fact in sizes:
            if n > 2 and (near(n / (n - 1)) or near((n - 1) / n)):
                return f"{factor:.6g} times the true value, and {fact} (n in place of n - 1?)"
        simple = Fraction(factor).limit_denominator(12)
        if simple and near(float(simple)):
            return f"{simple} {'of' if abs(simple) < 1 else 'times'} the true value"
        digits = min(max(1 - int(math.log10(max(precision, 1e-9))), 3), 9)
        return f"{factor:.{digits}g} times the true value"

    def transposed(self) -> Diagnosis:
        if self.holds(self._jacobian_transposed):
            return "transposed", "the backward pass applies the Jacobian, not its transpose"
        shape, block = self.block.shape, self.block
        if len(shape) >= 2:
            places = np.arange(block.start, block.span.stop).reshape(*shape, block.width)
            backwards = places.reshape(*shape[:-2], shape[-1], shape[-2], block.width)
            for order in (places.swapaxes(-2, -3), backwards.swapaxes(-2, -3)):
                sources = order.ravel()[np.array(self.entries) - block.start].tolist()
                if self.holds(lambda u, at=sources: self.truth.gradient(u, at)):  # type: ignore[misc]
                    return "transposed", "the gradient has its last two axes swapped"

        def swap(part: Array) -> Array:
            return part.swapaxes(-1, -2).reshape(part.shape) if part.ndim > 1 else part

        if self.holds(lambda u: self._true(_map_blocks(self.outputs, u, swap))):
            return "transposed", "the upstream gradient has its last two axes swapped"
        return None

    def _jacobian_transposed(self, cotangent: Array) -> Prediction:
        output = self.outputs.find(self.fault.output)
        if output.size != self.block.size:
            return None
        vector = np.zeros(self.truth.problem.inputs.size, self.truth.problem.inputs.dtype)
        vector[self.block.span] = cotangent[output.span]
        slopes = self.truth.along(vector)
        at = np.array(self.entries) - self.block.start + output.start
        return None if slopes is None else (slopes[0][at], slopes[1][at])

    def broadcast(self) -> Diagnosis:
        """Autodiff takes one slice of the upstream gradient, where the input feeds them all."""
        output = self.outputs.find(self.fault.output)
        column = self._column(self.fault.entry)
        if column is None or output.size <= self.block.size:
            return None
        fed = output.entries(np.abs(column[0][output.span]) > column[1][output.span])
        for axes, end in itertools.product(_axis_groups(len(output.shape)), (0, -1)):
            others = tuple(a for a in range(fed.ndim) if a not in axes)
            if min(fed.shape[a] for a in axes) < 2 or fed.any(axis=others).mean() <= 0.5:
                continue
            if not self._broadcast_along(output.shape, axes):
                continue
            kept = np.zeros(output.shape, bool)
            kept[tuple(end if a in axes else slice(None) for a in range(kept.ndim))] = True
            mask = np.ones(self.outputs.size, bool)
            mask[output.span] = np.repeat(kept.ravel(), output.width)
            if self.holds(lambda u, mask=mask: self._true(u * mask)):  # type: ignore[misc]
                where = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
                return "broadcast", f"one slice is taken where a sum over output {where} is needed"
        return None

    def _broadcast_along(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
        """Whether the input lacks `axes` of the output, rather than being indexed along them."""
        rest = [n for a, n in enumerate(shape) if a not in axes and n > 1]
        own = [n for n in self.block.shape if n > 1]
        lacks = len(self.block.shape) < len(shape) or 1 in self.block.shape
        return (
            own == rest[len(rest) - len(own) :]
            or (lacks and set(own) <= set(rest))
            or (bool(own) and own[-1:] == rest[-1:] and axes == (0,) and self._feeds_every_slice())
        )

    def _feeds_every_slice(self) -> bool:
        output = self.outputs.find(self.fault.output)
        for entry in self.entries:
            column = self._column(entry)
            assert column is not None
            if not (column[0][output.span] != 0).reshape(output.shape[0], -1).any(axis=1).all():
                return False
        return True

    def _column(self, entry: int) -> tuple[Array, Array] | None:
        return self.truth.along(self.truth.problem.inputs.one_hot(entry))

    def repeated_indices(self) -> Diagnosis:
        """Each wrong entry is copied to several outputs, and only one copy is counted."""
        uses = []
        for entry in self.entries:
            column = self._column(entry)
            if column is None:
                return None
            fed = np.flatnonzero(np.abs(column[0]) > column[1])
            if len(fed) < 2:
                return None
            uses.append((fed, column[0][fed], column[1][fed]))
        for end in (-1, 0):

            def one_use(u: Array, end: int = end) -> Prediction:
                terms = [(u[fed[end]] * value[end], 2 * bound[end]) for fed, value, bound in uses]
                return np.array(terms)[:, 0], np.array(terms)[:, 1]

            if self.holds(one_use) and self._feeds_alone(self.entries[0], uses[0][0]):
                return "repeated_indices", "an entry used several times is overwritten, not summed"
        return None

    def _feeds_alone(self, entry: int, outputs: Array) -> bool:
        inputs = self.truth.problem.inputs
        vector = np.zeros(inputs.size, inputs.dtype)
        vector[self.block.span] = self.truth.rng.choice([-1, -0.75, 0.5, 0.875], self.block.size)
        vector[entry] = 0
        slopes = self.truth.along(vector)
        return slopes is not None and bool((np.abs(slopes[0]) <= slopes[1])[outputs].all())

    def dropped_output(self) -> Diagnosis:
        kept = self.outputs.one_hot(self.fault.output) == 0
        shown = self.truth.claimed(self.fault.cotangent, self.entries)
        if not shown.any() and len(self.entries) > 1 and self.holds(lambda u: self._true(u * kept)):
            return "missing", "the upstream gradient of one output entry is dropped"
        return None


def _axis_groups(rank: int) -> Iterator[tuple[int, ...]]:
    for count in range(1, min(rank, 4) + 1):
        yield from itertools.combinations(range(rank), count)
