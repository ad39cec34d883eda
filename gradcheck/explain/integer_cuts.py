"""Finds the op at which a value turns into integers, and so cuts off everything before it.

The gradient of zero is then right, since the function is flat. But the weights never learn.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradcheck.program.program import Op, Program, descendants


def integer_cuts(program: Program, positions: Iterable[int]) -> dict[Op, list[int]]:
    """The leaves at these positions that reach the outputs only through integers, by their op."""
    values, differentiable = program.values, set(program.outputs)
    for op in reversed(program.forward):
        if not differentiable.isdisjoint(k for k in op.outputs if not values[k].is_choice):
            differentiable.update(k for k in op.inputs if not values[k].is_choice)
    cuts = [
        op
        for op in program.forward
        if program.floats(op.inputs) and any(values[k].is_choice for k in op.outputs)
    ]
    found: dict[Op, list[int]] = {}
    for position in positions:
        own = [k for k, at in program.leaves.items() if at == position]
        if differentiable.isdisjoint(own):
            reached = descendants(program.forward, own)
            if cut := next((op for op in cuts if not reached.isdisjoint(op.inputs)), None):
                found.setdefault(cut, []).append(position)
    return found
