"""Judges one derivative of one program, by the best source of a slope that it allows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradcheck import clock
from gradcheck.autodiff.call import Program
from gradcheck.autodiff.failures import UnsupportedError
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.realigning import Realigned, without_optimiser
from gradcheck.checks.verdicts import RANDOM_REMEDY, conclude, inconclusive
from gradcheck.errors import UsageError
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.compare import Slack, compare, local_scale
from gradcheck.numerics.confirm import Inquiry
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.judge import is_small, judge
from gradcheck.numerics.layout import Array, Block
from gradcheck.numerics.oracles import Differences, HeldDifferences
from gradcheck.numerics.outcome import Outcome
from gradcheck.reproduce.script import reproduction
from gradcheck.result import Result, amended, with_script
from gradcheck.text import round_up, short

_REPEATS = 24  # a few random bits, such as dropout on three entries, can repeat by chance


@dataclass(frozen=True)
class Options:
    order: int = 1
    modes: tuple[str, ...] = ("reverse",)
    backend: str = "eager"
    exhaustive: bool | None = None
    slack: Slack = field(default_factory=Slack)
    seed: int = 0


def judge_derivative(
    problem: FlatProblem,
    reference: Program | None,
    label: str,
    options: Options,
    kinks: Sequence[Array] = (),
) -> Result:
    """Flags in `kinks`, which has an array for each input, the entries that it leaves out."""
    result, outcomes = judge_problem(problem, reference, label, options)
    for outcome in outcomes if kinks else ():
        flags = kinks[problem.inputs.blocks.index(outcome.block)]
        for entry in outcome.left_out_entries if outcome.obstacle != "noise" else ():
            flags[outcome.block.index(entry)] = True
    if reference is not None:
        findings = [replace(f, labels=("autodiff", "reference")) for f in result.findings]
        notes = [note for note in result.notes if "`reference=`" not in note]
        result = amended(result, findings=findings, notes=notes)
    if rtol := result.details.pop("suggested_rtol", None):
        result = _with_tested_rtol(result, rtol, problem, reference, options)
    if not result.findings:
        return result
    finding = result.findings[0]
    fault = next((o.fault for o in outcomes if o.block.name == finding.input), None)
    writer = functools.partial(reproduction, problem, options.backend, finding, fault, reference)
    return with_script(result, writer)


def _with_tested_rtol(
    result: Result, rtol: float, problem: FlatProblem, reference: Program | None, options: Options
) -> Result:
    """`rtol` is relative to each entry, so the small ones may need more than was sampled."""
    while not judge_problem(
        problem, reference, "", replace(options, slack=Slack(rtol, options.slack.atol))
    )[0]:
        if (rtol := round_up(rtol * limits.RTOL_MARGIN)) > limits.WORST_RESOLUTION:
            return result
    note = f"if so small an error is deliberate, this check passes with rtol={short(rtol, 1)}"
    details = {**result.details, "suggested_rtol": rtol}
    return amended(result, notes=[*result.notes, note], details=details)


def judge_problem(
    problem: FlatProblem, reference: Program | None, label: str, options: Options
) -> tuple[Result, list[Outcome]]:
    exhaustive = options.exhaustive
    if exhaustive and problem.inputs.size > limits.LARGEST_EXHAUSTIVE:
        raise UsageError(
            f"exhaustive=True would move {problem.inputs.size:,} entries one by one, above the "
            f"limit of {limits.LARGEST_EXHAUSTIVE:,}: leave it out, or narrow the check with `wrt`"
        )
    exhaustive = is_small(problem.inputs, problem.outputs) if exhaustive is None else exhaustive
    rng = np.random.default_rng(options.seed)
    clock.doing("recording the function")
    problem.keep_tape()
    try:
        claims, broken = _open(problem, rng)
        twin = FlatProblem(reference, "eager", "reverse") if reference else None
        other = _open_reference(twin, claims) if twin else None
    except UnsupportedError as error:
        where = f"{label} mode, backend '{options.backend}'"
        return inconclusive("unsupported", f"TensorFlow cannot run this in {where}: {error}"), []
    if not np.isfinite(problem.y).all():
        name = problem.outputs.find(int(np.isfinite(problem.y).argmin())).name
        why = f"'{name}' is not finite at this point. Choose inputs inside the domain"
        return inconclusive("non_finite", why), []
    small = problem.x.size <= limits.SMALL_INPUT
    if problem.replay is None and _varies(problem, limits.ATTEMPTS if small else 1):
        return inconclusive("random", RANDOM_REMEDY), []
    if (realigned := Realigned(problem, twin)).start_if_due(claims.opening):
        other_way = {"push" if problem.forward_mode else "pull": realigned.derivative}
        claims = Claims(problem, problem.scales, (claims.opening, None), **other_way)
    inquiry, *spare = _inquiries(problem, claims, options, exhaustive, rng)
    outcomes = _widened(judge(inquiry, broken, exhaustive, other), realigned.doubt)
    result = conclude(problem, outcomes, label, exhaustive and other is None)
    doubtful = result.reason_code in ("noise", "kink") or (result and result.left_out and small)
    blurred = other is None and problem.replay is not None and problem.replay.blurred
    # A blurred replay sees through rounding, and only the real function sees each kink.
    if blurred and spare and (doubtful if inquiry.witness else result.reason_code == "noise"):
        again = _widened(judge(spare[0], broken, exhaustive), realigned.doubt)
        second = conclude(problem, again, label, exhaustive)
        if second or second.findings or (not result and second.reason_code != "noise"):
            result, outcomes = second, again
    if not result and result.reason_code != "time" and _is_by_chance(problem, small):
        return inconclusive("random", RANDOM_REMEDY), []
    return result, outcomes


def _open(problem: FlatProblem, rng: np.random.Generator) -> tuple[Claims, Array]:
    """Autodiff's side, and where its derivative along a dense vector is not finite."""
    upstream = signed_weights(rng, problem.outputs.size, 7).astype(
        problem.outputs.dtype, copy=False
    )
    if problem.forward_mode:
        tangent = signed_weights(rng, problem.inputs.size).astype(problem.inputs.dtype)
        first = without_optimiser(problem, tangent, problem.first_derivative(tangent))
        opening, guide = upstream, None
    else:
        for scale in limits.LOSS_SCALES_16:
            first = problem.first_derivative(opening := upstream * scale)
            if np.isfinite(first).all() or not limits.is_half(problem.eps):
                break
        first = without_optimiser(problem, opening, first)
        guide = first if problem.guides_itself else None
    return Claims(problem, problem.scales, (opening, guide)), np.flatnonzero(~np.isfinite(first))


def _widened(outcomes: list[Outcome], doubt: dict[Block, float]) -> list[Outcome]:
    for outcome in outcomes:
        outcome.resolution += doubt.get(outcome.block, 0.0)
        outcome.own_resolution += doubt.get(outcome.block, 0.0)
    return outcomes


def _open_reference(problem: FlatProblem, claims: Claims) -> Claims:
    first = problem.first_derivative(claims.opening)
    if problem.defects:
        why = next(iter(problem.defects.values())).explanation
        raise UsageError(f"reference has no usable gradient ({why}): pass one that has")
    return Claims(problem, claims.scales, (claims.opening, first))


def _inquiries(
    problem: FlatProblem,
    claims: Claims,
    options: Options,
    exhaustive: bool,
    rng: np.random.Generator,
) -> list[Inquiry]:
    """By the replay if one was proved, and by the real function: the better one first."""
    replay, real = problem.replay, problem.real_function()
    direct = Inquiry(claims, Differences(real, problem.scales, rng), options.slack, rng)
    if replay is None:
        return [direct]
    oracle = (Differences if exhaustive else HeldDifferences)(replay, problem.scales, rng)
    replayed = replace(direct, oracle=oracle, pinned=problem.replay_is_pinned)
    if real.costly or (len(problem.inputs.blocks) > limits.MOST_TRACED and not exhaustive):
        return [replayed]
    replayed = replace(replayed, witness=direct.oracle)
    mostly_sealed = exhaustive and replay.blurred and len(replay.nodes) <= limits.FEW_OPS
    return [direct, replayed] if mostly_sealed else [replayed, direct]


def _is_by_chance(problem: FlatProblem, small: bool) -> bool:
    draws = problem.program.root.draws
    # A backward pass that repeats the forward pass's draws is right, but did not get the held ones.
    try:
        if draws and draws.first and problem.backward_draws == (True, False):
            return True
        return small and _varies(
            problem, _REPEATS if problem.replay is None or problem.ops.draws_random else 2
        )
    except clock.OutOfTime:
        return False


def _varies(problem: FlatProblem, repeats: int) -> bool:
    """Whether repeats differ by more than a changing order of summation explains."""
    base = problem.run(problem.x)
    allowed = limits.DECISIVE * limits.places_of_a_run(problem.eps) * local_scale(base)
    return any(compare(problem.run(problem.x), base, allowed).disagrees for _ in range(repeats))
