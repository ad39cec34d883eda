"""Patch extraction from images and volumes."""

import pytest
import tensorflow as tf
from gradcheck.fixtures import references

import gradcheck

from .support import BACKENDS, FLOATS, expect_pass, expect_values, known_fault, run, uniform

# Window sizes, strides and rates. Only images have rates.
WINDOWS = {
    "point": ((1, 1), (1, 1), (1, 1)),
    "square": ((2, 2), (1, 1), (1, 1)),
    "strided": ((3, 2), (2, 3), (1, 1)),
    "dilated": ((2, 3), (1, 1), (3, 2)),
    "strided_dilated": ((2, 2), (2, 1), (2, 2)),
    "cube": ((2, 2, 2), (1, 1, 1), (1, 1, 1)),
    "slab": ((1, 3, 2), (1, 2, 1), (1, 1, 1)),
    "strided_cube": ((3, 2, 3), (2, 3, 2), (1, 1, 1)),
}
each_kind = pytest.mark.parametrize("window", ["square", "cube"])


def extractor(sizes, strides, rates, padding="SAME"):
    sizes, strides, rates = ([1, *values, 1] for values in (sizes, strides, rates))

    def image_patches(x):
        return tf.image.extract_patches(x, sizes, strides, rates, padding)

    def volume_patches(x):
        return tf.extract_volume_patches(x, sizes, strides, padding)

    return image_patches if len(sizes) == 4 else volume_patches


def small(window, dtype="float64"):
    return uniform(1, *(3, 2, 2)[: len(WINDOWS[window][0])], 1, dtype=dtype)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("window", WINDOWS)
def test_windows(window, padding):
    x = uniform(2, *(5, 6, 4)[: len(WINDOWS[window][0])], 2, dtype="float64")
    extract = extractor(*WINDOWS[window], padding)
    expect_values(extract.__name__, extract(x), references.patches(x, *WINDOWS[window], padding))
    expect_pass(gradcheck.check(extract, x, exhaustive=False))


@pytest.mark.parametrize("dtype", FLOATS)
@each_kind
def test_dtypes(window, dtype):
    expect_pass(
        gradcheck.check(extractor(*WINDOWS[window]), small(window, dtype), exhaustive=False)
    )


@pytest.mark.parametrize("backend", BACKENDS[1:])
@each_kind
def test_compiled(window, backend):
    expect_pass(gradcheck.check(extractor(*WINDOWS[window]), small(window), backend=backend))


@each_kind
def test_second_order_and_forward_mode(window):
    def squared_patches(x):
        return extractor(*WINDOWS[window])(x) ** 2

    options = {"order": 2, "modes": ["reverse", "forward"], "exhaustive": False}
    expect_pass(gradcheck.check(squared_patches, small(window), **options))


@known_fault("the gradient of patch extraction raises on an empty batch")
@each_kind
def test_empty_batch(window):
    empty = uniform(0, *small(window).shape[1:-1], 3)
    expect_pass(gradcheck.check(extractor(*WINDOWS[window]), empty))


@pytest.mark.parametrize("backend", ["eager", "graph"])
@pytest.mark.parametrize(
    "shape",
    [pytest.param((4, 512, 512, 1), marks=pytest.mark.gradcheck_slow), (4, 8, 32, 32, 1)],
    ids=["images", "volumes"],
)
def test_large_gradient(shape, backend):
    """The upstream gradient is random, so that the graph cannot fold it away."""
    rank = len(shape) - 2
    window = (5,) * rank, (1,) * rank, (1,) * rank
    variable = tf.Variable(uniform(*shape, dtype="float64"))
    upstream = uniform(*shape[:-1], 5**rank, dtype="float64", low=-1)

    def gradient(upstream):
        with gradcheck.AbstractGradientTape(use_tape=backend == "eager") as tape:
            patches = extractor(*window)(variable)
        return tape.gradient(patches, variable, upstream)

    expected = references.patches_gradient(shape, upstream, *window, "SAME")
    expect_values(
        extractor(*window).__name__, run(backend, gradient, upstream), expected, backend=backend
    )
