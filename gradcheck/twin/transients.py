"""Chooses the values that a twin does not keep: large weights, and views and casts of them.

In float64 the weights of a model take twice the room of the model. So a large weight is widened
each time that an op reads it, and dropped again. Its transposes and casts are made anew too, where
a backward pass would otherwise keep them. Frozen weights are constants, and are treated alike.
"""

from __future__ import annotations

import itertools

from gradcheck.numerics import thresholds as limits
from gradcheck.program.program import Kind, Op, Trait
from gradcheck.twin.wide_program import WideProgram

_VIEWS = Trait.REARRANGES | Trait.CASTS | Trait.COPIES | Trait.STOPS
_LONGEST_CHAIN = 8  # of ops that are run again for one value
_SMALLEST_PART = 1 / 8  # a smaller part of a weight, such as a few rows of a table, is kept


def transient_values(wide: WideProgram) -> dict[int, Op | None]:
    """Each with the op that makes it, or with None if it is a leaf or a constant."""
    program, values = wide.program, wide.program.values
    # A rounding estimate puts errors into the constants of rules, which must then take effect.
    kept = wide.constants_of_rules.union(program.vectors)
    stored = sorted(wide.given.keys() - kept, key=lambda k: values[k].size)
    room = room_for_weights(wide)
    totals = itertools.accumulate(values[k].size for k in stored)
    depths = {k: 0 for k, total in zip(stored, totals, strict=True) if total > room}
    found: dict[int, Op | None] = dict.fromkeys(depths)
    for op in program.ops if depths else ():
        if not (sources := [k for k in op.inputs if k in depths]) or not _is_cheap(wide, op):
            continue
        others_are_fixed = all(k in depths or k not in program.varying for k in op.inputs)
        sizes = sum(values[k].size for k in op.outputs), max(values[k].size for k in sources)
        depth = 1 + max(depths[k] for k in sources)
        if others_are_fixed and sizes[0] >= _SMALLEST_PART * sizes[1] and depth <= _LONGEST_CHAIN:
            depths.update(dict.fromkeys(op.outputs, depth))
            found.update(dict.fromkeys(op.outputs, op))
    return found


def room_for_weights(wide: WideProgram) -> int:
    """A twin holds its activations in any case, so it can afford one more tensor of their size."""
    program = wide.program
    computed = (k for op in program.forward if not is_a_view(wide, op) for k in op.outputs)
    return max([limits.LARGEST_KEPT_WEIGHTS, *(program.values[k].size for k in computed)])


def is_a_view(wide: WideProgram, op: Op) -> bool:
    """Whether it only rearranges, copies or casts one float tensor, and so is linear."""
    if not op.has(_VIEWS) or op in wide.opaque or op.kind != Kind.OP:
        return False
    program = wide.program
    floats = [k for k in op.inputs if program.values[k].eps]
    fixed = all(k in floats or k not in program.varying for k in op.inputs)
    return len(floats) == 1 and fixed and all(program.values[k].eps for k in op.outputs)


def _is_cheap(wide: WideProgram, op: Op) -> bool:
    """A view is, and so is the arithmetic that unpacks a quantised frozen weight."""
    if op.kind != Kind.OP or op in wide.opaque or op.has(Trait.OPAQUE | Trait.CONTRACTS):
        return False
    is_constant = op.outputs[0] not in wide.program.varying
    return is_a_view(wide, op) or is_constant and wide.constants_of_rules.isdisjoint(op.inputs)
