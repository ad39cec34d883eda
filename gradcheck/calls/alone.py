"""Binds one recorded op as a call of its own, so that `blame` can check it alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.program.kernels import Width
from gradcheck.program.program import Kind, Op


@contextmanager
def bound_alone(
    call: Call, op: Op, tensors: Sequence[Any], moving: Sequence[bool], used: Sequence[bool]
) -> Iterator[Call]:
    """An op as a function of its `moving` inputs and of the call's weights that it reads."""
    run = call.framework.kernels.prepare(op, Width.OWN)
    distinct = {k: t for k, t, moves in zip(op.inputs, tensors, moving, strict=True) if moves}

    def alone(*moved: Any) -> list[Any]:
        given = dict(zip(distinct, moved, strict=True))
        outputs = run(*(given.get(k, t) for k, t in zip(op.inputs, tensors, strict=True)))
        # Some ops return scratch space beside their results.
        return [y for y, wanted in zip(outputs, used, strict=False) if wanted]

    call.state.restore()
    state = list(call.state.variables.values()) if op.kind != Kind.OP else []
    with bind(
        alone, list(distinct.values()), own_stream=True, state=state, framework=call.framework.name
    ) as bound:
        weights = {id(leaf.variable) for leaf in call.leaves}
        bound.leaves = [v for v in bound.leaves if v.variable is None or id(v.variable) in weights]
        bound.require_leaves()
        yield bound
