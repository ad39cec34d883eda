"""`search`: looks for inputs at which a gradient is wrong, and shrinks them."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from gradcheck.calls.bind import bind
from gradcheck.calls.choice import framework_of
from gradcheck.calls.engine import Engine
from gradcheck.checks.announcing import announced
from gradcheck.checks.gradients import check
from gradcheck.clock import OutOfTime
from gradcheck.errors import UsageError, require_callable, require_count
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.loading import refusals
from gradcheck.frameworks.signatures import as_arguments
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import widen
from gradcheck.pipeline.reasons import NOT_FINITE_ON_KINK
from gradcheck.registry import drawing
from gradcheck.registry.drawing import Theme
from gradcheck.registry.exploring import Arguments, explore
from gradcheck.registry.specs import dtype_name
from gradcheck.registry.subject import subject
from gradcheck.results.inconclusive import out_of_time
from gradcheck.results.merging import severity
from gradcheck.results.result import Condition, Result, Verdict, amended, met

_USUAL_COUNT = 24
_FEW_ENTRIES = {False: 32, True: 5}  # at first order in reverse mode, and otherwise
_MOST_WORK = 1 << 22  # entries that one pass is expected to compute, on a long axis
_SHRINK_BUDGET = 30  # checks spent on making a failure smaller
_LEAST_CONCLUSIVE = 0.1


class Example(NamedTuple):
    """What the check of one example gave, and the work that it took, if it has a long axis."""

    result: Result
    work: int


@announced
def search(
    fn: Any, inputs: Any, *, dtype: Any = "float64", examples: int = 50, **check_options: Any
) -> Result:
    """Runs `check` on up to `examples` inputs, most of them special: zeros, ties, long axes.

    Kinks, poles and points outside the domain are not failures. On a failure, the result's
    `args` is the shrunk example. The same `seed` gives the same search.
    """
    __tracebackhide__ = True
    require_callable("fn", fn)
    require_count("examples", examples, 1)
    seed = check_options.get("seed", 0)
    require_count("seed", seed, 0)
    dtype, inputs = dtype_name("dtype", dtype), drawing.as_inputs(inputs)

    kwargs = check_options.get("kwargs")
    fixed = inputs if isinstance(inputs, tuple) else ()
    framework = framework_of(check_options.get("framework"), fn, (fixed, kwargs))
    check_options["framework"] = framework

    def check_one(args: Arguments) -> Example:
        own = subject(fn, inputs, dtype, args, seed, kwargs, framework)
        result = check_example(own, args, check_options)
        return Example(result, work_on_long_axes(own, args, kwargs, framework))

    return run_search(check_one, inputs, dtype, examples, seed)


def work_on_long_axes(fn: Any, args: Arguments, kwargs: Any, framework: str) -> int:
    """The entries that one forward and backward pass computes. 0 if no axis is long."""
    __tracebackhide__ = True
    if not any(n >= min(drawing.LONG_SIZES) for array in _arrays(args) for n in array.shape):
        return 0
    # If the time runs out here, the next example's check will say so.
    with suppress(OutOfTime), bind(fn, args, kwargs, own_stream=True, framework=framework) as call:
        return _entries_computed(Engine(call))
    return 0


def _entries_computed(engine: Engine) -> int:
    """By one forward and backward pass; 0 if it does not run."""
    try:
        vectors = [np.ones_like(y) for _, y in engine.outputs]
        program = engine.record(engine.point, vectors, Keep(0)).program
    except engine.kernels.cannot_run():
        return 0
    return sum(program.values[k].size for op in program.ops for k in op.outputs)


def check_example(fn: Any, args: Arguments, options: dict[str, Any]) -> Result:
    """A few probes come first, and entries are moved one by one only if they leave a doubt."""
    __tracebackhide__ = True
    costly = options.get("order", 1) > 1 or "forward" in options.get("modes", ())
    if options.get("exhaustive") is None and complexity(args)[0] > _FEW_ENTRIES[costly]:
        probed = check(fn, args, **{**options, "exhaustive": False})
        # What probes resolve with nothing in the way.
        sharp = 4e-3 if probed.dtype in ("float32", "complex64") else 2e-6
        clean = probed and not probed.left_out and probed.resolution < sharp
        if clean or complexity(args)[0] > limits.SMALL_INPUT:  # which is probed in any case
            return probed
    return check(fn, args, **options)


def run_search(
    check_one: Callable[[Arguments], Example], inputs: Any, dtype: str, count: int | None, seed: int
) -> Result:
    """With no `count`, there are examples for the usual special points and for the long axes."""
    __tracebackhide__ = True
    log = _Log(check_one)
    if isinstance(inputs, st.SearchStrategy):
        explore(from_strategy(inputs, dtype), log.fails, count or _USUAL_COUNT, seed)
        return log.conclusion()

    def fails(theme: Theme, number: int = 0) -> bool:
        args = drawing.build(inputs, dtype, theme, drawing.seeded([seed, number]))
        return args is not None and log.fails(args)

    # Chance alone would miss a special point now and then, so each kind gets one visit first.
    special, long = drawing.themes(inputs), drawing.long_themes(inputs)
    axes = sum(theme.kind.endswith("_axis") for theme in special)
    count = count or _USUAL_COUNT + len(long) + axes
    names = len({t.long and t.long[0] for t in long})
    first, work = drawing.MOST_TELLING, dict[tuple[str, int], int]()
    visits = [*enumerate(special), *enumerate(long, len(special))]
    visits[first:first] = [visits.pop(len(special)) for _ in long[: 2 * names]]
    # What is left goes half to the kinds crossed with each other, and half to chance.
    visits += enumerate(
        drawing.crossed_themes(inputs)[: max(count - len(visits), 0) // 2], len(visits)
    )
    for number, theme in visits[:count]:
        if theme.long and not _is_affordable(*theme.long, work):
            log.too_costly += 1
            continue
        if not fails(theme, number):
            work |= {theme.long: log.work} if theme.long else {}
            continue
        if theme.long:
            _shorten(theme, theme.long, fails)
        else:
            simpler = [Theme("small"), theme] if theme == drawing.GENERIC else [theme]
            explore(drawing.strategy(inputs, dtype, simpler), log.fails, _SHRINK_BUDGET, seed)
        return log.conclusion()
    if count > len(visits) and any(drawing.specs_in(inputs)):
        mixed = [Theme("small")] * 4 + special
        explore(drawing.strategy(inputs, dtype, mixed), log.fails, count - len(visits), seed)
    return log.conclusion()


def _is_affordable(name: str, size: int, work: dict[tuple[str, int], int]) -> bool:
    """Going by the nearest shorter size, as the gradient of a square root is quartic in it."""
    shorter = max((n for other, n in work if other == name and n < size), default=size)
    return work.get((name, shorter), 0) * (size / shorter) ** 2 <= _MOST_WORK


def _shorten(theme: Theme, long: tuple[str, int], fails: Callable[[Theme], bool]) -> None:
    """Looks for a failure with the other axes at 1, the shortest long axis, and plain values."""
    name, failing = long
    others = (1,) if fails(replace(theme, sizes=(1,))) else ()

    def fails_at(size: int, like: Theme = theme) -> bool:
        return fails(replace(like, sizes=others, long=(name, size)))

    passing = 0
    for size in sorted(size for size in drawing.LONG_SIZES if size < failing):
        if fails_at(size):
            failing = size
            break
        passing = size
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails_at(middle) else (middle, failing)
    fails_at(failing, Theme("constant", 1.0))


def from_strategy(inputs: st.SearchStrategy[Any], dtype: str) -> st.SearchStrategy[Any]:
    return inputs.map(lambda args: drawing.cast(as_arguments(args), dtype))


def _arrays(args: Arguments) -> list[Any]:
    found = (leaf for _, leaf in nests.leaves(args, "") if nests.is_array(leaf))
    return [nests.to_numpy(leaf) for leaf in found]


def complexity(args: Arguments) -> tuple[int, int, float]:
    """Fewer entries are simpler, then rounder numbers, then smaller ones."""
    values = np.concatenate([np.zeros(0), *(widen(array).ravel() for array in _arrays(args))])
    values = np.nan_to_num(values, posinf=0.0, neginf=0.0)
    with np.errstate(all="ignore"):
        return values.size, int((np.round(2 * values) != 2 * values).sum()), np.abs(values).sum()


class _Log:
    """Checks each distinct example once."""

    def __init__(self, check_one: Callable[[Arguments], Example]) -> None:
        self._check_one = check_one
        self._seen: dict[bytes, bool] = {}
        self._results: list[Result] = []
        self._errors: list[Exception] = []
        self._failures: list[Result] = []
        self._refused: list[Result] = []
        self._budget = _SHRINK_BUDGET
        self._late: Result | None = None
        self.work = self.too_costly = 0  # of the latest example; how many were not tried

    def fails(self, args: Arguments) -> bool:
        others = [repr(leaf) for _, leaf in nests.leaves(args, "") if not nests.is_array(leaf)]
        key = pickle.dumps([others, [(a.shape, a.tobytes()) for a in _arrays(args)]])
        if key not in self._seen:
            self._budget -= bool(self._failures)
            self._seen[key] = self._budget >= 0 and self._late is None and self._check(args)
        return self._seen[key]

    def _check(self, args: Arguments) -> bool:
        try:
            result, self.work = self._check_one(args)
        except refusals() as error:  # the example is outside the domain, unless all of them are
            self._errors.append(error)
            return False
        self._results.append(result)
        if result.reason_code == "time":
            self._late = self._results.pop()
        if met(result, Condition.RAISED_BY_LIBRARY) and not all(a.size for a in _arrays(args)):
            # Loud, and not the user's doing: empty input is outside what the framework supports.
            self._refused.append(self._results.pop())
            return False
        if result.verdict == Verdict.FAIL:
            self._failures.append(result)
        return result.verdict == Verdict.FAIL

    def conclusion(self) -> Result:
        __tracebackhide__ = True
        results = self._results
        if self._late is not None and not self._failures:
            late = out_of_time(f"{len(results)} examples were checked, and no more")
            return amended(self._late, check="search", reason=late.reason)
        if not results and self._refused:
            return amended(self._refused[0], check="search")
        if not results:
            raise self._errors[0] if self._errors else UsageError("inputs allows no example")
        tally = Counter(result.reason_code or str(result.verdict) for result in results)
        tally.update({"raised": len(self._errors)} if self._errors else {})
        count = tally.total()
        notes = [
            f"{count} examples: " + ", ".join(f"{n} {what}" for what, n in tally.most_common())
        ]
        if self.too_costly:
            notes.append(f"not tried, as too costly: {self.too_costly} long axes")
        unguarded = [r for r in results if met(r, Condition.NOT_FINITE_ON_KINK)]
        if unguarded:
            where = _show(min((result.args for result in unguarded), key=complexity))
            notes.append(f"notice: {NOT_FINITE_ON_KINK}, such as {where}")
        if self._refused:
            why = self._refused[0].findings[0].explanation
            notes.append(f"on empty input, the framework has no working gradient: {why}")
        passed = [result for result in results if result and result.right]
        passed = passed or [r for r in results if r and all(a.size for a in _arrays(r.args))]
        changes: dict[str, Any] = {}
        if self._failures:
            chosen = min(self._failures, key=lambda result: complexity(result.args))
            notes = [f"at {_show(chosen.args)}", *chosen.notes, *notes]
        elif len(passed) >= _LEAST_CONCLUSIVE * count or all(results) and not self._errors:
            chosen = max(passed or results, key=severity)
            changes["resolution"] = max(result.resolution for result in passed or results)
        else:
            doubts = [result for result in results if not result]
            code = Counter(result.reason_code for result in doubts).most_common(1)
            chosen = next((r for r in doubts if r.reason_code == code[0][0]), results[0])
            why = chosen.reason or f"fn raises {self._errors[0]!r:.200}. Narrow the specs"
            changes = {
                "verdict": Verdict.INCONCLUSIVE,
                "reason_code": chosen.reason_code or "unsupported",
                "reason": f"only {len(passed)} of {count} examples could be judged: {why}",
            }
        changes["intended"] = list(dict.fromkeys(name for r in results for name in r.intended))
        details = {**chosen.details, "examples": dict(tally)}
        if "resolution" in changes:
            details["resolution_of_right"] = changes["resolution"]
        return amended(
            chosen,
            check="search",
            notes=notes,
            evaluations=sum(result.evaluations for result in results),
            details=details,
            **changes,
        )


def _show(args: Arguments) -> str:
    def one(value: Any) -> str:
        if not isinstance(value, np.ndarray):
            return " ".join(repr(value).split())[:120]
        return str(value.tolist()) if 0 < value.size <= 16 else f"an array of shape {value.shape}"

    listed = ", ".join(map(one, args))
    return f"args=({listed},)" if len(args) == 1 else f"args=({listed})"
