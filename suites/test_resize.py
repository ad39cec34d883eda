"""Image resizing: every method, antialiasing and the corner flags."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures import references

import gradcheck

from .support import FLOATS, expect_pass, expect_values, gradients, known_fault, run, uniform

METHODS = (
    "bilinear",
    "nearest",
    "bicubic",
    "area",
    "lanczos3",
    "lanczos5",
    "gaussian",
    "mitchellcubic",
)
SIZES = {"up": ((2, 3), (4, 6)), "down": ((4, 6), (2, 3)), "uneven": ((3, 5), (4, 2))}
CORNERS = {"legacy": (False, False), "align_corners": (True, False), "half_pixel": (False, True)}

NO_AREA = known_fault("area resizing has no registered gradient")
NO_BICUBIC = known_fault("bicubic resizing gives None for 16-bit images")
ONLY_FLOAT32 = known_fault(
    "the gradient of kernel and antialiased resizing raises unless the image is float32"
)
XLA_GARBAGE = known_fault("under XLA the bilinear gradient is garbage unless the image is float32")

each_direction = pytest.mark.parametrize("direction", SIZES)


def resizer(size, method="bilinear", antialias=False):
    def resize(images):
        return tf.image.resize(images, size, method, antialias=antialias)

    resize.__name__ = f"resize_{method}"
    return resize


def faults(method, antialias, dtype):
    if method == "area":
        return [NO_AREA]
    if method == "nearest" or dtype == "float32":
        return []
    if antialias or method not in ("bilinear", "bicubic"):
        return [ONLY_FLOAT32]
    return [NO_BICUBIC] if method == "bicubic" and dtype.endswith("16") else []


def cases(dtypes):
    combinations = itertools.product(METHODS, (False, True), dtypes)
    return [pytest.param(*case, marks=faults(*case)) for case in combinations]


@each_direction
@pytest.mark.parametrize(("method", "antialias", "dtype"), cases(["float32"]))
def test_methods(method, antialias, dtype, direction):
    old, new = SIZES[direction]
    expect_pass(gradcheck.check(resizer(new, method, antialias), uniform(1, *old, 2, dtype=dtype)))


@pytest.mark.parametrize(
    ("method", "antialias", "dtype"), cases(["float16", "bfloat16", "float64"])
)
def test_dtypes(method, antialias, dtype):
    images = uniform(1, 3, 2, 1, dtype=dtype)
    expect_pass(gradcheck.check(resizer((2, 4), method, antialias), images))


@each_direction
@pytest.mark.parametrize("corners", CORNERS)
@pytest.mark.parametrize("method", ["bilinear", "nearest_neighbor", "bicubic"])
def test_corner_flags(method, corners, direction):
    (old, new), (align, half_pixel) = SIZES[direction], CORNERS[corners]
    op, images = getattr(tf.compat.v1.image, f"resize_{method}"), uniform(1, *old, 2)
    kwargs = {"size": new, "align_corners": align, "half_pixel_centers": half_pixel}
    if method == "bilinear":
        expect_values(
            "resize_bilinear",
            op(images, **kwargs),
            references.resize_bilinear(images, new, align, half_pixel),
        )
    expect_pass(gradcheck.check(op, images, kwargs=kwargs))


def test_both_corner_flags_are_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="align_corners"):
        tf.compat.v1.image.resize_bilinear(
            uniform(1, 2, 2, 1), (4, 4), True, half_pixel_centers=True
        )


@pytest.mark.parametrize("backend", ["eager", "graph"])
@pytest.mark.parametrize(("batch", "channels"), [(1, 1), (2, 3), (5, 4)])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_shapes(direction, batch, channels, backend):
    """Static and evaluated shapes, and the values that go with them."""
    old, new = SIZES[direction]
    images, upstream = uniform(batch, *old, channels), uniform(batch, *new, channels, seed=2)

    def both(images):
        with gradcheck.AbstractGradientTape(use_tape=backend == "eager") as tape:
            tape.watch(images)
            resized = resizer(new)(images)
        gradient = tape.gradient(resized, images, upstream)
        assert (resized.shape, gradient.shape) == (upstream.shape, images.shape)  # static
        return resized, gradient

    rows, columns = (
        references.linear_weights(a, b, False, True) for a, b in zip(old, new, strict=True)
    )
    pulled = np.einsum("yh,xw,byxc->bhwc", rows, columns, upstream)
    expected = references.resize_bilinear(images, new), pulled
    expect_values("resize_bilinear", run(backend, both, images), expected, backend=backend)


@pytest.mark.parametrize("backend", ["eager", "graph"])
@pytest.mark.parametrize("method", ["bilinear", "nearest", "bicubic"])
def test_integer_images_have_no_gradient(method, backend):
    images = np.arange(24, dtype=np.uint8).reshape(1, 4, 6, 1)
    assert gradients(backend, resizer((2, 3), method), [images]) == [None]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("function", "float32"),
        ("graph", "float32"),
        *(pytest.param("xla", d, marks=[] if d == "float32" else [XLA_GARBAGE]) for d in FLOATS),
    ],
)
def test_bilinear_compiled(backend, dtype):
    expect_pass(gradcheck.check(resizer((4, 4)), uniform(1, 2, 2, 1, dtype=dtype), backend=backend))


@known_fault("the gradient of bilinear resizing is taken for a constant, so higher terms vanish")
@pytest.mark.parametrize(
    "options", [{"order": 2}, {"modes": ["forward"]}], ids=["second", "forward"]
)
def test_bilinear_beyond_first_order(options):
    def bilinear_energy(images):
        return tf.reduce_sum(resizer((4, 4))(images) ** 2) + tf.reduce_sum(images**2)

    expect_pass(gradcheck.check(bilinear_energy, uniform(1, 2, 2, 1), **options))
