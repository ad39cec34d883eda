"""The ways in which JAX programs use a function."""

import jax
import jax.numpy as jnp
import pytest
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

import gradcheck
from gradcheck.settings import CONTEXTS_OF
from inputs import normal

X, W = jnp.asarray(normal(3, 4), "float32"), jnp.asarray(normal(4, seed=1), "float32")


def product(fault=None):
    """x² w, and x w. A `fault` is the name of the context that shows it."""
    workspace, pulled = {}, []

    @custom_vmap
    def times(x, w):
        return x * w

    @times.def_vmap
    def _(size, is_batched, x, w):
        x = x if is_batched[0] else x[None]
        w = w[: 1 if fault == "vectorized" else size, None] if is_batched[1] else w
        return x * w, True

    @jax.custom_vjp
    def both(x, w):
        return x * x * w, x * w + (0.1 if fault == "no_tape" else 0)

    def forward(x, w):
        workspace["x"], pulled[:] = x.value, []
        values = x.value * x.value * w.value, times(x.value, w.value)
        return values, (x.value, w.value, None if w.perturbed else ())

    def backward(saved, cotangents):
        x, w, frozen = saved
        unused = [isinstance(u, SymbolicZero) for u in cotangents]
        if fault == "unused_output" and any(unused) or fault == "frozen_inputs" and frozen == ():
            return None, None
        x = workspace["x"] if fault == "reuse" else x
        x = 0 * x if fault == "second_backward" and pulled else x
        pulled.append(True)
        a, b = (0 * x if is_zero else u for u, is_zero in zip(cotangents, unused, strict=True))
        return (2 * a * x + b) * w, (a * x * x + b * x).sum(0)

    both.defvjp(forward, backward, symbolic_zeros=True)
    return both


def test_a_right_rule_passes_in_every_context():
    result = gradcheck.check_contexts(product(), (X, W)).raise_for_verdict()
    assert result.details["contexts"] == dict.fromkeys(CONTEXTS_OF["jax"], "pass")


@pytest.mark.parametrize("context", CONTEXTS_OF["jax"])
def test_a_fault_shows_in_its_context(context):
    result = gradcheck.check_contexts(product(context), (X, W))
    assert result.verdict == result.details["contexts"][context] == "fail"


MODELS = {
    "reuse": lambda op, x, w: sum(op(jnp.tanh(sum(op(x, w))), w)),
    "unused_output": lambda op, x, w: jnp.tanh(op(x, w)[0]),
    "frozen_inputs": lambda op, x, w: sum(op(x, jnp.linspace(1, 2, 4))) + w,
}


@pytest.mark.parametrize("context", MODELS)
def test_blame_names_the_rule_in_a_model_that_meets_its_fault(context):
    right, wrong = product(), product(context)
    assert gradcheck.check(lambda x, w: MODELS[context](right, x, w), (X, W))
    culprits = gradcheck.blame(lambda x, w: MODELS[context](wrong, x, w), (X, W)).culprits
    assert [culprit.name for culprit in culprits] == ["both"]


def test_a_jitted_function_with_a_loop_and_dropout():
    @jax.jit
    def model(weights, x, key):
        x = x * jax.random.bernoulli(key, 0.8, x.shape)
        return jax.lax.scan(lambda h, row: (jnp.tanh(h * weights["w"] + row),) * 2, x[0], x)

    gradcheck.check_contexts(model, ({"w": W}, X, jax.random.key(0))).raise_for_verdict()
