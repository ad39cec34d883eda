"""Long axes, keyword arguments and structured inputs."""

import json

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from commands import python
from gradcheck import array


def run_registered(folder, source):
    """Runs a module of registered ops, and returns the verdicts of each op's cases."""
    (folder / "test_ops.py").write_text(source)
    ran = python("-m", "pytest", "--gradcheck-report=report", cwd=folder)
    assert ran.returncode in (0, 1), ran.stdout + ran.stderr
    verdicts = {}
    for result in json.loads((folder / "report" / "report.json").read_text())["results"]:
        verdicts.setdefault(result["op"], {}).setdefault(result["check"], set()).add(
            result["verdict"]
        )
    return verdicts


def blocked_sine(wrong, block, axis=-1):
    """The backward pass works in blocks along `axis`, and if wrong drops the part-filled last
    one."""

    @tf.custom_gradient
    def sine(x):
        def backward(dy):
            length = x.shape[axis]
            done = max(length // block, 1) * block if wrong else length
            shape = [1] * len(x.shape)
            shape[axis] = length
            return dy * tf.cos(x) * (np.arange(length) < done).reshape(shape)

        return tf.sin(x), backward

    return sine


@pytest.mark.parametrize("block", [32, 64, 128, 256])
def test_search_finds_a_dropped_last_block(block):
    """The failing example is longer than a block, and fails again when it is checked alone."""
    result = gradcheck.search(blocked_sine(True, block), [array("n")])
    assert result.verdict == "fail", result
    assert len(result.args[0]) > block
    assert gradcheck.check(blocked_sine(True, block), result.args).verdict == "fail"


@pytest.mark.parametrize("axis", [0, 1])
def test_each_named_size_gets_long(axis):
    """The long axis may be the batch or the features."""
    assert gradcheck.search(blocked_sine(True, 64, axis), [array("b n")]).verdict == "fail"
    assert gradcheck.search(blocked_sine(False, 64, axis), [array("b n")])


def test_a_fixed_size_stays_fixed():
    """Only named sizes are drawn."""
    assert gradcheck.search(blocked_sine(True, 32, axis=1), [array("b 6")])


LONG_AXIS_OPS = """
import numpy as np
import tensorflow as tf

from gradcheck import array, register


def blocked_square(wrong):
    @tf.custom_gradient
    def square(x):
        length = x.shape[-1]
        done = max(length // 64, 1) * 64 if wrong else length
        return x * x, lambda dy: 2 * x * dy * tf.cast(np.arange(length) < done, x.dtype)

    return square


register(blocked_square(True), name="wrong", inputs=[array("b n")])
register(blocked_square(False), name="right", inputs=[array("b n")])
"""


def test_a_registered_op_meets_long_axes(tmp_path):
    """The default search of a registered op is long enough to reach them."""
    verdicts = run_registered(tmp_path, LONG_AXIS_OPS)
    assert verdicts["wrong"]["search"] == {"fail"}
    assert set().union(*verdicts["right"].values()) == {"pass"}


KEYWORD_OPS = """
import keras
import tensorflow as tf

from gradcheck import array, register


def damped(wrong):
    def damp(x, training=False):
        factor = 0.75 if training else 1.0

        @tf.custom_gradient
        def scale(x):
            return factor * x, lambda dy: (1.0 if wrong else factor) * dy

        return scale(x)

    return damp


def wave(x, *, frequency):
    return tf.sin(frequency * tf.tanh(x))


training = {"training": True}
register(damped(True), name="wrong_in_training", inputs=[array("n")], kwargs=training)
register(damped(True), name="right_in_inference", inputs=[array("n")])
register(damped(False), name="right_in_training", inputs=[array("n")], kwargs=training)
register(
    wave, inputs=[array("n")], kwargs={"frequency": 1.5},
    order=2, dtypes=["float16", "float64"], examples=4
)
register(
    lambda dtype: keras.layers.BatchNormalization(dtype=dtype),
    name="batch_norm",
    inputs=[array((6, 3))],
    kwargs=training,
    examples=0,
)
"""


@pytest.fixture(scope="module")
def keyword_verdicts(tmp_path_factory):
    return run_registered(tmp_path_factory.mktemp("keywords"), KEYWORD_OPS)


def test_kwargs_reach_the_op(keyword_verdicts):
    """A gradient that is wrong only in training fails when the op is registered for training."""
    assert keyword_verdicts["wrong_in_training"]["gradient"] == {"fail"}
    assert keyword_verdicts["wrong_in_training"]["search"] == {"fail"}


@pytest.mark.parametrize("op", ["right_in_inference", "right_in_training", "wave", "batch_norm"])
def test_right_ops_pass_with_kwargs(keyword_verdicts, op):
    """Functions and layer factories take them."""
    assert set().union(*keyword_verdicts[op].values()) == {"pass"}


def test_kwargs_reach_every_kind_of_case(keyword_verdicts):
    """An op with a required keyword gets as many cases as any other."""
    assert len(keyword_verdicts["wave"]) >= 5


def on_the_sphere(wrong):
    """The gradient of a sum of entries, less its radial part."""

    @tf.custom_gradient
    def total(x):
        value = tf.reduce_sum(x, -1, keepdims=True)
        return value, lambda dy: ((2 if wrong else 1) - value * x) * dy

    return total


def on_the_simplex(wrong):
    """Gini impurity, whose gradient leaves out a constant that every entry shares."""

    @tf.custom_gradient
    def impurity(p):
        return tf.reduce_sum(
            p * (1 - p), -1, keepdims=True
        ), lambda dy: (-1 if wrong else -2) * p * dy

    return impurity


def in_order(wrong):
    """The largest entry, whose gradient goes to the last place, or if wrong to the first."""

    @tf.custom_gradient
    def largest(x):
        place = np.arange(x.shape[-1]) == (0 if wrong else x.shape[-1] - 1)
        return tf.reduce_max(x, -1, keepdims=True), lambda dy: dy * tf.cast(place, x.dtype)

    return largest


STRUCTURES = {"unit": on_the_sphere, "simplex": on_the_simplex, "sorted": in_order}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_structure_excuses_other_directions(structure):
    """The right gradient passes with the structure, and fails without it."""
    right = STRUCTURES[structure](wrong=False)
    assert gradcheck.search(right, [array("b n", structure=structure)])
    assert gradcheck.search(right, [array("b n")]).verdict == "fail"


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_structure_hides_no_fault(structure):
    """The wrong gradient fails, at an example that has the structure along its last axis."""
    result = gradcheck.search(
        STRUCTURES[structure](wrong=True), [array((2, 4), structure=structure)]
    )
    assert result.verdict == "fail", result
    (x,) = result.args
    assert x.shape == (2, 4)
    if structure == "unit":
        np.testing.assert_allclose(np.linalg.norm(x, axis=-1), 1)
    elif structure == "simplex":
        np.testing.assert_allclose(x.sum(-1), 1)
        assert (x >= 0).all()
    else:
        assert (np.diff(x) >= 0).all()


def test_a_long_failure_is_shrunk_to_the_first_size_that_fails():
    result = gradcheck.search(blocked_sine(True, 48), [array("b n")])
    assert result.args[0].tolist() == [[1.0] * 49]


def test_each_size_lands_past_each_block_while_the_other_stays_small():
    shapes = set()
    assert gradcheck.search(lambda x: shapes.add(tuple(x.shape)) or tf.sin(x), [array("b n")])
    assert {(n, 2) for n in (33, 65, 129, 257, 1025)} | {(3, 33), (3, 1025)} <= shapes
    assert all(min(shape) <= 5 for shape in shapes)


def test_a_structure_inside_a_nest_is_kept_by_every_probe():
    def guarded(nest):
        np.testing.assert_allclose(np.sum(nest["p"], -1), 1)
        assert np.min(nest["p"], initial=0) >= 0
        return on_the_simplex(wrong=False)(nest["p"])

    result = gradcheck.search(guarded, [{"p": array((2, 3), structure="simplex")}], examples=8)
    assert result and "raised" not in result.details["examples"]
