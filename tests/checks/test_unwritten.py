"""Memory that was allocated and never written."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import gradcheck
from inputs import normal
from torch_kernels import at_pointer, function_of, tensor

_numbers = itertools.count()


def by_ops(allocate, x, dy):
    dx = allocate(x)
    dx[:-1] = 2 * dy
    return dx


def by_pointer(allocate, x, dy):
    dx = allocate(x)
    at_pointer(dx)[:-1] = 2 * at_pointer(dy.contiguous())
    return dx


def in_a_custom_op(allocate, x, dy):
    name, schema = f"unwritten::op{next(_numbers)}", "(Tensor x, Tensor dy) -> Tensor"
    op = torch.library.custom_op(name, mutates_args=(), schema=schema)
    return op(lambda x, dy: by_ops(allocate, x, dy))


def shifted(fill, allocate):
    """Its last row has no effect, so the gradient there is never written."""
    op = in_a_custom_op(allocate, None, None) if fill is in_a_custom_op else None
    return function_of(
        lambda x: 2 * x[:-1], lambda _, dy, x: op(x, dy) if op else fill(allocate, x, dy), "Shift"
    )


ALLOCATIONS = {
    "empty_like": torch.empty_like,
    "new_empty": lambda x: x.new_empty(x.shape),
    "resize_": lambda x: x.new_zeros(1).resize_(x.shape),
    "numpy": lambda x: torch.from_numpy(np.empty(x.shape, "float32")),
}


@pytest.mark.parametrize("fill", [by_ops, by_pointer, in_a_custom_op])
@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_a_gradient_that_is_not_all_written_fails_and_is_blamed(fill, allocation):
    x, allocate = tensor(24, 32), ALLOCATIONS[allocation]
    assert gradcheck.check(shifted(fill, lambda x: allocate(x).zero_()), x)
    wrong = shifted(fill, allocate)
    result = gradcheck.blame(lambda x: wrong(x).tanh(), x)
    assert [(f.cause, f.wrong) for f in result.findings] == [("unwritten", 32)]
    assert [(culprit.name, culprit.cause) for culprit in result.culprits] == [
        ("Shift", "unwritten")
    ]


def test_an_output_that_is_not_all_written():
    def padded(x):
        y = x.new_empty(5)
        y[:3] = x
        return y

    (finding,) = gradcheck.check(padded, tensor(3)).findings
    assert (finding.cause, finding.output, finding.wrong) == ("unwritten", "output", 2)


def test_memory_that_is_never_read_may_stay_unwritten():
    def scores(q):
        room = q.new_empty(2, 4, 8)
        room[..., :4] = torch.baddbmm(q.new_empty(2, 4, 4), q, q.mT, beta=0)
        return room[..., :4].softmax(-1)

    result = gradcheck.check(scores, tensor(2, 4, 3))
    assert result and result.rounding is not None and result.runs["record"] == 2


def test_a_nan_of_another_cause_keeps_that_cause():
    result = gradcheck.check(lambda x: torch.where(x > 0, x.sqrt(), x), tensor(8))
    assert [finding.cause for finding in result.findings] == ["non_finite"]


@pytest.mark.parametrize("allocate, causes", [("zeros", []), ("empty", ["unwritten"])])
def test_in_numpy_under_tensorflow(allocate, causes):
    def backward(dy):
        dx = getattr(np, allocate)(len(dy) + 1)
        dx[:-1] = 2 * dy
        return dx

    @tf.custom_gradient
    def shift(x):
        return 2 * x[:-1], lambda dy: tf.numpy_function(backward, [dy], tf.float64)

    before = np.empty
    assert [finding.cause for finding in gradcheck.check(shift, normal(5)).findings] == causes
    assert np.empty is before


@pytest.mark.parametrize("rows, causes", [(3, []), (2, ["unwritten"])])
def test_in_jax(rows, causes):
    copy = jax.jit(lambda x: jax.lax.empty(x.shape, x.dtype).at[:rows].set(x[:rows]))
    x = jnp.asarray(normal(3, 2), "float32")
    assert [finding.cause for finding in gradcheck.check(copy, x).findings] == causes
    assert not jnp.isnan(copy(x)).any()
