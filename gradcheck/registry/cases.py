"""Expands a declaration into its test matrix, and runs one case of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradcheck import clock
from gradcheck.calls import arguments
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.checks.announcing import announced, unannounced
from gradcheck.checks.backends import check_backends
from gradcheck.checks.contexts import judge_contexts
from gradcheck.checks.determinism import check_determinism
from gradcheck.checks.for_reports import with_culprits_named
from gradcheck.checks.gradients import check
from gradcheck.checks.no_gradient import check_no_gradient
from gradcheck.checks.origin import origin_of, with_origin
from gradcheck.checks.precision import check_precision
from gradcheck.errors import UsageError
from gradcheck.frameworks.loading import failures, load
from gradcheck.frameworks.protocol import Failure
from gradcheck.numerics.compare import require_slack
from gradcheck.numerics.layout import Array
from gradcheck.pipeline.options import Options
from gradcheck.registry import drawing
from gradcheck.registry.declaration import KnownFault, Op
from gradcheck.registry.exploring import Arguments, explore
from gradcheck.registry.search import (
    Example,
    check_example,
    complexity,
    from_strategy,
    run_search,
    work_on_long_axes,
)
from gradcheck.registry.subject import subject
from gradcheck.results.inconclusive import cannot_run, out_of_time
from gradcheck.results.result import Condition, Result, Verdict, amended, met
from gradcheck.settings import (
    BACKENDS_OF,
    CONTEXTS_OF,
    NARROW,
    QUICK_CONTEXTS_OF,
    Settings,
    order_name,
)

_GENERIC_POINTS = 3  # that are tried, in case one lands on a kink or in noise
_DRAWN_POINTS = 9  # the same for a Hypothesis strategy, whose points are more often special


@dataclass(frozen=True)
class Case:
    """One test of a registered op: a check, in one type and on one backend."""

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
        checks, search = [self.check], self.check.startswith("search")
        if self.order > 1:  # it stops at a wrong lower derivative
            lower = _first_orders(self.modes) + _higher_orders(self.order - 1)
            checks += map(_searching, lower) if search else lower
        if self.check == "contexts":
            checks.append("gradient")
        elif self.dtype in NARROW and self.check != "determinism" and self.has_a_wide_type:
            checks.append("precision")  # what the type spoils may spoil its derivatives too
        pairs = itertools.product(checks, self.op.known_faults)
        return next((f for name, f in pairs if f.covers(name, self.dtype, self.backend)), None)

    @property
    def has_a_wide_type(self) -> bool:
        """Whether the op's rules are also judged in more than 16 bits."""
        return not set(self.op.dtypes or self.settings.dtypes) <= set(NARROW)

    @property
    def modes(self) -> tuple[str, ...]:
        return self.op.modes or self.settings.modes

    @property
    def order(self) -> int:
        names = _higher_orders(max(self.op.order, self.settings.order))
        name = self.check.removeprefix("search_")
        return names.index(name) + 2 if name in names else 1

    @property
    def examples(self) -> int | None:
        return self.settings.examples if self.op.examples is None else self.op.examples


def _higher_orders(highest: int) -> list[str]:
    return [order_name(order) for order in range(2, highest + 1)]


def _first_orders(modes: tuple[str, ...]) -> list[str]:
    return ["gradient" if mode == "reverse" else mode for mode in modes]


def _searching(check: str) -> str:
    return f"search_{check}".removesuffix("_gradient")


def cases_of(op: Op, settings: Settings) -> list[Case]:
    dtypes = list(dict.fromkeys([*(op.dtypes or settings.dtypes), *settings.more_dtypes]))
    backends = list(dict.fromkeys([*(op.backends or settings.backends), *settings.more_backends]))
    backends = [name for name in backends if name in BACKENDS_OF[op.framework]] or ["eager"]
    derivatives = _first_orders(op.modes or settings.modes)
    derivatives += _higher_orders(max(op.order, settings.order))
    wide = sorted((d for d in dtypes if d not in NARROW), key=lambda name: np.dtype(name).itemsize)
    narrow = [d for d in dtypes if d in NARROW]
    matrix = [
        *itertools.product(derivatives, [*wide, *narrow], backends),
        *itertools.product(["precision"], narrow, backends),
    ]
    if op.no_gradient:
        matrix += itertools.product(["no_gradient"], dtypes, backends)
    matrix.append(("determinism", (wide or dtypes)[0], backends[0]))
    if "eager" in backends and (
        op.contexts is None or {*op.contexts} & {*CONTEXTS_OF[op.framework]}
    ):
        matrix.append(("contexts", (wide or dtypes)[-1], "eager"))
    varies = isinstance(op.inputs, st.SearchStrategy) or any(drawing.specs_in(op.inputs))
    if varies and (settings.examples if op.examples is None else op.examples) != 0:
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


@announced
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
    setting = {
        "name": case.op.name,
        "check": case.check,
        "dtype": case.dtype,
        "framework": case.op.framework,
    }
    result = with_culprits_named(amended(result, **setting, backend=case.backend))
    # A library's own op has no line in the user's code but the one that registers it.
    culprits = [replace(c, source=c.source or case.op.place) for c in result.culprits]
    result = amended(result, culprits=culprits)
    # Tolerances are those of the first derivative, so one case of each type and backend has them.
    origin = origin_of(result) if case.check in ("gradient", "precision") else None
    return with_origin(result, origin and replace(origin, draw=partial(_drawn, case, origin.call)))


def _drawn(case: Case, call: Call, number: int) -> dict[str, Array]:
    """Fresh float arguments at a generic point, by their names in a call."""
    inputs, pick = case.op.inputs, drawing.seeded([case.settings.seed, _GENERIC_POINTS + number])
    if isinstance(inputs, st.SearchStrategy):  # its examples are special, and of any shape
        return {}
    if (args := drawing.build(inputs, case.dtype, drawing.GENERIC, pick)) is None:
        return {}
    given = arguments.Arguments(dict(zip(call.names, args, strict=True)), {}, call.framework)
    return {leaf.name: leaf.value for leaf in given.candidates}


def _run(case: Case, overrides: dict[str, Any]) -> Result:
    __tracebackhide__ = True
    op, seed = case.op, case.settings.seed

    def check_one(args: Arguments) -> Example:
        fn, kwargs = _bound(case, args)
        result = _check(case, fn, args, kwargs, overrides)
        return Example(result, work_on_long_axes(fn, args, kwargs, op.framework))

    try:
        if case.check.startswith("search"):
            return run_search(check_one, op.inputs, case.dtype, case.examples, seed)
        results = []
        for args in _examples(case):
            fn, kwargs = _bound(case, args)
            results.append(_check(case, fn, args, kwargs, overrides))
            if results[-1].reason_code not in ("kink", "noise", "non_finite"):
                break
    except clock.OutOfTime:
        return out_of_time()
    except failures() as error:
        no_kernel = Failure.NO_KERNEL in load(op.framework).failure_of(error)
        if not no_kernel and not (case.dtype in NARROW and _runs_in_float32(case)):
            raise
        return cannot_run(f"in {case.dtype}", error)
    if not results:
        raise UsageError(f"{op.place}: inputs allows no example")
    return results[-1]


def _runs_in_float32(case: Case) -> bool:
    op, kwargs = case.op, drawing.cast(case.op.kwargs, "float32")
    try:
        for args in itertools.islice(_examples(replace(case, dtype="float32")), 1):
            fn = subject(op.fn, op.inputs, "float32", args, 0, kwargs, op.framework)
            with bind(fn, args, kwargs, framework=op.framework):
                return True
    except failures():
        pass
    return False


def _examples(case: Case) -> Iterator[Arguments]:
    op, seed = case.op, case.settings.seed
    if case.example is not None:
        yield drawing.cast(tuple(op.known_faults[case.example].args or ()), case.dtype)
    elif isinstance(op.inputs, st.SearchStrategy):
        drawn: list[Arguments] = []
        explore(from_strategy(op.inputs, case.dtype), lambda a: bool(drawn.append(a)), 30, seed)  # type: ignore[func-returns-value]
        drawn.sort(key=lambda args: (complexity(args)[2] > 1e3, -complexity(args)[1]))
        yield from drawn[:_DRAWN_POINTS]
    else:
        for attempt in range(_GENERIC_POINTS if any(drawing.specs_in(op.inputs)) else 1):
            pick = drawing.seeded([seed, attempt])
            if (args := drawing.build(op.inputs, case.dtype, drawing.GENERIC, pick)) is not None:
                yield args


def _bound(case: Case, args: Arguments) -> tuple[Any, Any]:
    """The op's function and its keyword arguments, in the case's type."""
    op, kwargs = case.op, drawing.cast(case.op.kwargs, case.dtype)
    fn = subject(op.fn, op.inputs, case.dtype, args, case.settings.seed, kwargs, op.framework)
    return fn, kwargs


def _check(case: Case, fn: Any, args: Arguments, kwargs: Any, overrides: dict[str, Any]) -> Result:
    __tracebackhide__ = True
    op, seed = case.op, case.settings.seed
    options: dict[str, Any] = {
        "backend": case.backend,
        "seed": seed,
        "kwargs": kwargs,
        "framework": op.framework,
    }
    if case.check == "no_gradient":
        return check_no_gradient(fn, args, kwargs, op.no_gradient, case.backend, seed, op.framework)
    if op.no_gradient:
        with bind(fn, args, kwargs, framework=op.framework) as call:
            excluded = call.select("no_gradient", op.no_gradient, integers=True)
            options["wrt"] = [leaf.name for leaf in call.leaves if leaf not in excluded]
        if not options["wrt"] or not call.outputs:
            return check_no_gradient(
                fn, args, kwargs, op.no_gradient, case.backend, seed, op.framework
            )
    if case.check == "determinism":
        result = check_determinism(fn, args, **options)
        if result.reason_code == "non_finite" and (
            known := replace(case, check="gradient").known_fault
        ):
            reason = f"a known fault leaves nothing finite to compare: {known.reason}"
            return amended(result, reason_code="unsupported", reason=reason)
        return result
    options |= overrides
    if case.check == "precision":
        return _check_narrow(case, fn, args, options)
    if op.reference is not None:
        options["reference"] = subject(
            op.reference, op.inputs, case.dtype, args, seed, kwargs, op.framework
        )
    options |= {"intended": op.intended, "compare_values": op.compare_values}
    if case.check == "contexts":
        slack = require_slack(options.get("rtol"), options.get("atol"))
        contexts = op.contexts or QUICK_CONTEXTS_OF[op.framework]
        chosen = Options(slack=slack, seed=seed, compare_values=op.compare_values)
        standard, wrt = (options.get("reference"), op.intended), options.get("wrt")
        with bind(fn, args, kwargs, wrt, own_stream=True, framework=op.framework) as call:
            return judge_contexts(call, contexts, chosen, *standard, may_raise=op.contexts is None)
    if case.order > 1:
        options |= {"order": case.order, "modes": case.modes}
    elif case.check.endswith("forward"):
        options["modes"] = "forward"
    searching = case.check.startswith("search")
    result = check_example(fn, args, options) if searching else check(fn, args, **options)
    unsteady = ("random",) if searching else ("random", "non_finite")
    if case.backend != "eager" and result.reason_code in unsteady:  # the backend may be to blame
        compared = check_backends(
            fn,
            args,
            backends=["eager", case.backend],
            kwargs=kwargs,
            seed=seed,
            framework=op.framework,
        )
        return compared if compared.verdict == Verdict.FAIL else result
    return result


def _check_narrow(case: Case, fn: Any, args: Arguments, options: dict[str, Any]) -> Result:
    __tracebackhide__ = True
    order = max(case.op.order, case.settings.order)
    options = {**options, "order": order, "modes": case.modes}
    result = check_precision(fn, args, dtype=case.dtype, narrow=[], **options)
    if met(result, Condition.DRAWS_DIFFER):
        return amended(result, reason_code="unsupported")
    if result.reason_code != "non_finite":
        return result
    judged = check(fn, args, **options)  # not finite in float32 either, which may be a fault itself
    if judged.verdict != Verdict.FAIL:
        return result
    derivatives = _first_orders(case.modes) + _higher_orders(order)
    twins = (replace(case, check=name, dtype="float32") for name in derivatives)
    known = next((twin.known_fault for twin in twins if twin.known_fault), None)
    if known and not case.known_fault:
        reason = f"a known fault leaves no float32 result to compare with: {known.reason}"
        return amended(result, reason_code="unsupported", reason=reason)
    return judged


def may_be_skipped(case: Case, result: Result, siblings: list[Case]) -> bool:
    """A case that cannot run is skipped if another can, unless the op lists its backend.

    So is a 16-bit derivative that rounding leaves open, if a wider case judges the same rule.
    """
    if result.reason_code in ("noise", "kink") and case.dtype in NARROW:
        return case.has_a_wide_type and case.check != "precision"
    if result.reason_code != "unsupported":
        return False

    def runs(other: Case) -> bool:
        try:
            return run_case(other).reason_code != "unsupported"
        except failures():  # that case reports its own error
            return True

    listed = case.backend != "eager" and case.backend in (case.op.backends or ())
    with unannounced():
        if listed and runs(replace(case, backend="eager")):
            return False
        return any(runs(c) for c in siblings if c is not case and c.check != "no_gradient")
