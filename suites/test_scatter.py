"""`scatter_nd`, the five `tensor_scatter_nd_*` ops and the non-aliasing add."""

import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures import references

import gradcheck
from gradcheck import array, indices

from .support import (
    BACKENDS,
    FLOATS,
    expect_pass,
    expect_values,
    gradients,
    known_fault,
    uniform,
)

REPEATED_UPDATE = "an update that a repeated index overwrites still gets a gradient"


def scatter_nd(tensor, places, updates):
    return tensor + tf.scatter_nd(places, updates, tensor.shape)


def non_aliasing_add(tensor, places, updates):
    return tf.raw_ops.ScatterNdNonAliasingAdd(input=tensor, indices=places, updates=updates)


OPS = {
    "scatter_nd": scatter_nd,
    "non_aliasing_add": non_aliasing_add,
    **{k: getattr(tf, f"tensor_scatter_nd_{k}") for k in ("add", "sub", "update", "min", "max")},
}
each_op = pytest.mark.parametrize("kind", OPS)

for kind, op in OPS.items():
    gradcheck.register(
        op,
        name=f"scatter_{kind}".replace("scatter_scatter", "scatter"),
        inputs=[array("m n"), indices("k 1", below="m", repeats=kind != "update"), array("k n")],
        order=2,
        dtypes=["float16", "bfloat16", "float64"],
        backends=["eager"],
        examples=6,
    )


def example(rank, depth, count, repeated=False):
    """A tensor, rows of distinct indices (or with the first one repeated), and updates."""
    shape = (3, 2, 1, 2, 1, 1, 2)[:rank]
    flat = np.random.default_rng(rank).permutation(np.prod(shape[:depth]))[:count]
    flat = np.append(flat, flat[:1]) if repeated else flat
    places = np.stack(np.unravel_index(flat, shape[:depth]), axis=-1).astype(np.int32)
    updates = uniform(len(flat), *shape[depth:], dtype="float64", seed=2)
    return uniform(*shape, dtype="float64"), places, updates


def expect_right(kind, args, **options):
    formula = kind if kind in ("sub", "update", "min", "max") else "add"
    expect_values(
        OPS[kind].__name__, OPS[kind](*map(tf.constant, args)), references.scatter(formula, *args)
    )
    expect_pass(gradcheck.check(OPS[kind], args, **options))


@pytest.mark.parametrize(
    ("rank", "depth"), [(1, 1), (2, 2), (3, 1), (4, 2), (5, 4), (6, 3), (7, 7)]
)
@each_op
def test_ranks(kind, rank, depth):
    expect_right(kind, example(rank, depth, 2))


@pytest.mark.parametrize("backend", BACKENDS[1:])
@each_op
def test_compiled(kind, backend):
    expect_right(kind, example(3, 2, 3), backend=backend)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[known_fault(REPEATED_UPDATE)] if k == "update" else []) for k in OPS],
)
def test_repeated_indices(kind):
    tensor, places, updates = example(2, 1, 2, repeated=True)
    updates[-1] = [0.01, 0.99]  # so that the repeat wins once in both min and max
    expect_right(kind, (tensor, places, updates))


@each_op
def test_forward_mode(kind):
    expect_right(kind, example(2, 1, 2), modes=["forward"])


@each_op
def test_no_indices(kind):
    expect_right(kind, example(2, 1, 0))


@pytest.mark.parametrize("backend", ["eager", "graph"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["scatter_nd", "add", "non_aliasing_add"])
def test_rank_seven_slices(kind, dtype, backend):
    """These gradients are exact in every type."""
    shape = (1, 1, 2, 1, 1, 2, 2)
    places = [[0, 0, k // 2, 0, 0, k % 2] for k in (1, 2, 0, 3)]
    upstream = tf.cast(tf.reshape(tf.range(1, 9), shape), dtype)
    args = uniform(*shape, dtype=dtype), uniform(4, 2, dtype=dtype)
    found = gradients(backend, lambda t, u: OPS[kind](t, places, u), args, upstream.numpy())
    counted = [tf.cast(gradient, tf.float64).numpy().ravel() for gradient in found]
    assert [values.tolist() for values in counted] == [
        [1, 2, 3, 4, 5, 6, 7, 8],
        [3, 4, 5, 6, 1, 2, 7, 8],
    ]
