"""The stages of a check, in order, for one derivative of one function.

Every verdict on a gradient and its slope comes from `judge_derivative`. Each stage returns a frozen
value, and none calls the check itself. Two things repeat a stage: `choose_routes` traces a
reference, and `with_tested_rtol` compares again. docs/architecture.md lists the runs of each stage.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from gradcheck.calls.defects import UnsupportedError
from gradcheck.calls.engine import Engine
from gradcheck.clock import OutOfTime
from gradcheck.explain.causes import diagnose
from gradcheck.explain.evidence import gather_evidence
from gradcheck.explain.extent import localise
from gradcheck.pipeline.comparing import compare
from gradcheck.pipeline.conclusion import conclude, with_tested_rtol
from gradcheck.pipeline.obstacles import unless_random, unsupported, why_not_comparable
from gradcheck.pipeline.options import Judgement, Options, Reference
from gradcheck.pipeline.routes import choose_routes
from gradcheck.pipeline.unwritten import unwritten_memory
from gradcheck.twin.build import build_twin
from gradcheck.twin.op_validation import validate_ops
from gradcheck.twin.prove import prove
from gradcheck.twin.record import record
from gradcheck.twin.validate import validate_twin


def judge_derivative(engine: Engine, reference: Reference | None, options: Options) -> Judgement:
    """Judges the derivative that `engine` runs, against its slope or against a reference."""
    try:
        run = record(engine, options.seed, options.keep)
    except UnsupportedError as error:
        return Judgement(unsupported(engine, error), engine)
    proved = prove(run)
    if (failure := unwritten_memory(run, proved)) is not None:
        return Judgement(failure, engine)
    ops = validate_ops(run, proved)
    twin = build_twin(run, proved, ops)
    traced = validate_twin(run, proved, ops, twin)
    del run, ops  # they hold copies of the whole gradient
    if (refusal := why_not_comparable(traced)) is not None:
        return Judgement(refusal, engine, traced=traced)

    routes = choose_routes(traced, reference, options)
    compared = compare(traced, routes, options)

    extents, diagnoses = {}, {}
    with suppress(OutOfTime, MemoryError):  # a verdict stands without its explanation
        for evidence in gather_evidence(compared.outcomes):
            extents[evidence.block] = extent = localise(evidence)
            diagnoses[evidence.block] = diagnose(evidence, extent)

    result = conclude(traced, compared, extents, diagnoses, engine.label)
    result = unless_random(result, traced)
    result = with_tested_rtol(result, compared, diagnoses, traced, routes, options)
    if result.findings:
        traced = replace(traced, derivative=None)  # `blame` needs its room
    by_slope, eps = routes[0].standard is None, max(traced.real.precision.eps, routes[0].other_eps)
    return Judgement(result, engine, compared.outcomes, traced, by_slope, eps)
