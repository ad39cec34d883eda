"""`check_determinism`: repeated runs, bit for bit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck import counting
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.choice import choose
from gradcheck.calls.runs import Runner, Slot
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.checks.fresh_process import run_with_op_determinism
from gradcheck.errors import require_count
from gradcheck.frameworks.loading import part_of_tensorflow
from gradcheck.frameworks.modules import is_module
from gradcheck.numerics.layout import Array, epsilon, is_inexact, widen
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.two_runs import Pair, tally
from gradcheck.results.inconclusive import cannot_run, inconclusive
from gradcheck.results.result import Finding, Result, Verdict
from gradcheck.text import short

_WHOLE_CARD = (
    "this process holds the GPU's whole memory, so another cannot start on it: set "
    "TF_FORCE_GPU_ALLOW_GROWTH=true before TensorFlow starts"
)


@announced
def check_determinism(
    fn: Any,
    args: Any = (),
    *,
    runs: int = 5,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    backend: str = "eager",
    fresh_process: bool = False,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks that values, gradients and updated state are bitwise equal on every run.

    Variables are restored before each run; global random streams are not. `fresh_process` runs
    the check in a new process with op determinism on, which cannot be undone in this one.
    """
    __tracebackhide__ = True
    require_count("runs", runs, 2)
    require_count("seed", seed, 0)
    room = True
    if fresh_process and choose(framework, fn, (args, kwargs)).name == "tensorflow":
        # TensorFlow claims the whole GPU at its first op, which binding would run.
        devices = part_of_tensorflow("fresh_process", "tensorflow", "devices")
        room = devices.leaves_room_on_the_gpu()
    bound = bind(fn, args, kwargs, wrt, variables, framework=framework, backends=[backend])
    with bound as call, np.errstate(all="ignore"):
        call.state.only_variables = not is_module(fn)  # a module may have no other stream
        call.require_leaves()
        if not room:
            result = inconclusive("unsupported", _WHOLE_CARD)
        elif fresh_process:
            result = run_with_op_determinism(call, runs=runs, backend=backend, seed=seed)
            call.evaluations += result.evaluations
            counting.add(result.runs)
        else:
            result = _repeat(call, runs, backend, np.random.default_rng(seed))
    return described(result, call, check="determinism", backend=backend, seed=seed)


def _repeat(call: Call, runs: int, backend: str, rng: np.random.Generator) -> Result:
    runner = Runner(call, backend)
    # Sums of round numbers are exact in any order, so the upstream gradient uses every bit.
    cotangents = [
        np.asarray(widen(u) * rng.uniform(1, 1.5, u.shape)).astype(u.dtype)
        for u in random_like(call.outputs, rng)
    ]
    findings: dict[int, Finding] = {}
    try:
        first = runner(runner.point, cotangents)
    except call.framework.kernels.cannot_run() as error:
        return cannot_run(f"with backend '{backend}'", error)
    for number in range(2, runs + 1):
        again = runner(runner.point, cotangents)
        for k, (slot, a, b) in enumerate(zip(runner.slots(), again, first, strict=True)):
            if k not in findings and (a.shape != b.shape or a.tobytes() != b.tobytes()):
                findings[k] = _difference(slot, a, b, number)
    if not findings:
        return _equal_runs(runner.slots(), first, runs)
    worst_first = sorted(findings.values(), key=lambda finding: -finding.error)
    hint = "for random ops use a layer, a generator or a stateless op; for racing kernels "
    return Result(
        verdict=Verdict.FAIL,
        findings=worst_first,
        error=worst_first[0].error,
        exhaustive=True,
        details={"runs": runs},
        notes=[hint + "try fresh_process=True, which turns op determinism on"],
    )


def _equal_runs(slots: list[Slot], tensors: list[Array], runs: int) -> Result:
    """NaN is the same on every run, whatever went into it."""
    blank = {
        s: np.isnan(widen(t)) for s, t in zip(slots, tensors, strict=True) if s.kind != "state"
    }
    left_out = sum(int(flags.sum()) for flags in blank.values())
    fields: dict[str, Any] = {"exhaustive": True, "left_out": left_out, "details": {"runs": runs}}
    for slot in (slot for slot, flags in blank.items() if flags.size and flags.all()):
        what = slot.phrase
        reason = f"{what} is NaN throughout. Choose inputs inside the domain"
        return inconclusive("non_finite", reason, **fields)
    notes = [f"left out, as NaN: {left_out} entries"] if left_out else []
    return Result(verdict=Verdict.PASS, notes=notes, **fields)


def _difference(slot: Slot, again: Array, first: Array, number: int) -> Finding:
    labels = (f"run {number}", "run 1")
    found = tally([Pair(slot, again, first, 0.0)], labels).findings
    if found and again.shape != first.shape:
        return found[0]
    if not found:  # equal as float64 numbers
        bits = [np.frombuffer(a.tobytes(), np.uint8).reshape(a.size, -1) for a in (again, first)]
        differs = (bits[0] != bits[1]).any(axis=1).reshape(first.shape)
        finding = tally([Pair(slot, differs * 1.0, differs * 0.0, 0.0)], labels).findings[0]
        index = finding.input_index or finding.output_index
        return replace(
            finding,
            analytic=again[index].item(),
            numeric=first[index].item(),
            error=0.0,
            cause="nondeterministic",
            explanation="the bits differ, though not the values",
        )
    gap = abs(found[0].analytic - found[0].numeric)
    in_ulps = f", {short(found[0].error / epsilon(first.dtype))} ulps" if is_inexact(first) else ""
    explanation = f"runs differ by up to {short(gap)}{in_ulps}"
    return replace(found[0], cause="nondeterministic", explanation=explanation)
