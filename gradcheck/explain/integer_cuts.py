"""Finds the op at which a value turns into integers, and so cuts off everything before it.

The gradient of zero is then right, since the function is flat. But the weights never learn.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradcheck.program.program import Op, Program, Trait, descendants


def _gives_integers(op: Op, program: Program) -> bool:
    """From floats, and in whichever type."""
    in_an_integer_type = any(program.values[k].is_choice for k in op.outputs)
    is_whole = in_an_integer_type or op.has(Trait.ROUNDS | Trait.CHOOSES)
    return is_whole and bool(program.floats(op.inputs))


def integer_cuts(program: Program, positions: Iterable[int]) -> dict[Op, list[int]]:
    """The leaves at these positions that reach the outputs only through integers, by their op."""
    differentiable, cuts = set(program.outputs), list[Op]()
    for op in reversed(program.forward):
        if _gives_integers(op, program):
            cuts.insert(0, op)
        outputs = [] if op.has(Trait.ROUNDS | Trait.CHOOSES) else op.outputs
        if not differentiable.isdisjoint(k for k in outputs if not program.values[k].is_choice):
            differentiable.update(op.inputs)
    found: dict[Op, list[int]] = {}
    for position in positions:
        own = [k for k, at in program.leaves.items() if at == position]
        if differentiable.isdisjoint(own):
            reached = descendants(program.forward, own)
            if cut := next((op for op in cuts if not reached.isdisjoint(op.inputs)), None):
                found.setdefault(cut, []).append(position)
    return found
