"""Expands a declaration into its test matrix, and runs one case of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradcheck.autodiff.call import bind
from gradcheck.autodiff.failures import CANNOT_RUN, lacks_kernel, refuses_16_bits
from gradcheck.autodiff.private import NARROW
from gradcheck.checks.backends import check_backends
from gradcheck.checks.determinism import check_determinism
from gradcheck.checks.gradients import check
from gradcheck.checks.no_gradient import check_no_gradient
from gradcheck.checks.precision import check_precision
from gradcheck.checks.verdicts import cannot_run
from gradcheck.errors import UsageError
from gradcheck.recording import recorded
from gradcheck.registry import drawing
from gradcheck.registry.declaration import KnownFault, Op
from gradcheck.registry.search import Arguments, complexity, explore, from_strategy, run_search
from gradcheck.registry.subject import subject
from gradcheck.result import Result, Verdict, amended
from gradcheck.settings import Settings

_ATTEMPTS = 3  # generic points tried, in case one lands on a kink or in noise
# These try a few probes on each example first, and go entry by entry only if any doubt is left.
_COSTLY_SEARCHES, _FEW_ENTRIES = ("search_forward", "search_second_order"), 5


@dataclass(frozen=True)
class Case:
    op: Op = field(repr=False)
    check: str
    dtype: str
    backend: str
    settings: Settings = field(repr=False)
    example: int | None = None  # which known fault gives the input

    @property
    def id(self) -> str:
        where = "" if self.example is None else f"-known{self.example + 1}"
        return f"{self.op.name}[{self.check}-{self.dtype}-{self.backend}{where}]"

    @property
    def known_fault(self) -> KnownFault | None:
        if self.example is not None:
            return self.op.known_faults[self.example]
        checks = [self.check]
        if self.check.endswith("second_order"):  # it stops at a wrong first derivative
            checks += _first_orders(self.modes, search=self.check.startswith("search"))
        pairs = itertools.product(checks, self.op.known_faults)
        return next((f for name, f in pairs if f.covers(name, self.dtype, self.backend)), None)

    @property
    def modes(self) -> tuple[str, ...]:
        return self.op.modes or self.settings.modes


def _first_orders(modes: tuple[str, ...], search: bool = False) -> list[str]:
    names = ["gradient" if mode == "reverse" else mode for mode in modes]
    return [_searching(name) for name in names] if search else names


def _searching(check: str) -> str:
    return f"search_{check}".removesuffix("_gradient")


def cases_of(op: Op, settings: Settings) -> list[Case]:
    dtypes = list(dict.fromkeys([*(op.dtypes or settings.dtypes), *settings.more_dtypes]))
    backends = list(dict.fromkeys([*(op.backends or settings.backends), *settings.more_backends]))
    derivatives = _first_orders(op.modes or settings.modes)
    derivatives += ["second_order"] * (max(op.order, settings.order) == 2)
    wide = sorted((d for d in dtypes if d not in NARROW), key=lambda name: np.dtype(name).itemsize)
    matrix = [
        *itertools.product(derivatives, wide, backends),
        *itertools.product(["precision"], [d for d in dtypes if d in NARROW], backends),
        *itertools.product(["no_gradient"] * bool(op.no_gradient), dtypes, backends),
        ("determinism", (wide or dtypes)[0], backends[0]),
    ]
    varies = isinstance(op.inputs, st.SearchStrategy) or any(drawing.specs_in(op.inputs))
    if varies and (settings.examples if op.examples is None else op.examples):
        searches = [_searching(name) for name in derivatives]
        widest = {name.startswith("complex"): name for name in wide}.values()
        compiled = [backend for backend in backends[1:] if backend == "xla"]
        matrix += itertools.product(searches, widest, backends[:1])
        matrix += itertools.product(searches[:1], widest, compiled)
    cases = [Case(op, *cell, settings) for cell in matrix]
    for number, fault in enumerate(op.known_faults):
        cells = [cell for cell in matrix if fault.covers(*cell) and fault.args is not None]
        for name, dtype, backend in sorted(cells, key=lambda cell: cell[1] != "float64")[:1]:
            name = "gradient" if name == "search" else name.removeprefix("search_")
            cases.append(Case(op, name, dtype, backend, settings, number))
    return cases


@recorded
def run_case(case: Case) -> Result:
    """A declared tolerance is used only if the case fails without it."""
    __tracebackhide__ = True
    result = _run(case, {})
    if tolerance := next((t for t in case.op.tolerances if t.covers(case.dtype)), None):
        overrides = {"rtol": tolerance.rtol, "atol": tolerance.atol}
        needed = result.verdict == Verdict.FAIL and case.check not in ("determinism", "no_gradient")
        result = _run(case, overrides) if needed else result
        details = {
            **result.details,
            "tolerance_reason": tolerance.reason,
            "tolerance_needed": needed,
        }
        result = amended(result, details=details, **overrides)
    setting = {"name": case.op.name, "check": case.check, "dtype": case.dtype}
    return amended(result, **setting, backend=case.backend)


def _run(case: Case, overrides: dict[str, Any]) -> Result:
    __tracebackhide__ = True
    op, seed = case.op, case.settings.seed
    try:
        if case.check.startswith("search"):
            count = case.settings.examples if op.examples is None else op.examples
            return run_search(
                lambda a: _check(case, a, overrides), op.inputs, case.dtype, count, seed
            )
        results = []
        for args in _examples(case):
            results.append(_check(case, args, overrides))
            if results[-1].reason_code not in ("kink", "noise", "non_finite"):
                break
    except CANNOT_RUN as error:
        refuses_type = case.dtype in NARROW and refuses_16_bits(error)
        if not lacks_kernel(error) and not refuses_type:
            raise
        return cannot_run(f"in {case.dtype}", error)
    if not results:
        raise UsageError(f"{op.place}: inputs allows no example")
    return results[-1]


def _examples(case: Case) -> Iterator[Arguments]:
    op, seed = case.op, case.settings.seed
    if case.example is not None:
        yield drawing.cast(tuple(op.known_faults[case.example].args or ()), case.dtype)
    elif isinstance(op.inputs, st.SearchStrategy):
        drawn: list[Arguments] = []
        explore(from_strategy(op.inputs, case.dtype), lambda a: bool(drawn.append(a)), 30, seed)  # type: ignore[func-returns-value]
        drawn.sort(key=lambda args: (complexity(args)[2] > 1e3, -complexity(args)[1]))
        yield from drawn[: 3 * _ATTEMPTS]
    else:
        for attempt in range(_ATTEMPTS if any(drawing.specs_in(op.inputs)) else 1):
            pick = drawing.seeded([seed, attempt])
            if (args := drawing.build(op.inputs, case.dtype, drawing.GENERIC, pick)) is not None:
                yield args


def _check(case: Case, args: Arguments, overrides: dict[str, Any]) -> Result:
    __tracebackhide__ = True
    op, seed = case.op, case.settings.seed
    fn = subject(op.fn, op.inputs, case.dtype, args, seed)
    options: dict[str, Any] = {"backend": case.backend, "seed": seed}
    if case.check == "no_gradient":
        return check_no_gradient(fn, args, None, op.no_gradient, **options)
    if op.no_gradient:
        with bind(fn, args) as call:
            excluded = call.select("no_gradient", op.no_gradient, integers=True)
            options["wrt"] = [leaf.name for leaf in call.leaves if leaf not in excluded]
        if not options["wrt"] or not call.outputs:
            return check_no_gradient(fn, args, None, op.no_gradient, case.backend, seed)
    if case.check == "determinism":
        return check_determinism(fn, args, **options)
    options |= overrides
    if case.check == "precision":
        return _check_narrow(case, fn, args, options)
    if op.reference is not None:
        options["reference"] = subject(op.reference, op.inputs, case.dtype, args, seed)
    if case.check.endswith("second_order"):
        options |= {"order": 2, "modes": case.modes}
    elif case.check.endswith("forward"):
        options["modes"] = "forward"
    if case.check in _COSTLY_SEARCHES and complexity(args)[0] > _FEW_ENTRIES:
        probed = check(fn, args, exhaustive=False, **options)
        if probed and not probed.left_out and probed.resolution < _sharp(case.dtype):
            return probed
    result = check(fn, args, **options)
    unsteady = ("random",) if case.check.startswith("search") else ("random", "non_finite")
    if case.backend != "eager" and result.reason_code in unsteady:  # the backend may be to blame
        compared = check_backends(fn, args, backends=["eager", case.backend], seed=seed)
        return compared if compared.verdict == Verdict.FAIL else result
    return result


def _check_narrow(case: Case, fn: Any, args: Arguments, options: dict[str, Any]) -> Result:
    __tracebackhide__ = True
    order = max(case.op.order, case.settings.order)
    options = {**options, "order": order, "modes": case.modes}
    result = check_precision(fn, args, dtype=case.dtype, narrow=[], **options)
    if result.details.get("draws_differ"):
        return amended(result, reason_code="unsupported")
    if result.reason_code != "non_finite":
        return result
    judged = check(fn, args, **options)  # not finite in float32 either, which may be a fault itself
    if judged.verdict != Verdict.FAIL:
        return result
    derivatives = _first_orders(case.modes) + ["second_order"] * (order == 2)
    twins = (replace(case, check=name, dtype="float32") for name in derivatives)
    known = next((twin.known_fault for twin in twins if twin.known_fault), None)
    if known and not case.known_fault:
        reason = f"a known fault leaves no float32 result to compare with: {known.reason}"
        return amended(result, reason_code="unsupported", reason=reason)
    return judged


def _sharp(dtype: str) -> float:
    """The resolution that probes reach where nothing is in their way."""
    return 4e-3 if np.finfo(dtype).bits == 32 else 2e-6
