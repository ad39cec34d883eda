"""Long loops are compiled once, kernels are not compiled again, and no solver hangs."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.ode import odeint
from jax.sharding import Mesh, PartitionSpec

import gradcheck
from gradcheck.calls.bind import bind
from gradcheck.calls.engine import Engine
from gradcheck.twin.validate import trace
from inputs import normal

W, B = 0.4 * normal(3, 3, dtype="float32"), normal(3, seed=1, dtype="float32")
right_and_wrong = pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])


def tanh_times(factor, only_above=-np.inf):
    @jax.custom_jvp
    def squash(x):
        return jnp.tanh(x)

    @squash.defjvp
    def rule(primals, tangents):
        slope = jnp.where(primals[0] > only_above, factor, 1) / jnp.cosh(primals[0]) ** 2
        return jnp.tanh(primals[0]), slope * tangents[0]

    return squash


def rnn(squash, reverse=False):
    def run(w, xs):
        return jax.lax.scan(lambda h, x: (squash(w @ h + x),) * 2, B * 0, xs, reverse=reverse)[1]

    return run


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@right_and_wrong
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan(factor, verdict, reverse):
    args = W, normal(1500, 3, dtype="float32")
    result = gradcheck.blame(rnn(tanh_times(factor), reverse), args)
    assert result.verdict == verdict and result.rounding is not None
    assert [culprit.name for culprit in result.culprits] == ["squash"] * (verdict == "fail")


def test_its_program_does_not_grow_with_its_length():
    def ops(steps):
        with bind(rnn(jnp.tanh), (W, normal(steps, 3, dtype="float32"))) as call:
            return len(trace(Engine(call), seed=0).proved_twin.wide.program.ops)

    assert ops(1500) == ops(6000) < 100


def test_a_fault_that_only_the_middle_of_a_long_scan_meets_is_named():
    xs = 0.1 * normal(600, 3, dtype="float32")
    xs[300] = 2
    result = gradcheck.blame(rnn(tanh_times(0.5, only_above=1.2)), (W, xs))
    assert [culprit.name for culprit in result.culprits] == ["squash"]


@right_and_wrong
@pytest.mark.parametrize(
    "loop, mode", [("for", "reverse"), ("for", "forward"), ("while", "forward")]
)
def test_a_loop_of_ten_thousand_steps(factor, verdict, loop, mode):
    squash = tanh_times(factor)

    def relax(w, b, steps):
        steps = steps if loop == "while" else 10000  # a traced count makes it a `while`
        return jax.lax.fori_loop(0, steps, lambda _, h: h + (squash(w @ h + b) - h) / 1000, b * 0)

    result = gradcheck.check(relax, (W, B, jnp.asarray(10000)), modes=[mode])
    assert result.verdict == verdict and result.rounding is not None


@right_and_wrong
def test_a_long_loop_with_branches_draws_and_a_batched_solver(factor, verdict):
    squash = tanh_times(factor)

    def halved(x):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    def step(h, key):
        noise = jax.vmap(halved)(5 * jax.random.uniform(key, (3,)))
        return jax.lax.cond(noise[0] > 0.7, squash, jnp.sin, W @ h + noise), h

    keys = jax.random.split(jax.random.key(0), 100)
    result = gradcheck.check(lambda b: jax.lax.scan(step, b, keys)[1], B)
    assert result.verdict == verdict and result.rounding is not None


@right_and_wrong
def test_a_long_loop_with_a_callback_is_one_opaque_op(factor, verdict):
    @jax.custom_vjp
    def sine(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, dy: (factor * dy * jnp.cos(x),))
    padding = jnp.linspace(0, 0.1, 80)

    def body(h, x):
        for _ in range(30):
            x = x * 0.99
        return 0.5 * sine(h + B) + x, h

    assert gradcheck.check(lambda b: jax.lax.scan(body, b, padding)[1], B).verdict == verdict


@pytest.mark.parametrize(
    "factor, order, verdict",
    [(1.0, 2, "pass"), pytest.param(1.02, 1, "fail", marks=pytest.mark.long)],
)
def test_the_adaptive_solver_of_jax(factor, order, verdict):
    def solve(y, w):
        return odeint(lambda y, _, w: tanh_times(factor)(w @ y), y, jnp.array([0, 0.5, 1.0]), w)

    assert gradcheck.check(solve, (B, W), order=order).verdict == verdict


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jitted", "plain"])
def test_a_shard_map_is_not_compiled_for_each_probe(wrap):
    mesh, rows = Mesh(np.array(jax.devices()[:1]), ("rows",)), PartitionSpec("rows")
    specs = {"mesh": mesh, "in_specs": (PartitionSpec(), rows), "out_specs": rows}
    sharded = wrap(jax.shard_map(lambda w, x: jnp.tanh(x @ w), **specs))
    args = jnp.asarray(B[:2]), jnp.asarray(W[:2, :2])
    with compilations() as plain:
        jax.vjp(sharded, *args)[1](args[0])
    with compilations() as seen:
        result = gradcheck.check(sharded, args)
    assert result and len(seen) <= 2 * len(plain) + 12 < result.runs["compare"] * 2


def pallas_square(factor):
    def kernel(x, out):
        out[...] = x[...] * x[...]

    @jax.custom_vjp
    def square(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    square.defvjp(lambda x: (square(x), x), lambda x, dy: (2 * factor * dy * x,))
    return square


@right_and_wrong
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jitted", "plain"])
def test_nor_is_a_pallas_kernel(factor, verdict, wrap):
    with compilations() as seen:
        result = gradcheck.check(wrap(pallas_square(factor)), normal(6, dtype="float32"))
    assert result.verdict == verdict and len(seen) <= 16


def test_nor_is_one_in_16_bits_that_is_differenced_inside_the_twin():
    square, x = jax.jit(pallas_square(1.0)), jnp.asarray(normal(3, 4), "float16")
    gradcheck.check(square, x, exhaustive=False)
    with compilations() as seen:
        result = gradcheck.check(square, x)
    assert result.verdict != "fail" and not seen


def iterate(residual, start):
    def is_far(z):
        return jnp.abs(residual(z)).max() > 1e-6

    return jax.lax.while_loop(is_far, lambda z: z + 0.3 * residual(z), start)


@right_and_wrong
def test_a_solver_in_a_backward_pass_gets_a_usual_cotangent(factor, verdict):
    def relax(apply, b):
        return iterate(lambda x: b - apply(x), 0 * b)

    def solve(b):
        matrix = 2 * np.eye(3, dtype="float32") + W
        return jax.lax.custom_linear_solve(
            lambda x: matrix @ x, b, relax, lambda *a: factor * relax(*a)
        )

    assert gradcheck.check(solve, B).verdict == verdict


def test_a_rule_that_clips_is_still_found_beside_a_solver():
    @jax.custom_vjp
    def third(b):
        return b / 3

    def backward(_, dy):
        clipped = jnp.clip(dy, -4, 4)
        return (iterate(lambda x: clipped - 3 * x, 0 * dy),)

    third.defvjp(lambda b: (b / 3, None), backward)
    assert [finding.cause for finding in gradcheck.check(third, B).findings] == ["upstream"]


@pytest.mark.parametrize("factor, fails", [(1.0, False), (1.5, True)])
def test_a_solver_that_never_converges_at_a_probe_is_ended(factor, fails):
    def fixed_point(p):
        def solve(residual, z):
            return iterate(lambda z: residual(z) / 0.3, z)

        def tangent(linear, y):
            return factor * y / linear(jnp.ones(1))

        return jax.lax.custom_root(lambda z: p * z * (1 - z) - z, jnp.full(1, 0.5), solve, tangent)

    result = gradcheck.check(jax.jit(fixed_point), jnp.array([2.8]))  # above 3 it oscillates
    assert bool(result.findings) == fails and result.reason_code != "time"
