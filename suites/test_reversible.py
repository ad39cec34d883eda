"""Reversible blocks: the inverse, and a backward pass from the output alone."""

import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures.revnet import RevBlock, RevStack

import gradcheck

from .support import expect_pass, expect_values, known_fault, uniform

each_layout = pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
each_phase = pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])


def images(layout, shape=(4, 6, 6, 4), dtype="float32", seed=1):
    x = uniform(*shape, dtype=dtype, low=-1, seed=seed)
    return np.moveaxis(x, -1, 1) if layout == "channels_first" else x


def expect_reversible(block, x, training, backward):
    kwargs = {"training": training}
    return expect_pass(
        gradcheck.check_reversible(block, block.inverse, x, backward=backward, kwargs=kwargs)
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@each_phase
@each_layout
def test_inverse_and_backward(layout, training, dtype):
    block = RevBlock(layout=layout, dtype=dtype)
    expect_reversible(block, images(layout, dtype=dtype), training, block.backward)


@pytest.mark.gradcheck_slow
@each_phase
def test_inverse_of_large_images(training):
    expect_reversible(RevBlock(), images("channels_last", (16, 224, 224, 16)), training, None)


@pytest.mark.gradcheck_slow
def test_backward_of_many_channels():
    block = RevBlock(dtype="float64")
    expect_reversible(
        block, images("channels_last", (16, 8, 8, 128), "float64"), True, block.backward
    )


@pytest.mark.gradcheck_slow
def test_backward_of_large_images():
    """At this size float32 reconstruction flips a ReLU now and then, so the block uses tanh."""
    block = RevBlock("tanh", "channels_first")
    expect_reversible(block, images("channels_first", (16, 224, 224, 16)), True, block.backward)


@each_layout
def test_other_interfaces(layout):
    block, x = RevBlock(layout=layout, dtype="float64"), images(layout, dtype="float64")
    expect_reversible(block, x, True, block.backward_with_variables)
    halves, options = (
        np.split(x, 2, block.axis),
        {"backward": block.backward_halves, "kwargs": {"training": True}},
    )
    expect_pass(
        gradcheck.check_reversible(block.forward_halves, block.inverse_halves, halves, **options)
    )


@each_phase
def test_the_tape_itself_is_right(training):
    block, x = RevBlock("tanh", dtype="float64"), images("channels_last", dtype="float64")
    expect_pass(gradcheck.check(block, x, kwargs={"training": training}, exhaustive=False))


@each_layout
def test_training_and_inference_gradients_differ(layout):
    block, x, dy = RevBlock(layout=layout), images(layout), images(layout, seed=2)
    dx = [block.backward(block(x, training=flag), dy, flag)[1] for flag in (False, True)]
    assert np.abs(dx[0] - dx[1]).max() > 0.1 * np.abs(dx[0]).max()


@each_phase
def test_gradients_line_up_with_variables(training):
    block, x = RevBlock(), images("channels_last")
    _, _, found, variables = block.backward_with_variables(block(x, training=training), x, training)
    assert isinstance(found, list) and isinstance(variables, list)
    shapes = [None if gradient is None else gradient.shape for gradient in found]
    assert shapes == [variable.shape if variable.trainable else None for variable in variables]
    assert None in shapes and all(g is not None for g in block.backward(block(x), x)[2])


def test_inverting_in_training_moves_the_statistics():
    """An inference output can be inverted only until they move."""
    block, x = RevBlock(), images("channels_last")
    y = block(x)
    expect_values("RevBlock", block.inverse(y), x)
    block.inverse(y, training=True)
    assert np.abs(block.inverse(y) - x).max() > 1e-4


@known_fault("tf.recompute_grad updates moving statistics a second time")
def test_recomputation_leaves_the_statistics_alone():
    block, x = RevBlock(), images("channels_last")
    block(x)
    recomputed = tf.recompute_grad(lambda x: block(x, training=True))
    expect_pass(gradcheck.check_reversible(recomputed, lambda y: block.inverse(y, True), x))


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_error_grows_slowly_with_depth(depth):
    stack = RevStack(depth)
    result = expect_reversible(stack, images("channels_last"), True, stack.backward)
    assert result.details["reconstruction_error"] < 16 * np.finfo(np.float32).eps * depth**2
