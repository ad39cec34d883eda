"""The stand-in for `jax.test_util.check_grads`, beside its namesake."""

import inspect

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

from gradcheck.dropin.jax import check_grads
from in_jax import DIALECT, tanh_with_slope_times

CHECKERS = pytest.mark.parametrize(
    "checker", [jax.test_util.check_grads, check_grads], ids=["theirs", "ours"]
)
X = jnp.array([0.3, -0.8, 1.1])


def test_the_parameters_are_those_of_the_namesake():
    ours, theirs = (
        inspect.signature(f).parameters for f in (check_grads, jax.test_util.check_grads)
    )
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("modes", [("fwd", "rev"), ["rev"], "fwd", ["lin"]], ids=str)
@pytest.mark.parametrize(
    "args", [(X,), (0.5,), [np.array([0.5, 1.0])]], ids=["jax", "float", "numpy"]
)
def test_a_right_rule_passes_and_a_faint_fault_raises(modes, args):
    assert check_grads(tanh_with_slope_times(1), args, 2, modes) is None
    with pytest.raises(AssertionError, match="1.001"):
        check_grads(tanh_with_slope_times(1.001), args, 1, modes)


def test_what_the_namesake_fails_for_its_step_size_passes():
    with pytest.raises(AssertionError):
        jax.test_util.check_grads(jnp.square, (1e4 + X,), 1)
    check_grads(jnp.square, (1e4 + X,), 1, eps=1e-4)


def test_a_python_float_in_a_pytree_is_judged_and_an_integer_is_not():
    def power(options, x):
        return jax.lax.stop_gradient(options["gain"]) * x ** options["degree"]

    with pytest.raises(AssertionError, match="gain"):
        check_grads(power, ({"gain": 2.0, "degree": 2}, X), 1)
    check_grads(lambda x, degree: x**degree, (X, 2), 1)


@pytest.mark.parametrize("rtol", [1e-2, {np.float32: 1e-2}])
def test_a_tolerance_widens_the_bound(rtol):
    check_grads(tanh_with_slope_times(1.005), (X,), 1, rtol=rtol)
    check_grads(jnp.sin, (X,), 1, atol=0, rtol=0)
    with pytest.raises(AssertionError):
        check_grads(tanh_with_slope_times(1.05), (X,), 1, rtol=rtol)


def with_rule(rule):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda x, dx: rule(x[0], dx[0]))
    return sine


@CHECKERS
@pytest.mark.parametrize(
    "rule, order",
    [
        (lambda x, dx: (jnp.sin(x) + 0.1, jnp.cos(x) * dx), 1),
        (lambda x, dx: (jnp.sin(x), jax.lax.stop_gradient(jnp.cos(x)) * dx), 2),
        (lambda x, dx: (jnp.sin(x).astype("float16"), (jnp.cos(x) * dx).astype("float16")), 1),
    ],
    ids=["value", "second order", "type"],
)
def test_it_catches_what_the_namesake_catches(checker, rule, order):
    with pytest.raises(AssertionError):
        checker(with_rule(rule), (X,), order)


@CHECKERS
def test_forward_mode_of_a_custom_vjp_raises_what_jax_raises(checker):
    sine = DIALECT.scaled(jnp.sin, 1)
    checker(sine, (X,), 1, modes=["rev"])
    with pytest.raises(TypeError, match="forward-mode"):
        checker(sine, (X,), 1)
