"""From a bound call to its result: the verdict first, and then whatever follows from that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcheck.calls.call import Call
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.signatures import as_list
from gradcheck.pipeline.culprits import with_culprits
from gradcheck.pipeline.idle_rules import with_idle_rules_judged
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.standards import against_reference, against_slope
from gradcheck.pipeline.surrogates import samplers_behind, with_surrogates_named
from gradcheck.results.result import Result


def examine(
    call: Call, reference: Any, intended: Any, options: Options, blaming: bool = False
) -> Result:
    """What `check` does with a bound call, and if `blaming` what `blame` does."""
    __tracebackhide__ = True
    if blaming:
        options = replace(options, keep=Keep.VALUES | Keep.SOURCES)
    if reference is not None:
        judgement = against_reference(call, reference, intended, options)
        if blaming:
            return with_culprits(judgement, options, has_reference=True)
        return judgement.result
    judgement = against_slope(call, intended, options)
    while samplers := samplers_behind(judgement, intended):
        intended = [*as_list(intended), *samplers]
        judgement = against_slope(call, intended, options)
    if judgement.result:
        return with_idle_rules_judged(judgement, options)
    if blaming:
        judgement = replace(judgement, result=with_culprits(judgement, options))
    return with_surrogates_named(judgement, intended, options)
