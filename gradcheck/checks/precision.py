"""`check_precision`: 16-bit values and gradients against float32, on the same rounded inputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.counterparts import (
    NoCopyError,
    computes_in,
    narrow_dtype,
    widened,
)
from gradcheck.calls.defects import UnsupportedError
from gradcheck.calls.engine import Derivative, Engine
from gradcheck.calls.runs import Slot, gradient_slots, or_zeros
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import (
    UsageError,
    require_callable,
    require_choice,
    require_choices,
    require_count,
)
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.signatures import as_list
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack, compare, require_slack
from gradcheck.numerics.layout import Array, epsilon, peak, widen
from gradcheck.numerics.noise import jitter, spread
from gradcheck.numerics.sampling import random_like
from gradcheck.numerics.vectors import Vector
from gradcheck.pipeline.conclusion import of_defects
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.orders import modes_over
from gradcheck.pipeline.two_runs import Pair, differ, tally, usual_rounding
from gradcheck.program.program import Program, Recording
from gradcheck.results.inconclusive import RANDOM_REMEDY, cannot_run, inconclusive
from gradcheck.results.merging import merge
from gradcheck.results.result import Condition, Result, Verdict, amended
from gradcheck.settings import MODES, NARROW, name_of_dtype, order_name
from gradcheck.twin.narrow import NarrowRun
from gradcheck.twin.real import RealProblem

_DIFFERENT_DRAWS = "the two types draw different random numbers. Pass the noise in"
_SMALLEST = {"float16": 2.0**-24, "bfloat16": 2.0**-126}
_EXPLANATIONS = {
    "overflow": "a value on the way exceeds the range of {}",
    "underflow": "a value on the way is too small for {}, and loses its digits or becomes zero",
    "stalled_sum": "a sum kept in {} stops growing once its terms fall below its ulp",
}


@announced
def check_precision(
    fn: Any,
    args: Any = (),
    *,
    dtype: Any = "float16",
    narrow: Any = None,
    reference: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    order: int = 1,
    modes: Sequence[str] = ("reverse",),
    backend: str = "eager",
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks values and gradients in float16 or bfloat16 against a float32 twin.

    The arguments in `narrow` (positions or names; by default all float ones) are cast to `dtype`.
    The twin is `fn` itself on float32 arguments, a float32 clone of a layer, or `reference`.
    """
    __tracebackhide__ = True
    dtype = name_of_dtype(dtype)
    require_choice("dtype", dtype, NARROW)
    require_count("order", order, 1)
    require_count("seed", seed, 0)
    modes = require_choices("modes", modes, MODES)
    slack = require_slack(rtol, atol)
    if reference is not None:
        require_callable("reference", reference)
    given = Call(fn, args, kwargs, framework)
    chosen = None if narrow is None else given.select("narrow", narrow)
    if any(leaf.value.dtype.kind == "c" for leaf in chosen or ()):
        raise UsageError("narrow names a complex input, which has no 16-bit type: list real ones")
    if wrt is not None:  # a variable that is cast is replaced
        wrt = [given.argument_for(item) for item in as_list(wrt)]
    options = Options(order, modes, backend, None, slack, seed)
    with np.errstate(all="ignore"):
        cast_args, cast_kwargs = given.cast_arguments(
            lambda a: a if a.dtype.kind == "c" else a.astype(np.dtype(dtype)), chosen
        )
        fn = fn if narrow is not None else given.framework.modules.in_type(fn, dtype)
        setting: dict[str, Any] = {"framework": given.framework.name, "backends": [backend]}
        with bind(fn, cast_args, cast_kwargs, wrt, variables, **setting) as call:
            call.require_leaves()
            try:
                with widened(call, reference) as twin:
                    result = compare_with_twin(call, twin, options)
                    call.evaluations += twin.evaluations
            except NoCopyError as error:
                result = inconclusive("unsupported", str(error))
    facts = {"dtype": narrow_dtype(call) or dtype, "rtol": rtol, "atol": atol}
    name = "precision" if order == 1 else f"{order_name(order)}_precision"
    return described(result, call, **facts, check=name, modes=modes, backend=backend, seed=seed)


def compare_with_twin(call: Call, twin: Call, options: Options) -> Result:
    modes, backend, seed = options.modes, options.backend, options.seed
    if not (types := computes_in(call)):
        return inconclusive(
            "unsupported",
            "nothing ran in 16 bits: fn casts its input up at once. Give a Keras layer a dtype "
            "such as 'mixed_float16'",
        )
    dtype = max(types, key=lambda name: epsilon(np.dtype(name)))
    if "reverse" in modes and (broken := _unusable_gradients(call, backend)) is not None:
        return broken
    checks, results = list[_NarrowCheck](), list[Result]()
    level: list[tuple[BoundFunction, BoundFunction]] = [(call, twin)]
    for _ in range(options.order):
        cells = [(own, other, mode) for own, other in level for mode in modes_over(own, modes)]
        for own, other, mode in cells:
            checks.append(_NarrowCheck(own, other, backend, mode, options.slack, seed))
            results.append(checks[-1].judge(dtype))
        if not all(results):
            break
        level = [
            (Derivative(own, mode, backend, seed), Derivative(other, mode, "eager", seed))
            for own, other, mode in cells
        ]
    result, eps = merge(results), epsilon(np.dtype(dtype))
    if not any(one.was_compared for one in checks):
        return result
    error, allowed = result.error / eps, result.tolerance / eps
    note = f"error {error:.3g} ulps of the tensor's scale; rounding explains {allowed:.3g}"
    details = {**result.details, "ulps": error, "allowed_ulps": allowed}
    return amended(result, details=details, notes=[note, *result.notes])


def _unusable_gradients(call: Call, backend: str) -> Result | None:
    """A failure, if the 16-bit backward pass has the wrong shape or type, or raises."""
    problem = RealProblem(Engine(call, backend))
    with contextlib.suppress(UnsupportedError):  # the comparison reports that
        problem.first_run(Vector.ones(problem.outputs))
        if any(defect.cause != "missing" for defect in problem.defects.values()):
            return of_defects(problem, "reverse")
    return None


class _NarrowCheck:
    """One derivative of one program, in 16 bits and in float32."""

    def __init__(
        self,
        program: BoundFunction,
        twin: BoundFunction,
        backend: str,
        mode: str,
        slack: Slack,
        seed: int,
    ) -> None:
        self.program, self.slack, self.was_compared = program, slack, False
        self.engine, self.twin = Engine(program, backend, mode), Engine(twin, "eager", mode)
        self.label = label = self.engine.label
        self.rng, self.reverse = np.random.default_rng(seed), mode == "reverse"
        self.slots = [Slot(name, "output", label) for name in program.output_names]
        if self.reverse:
            self.slots += gradient_slots(program.leaves, label)
        else:
            self.slots += [Slot(f"tangent({n})", "input", label) for n in program.output_names]
        self.dtype = "float16"

    def _run(
        self, engine: Engine, vectors: Sequence[Array], point: Sequence[Array] | None = None
    ) -> list[Array]:
        given, wanted = engine.function.outputs, engine.point
        given, wanted = (given, wanted) if self.reverse else (wanted, given)
        cast = [np.asarray(v).astype(like.dtype) for v, like in zip(vectors, given, strict=True)]
        at = zip(point or engine.point, engine.point, strict=True)
        outputs, found = engine.derivatives([a.astype(own.dtype) for a, own in at], cast)
        return [*outputs, *or_zeros(found, wanted)]

    def _record(self, vectors: Sequence[Array]) -> NarrowRun:
        eager = Engine(self.program, "eager", self.engine.mode)
        try:
            recording = eager.record(eager.point, vectors, Keep.VALUES)
        except self.engine.kernels.cannot_run():
            # Only the compiled backend can run it, so allow the least.
            recording = Recording(
                Program((), [], {}, (), (), (None,) * len(self.slots), {}, frozenset()), {}
            )
        return NarrowRun(recording, eager.kernels)

    def judge(self, dtype: str) -> Result:
        self.dtype = dtype
        signed = random_like(self.program.outputs if self.reverse else self.engine.point, self.rng)
        # Signs expose mistakes that cancel; a sum stalls only on terms of one sign.
        positive = [np.abs(widen(vector)).astype(vector.dtype) for vector in signed]
        pairs: list[list[Pair]] = []
        for vectors in (signed, positive):
            try:
                expected, actual = self._run(self.twin, vectors), self._run(self.engine, vectors)
            except self.engine.kernels.cannot_run() as error:
                return cannot_run(f"in {self.label} mode, backend '{self.engine.backend}'", error)
            run = self._record(vectors)
            if (obstacle := self._obstacle(expected, vectors)) is not None:
                return obstacle
            pairs.append(self._pairs(run, actual, expected))
            if "forward" in self.label:
                self._allow_for_scatter(pairs[-1], vectors)
        eps = epsilon(np.dtype(self.dtype))
        labels = self.dtype, "float32"
        result = tally(pairs[0] + pairs[1], labels, self.slack, eps)
        if result.reason_code == "noise":
            result = self._with_lost_digits(result, pairs[0] + pairs[1], eps)
        causes = {f.cause for f in result.findings if f.kind == "output"} - {"overflow"}
        if (causes and run.draws_narrow_random) or ("unknown" in causes and run.draws_random):
            return inconclusive("random", _DIFFERENT_DRAWS, _conditions=Condition.DRAWS_DIFFER)
        self.was_compared = True
        if self.reverse and self.program is self.program.root:
            return self._with_loss_scales(result, [signed, positive], pairs)
        return result

    def _with_lost_digits(self, result: Result, pairs: list[Pair], eps: float) -> Result:
        """Rounding may explain why a quarter of a tensor is lost, but does not excuse it."""
        cause = (
            "cancellation",
            f"terms that cancel are rounded to {self.dtype} first, and the result loses its digits",
        )
        strict = [
            replace(
                pair,
                allowed=np.minimum(pair.allowed, peak(pair.expected) / 4),
                cause=pair.cause or cause,
            )
            for pair in pairs
            if peak(pair.expected) > limits.WORST_RESOLUTION * peak(np.asarray(pair.allowed))
        ]
        lost = tally(strict, (self.dtype, "float32"), self.slack, eps)
        return lost if lost.findings else result

    def _obstacle(self, expected: list[Array], vectors: Sequence[Array]) -> Result | None:
        again = self._run(self.twin, vectors)
        for slot, first, second in zip(self.slots, expected, again, strict=True):
            if not np.isfinite(first).all():
                what = slot.phrase
                return inconclusive(
                    "non_finite",
                    f"{what} is not finite in float32 either. Choose inputs inside the domain, "
                    f"and inside the range of {self.dtype}",
                )
            if differ(second, first):
                return inconclusive("random", RANDOM_REMEDY)
        return None

    def _pairs(self, run: NarrowRun, actual: list[Array], expected: list[Array]) -> list[Pair]:
        exact = run.replay()
        variants = [run.rounded(), *(run.rounded(self.rng) for _ in range(3))]
        eps, pairs = epsilon(np.dtype(self.dtype)), []
        for k, (slot, got, want) in enumerate(zip(self.slots, actual, expected, strict=True)):
            blank = _both_at_their_limit(got, want)
            got, want = (np.where(blank, np.zeros((), a.dtype), a) for a in (got, want))
            pairs.append(pair := Pair(slot, got, want, floor := usual_rounding(want, eps)))
            base = exact[k]
            if got.shape != want.shape or base is None or base.shape != want.shape:
                continue
            replays = [np.where(blank, 0, v) for each in variants if (v := each[k]) is not None]
            noise = spread(base := np.where(blank, 0, base), replays)
            pair.allowed = np.maximum(pair.allowed, limits.NOISE_MARGIN * noise) + _SMALLEST[
                self.dtype
            ] * (got != 0)
            tight = compare(got, want, np.minimum(pair.allowed, peak(want) / 4))
            if tight.disagrees:
                cause = self._cause(run, k, tight.entry, base, pair)
                pair.cause = (cause, _EXPLANATIONS[cause].format(self.dtype)) if cause else None
                # Rounding explains a stalled chain of additions, but does not excuse it.
                if (
                    cause == "stalled_sum"
                    and not compare(base, want, limits.SAME_IN_FLOAT32 * peak(want)).disagrees
                ):
                    stalled = (np.abs(widen(got)) < 0.75 * np.abs(want)) & (widen(got) * want > 0)
                    if run.absorbed_terms() >= 32:
                        pair.allowed = np.where(stalled, floor, pair.allowed)
        return pairs

    def _allow_for_scatter(self, pairs: list[Pair], vectors: Sequence[Array]) -> None:
        """Forward mode hides its ops from the recording, so its rounding is measured instead.

        Between neighbouring inputs, rounding error changes while a mistake stays.
        """
        errors = []
        for _ in range(6):
            point = [jitter(a, 4 * epsilon(a.dtype), self.rng) for a in self.engine.point]
            try:
                runs = [self._run(engine, vectors, point) for engine in (self.engine, self.twin)]
            except self.engine.kernels.outside_domain():
                continue
            errors.append(
                [
                    np.where(_both_at_their_limit(got, want), 0, widen(got) - want)
                    for got, want in zip(*runs, strict=True)
                ]
            )
        for k, pair in enumerate(pairs):
            noise = spread(widen(pair.actual) - pair.expected, [error[k] for error in errors])
            pair.allowed = np.maximum(pair.allowed, 2 * noise)

    def _cause(self, run: NarrowRun, k: int, entry: int, exact: Array, pair: Pair) -> str | None:
        """The one kind of error that, put back into a float32 replay, gives the wrong value."""
        got, want = (complex(widen(a).flat[entry]) for a in (pair.actual, pair.expected))

        def reproduces(values: Array | None) -> bool:
            value = math.nan if values is None else complex(values.flat[entry])
            if not np.isfinite(got):
                return values is not None and not np.isfinite(value)
            return abs(value - got) <= abs(want - got) / 4

        if reproduces(exact):
            return None if reproduces(run.with_finite_constants()[k]) else "overflow"
        return next((cause for cause in _EXPLANATIONS if reproduces(run.with_only(cause)[k])), None)

    def _with_loss_scales(
        self, result: Result, vectors: list[list[Array]], pairs: list[list[Pair]]
    ) -> Result:
        out_of_range = any(f.cause in ("overflow", "underflow") for f in result.findings)
        if not out_of_range and (self.dtype != "float16" or result.verdict == Verdict.FAIL):
            return result

        def works(exponent: int) -> bool:
            for cotangents, compared in zip(vectors, pairs, strict=True):
                try:
                    scaled = self._run(self.engine, [widen(u) * 2.0**exponent for u in cotangents])
                except self.engine.kernels.cannot_run():
                    return False  # the backward pass guards against overflow
                for got, pair in zip(scaled, compared, strict=True):
                    allowed = pair.allowed - _SMALLEST[self.dtype] * (pair.actual != 0)
                    found = widen(got) / 2.0**exponent
                    if pair.slot.is_gradient and compare(found, pair.expected, allowed).disagrees:
                        return False
            return True

        exponents = _working_range(works)
        scales = exponents and (2.0 ** exponents[0], 2.0 ** exponents[1])
        note = "no loss scale makes these gradients right"
        if exponents:
            note = f"loss scales from 2^{exponents[0]} to 2^{exponents[1]} work"
        details = {**result.details, "loss_scales": scales}
        return amended(result, details=details, notes=[*result.notes, note])


def _both_at_their_limit(narrow: Array, wide: Array) -> Array:
    """Where each holds the largest number of its own type, as the maximum of nothing does."""
    if narrow.shape != wide.shape or narrow.dtype.name not in NARROW or wide.dtype.kind != "f":
        return np.array(False)
    limit = float(ml_dtypes.finfo(narrow.dtype).max)
    return np.asarray(
        (np.abs(wide) == np.finfo(wide.dtype).max) & (widen(narrow) == np.sign(wide) * limit)
    )


def _working_range(works: Callable[[int], bool], reach: int = 40) -> tuple[int, int] | None:
    """The lowest and highest exponent that work, if those that do lie together."""
    start = next((k for k in sorted(range(-reach, reach + 1, 2), key=abs) if works(k)), None)
    if start is None:
        return None

    def edge(good: int, bad: int) -> int:
        while abs(bad - good) > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if works(middle) else (good, middle)
        return good

    return edge(start, -reach - 1), edge(start, reach + 1)
