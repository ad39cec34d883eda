"""Functions of JAX's arrays: transformations, control flow, custom rules and callbacks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradcheck
from dialects import dialect
from inputs import normal

xp = dialect("jax")
KEY = jax.random.key(3)


def array(*shape, dtype="float32", seed=0):
    return xp.array(normal(*shape, seed=seed), dtype)


def scanned(inner, x):
    return lax.scan(lambda h, row: (inner(h / 2 + row),) * 2, jnp.zeros_like(x[0]), x, reverse=True)


def branching_in_python(inner, x):
    return inner(x) if x.sum() > -100 else x


AROUND = {
    "jit": lambda inner, x: jax.jit(inner)(x),
    "scan": scanned,
    "fori_loop": lambda inner, x: lax.fori_loop(0, 3, lambda _, h: inner(h), x),
    "cond": lambda inner, x: lax.cond(x.sum() > -100, inner, jnp.cos, x),
    "vmap": lambda inner, x: jax.vmap(inner)(x),
    "checkpoint": lambda inner, x: jax.checkpoint(lambda h: jnp.exp(inner(h)))(x),
    "dropout": lambda inner, x: inner(x) * jax.random.bernoulli(KEY, 0.7, x.shape),
    "noise": lambda inner, x: inner(x + jax.random.normal(KEY, x.shape, x.dtype)),
    "scatter": lambda inner, x: x.at[np.array([0, 0, 2])].add(inner(x[:3])),
    "erf": lambda inner, x: lax.erf(inner(x)),
    "python": branching_in_python,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", AROUND)
def test_a_rule_is_judged_and_blamed_inside(name, dtype):
    x = array(4, 3, dtype=dtype)
    result = gradcheck.check(functools.partial(AROUND[name], jnp.sin), x)
    assert result and result.rounding is not None and result.dtype == dtype
    wrong = functools.partial(AROUND[name], xp.scaled(jnp.sin, 1.03))
    (culprit,) = gradcheck.blame(wrong, x).culprits
    assert (culprit.name, culprit.cause) == ("planted", "scale")


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "vmap", "checkpoint"])
def test_a_rule_is_intended_inside(name):
    surrogate, x = xp.scaled(jnp.sin, -1), array(4, 3)
    assert gradcheck.check(functools.partial(AROUND[name], surrogate), x, intended=[surrogate])


def sine(factor):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    @sine.defjvp
    def rule(primals, tangents):
        return sine(*primals), factor * jnp.cos(*primals) * tangents[0]

    return sine


def test_a_custom_jvp_in_every_mode_and_order():
    x = array(3)
    assert gradcheck.check(sine(1), x, order=2, modes=["reverse", "forward"])
    for mode in ("reverse", "forward"):
        (culprit,) = gradcheck.blame(lambda x: jnp.exp(sine(2)(x)), x, modes=[mode]).culprits
        assert (culprit.name, culprit.cause) == ("sine", "scale")
        assert culprit.source == f"{__file__}:{sine.__code__.co_firstlineno + 5}"


def test_a_custom_gradient_goes_by_its_own_name():
    @jax.custom_gradient
    def reverse(x):
        return x, lambda dy: -dy

    (culprit,) = gradcheck.blame(lambda x: jnp.sin(reverse(x)), array(3)).culprits
    assert culprit.name == "reverse" and culprit.source.startswith(__file__)
    assert gradcheck.check(lambda x: jnp.sin(reverse(x)), array(3), intended=[reverse])


def test_a_stop_inside_a_scan_is_named_with_its_line_and_a_solver_is_not():
    def cell(h):
        return h * lax.stop_gradient(h)

    def fn(x):
        return jnp.linalg.solve(x @ x.T + jnp.eye(3), jax.nn.softmax(scanned(cell, x)[1]))

    (culprit,) = gradcheck.blame(fn, array(3, 3) / 2).culprits
    assert culprit.source == f"{__file__}:{cell.__code__.co_firstlineno + 1}"


def test_a_while_loop_has_forward_mode_alone():
    def root(a):
        return lax.while_loop(lambda r: abs(r * r - a).max() > 1e-5, lambda r: (r + a / r) / 2, a)

    x = abs(array(3)) + 1
    assert gradcheck.check(root, x, modes=["forward"])
    assert gradcheck.check(root, x).reason_code == "unsupported"
    assert gradcheck.check(xp.with_backward(root, lambda _, dy, a: dy / (2 * root(a))), x)
    assert (
        gradcheck.check(xp.with_backward(root, lambda _, dy, a: dy / root(a)), x).verdict == "fail"
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_callbacks_are_opaque_ops(dtype):
    def outside(function, x):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def fn(factor):
        forward = functools.partial(outside, np.sin)
        custom = xp.with_backward(forward, lambda _, dy, x: factor * dy * outside(np.cos, x))
        return lambda x: jnp.tanh(custom(2 * x))

    x = array(3, 4, dtype=dtype)
    assert gradcheck.check(fn(1), x)
    assert [culprit.name for culprit in gradcheck.blame(fn(1.02), x).culprits] == ["planted"]
    assert gradcheck.check(functools.partial(outside, np.sin), x).findings[0].cause == "missing"


def test_a_value_that_travels_as_bits():
    def fn(x):
        bits = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF
        return jnp.sin(x + lax.bitcast_convert_type(bits, jnp.float32))

    assert gradcheck.check(fn, array(5)).verdict == "fail"


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    kernel: jax.Array
    pair: Pair


def test_pytrees_and_keys_as_arguments():
    def fn(weights, key):
        noise = jax.random.uniform(key, (2,))
        return {"y": weights.kernel @ weights.pair.parts[0] * noise, "key": key}

    result = gradcheck.check(fn, (Weights(array(2, 3), Pair(array(3), 4)), KEY))
    assert result and len(result.right) == 2 and result.right[0] == "weights.kernel"


@pytest.mark.parametrize("on", [False, True])
def test_64_bits_are_used_and_the_switch_is_left_as_it_was(on):
    with jax.enable_x64(on):
        result = gradcheck.check(xp.scaled(jnp.tanh, 1 + 2e-6), normal(4), framework="jax")
        assert result.verdict == "fail" and result.dtype == "float64"
        assert gradcheck.check(jnp.tanh, array(4)) and jax.enable_x64.value == on


def test_compiled_against_eager():
    def rule(pull, dy, x):
        return pull(dy) * (1.1 if isinstance(dy, jax.core.Tracer) else 1)

    x = array(4)
    assert gradcheck.check_backends(jax.nn.softmax, x)
    assert gradcheck.check(jax.nn.softmax, x, backend="jit", order=2)
    traced_wrongly = xp.with_backward(jnp.sin, rule)
    assert gradcheck.check_backends(traced_wrongly, x).verdict == "fail"
    assert gradcheck.check(traced_wrongly, x, backend="jit").verdict == "fail"


def test_a_gradient_of_the_wrong_shape():
    summed = xp.with_backward(jnp.sin, lambda pull, dy, x: pull(dy).sum(0))
    assert gradcheck.check(summed, array(2, 3)).findings[0].cause == "shape"


def test_refusals():
    with pytest.raises(gradcheck.UsageError, match="no meaning in jax"):
        gradcheck.check_replicas(jnp.sin, array(2))
    with pytest.raises(gradcheck.UsageError, match="hands no gradient"):
        gradcheck.check_train_step(lambda x: x.sum(), array(2))
    with pytest.raises(gradcheck.UsageError, match="outside jit"):
        jax.jit(lambda x: gradcheck.check(jnp.sin, x))(array(2))
