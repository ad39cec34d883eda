"""A reference is a standard for the values too, and may leave the framework."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from dialects import NAMES, dialect
from gradcheck import blame, check
from inputs import normal
from planted import scaled

every_framework = pytest.mark.parametrize("d", [dialect(name) for name in NAMES], ids=NAMES)


@every_framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_forward_pass_that_drops_its_last_block(d, dtype):
    x, kept = d.array(normal(2, 10), dtype), np.arange(10) < 8
    kernel = d.with_backward(
        lambda x: d.tanh(x) * d.like(x, kept), lambda _, dy, x: dy * (1 - d.tanh(x) ** 2)
    )
    result = check(kernel, x, reference=d.tanh)
    (finding,) = result.findings
    assert (finding.cause, finding.wrong) == ("value", 4) and "compare_values=False" in str(result)
    assert check(kernel, x, reference=d.tanh, compare_values=False)


@every_framework
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_another_formula_that_rounds_otherwise(d, dtype):
    def by_moments(x):
        return d.mean(x * x, -1) - d.mean(x, -1) ** 2

    x = d.array(normal(40, 16) + (30 if dtype == "float32" else 1), dtype)
    assert check(by_moments, x, reference=lambda x: d.variance(x, -1))
    assert check(lambda x: d.variance(x, -1), x, reference=by_moments)


def test_a_tolerance_widens_the_bound_on_values():
    options = {"args": normal(5), "reference": lambda x: tf.sin(x) + 0.01}
    assert check(tf.sin, **options).findings[0].cause == "value"
    assert check(tf.sin, atol=0.02, **options)
    with pytest.raises(gradcheck.UsageError, match="compare_values='no'"):
        check(tf.sin, compare_values="no", **options)


def test_blame_names_the_function_whose_values_differ():
    def shifted(x):
        return tf.sin(x) + 1

    (culprit,) = blame(shifted, normal(5), reference=tf.sin).culprits
    assert (culprit.name, culprit.cause) == ("shifted", "value")


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_reference_with_a_callback_is_judged_by_its_slope(factor, verdict, order):
    def reference(x):
        return x * tf.numpy_function(np.tanh, [x], tf.float64)

    fn = scaled(lambda x: x * tf.tanh(x), factor) if factor != 1 else lambda x: x * tf.tanh(x)
    assert check(fn, normal(4), reference=reference, order=order).verdict == verdict


def test_the_same_in_jax():
    x, wrong = jnp.asarray(normal(4, dtype="float32")), dialect("jax").scaled(jnp.tanh, 1.01)
    options = {"reference": lambda x: jax.pure_callback(np.tanh, x, x)}
    assert check(jnp.tanh, x, **options) and check(wrong, x, **options).verdict == "fail"


def test_blame_passes_over_a_listed_rule_beside_a_reference():
    @tf.custom_gradient
    def reversal(x):
        return tf.identity(x), lambda dy: -0.5 * dy

    @tf.custom_gradient
    def wrong_sine(x):
        return tf.sin(x), lambda dy: -dy * tf.cos(x)

    def names(fn, reference):
        result = blame(fn, normal(4), reference=reference, intended=[reversal])
        return [culprit.name for culprit in result.culprits]

    assert names(lambda x: reversal(wrong_sine(x)), lambda x: reversal(tf.sin(x))) == ["wrong_sine"]
    assert names(lambda x: reversal(tf.sin(x)), tf.sin) == ["reversal"]
