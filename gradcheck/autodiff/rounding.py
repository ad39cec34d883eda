"""Replays a recorded 16-bit run in float32, putting back one kind of error at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import private
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.op_kinds import is_random, sums
from gradcheck.autodiff.trace import Step
from gradcheck.numerics.layout import Array, epsilon, peak

# (step, position among its outputs, its float32 result) -> what later steps should see
Alteration = Callable[[Step, int, Array], Array]

_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}


def _is_narrow(tensor: Any) -> bool:
    return tensor.dtype.name in private.NARROW


def _wide(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32) if _is_narrow(tensor) else tensor


def _recorded(step: Step, position: int) -> Array:
    return to_numpy(step.outputs[position]).astype(np.float32)


def _run_wide(step: Step, inputs: Sequence[Any]) -> list[Any]:
    return step.retyped({tf.float16: tf.float32, tf.bfloat16: tf.float32})(*inputs)


def _round(values: Array, dtype: str, rng: np.random.Generator | None) -> Array:
    """Drops mantissa bits, to the nearest value or to either neighbour, keeping the range."""
    unit = round(epsilon(dtype) * 2**23)
    bits = np.array(values, np.float32).view(np.uint32)
    if rng is None:
        push = unit // 2 - 1 + (bits // unit & 1)
    else:
        push = rng.integers(0, unit, bits.shape, np.uint32)
    rounded = np.asarray((bits + push) // unit * unit, np.uint32).view(np.float32)
    return np.where(np.isfinite(values), rounded, values)


class NarrowRun:
    """The ops of one forward and backward pass, and the tensors that it ended in."""

    def __init__(self, steps: list[Step], results: Sequence[Any]) -> None:
        self._steps, self._results = steps, list(results)
        self._summation_error = functools.cache(_summation_error)

    @property
    def draws_random(self) -> bool:
        return any(is_random(step.name) for step in self._steps)

    @property
    def draws_narrow_random(self) -> bool:
        """Such numbers differ from those that the same seed gives in float32."""
        draws = (step for step in self._steps if is_random(step.name))
        return any(_is_narrow(tensor) for step in draws for tensor in step.outputs)

    def absorbed_terms(self) -> int:
        """How many additions left their larger operand as it was."""
        count = 0
        for step in self._steps:
            if step.name in ("Add", "AddV2") and _is_narrow(step.outputs[0]):
                a, b, total = (np.asarray(_wide(t)) for t in (*step.inputs, *step.outputs))
                count += np.mean(((total == a) | (total == b)) & (a * b != 0)) > 0.5
        return int(count)

    def with_finite_constants(self) -> list[Array | None]:
        """With a large number for each constant that became infinite on its way into 16 bits."""
        made = {id(tensor) for step in self._steps for tensor in step.outputs}
        constants = [
            t for s in self._steps for t in s.inputs if _is_narrow(t) and id(t) not in made
        ]
        infinite = [t for t in constants if np.isinf(_wide(t)).any()]
        return self.replay(
            None, {id(t): tf.clip_by_value(_wide(t), -65536, 65536) for t in infinite}
        )

    def replay(
        self, alter: Alteration | None = None, given: dict[int, Any] | None = None
    ) -> list[Array | None]:
        """The results in float32. None where there is none, or its shape changed."""
        values = dict(given or {})
        for step in self._steps:
            touched = any(id(t) in values or _is_narrow(t) for t in (*step.inputs, *step.outputs))
            if not touched or not step.repeatable:
                continue
            try:
                inputs = [values[id(t)] if id(t) in values else _wide(t) for t in step.inputs]
                outputs = _run_wide(step, inputs)
            except tf.errors.OpError:  # no float32 form: later steps see what was recorded
                continue
            for position, (old, new) in enumerate(zip(step.outputs, outputs, strict=True)):
                if alter and _is_narrow(old) and new.shape == old.shape:
                    new = tf.constant(alter(step, position, np.asarray(new)), tf.float32)
                values[id(old)] = new
        found = [t if t is None else values.get(id(t), t) for t in self._results]
        return [
            None if new is None or new.shape != old.shape else np.asarray(_wide(new))
            for old, new in zip(self._results, found, strict=True)
        ]

    def rounded(self, rng: np.random.Generator | None = None) -> list[Array | None]:
        """With each result rounded, but free of overflow, underflow and stalled sums."""

        def alter(step: Step, position: int, values: Array) -> Array:
            if sums(step.name):
                values = values + self._summation_error(step, position)
            return _round(values, step.outputs[position].dtype.name, rng)

        return self.replay(alter)

    def with_only(self, cause: str) -> list[Array | None]:
        """With the recorded values only where they overflowed, underflowed or stalled."""

        def alter(step: Step, position: int, values: Array) -> Array:
            recorded = _recorded(step, position)
            if cause == "overflow":
                hit = np.isinf(recorded) | (np.isnan(recorded) & sums(step.name))
            elif cause == "underflow":
                hit = np.abs(recorded) < _SMALLEST_NORMAL[step.outputs[position].dtype.name]
                hit &= np.abs(values) < 2 * _SMALLEST_NORMAL[step.outputs[position].dtype.name]
            else:
                adds = sums(step.name) or step.name.startswith("Add")
                hit = (np.abs(recorded) < np.abs(values)) & (recorded * values > 0) & adds
            return np.where(hit, recorded, values)

        return self.replay(alter)


def _summation_error(step: Step, position: int) -> Array | float:
    """A kernel's own error, if a random walk of roundings over its terms accounts for it."""
    inputs = [_wide(tensor) for tensor in step.inputs]
    try:
        exact = np.asarray(_run_wide(step, inputs)[position])
        unsigned = [tf.abs(t) if t.dtype.is_floating else t for t in inputs]
        total = peak(np.asarray(_run_wide(step, unsigned)[position]))
    except tf.errors.OpError:
        return 0.0
    sizes = sorted(math.prod(t.shape) for t in inputs if t.dtype.is_floating)
    count = max(exact.size, 1)
    terms = max(sizes[-1] / count if sizes else 1, 1)
    if any(word in step.name for word in ("MatMul", "Conv", "Einsum")) and len(sizes) > 1:
        terms = max(terms, math.sqrt(sizes[-1] * sizes[-2] / count))
    elif any(word in step.name for word in ("Cum", "Softmax")):
        terms = max(exact.shape, default=1)
    elif "Segment" in step.name or "Scatter" in step.name:
        terms = sizes[-1] / max(int(np.count_nonzero(exact)), 1)
    error = np.nan_to_num(_recorded(step, position) - exact, nan=np.inf)
    scale = max(peak(exact), total / math.sqrt(max(terms, 1)))
    places = min(2 + math.sqrt(terms) / 2, 16)
    limit = places * epsilon(step.outputs[position].dtype.as_numpy_dtype) * scale
    return error if np.abs(error).max(initial=0.0) <= limit else 0.0
