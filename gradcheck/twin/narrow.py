"""Replays a recorded 16-bit run in float32, for `check_precision`.

A replay with each result rounded shows what rounding alone explains. A replay with just the
overflows, the underflows or the stalled sums put back shows which of them causes a wrong value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon, peak
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Kernels, Width
from gradcheck.program.program import Op, Recording, Tensor, Trait

# Takes an op, one of its outputs and that output in float32, and gives what later ops are to see.
Alteration = Callable[[Op, int, Array], Array]

_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}


def _round(values: Array, dtype: str, rng: np.random.Generator | None) -> Array:
    """Drops mantissa bits, to the nearest value or to either neighbour, keeping the range."""
    unit = round(epsilon(dtype) * 2**23)
    bits = np.array(values, np.float32).view(np.uint32)
    if rng is None:
        offset = unit // 2 - 1 + (bits // unit & 1)
    else:
        offset = rng.integers(0, unit, bits.shape, np.uint32)
    rounded = np.asarray((bits + offset) // unit * unit, np.uint32).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)


class NarrowRun:
    """One recorded run in 16 bits, which can be replayed with its results altered."""

    def __init__(self, recording: Recording, kernels: Kernels) -> None:
        self._recording, self._program, self._kernels = recording, recording.program, kernels
        self._interpreter = Interpreter(self._program.ops, self._program.results)
        self._summation_error = functools.cache(self._error_of_a_sum)
        self._prepared = functools.cache(lambda op: kernels.prepare(op, Width.SINGLE))

    def _is_narrow(self, value: int) -> bool:
        return str(self._program.values[value].dtype) in _SMALLEST_NORMAL

    def _wide(self, value: int) -> Tensor:
        dtype = Width.SINGLE.dtype(self._program.values[value])
        return self._kernels.cast(self._recording.tensors[value], dtype)

    def _recorded(self, value: int) -> Array:
        return self._kernels.numbers(self._wide(value))

    @property
    def draws_random(self) -> bool:
        return any(self._recording.drawn)

    @property
    def draws_narrow_random(self) -> bool:
        """Such numbers differ from those that the same seed gives in float32."""
        narrow = (self._recording.tensors[k] for k in self._program.data if self._is_narrow(k))
        drawn = self._recording.drawn[0]
        return any(hash(self._kernels.numbers(tensor).tobytes()) in drawn for tensor in narrow)

    def absorbed_terms(self) -> int:
        """How many additions left their larger operand as it was."""
        count = 0
        for op in self._program.ops:
            if op.has(Trait.ADDS) and len(op.inputs) == 2 and self._is_narrow(op.outputs[0]):
                a, b, total = map(self._recorded, op.inputs + op.outputs)
                count += np.mean(((total == a) | (total == b)) & (a * b != 0)) > 0.5
        return int(count)

    def with_finite_constants(self) -> list[Array | None]:
        """With a large number for each constant that became infinite on its way into 16 bits."""

        def given(value: int) -> Tensor:
            if not self._is_narrow(value) or not np.isinf(numbers := self._recorded(value)).any():
                return self._wide(value)
            return self._kernels.tensor(np.asarray(np.clip(numbers, -65536, 65536)))

        return self.replay(None, given)

    def replay(
        self, alter: Alteration | None = None, given: Callable[[int], Tensor] | None = None
    ) -> list[Array | None]:
        """The results in float32. None where there is none, or its shape changed."""

        def apply(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
            try:
                found = (
                    None if op.has(Trait.OPAQUE | Trait.ESCAPES) else self._prepared(op)(*inputs)
                )
            except self._kernels.outside_domain():
                found = None
            if found is None:  # no float32 form: later ops see what was recorded
                return list(map(self._wide, op.outputs))
            if alter is None:
                return found
            for j, k in enumerate(op.outputs):
                if self._is_narrow(k) and (new := self._numbers(k, found[j])) is not None:
                    found[j] = self._kernels.tensor(np.asarray(alter(op, k, new), np.float32))
            return found

        counting.count_runs()
        found = self._interpreter.run(given or self._wide, apply)
        results = (*self._program.outputs, *self._program.derivatives)
        return [None if k is None else self._numbers(k, found[k]) for k in results]

    def _numbers(self, value: int, tensor: Tensor) -> Array | None:
        numbers = self._kernels.numbers(tensor)
        return numbers if numbers.shape == self._program.values[value].shape else None

    def rounded(self, rng: np.random.Generator | None = None) -> list[Array | None]:
        """With each result rounded, but free of overflow, underflow and stalled sums."""

        def alter(op: Op, value: int, values: Array) -> Array:
            if op.has(Trait.SUMS):
                values = values + self._summation_error(op, value)
            return _round(values, str(self._program.values[value].dtype), rng)

        return self.replay(alter)

    def with_only(self, cause: str) -> list[Array | None]:
        """With the recorded values only where they overflowed, underflowed or stalled."""

        def alter(op: Op, value: int, values: Array) -> Array:
            recorded, sums = self._recorded(value), op.has(Trait.SUMS)
            if cause == "overflow":
                hit = np.isinf(recorded) | (np.isnan(recorded) & sums)
            elif cause == "underflow":
                smallest = _SMALLEST_NORMAL[str(self._program.values[value].dtype)]
                hit = (np.abs(recorded) < smallest) & (np.abs(values) < 2 * smallest)
            else:
                adds = op.has(Trait.SUMS | Trait.ADDS)
                hit = (np.abs(recorded) < np.abs(values)) & (recorded * values > 0) & adds
            return np.where(hit, recorded, values)

        return self.replay(alter)

    def _error_of_a_sum(self, op: Op, value: int) -> Array | float:
        """A kernel's own error, if a random walk of roundings over its terms accounts for it."""
        described, position = self._program.values, op.outputs.index(value)
        unsigned = (
            np.asarray(np.abs(self._recorded(k))) if described[k].eps else None for k in op.inputs
        )
        inputs = list(map(self._wide, op.inputs))
        positive = [
            t if a is None else self._kernels.tensor(a)
            for t, a in zip(inputs, unsigned, strict=True)
        ]
        try:
            exact, total = (
                self._kernels.numbers(self._prepared(op)(*each)[position])
                for each in (inputs, positive)
            )
        except self._kernels.outside_domain():
            return 0.0
        terms = _terms(op, sorted(described[k].size for k in op.inputs if described[k].eps), exact)
        error = np.nan_to_num(self._recorded(value) - exact, nan=np.inf)
        scale = max(peak(exact), peak(total) / math.sqrt(max(terms, 1)))
        ulps = min(2 + math.sqrt(terms) / 2, limits.SUM_ULPS)
        return (
            error if np.abs(error).max(initial=0.0) <= ulps * described[value].eps * scale else 0.0
        )


def _terms(op: Op, sizes: list[int], exact: Array) -> float:
    """How many go into each entry of a result, from the sizes of the inputs."""
    count = max(exact.size, 1)
    terms = max(sizes[-1] / count if sizes else 1, 1)
    if op.has(Trait.CONTRACTS) and len(sizes) > 1:
        terms = max(terms, math.sqrt(sizes[-1] * sizes[-2] / count))
    elif any(word in op.name.lower() for word in ("cum", "softmax")):
        terms = max(exact.shape, default=1)
    elif any(word in op.name.lower() for word in ("segment", "scatter", "index")):
        terms = sizes[-1] / max(int(np.count_nonzero(exact)), 1)
    return terms
