"""Says so if weights get no gradient because an op turns their effect into integers."""

from __future__ import annotations

from contextlib import suppress

from gradcheck.clock import OutOfTime
from gradcheck.explain import naming
from gradcheck.explain.integer_cuts import integer_cuts
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.reasons import FLAT_MODEL
from gradcheck.pipeline.single_ops import traced_with_sources
from gradcheck.results.message import format_culprit
from gradcheck.results.result import Result, amended
from gradcheck.text import listing

_WHY = "it turns floats into integers or flags, so no gradient reaches {}"
_REMEDY = "Use a differentiable form of that op, or give it a surrogate gradient"


def with_integer_cuts(
    result: Result, judgement: Judgement, options: Options, blaming: bool
) -> Result:
    """Adds a note for each such op. It takes the place of a guess at why a model is flat."""
    traced, leaves = judgement.traced, judgement.engine.leaves
    zero = [k for k, leaf in enumerate(leaves) if leaf.name in result.zero]
    # Labels and masks often come as floats, so a check speaks only of weights.
    zero = [k for k in zero if blaming or leaves[k].kind == "weight"]
    if not zero or traced is None or traced.program is None or judgement.engine.order:
        return result
    cuts = integer_cuts(traced.program, zero)
    with suppress(OutOfTime):  # the op is then named without its layer and line
        sourced = traced_with_sources(judgement, options.seed) if cuts else None
        if sourced is not None and sourced.program is not None:
            cuts = integer_cuts(sourced.program, zero) or cuts
    call, culprits = judgement.engine.function.root, []
    for op, positions in cuts.items():
        why = _WHY.format(listing([leaves[k].name for k in positions]))
        culprits.append(naming.of_op(call, op, "missing", why))
    lines = list(map(format_culprit, culprits))
    if not lines or result.reason != FLAT_MODEL:
        return amended(result, notes=[*result.notes, *lines])
    reason = f"the gradient of every weight is zero. See {'; '.join(lines)}. {_REMEDY}"
    return amended(result, reason=reason, culprits=culprits if blaming else [])
