"""Puts a recorded op into words as a culprit: its name, its line, its layer and its cause."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradcheck.calls.call import Call
from gradcheck.calls.source_lines import source_of
from gradcheck.frameworks import modules
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.protocol import CHECKPOINT, STOP
from gradcheck.program.program import Kind, Op, Recording, Trait, flatten, walk
from gradcheck.results.result import Culprit, Result

_CLOSED = {
    Kind.GRAPH: "it is a concrete function",
    Kind.CUSTOM_GRADIENT: "its body leaves {}",
    Kind.RULE: "its backward pass leaves {}",
    Kind.OP: "it is a compiled op",
}
_WHOLE = "the whole is wrong"
_REENTRANT = (
    "it is reentrant and none of its inputs needs a gradient, so the weights in its block get "
    "none: pass use_reentrant=False"
)


def path_of(call: Call, op: Op) -> str:
    """The path of the op's layer. Empty if that is the model itself, which says nothing."""
    return modules.path_of(op.layers) if op.layers and op.layers[-1] is not call.model else ""


def why_closed(call: Call, op: Op) -> str | None:
    """Why `blame` cannot look inside an op, if it cannot."""
    closed = op.has(Trait.FOREIGN if op.kind == Kind.OP else Trait.OPAQUE) or op.kind == Kind.GRAPH
    return _CLOSED[op.kind].format(call.framework.title) if closed else None


def looks_deliberate(op: Op) -> bool:
    """Whether it is a stop that the user wrote, or a staircase that is given a gradient."""
    if op.kind == Kind.CUSTOM_GRADIENT:
        return any(inner.has(Trait.ROUNDS | Trait.CHOOSES) for inner in flatten(op.body))
    return op.has(Trait.ROUNDS) or op.has(Trait.STOPS) and op.has(Trait.CUSTOM_RULE)


def of_op(call: Call, op: Op, cause: str, why: str) -> Culprit:
    """A fault inside a layer is named by the layer, which tells its instances apart."""
    if op.rule_source is not None:
        why += f" (its gradient is registered at {op.rule_source})"
    source = op.source or (source_of(op.layers[-1]) if op.layers else None)
    culprit = Culprit(op.name, source, str(op.kind), cause, why)
    if not (path := path_of(call, op)):
        return culprit
    if not is_layer(layer := op.layers[-1]) and op.kind == Kind.CUSTOM_GRADIENT:
        return replace(culprit, detail=f"in {modules.title_of(layer)} '{path}', {why}")
    name, kind = modules.title_of(layer), "layer" if is_layer(layer) else "module"
    detail = f"in {op.kind.replace('_', ' ')} '{op.name}', {why}"
    detail = detail if is_layer(layer) else f"a {name}; {detail}"
    return Culprit(name, source, kind, cause, detail, path)


def of_result(call: Call, op: Op, blamed: Op, result: Result) -> Culprit:
    """`result` is that of `op` alone, which is `blamed` or a part of it."""
    finding = result.findings[0]
    if op.name == CHECKPOINT and op.has(Trait.STOPS):
        return Culprit(op.name, op.source, "op", finding.cause, _REENTRANT)
    why = finding.explanation or "autodiff disagrees with finite differences"
    if rtol := result.details.get("suggested_rtol"):
        why += f"; alone it passes with rtol={rtol:g}"
    if closed := why_closed(call, op):
        why += f" (it could not be opened, as {closed})"
    if op is not blamed:
        why = f"its own gradient is differentiated here, and in op '{op.name}' {why}"
    culprit = of_op(call, blamed, finding.cause, why)
    reverses = op.kind == Kind.CUSTOM_GRADIENT and finding.cause == "sign"
    if op is blamed and (op.has(Trait.STOPS) or looks_deliberate(op) or reverses):
        culprit = replace(culprit, intended=STOP if op.has(Trait.STOPS) else op.name)
    return culprit


def of_leak(call: Call, op: Op, cause: str) -> Culprit:
    """For the op that takes in a value which went past the recorder."""
    if op.kind != Kind.OP or op.has(Trait.OPAQUE):
        why = f"it could not be opened, as {_CLOSED[op.kind].format(call.framework.title)}"
    elif op.has(Trait.ESCAPES):
        why = "a value passes through it as bits, or is written over, so no gradient goes back"
    else:
        why = (
            f"it takes a value that left {call.framework.title}, through NumPy, Python or a "
            "variable, so no gradient goes back; the part that computed it could not be opened. If "
            "that is deliberate, stop the gradient before the value leaves, and list that stop"
        )
    return of_op(call, op, cause, why)


def of_whole(call: Call, cause: str, why: str) -> Culprit:
    """For a failure in which no one op could be named."""
    name, kind = call.name, "module" if modules.is_module(call.model) else "function"
    if is_layer(call.model):
        name, kind = call.model.name, "layer"
    return Culprit(name, source_of(call.model), kind, cause, f"{_WHOLE}: {why}")


def is_of_whole(culprit: Culprit) -> bool:
    return culprit.detail.startswith(_WHOLE)


def of_non_finite(call: Call, recording: Recording, op: Op | None, value: int) -> Culprit:
    """`op` is the first to give what is not finite. With none, `value` was so from the start."""
    numbers = call.framework.kernels.numbers(recording.tensors[value])
    what = "NaN" if np.isnan(numbers).any() else "an infinity"
    if op is not None:
        return of_op(
            call, op, "non_finite", f"the value first stops being finite here: it gives {what}"
        )
    if (position := recording.program.leaves.get(value)) is not None:
        leaf = call.leaves[position]
        return Culprit(leaf.name, None, leaf.kind, "non_finite", f"it already holds {what}")
    for name, kind, held in call.others():
        if held.shape == numbers.shape and held.tobytes() == numbers.tobytes():
            return Culprit(name, None, kind, "non_finite", f"it already holds {what}")
    reader = next(
        (s for s in walk(recording.program.body) if s.kind == Kind.OP and value in s.inputs), None
    )
    why = f"it is handed a constant that holds {what}"
    return of_op(call, reader, "non_finite", why) if reader else of_whole(call, "non_finite", why)
