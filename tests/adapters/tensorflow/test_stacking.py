"""Running an op at many points at once changes no measurement."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.recording.kernels import KERNELS
from gradcheck.calls.bind import bind
from gradcheck.calls.engine import Engine
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.slopes import Differences
from gradcheck.numerics.vectors import Vector
from gradcheck.twin.validate import trace

X = np.random.default_rng(0).uniform(0.2, 0.8, (3, 5, 7))


def entrywise(name):
    op = getattr(tf.raw_ops, name)
    parameters = inspect.signature(op).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty]

    def fn(x):
        given = [x + (name == "Acosh"), x[0, :, :1] * 0.9]
        if name.endswith("Grad"):  # they do not broadcast
            given[1] = x * x
        if name.startswith("Logical"):
            given = [tensor > 0.5 for tensor in given]
        if name in ("ComplexAbs", "Conj", "Imag", "Real"):
            given[0] = tf.complex(*given)
        special = {
            "AddN": {"inputs": [x, x * x]},
            "Cast": {"x": x, "DstT": tf.float64},
            "SelectV2": {"condition": x > 0.5, "t": given[1], "e": x},
        }
        result = op(**special.get(name, dict(zip(names, given, strict=False))))
        return tf.where(result, x, -x) if result.dtype == tf.bool else result

    return fn


OPS = {name: entrywise(name) for name in sorted(op_kinds.ENTRYWISE)} | {
    "Softmax": tf.nn.softmax,
    "LogSoftmax": tf.nn.log_softmax,
    "Sum": tf.reduce_sum,
    "Mean": lambda x: tf.reduce_mean(x, (0, -1), keepdims=True),
    "Prod": lambda x: tf.reduce_prod(x, 1),
    "Max": lambda x: tf.reduce_max(x, -2),
    "Min": lambda x: tf.reduce_min(x, 0),
    "Cumsum": lambda x: tf.cumsum(x, -1, reverse=True),
    "Cumprod": lambda x: tf.math.cumprod(x, 0, exclusive=True),
    "Reshape": lambda x: tf.reshape(x, (7, -1)),
    "ExpandDims": lambda x: tf.expand_dims(x, 1),
    "Squeeze": lambda x: tf.squeeze(x[:1]),
    "Identity": lambda x: tf.raw_ops.Identity(input=x),
    "StopGradient": lambda x: tf.raw_ops.StopGradient(input=x),
    "PreventGradient": lambda x: tf.raw_ops.PreventGradient(input=x),
}


def twin_of(call):
    return trace(Engine(call), seed=0).twin


def test_every_stackable_op_is_tried():
    assert set(OPS) == op_kinds.STACKABLE


@pytest.mark.parametrize("name", OPS)
def test_stacked_points_equal_points_run_alone(name, monkeypatch):
    stacked, original = set(), KERNELS.run_stacked

    def run_stacked(op, *rest):
        found = original(op, *rest)
        if found is not None:
            stacked.add(op.name)
        return found

    monkeypatch.setattr(KERNELS, "run_stacked", run_stacked)
    steps = [0.1, -0.1, 1e-3, -1e-3, 2.0**-26, -(2.0**-26)]
    with bind(OPS[name], X.astype(np.float32)) as call:
        problem = twin_of(call)
        for entry in (0, X.size - 1):
            vector = Vector.one_hot(problem.inputs, entry)
            together = problem.function.changes(vector, steps)
            alone = np.concatenate([problem.function.changes(vector, [step]) for step in steps])
            np.testing.assert_allclose(together, alone, rtol=0, atol=1e-13)
            assert not together[:, ~alone.any(axis=0)].any()
    assert name in stacked


def test_a_point_outside_the_domain_spoils_no_other():
    with bind(lambda x: tf.sqrt(x) * 2, np.array([1.0, 4.0])) as call, np.errstate(all="ignore"):
        problem = twin_of(call)
        changes = problem.function.changes(Vector.one_hot(problem.inputs, 0), [3, -3, 0.44, -0.36])
    np.testing.assert_allclose(changes, [[2, 0], [np.nan, 0], [0.4, 0], [-0.4, 0]])


@pytest.mark.parametrize("effort", Effort)
def test_entries_moved_in_one_run_equal_entries_moved_alone(effort):
    with (
        bind(lambda x: tf.sqrt(x) * tf.cumsum(x), np.array([1e-3, 0.0, 7.0, 4e5])) as call,
        np.errstate(all="ignore"),
    ):
        problem = twin_of(call)
        oracle = Differences(problem.function, problem.scales, np.random.default_rng(0))
        for entry, slope in enumerate(oracle.along_entries(np.arange(4), effort)):
            alone = oracle.slopes(problem.scales.along_entry(entry), effort)
            np.testing.assert_array_equal(slope.smooth, alone.smooth)
            assert (np.abs(slope.value - alone.value) <= alone.bound).all()
