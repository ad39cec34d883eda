"""Records a derivative at the user's point, and offers the Problems by which it can be judged."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gradcheck import clock, counting
from gradcheck.counting import Stage
from gradcheck.frameworks.moved import MovedError
from gradcheck.frameworks.protocol import Defect, Engine, Keep
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.problem import Precision, Problem
from gradcheck.judge.recurrence import gaps_beyond_rounding, recurs
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare, local_scale
from gradcheck.numerics.directions import power_of_two, signed_weights
from gradcheck.numerics.layout import Array, Block, Layout, extreme, norm, peak, underflow
from gradcheck.program.kernels import Kernels, Width
from gradcheck.program.program import (
    Kind,
    Op,
    Program,
    Recording,
    Tensor,
    ancestors,
    descendants,
    sealed,
    walk,
    without_choices,
)
from gradcheck.program.proof import Proof, prove
from gradcheck.text import short
from gradcheck.twin.mixed import MixedProblem
from gradcheck.twin.op_validation import NoTwinError, Tie
from gradcheck.twin.primals import largest_rounding, work_of
from gradcheck.twin.real import RealProblem, conformed, without
from gradcheck.twin.twin import Twin
from gradcheck.twin.wide_program import WideProgram

Dormant = tuple[Op, list[Tensor], list[bool]]  # with its inputs, and which of them vary
_OVERWRITES = (
    "the backward pass of '{}' writes over the upstream gradient, which other branches may share"
)


class TracedFunction:
    """Raises `UnsupportedError` if the framework cannot run the derivative."""

    def __init__(self, engine: Engine, rng: np.random.Generator, keep: Keep = Keep.VALUES) -> None:
        self.real, self._kernels, self._keep = RealProblem(engine), engine.kernels, keep
        derivative_values = self.real.inputs if self.real.forward_mode else self.real.outputs
        self.vector = signed_weights(rng, derivative_values.size, 7).astype(derivative_values.dtype)
        self.program: Program | None = None
        self.proof = Proof(same_path=False)
        self.twin: Twin | None = None  # of a recording that has a leak, only for blame
        self.rounding: dict[Block, float] = {}  # by the tensors of the derivative
        self.dormant: list[Dormant] = []
        self.tensors: dict[int, Tensor] = {}  # the real run's, if places were asked for
        self.notes: list[str] = []
        self._first_of_twin: Array | None = None  # its derivative for `vector`
        self.stands_in = self.saw_graphs = self._real_run_differs = False
        clock.doing("recording the function")
        recording = self._open()
        self.is_broken = not np.isfinite(self._first).all()
        if recording is not None and np.isfinite(self.real.y).all():
            self._build(recording)
        self.has_zero_gradient = any(not self._first[b.span].any() for b in self._layout.blocks)
        del self._first

    @property
    def _layout(self) -> Layout:
        """Of the derivative."""
        return self.real.outputs if self.real.forward_mode else self.real.inputs

    @property
    def has_twin(self) -> bool:
        return self.twin is not None and self.proof.complete

    def problems(self, exhaustive: bool) -> Iterator[tuple[Problem, bool]]:
        """Each with whether its entries move one by one. The next is for what stays unresolved."""
        twin = self.twin
        if twin is None or not self.proof.complete:
            yield self.real, exhaustive
            return
        if self._real_run_differs:
            yield MixedProblem(self.real, twin), exhaustive
            return
        cheap = (
            twin.plan.has_opaque_ops and exhaustive and not limits.is_half(self.real.precision.eps)
        )
        if real_first := cheap and len(twin.wide.program.forward) <= limits.FEW_OPS:
            yield self.real, exhaustive
        yield twin, exhaustive
        if cheap and not real_first:  # only the real function shows each kink in a sealed step
            yield self.real, exhaustive
        yield twin.op_by_op(), False

    @property
    def half_type(self) -> str:
        """The 16-bit type that the function computes in, if there is one."""
        values = (
            [] if self.program is None else [self.program.values[k] for k in self.program.varying]
        )
        halves = {value.dtype.name for value in values if value.dtype is not None and value.eps}
        return next((name for name in ("bfloat16", "float16") if name in halves), "")

    @property
    def has_custom_rules(self) -> bool:
        return self.twin is None or self.twin.has_custom_rules

    def lend_first_gradient(self, claims: AnalyticDerivative) -> None:
        """The twin's, which is known already."""
        if (
            claims.problem is self.twin
            and not claims.forward_mode
            and self._first_of_twin is not None
        ):
            claims.remember(claims.opening, self._first_of_twin)
            self._first_of_twin = None

    def loser_of_digits(self, block: Block) -> Op | None:
        return self._tie.loser_of_digits(self._layout.blocks.index(block))

    def _record(self, point: list[Array], vector: Array, keep: Keep) -> Recording | None:
        try:
            return self.real.engine.record(point, self.real.vectors(vector), keep)
        except MovedError as error:
            self.notes = [f"judged without a float64 twin, as {error}"]
            return None
        except self._kernels.cannot_run:
            return None

    def _results(self, recording: Recording) -> tuple[list[Array], list[Array | None]]:
        def numbers(value: int) -> Array:
            return self._kernels.numbers(recording.tensors[value])

        program = recording.program
        return [*map(numbers, program.outputs)], [
            None if k is None else numbers(k) for k in program.derivatives
        ]

    @counting.stage(Stage.RECORD)
    def _open(self) -> Recording | None:
        """The real run, which is the recorded one unless that only stands in for it."""
        real = self.real
        if (recording := self._record(real.point, self.vector, self._keep)) is None:
            self._first = real.first_run(self.vector)
            recording = self._record(real.point, self.vector, self._keep) if real.defects else None
        if recording is None:
            return None
        for _ in range(limits.RESCALINGS if real.engine.takes_cotangents else 0):
            if (factor := self._loss_scale(recording)) == 1:
                break
            del recording
            self.vector = self.vector * factor
            if (recording := self._record(real.point, self.vector, self._keep)) is None:
                self._first = real.first_run(self.vector)
                return None
        self.saw_graphs, self.program = recording.saw_graphs, recording.program
        self.stands_in = recording.stands_in
        if recording.stands_in:
            self._first = real.first_run(self.vector)
        else:
            self._first = real.take(*self._results(recording))
        if recording.overwriter is not None:
            real.defects[0] = Defect("overwritten", _OVERWRITES.format(recording.overwriter.name))
        real.precision = Precision(max(real.precision.eps, recording.program.eps), 0.0)
        real.largest_rounding = largest_rounding(
            recording.program, recording.program.eps, complete=False
        )
        real.costly = work_of(recording.program) + real.x.size > limits.COSTLY_WORK
        real.backward_draws_anew = recording.backward_draws_anew
        return recording

    def _loss_scale(self, recording: Recording) -> float:
        """The factor that brings a backward pass in float16 into range, as far as one run shows."""
        program = recording.program
        if not any(value.dtype == np.float16 for value in program.values):
            return 1.0
        derivative_values = descendants(program.ops, program.vectors)
        used = {k for op in ancestors(program.ops, program.results) for k in op.outputs}
        narrow = [
            k
            for k in derivative_values & {*used, *program.vectors}
            if program.values[k].dtype == np.float16
        ]
        sizes = [extreme(self._kernels.numbers(recording.tensors[k]).astype("f4")) for k in narrow]
        if not np.isfinite(sizes).all():
            return limits.OVERFLOW_BACKOFF
        largest = max(sizes, default=0.0)
        fits = not largest or largest > limits.FLOAT16_LEAST_PEAK
        return (
            1.0
            if fits or peak(self.vector) < 1 / 4
            else power_of_two(limits.FLOAT16_PEAK / largest)
        )

    @counting.stage(Stage.VALIDATE)
    def _build(self, recording: Recording) -> None:
        self.proof, safe_move = self._prove(recording)
        self.dormant = _dormant(recording, self._kernels)
        if not self.proof.complete and Keep.SOURCES not in self._keep:
            return
        ops = sealed(recording.program.body, self.proof.sealed)
        self.program = program = replace(recording.program, body=ops)
        clock.doing("running it in float64")
        y, recorded = self._results(recording)
        try:
            wide = WideProgram(program, self._kernels, _given(program, recording), Width.DOUBLE)
            self._tie = Tie(wide, recording.tensors, self.real.engine.takes_cotangents)
            choices = {k: t for k, t in recording.tensors.items() if program.values[k].is_choice}
            if Keep.SOURCES in self._keep:
                self.tensors = dict(recording.tensors)
            recording.tensors.clear()
            self.twin = self._twin(wide, choices, safe_move)
        except self._kernels.cannot_run:
            return
        self._compare(self.twin, self.real.packed(y), self.real.laid_out(recorded))

    @counting.stage(Stage.TWIN)
    def _twin(self, wide: WideProgram, choices: dict[int, Tensor], safe_move: float) -> Twin:
        """Drift may send a row to another expert, and so change a shape. Then the choices stay."""
        with suppress(*self._kernels.cannot_run):
            twin = Twin(wide, self.real, safe_move)
            if self._is_sound(twin):
                return twin
        program = without_choices(wide.program)
        held = WideProgram(program, self._kernels, wide.given | choices, Width.DOUBLE)
        held.opaque = wide.opaque
        if not self._is_sound(twin := Twin(held, self.real, safe_move)):
            raise NoTwinError
        return twin

    def _is_sound(self, twin: Twin) -> bool:
        """Whether it is finite wherever the real run is."""
        self._first_of_twin = twin.derivative(self.vector)
        broken = ~np.isfinite(self._first_of_twin)
        self._real_run_differs = bool(self.is_broken and not broken.any())
        return bool(np.isfinite(twin.y).all()) and (self.is_broken or not broken.any())

    @counting.stage(Stage.PROVE)
    def _prove(self, recording: Recording) -> tuple[Proof, float]:
        """With the size of the move that kept to the same path."""
        real, rng, eps = self.real, np.random.default_rng(0), recording.program.eps
        factors = [limits.LARGE_COTANGENT, limits.SMALL_COTANGENT]
        if any(value.dtype == np.float16 for value in recording.program.values):
            factors = [limits.PROOF_COTANGENT_16]
        if not any(op.kind == Kind.RULE for op in walk(recording.program.body)):
            del factors[1:]
        proof, keep = Proof(same_path=False), self._keep & ~Keep.VALUES
        for size in [limits.PROOF_MOVES[0], 2 * eps] if limits.is_half(eps) else limits.PROOF_MOVES:
            parts = ((b, real.scales.random(rng, b), size) for b in real.inputs.blocks)
            moved = real.inputs.unpack(real.x + real.scales.along(parts).tangent)
            proof = Proof()
            for factor in factors:
                other = self._record(
                    moved,
                    self.vector * np.abs(signed_weights(rng, self.vector.size)) * -factor,
                    keep,
                )
                real.engine.restore()
                proof = (
                    proof.merged(prove(recording, other, self._kernels))
                    if other
                    else Proof(same_path=False)
                )
                if not proof.same_path:
                    break
            if proof.same_path:
                return proof, size
        return proof, 0.0

    def _compare(self, twin: Twin, y: Array, recorded: Array) -> None:
        """Measures the recorded run's rounding, and holds a compiled run to the recorded one."""
        real, wide = self.real, twin.outputs if twin.forward_mode else twin.plan.inputs
        exact = conformed(self._tie.derivatives, wide)
        exact = without(exact, real.masked) if twin.forward_mode else exact
        self._tie.derivatives.clear()
        blocks = self._layout.blocks
        for block in blocks:
            span = slice(None) if twin.forward_mode else block.span
            self.rounding[block] = _share(recorded[span], exact[span])
        if not self.stands_in or self._real_run_differs:
            return
        drift = limits.RUN_MARGIN * peak(twin.y - y)
        rounding = min(limits.OTHER_ARITHMETIC * real.precision.eps, 1 / 4) * local_scale(y)
        if compare(real.y, y, np.maximum(rounding, drift)).disagrees:
            self.proof = Proof(same_path=False)  # the compiled function is another one
        elif gaps := gaps_beyond_rounding(self._first, recorded, exact, blocks, real.precision.eps):
            own = self.in_own_types()

            def gap(x: Array) -> Array:
                return np.asarray(
                    real.at(x).derivative(self.vector) - own.at(x).derivative(self.vector)
                )

            self._real_run_differs = recurs(real, self._first - recorded, gap, list(gaps))
            if not self._real_run_differs and max(gaps.values()) > twin.precision.allowance:
                self.notes.append(
                    "the compiled run rounds otherwise than its ops do one by one, which moves a "
                    f"gradient by {short(max(gaps.values()), 1)} of its size. That gap does not "
                    "recur at nearby points, as a fault of the compiler would"
                )

    def in_own_types(self) -> Twin:
        """The recorded ops as they are, to be run at any point."""
        assert self.twin is not None
        program, given = self.twin.wide.program, self.twin.wide.given
        return Twin(
            WideProgram(program, self._kernels, given, Width.OWN), self.real, self.twin.safe_move
        )


def _given(program: Program, recording: Recording) -> dict[int, Tensor]:
    made = {k for op in program.ops for k in op.outputs}
    return {k: tensor for k, tensor in recording.tensors.items() if k not in made}


def _share(found: Array, exact: Array) -> float:
    """Nothing is lost of a gradient that is too small for float32 to hold."""
    gap, size = norm(found - exact), norm(exact)
    if not gap > underflow(np.float32) * math.sqrt(found.size) or not math.isfinite(gap):
        return 0.0
    return gap / max(size, gap)


def _dormant(recording: Recording, kernels: Kernels) -> list[Dormant]:
    """The custom gradients whose rules met only zeros, and so have not been compared."""
    ops = list(walk(recording.program.body))
    idle = {
        rule.rule_of
        for rule in ops
        if rule.output_cotangents
        and not any(kernels.numbers(recording.tensors[k]).any() for _, k in rule.output_cotangents)
        and any(recording.program.values[k].size for _, k in rule.output_cotangents)
    }
    chosen = (s for s in ops if s.kind == Kind.CUSTOM_GRADIENT and not idle.isdisjoint(s.outputs))
    tensors, floats = recording.tensors, recording.program.floats
    return [
        (s, [tensors[k] for k in s.inputs], [bool(floats([k])) for k in s.inputs]) for s in chosen
    ]
