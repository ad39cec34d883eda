"""Keeps an additive mask from swallowing the scores of a row that it covers whole.

Under left padding, a padded token may attend to nothing. The mask then adds the most negative float
to every score of its row, and even float64 loses the scores in that sum. The function is flat there
though its rules are right, and every weight before it shows a gap. So the twin gets a mask that is
just large enough to mask, and leaves the scores their digits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, peak, widen
from gradcheck.numerics.scales import huge_entries
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import Op, Program, Tensor, Trait, descendants

_ADDING = ("sub", "addmm", "baddbmm")  # besides plain sums; the last two add their first input
_VIEWS = Trait.REARRANGES | Trait.CASTS | Trait.COPIES


class Moderated(NamedTuple):
    """A program whose twin is to read smaller masks than the real run did."""

    program: Program  # a mask that is a constant has a new value there
    leaves: dict[int, Array]  # a mask that is itself being checked, in its own type
    rows: int  # the most that one mask covers


def with_moderate_masks(
    program: Program, tensors: dict[int, Tensor], kernels: Kernels
) -> Moderated:
    """The new constants join `tensors`."""
    values, written, most = list(program.values), dict(program.written), 0
    constants, leaves, changed = dict[int, int](), dict[int, Array](), dict[Op, Op]()
    for op, mask in _terms(program):
        numbers = kernels.numbers(tensors[mask])
        # A leaf counts only if it has usual entries too. Else it is data that happens to be large.
        is_large = (
            huge_entries(numbers).any()
            if mask in program.leaves
            else peak(numbers) >= limits.MASK_SIZE
        )
        if not is_large:
            continue
        rows = _rows_covered(kernels.numbers(tensors[op.outputs[0]]))
        if not rows or not _reaches_a_softmax(op, program):
            continue
        most = max(most, rows)
        if mask in program.leaves:
            leaves[mask] = _moderate(numbers).astype(numbers.dtype)
            continue
        if mask not in constants:
            constants[mask] = new = len(values)
            values.append(values[mask])
            tensors[new], written[new] = tensors[mask], _moderate(numbers)
        changed[op] = replace(op, inputs=tuple(constants.get(k, k) for k in op.inputs))

    def rebuilt(ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            yield replace(op, body=tuple(rebuilt(op.body))) if op.body else changed.get(op, op)

    if changed:
        body = tuple(rebuilt(program.body))
        program = replace(program, body=body, values=values, written=written)
    return Moderated(program, leaves, most)


def _moderate(mask: Array) -> Array:
    exact = widen(mask)
    is_huge = np.isfinite(exact) & (np.abs(exact) >= limits.MASK_SIZE)
    return np.where(is_huge, np.copysign(limits.MODERATE_MASK, exact), exact)


def _terms(program: Program) -> Iterator[tuple[Op, int]]:
    """Each sum that varies, with each of its real terms that is a constant or a view of a leaf."""
    sources = {k: k for k in program.leaves}
    for op in (op for op in program.ops if not op.has(Trait.BACKWARD)):
        if op.has(_VIEWS) and op.inputs and op.inputs[0] in sources:
            sources.update(dict.fromkeys(op.outputs, sources[op.inputs[0]]))
        adds = op.has(Trait.ADDS) or op.name.lower() in _ADDING
        for k in op.inputs[: 1 if op.has(Trait.CONTRACTS) else 2] if adds else ():
            is_real = program.values[k].eps and program.values[k].dtype not in ("c8", "c16")
            others = program.floats(other for other in op.inputs if other != k)
            if is_real and others and (k in sources or k not in program.varying):
                yield op, sources.get(k, k)


def _rows_covered(total: Array) -> int:
    """A row of minus infinity has no softmax at all, and does not count."""
    if not total.ndim or not total.size:
        return 0
    largest = widen(total.max(axis=-1))
    return int(np.count_nonzero(np.isfinite(largest) & (largest <= -limits.MASK_SIZE / 2)))


def _reaches_a_softmax(op: Op, program: Program) -> bool:
    """Before any matmul. A large constant elsewhere may be just what shows a fault."""
    plain = [each for each in program.ops if not each.has(Trait.CONTRACTS | Trait.BACKWARD)]
    reached = descendants(plain, op.outputs)
    names = (each.name.lower() for each in plain if each.outputs[0] in reached)
    return any("softmax" in name or name in ("exp", "exp2", "logsumexp") for name in names)
