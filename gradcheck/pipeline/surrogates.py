"""Deals with failures that may be meant: samplers, stop-gradients and surrogate gradients."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcheck.clock import OutOfTime
from gradcheck.errors import UsageError
from gradcheck.explain import naming
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.signatures import as_list
from gradcheck.pipeline.conclusion import SURROGATE_HINT
from gradcheck.pipeline.culprits import find_culprits
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.standards import against_slope
from gradcheck.program.program import walk
from gradcheck.results.result import Culprit, Result, amended


def samplers_behind(judgement: Judgement, intended: Any) -> list[str]:
    """The framework's own rejection samplers in a failed check, that are not yet in `intended`.

    Their gradient is right on average over the draws, and is not the slope of any one draw. So
    the check is to be repeated with them taken at their word.
    """
    program = judgement.traced.program if judgement.traced else None
    if program is None or not judgement.result.findings:
        return []
    varying = {op.name for op in program.body if program.floats(op.inputs)}
    listed = [item for item in as_list(intended) if isinstance(item, str)]
    samplers = judgement.engine.framework.samplers
    return [name for name in samplers if name in varying and name not in listed]


def with_surrogates_named(judgement: Judgement, intended: Any, options: Options) -> Result:
    """If stops and surrogates are the only culprits, adds a note with the `intended=` to paste."""
    result, call = judgement.result, judgement.engine.function.root
    program = judgement.traced.program if judgement.traced else None
    has_surrogates = program is not None and any(map(naming.looks_deliberate, walk(program.body)))
    if not result.findings or not (result.culprits or has_surrogates):
        return result
    try:
        culprits = result.culprits or find_culprits(judgement, options).culprits
        items = list(dict.fromkeys(culprit.intended for culprit in culprits))
        if not all(items):
            return result
        listed = list(dict.fromkeys([*as_list(intended), *items]))
        if not against_slope(call, listed, replace(options, keep=Keep.VALUES)).result:
            return result
    except call.framework.out_of_memory:  # the verdict stands without this note
        return result
    except (OutOfTime, UsageError):  # the latter if `intended` has no name for a culprit
        return result
    notes = [note for note in result.notes if note != SURROGATE_HINT]
    notes.append(_advice(culprits, items, intended))
    return amended(result, notes=notes, details={**result.details, "intended": items})


def _advice(culprits: list[Culprit], items: list[str], intended: Any) -> str:
    lines = dict.fromkeys(" at ".join(filter(None, (c.intended, c.source))) for c in culprits)
    quoted = ", ".join(f'"{item}"' for item in items)
    paste = f"add {quoted} to `intended`" if intended else f"pass intended=[{quoted}]"
    return (
        f"the gradient differs from the slope only at {'; '.join(lines)}, and all else is right. "
        f"If that is deliberate, state the gradient with `reference=`, or {paste}"
    )
