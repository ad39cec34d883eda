"""Keeps an additive mask from swallowing the scores of a row that it covers whole.

Under left padding, a padded token may attend to nothing. The mask then adds the most negative float
to every score of its row, and even float64 loses the scores in that sum. The function is flat there
though its rules are right, and every weight before it shows a gap. So the twin gets a mask that is
just large enough to mask, and leaves the scores their digits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, widen
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import Op, Program, Tensor, Trait, descendants


def with_moderate_masks(
    program: Program, tensors: dict[int, Tensor], kernels: Kernels
) -> tuple[Program, int]:
    """The program, and the most rows that one mask covers. The new constants join `tensors`."""
    values, written, changed, most = list(program.values), dict(program.written), {}, 0
    moderate: dict[int, int] = {}
    for op in program.ops:
        if (mask := _constant_term(op, program)) is None:
            continue
        numbers = kernels.numbers(tensors[mask])
        if not (rows := _rows_covered(numbers, kernels.numbers(tensors[op.outputs[0]]))):
            continue
        if not _reaches_a_softmax(op, program):
            continue
        if mask not in moderate:
            moderate[mask], exact = len(values), widen(numbers)
            values.append(values[mask])
            tensors[moderate[mask]] = tensors[mask]
            is_huge = np.isfinite(exact) & (exact <= -limits.MASK_SIZE)
            written[moderate[mask]] = np.where(is_huge, -limits.MODERATE_MASK, exact)
        inputs = tuple(moderate[mask] if k == mask else k for k in op.inputs)
        changed[op], most = replace(op, inputs=inputs), max(most, rows)
    if not changed:
        return program, 0

    def rebuilt(ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            yield replace(op, body=tuple(rebuilt(op.body))) if op.body else changed.get(op, op)

    return replace(program, body=tuple(rebuilt(program.body)), values=values, written=written), most


def _constant_term(op: Op, program: Program) -> int | None:
    """Of a sum of a real constant and a value that varies."""
    if not op.has(Trait.ADDS) or op.has(Trait.BACKWARD) or len(program.floats(op.inputs)) != 1:
        return None
    constants = (k for k in op.inputs if k not in program.varying and program.values[k].eps)
    return next((k for k in constants if program.values[k].dtype not in ("c8", "c16")), None)


def _rows_covered(mask: Array, total: Array) -> int:
    """A row of minus infinity has no softmax at all, and does not count."""
    if not total.ndim or not total.size or not mask.min() <= -limits.MASK_SIZE:
        return 0
    largest = widen(total.max(axis=-1))
    return int(np.count_nonzero(np.isfinite(largest) & (largest <= -limits.MASK_SIZE / 2)))


def _reaches_a_softmax(op: Op, program: Program) -> bool:
    """Before any matmul. A large constant elsewhere may be just what shows a fault."""
    plain = [each for each in program.ops if not each.has(Trait.CONTRACTS | Trait.BACKWARD)]
    reached = descendants(plain, op.outputs)
    names = (each.name.lower() for each in plain if each.outputs[0] in reached)
    return any("softmax" in name or name in ("exp", "exp2", "logsumexp") for name in names)
