"""Puts into words why a check is inconclusive, and what it left out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Block
from gradcheck.text import listing, short, subscript
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import TracedFunction

NOT_FINITE_ON_KINK = "autodiff is not finite at a point where the function has no finite slope"
FLAT_MODEL = (
    "the gradient of every weight is zero here, so a wrong backward pass would not show. "
    "An output may have saturated, or the activations vanish: rescale the inputs, check the "
    "logits, or in inference mode fit the batch-norm statistics to one batch"
)
ONLY_SUMS = (
    "a part could not be opened, so only sums of entries were compared: one wrong entry alone "
    "would have shown above {} of a typical entry"
)
_LISTED = 8  # of the entries that were left out
_WHY_LEFT_OUT = {Obstacle.KINK: "on a kink, jump or domain edge", Obstacle.NON_FINITE: "not finite"}


def why_unresolved(traced: TracedFunction, outcome: Outcome) -> tuple[str, str]:
    """The reason code and the reason for one tensor."""
    name, left_out = outcome.block.name, outcome.left_out
    if left_out.non_finite == Obstacle.KINK:
        return "kink", f"{NOT_FINITE_ON_KINK}, in '{name}'. Guard that point, or check another"
    if left_out.non_finite:
        remedy = (
            "float64 or milder inputs" if traced.real.precision.eps >= EPS32 else "milder inputs"
        )
        return "non_finite", f"the gradient to '{name}' overflows. Use {remedy}"
    twin = traced.twin if len(traced.real.inputs.blocks) > limits.DEEP_MODEL_TENSORS else None
    if twin and (faintest := twin.faintest_activation()) < limits.VANISHED:
        return "noise", (
            f"the activations vanish, down to {short(faintest)}, so the slope in '{name}' cannot "
            "be told from the kinks at zero. In inference mode, first fit the batch-norm "
            "statistics to one batch or load trained weights; or pass kwargs={'training': True}"
        )
    if left_out.obstacle == Obstacle.KINK:
        return "kink", (
            f"'{name}' lies on kinks, jumps or domain edges, and too little is left to compare. "
            "Check at a point away from them"
        )
    if left_out.obstacle == Obstacle.NON_FINITE:
        return "non_finite", f"'{name}' has no finite entry to compare. Leave it out with `wrt`"
    resolution = outcome.agreement.resolution
    shown = f"only errors above {short(resolution)}" if resolution < 1 else "no error"
    return "noise", (
        f"the slope in '{name}' is lost in rounding noise: {shown} would show. "
        f"{_remedy_for_noise(traced)}"
    )


def _remedy_for_noise(traced: TracedFunction) -> str:
    eps, twin = traced.real.precision.eps, traced.proved_twin
    if eps < EPS32 or (twin is not None and twin.precision.eps < EPS32):
        return "Centre or rescale the inputs, or pass `reference=`"
    why = "has an op with no float64 arithmetic" if twin else "could not be recorded whole"
    wider = "float32" if limits.is_half(eps) else "float64"
    return f"The function {why}: check it in {wider}, or pass `reference=`"


def digits_lost(traced: TracedFunction, block: Block) -> str:
    """The reason where the twin passes, and the real gradient is mostly rounding."""
    share, origin, loss = traced.rounding[block]
    where = f" The digits are lost in op '{origin.name}'." if origin else ""
    remedy = (
        "float32, and ask `check_precision` what 16 bits lose" if traced.half_type else "float64"
    )
    if loss is not None:
        what = f"{loss.op.kind.replace('_', ' ')} '{loss.op.name}'"
        how = f", as op '{loss.overflow.name}' overflows" if loss.overflow else ""
        return (
            f"the rules are right, but {what} loses {loss.share:.0%} of a row of the gradient on "
            f"its way to '{block.name}'{how}. Compute that part in {remedy}"
        )
    return (
        f"the rules are right, but rounding takes {share:.0%} of the gradient to "
        f"'{block.name}'.{where} Compute that part in {remedy}"
    )


def what_was_left_out(real: RealProblem, outcomes: Sequence[Outcome]) -> tuple[int, list[str]]:
    """How many entries were not compared, and notes that say which."""
    count = sum(outcome.entries_left_out for outcome in outcomes)
    notes = [_entries_note(outcome) for outcome in outcomes if outcome.entries_left_out]
    if not count:  # otherwise the outputs on kinks would count the same kinks again
        outputs = max((o.left_out.outputs for o in outcomes if not o.zero), default=0)
        if count := min(outputs, real.inputs.size):
            notes.append(f"left out, as their slopes could not be measured: {count} outputs")
    if real.masked.size:
        notes.append(f"left out, as infinite: {real.masked.size} outputs")
    if beside := [o.block.name for o in outcomes if o.beside and not o.is_wrong]:
        notes.append(f"compared just beside the point, as they lie on kinks: {listing(beside)}")
    return count + real.masked.size, notes


def _entries_note(outcome: Outcome) -> str:
    block, left_out = outcome.block, outcome.left_out
    assert left_out.entries is not None
    first = np.argwhere(block.entries(left_out.entries))[:_LISTED].tolist()
    which = ", ".join(block.name + subscript(tuple(index)) for index in first)
    if more := outcome.entries_left_out - len(first):
        which += f" and {more} more"
    why = _WHY_LEFT_OUT.get(left_out.obstacle or Obstacle.NOISE, "not measurable")
    return f"left out, {why}: {which}"
