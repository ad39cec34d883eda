"""Finds the culprits that the ledger cannot: those that have no op in the forward pass.

One is a hook that replaces a gradient. The other is a checkpoint that draws new random numbers when
it computes its block again.
"""

from __future__ import annotations

from gradcheck.calls.call import Call
from gradcheck.explain import naming
from gradcheck.frameworks.protocol import CHECKPOINT
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare, local_scale
from gradcheck.numerics.layout import Array
from gradcheck.program.program import Kind, Op, Program, Trait, ancestors, walk
from gradcheck.results.result import Culprit
from gradcheck.twin.traced import TracedFunction
from gradcheck.twin.twin import Twin

_REPLACES = "this hook replaces the gradient by another, which is not the slope"
_REDRAWS = "its backward pass computes '{}' again, with other random numbers: {}"


def hooks_that_change(twin: Twin, cotangent: Array, cause: str) -> list[Culprit]:
    """The hooks of weights and modules that hand on another gradient than they got."""
    hooks = [op for op in walk(twin.wide.program.body) if op.has(Trait.HOOK)]
    if not hooks or twin.forward_mode:
        return []
    kernels = twin.wide.kernels
    try:
        values = twin.backward_values(
            cotangent, (k for op in hooks for k in op.inputs + op.outputs)
        )
    except kernels.cannot_run():
        return []

    def differ(given: int, handed_on: int) -> bool:
        before, after = kernels.numbers(values[given]), kernels.numbers(values[handed_on])
        allowed = limits.ALLOWANCE_64 * local_scale(before)
        return before.shape != after.shape or compare(after, before, allowed).disagrees

    changing = (op for op in hooks if any(map(differ, op.inputs, op.outputs)))
    found = (
        Culprit(op.name, op.source, str(Kind.CUSTOM_GRADIENT), cause, _REPLACES) for op in changing
    )
    return list(dict.fromkeys(found))


def checkpoints_that_redraw(call: Call, traced: TracedFunction) -> list[Culprit]:
    """One for each line at which a random value is read that only the backward pass drew."""
    program, redrawn = traced.program, traced.redrawn
    if program is None or not redrawn:
        return []
    readers = (op for op in ancestors(program.ops, program.results) if redrawn & set(op.inputs))
    found = []
    for reader in readers:
        op = _first_run_of(reader, program)
        why = _REDRAWS.format(
            naming.path_of(call, op) or op.name, call.framework.random_state_advice
        )
        found.append(Culprit(CHECKPOINT, op.source, "op", "random_mask", why))
    return list({culprit.source: culprit for culprit in found}.values())


def _first_run_of(again: Op, program: Program) -> Op:
    """The same op in the forward pass, where the user's line is on the stack."""
    if again.source:
        return again
    layer = [*map(id, again.layers[-1:])]
    alike = (
        op
        for op in program.ops
        if op.name == again.name and op.source and [*map(id, op.layers[-1:])] == layer
    )
    return next(alike, again)
