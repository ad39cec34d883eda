"""What is done for speed changes no measurement."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from gradcheck import check, compute_gradient
from gradcheck.autodiff import op_kinds, private, replay
from gradcheck.autodiff.call import bind
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.rerun import recorded_pull
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.oracles import Differences
from planted import layer_norm, masked, normal, scaled, spoiled_layer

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


def test_every_stackable_op_is_tried():
    assert set(OPS) == op_kinds.STACKABLE


@pytest.mark.parametrize("name", OPS)
def test_steps_side_by_side_equal_steps_taken_alone(name, monkeypatch):
    stacked, original = set(), replay.run_stacked

    def run_stacked(step, *rest):
        found = original(step, *rest)
        stacked.update([step.name] * (found is not None))
        return found

    monkeypatch.setattr(replay, "run_stacked", run_stacked)
    steps = [0.1, -0.1, 1e-3, -1e-3, 2.0**-26, -(2.0**-26)]
    with bind(OPS[name], X.astype(np.float32)) as call:
        problem = FlatProblem(call, "eager", "reverse")
        for entry in (0, X.size - 1):
            vector = problem.inputs.one_hot(entry)
            together = problem.replay.changes(vector, steps)
            alone = np.concatenate([problem.replay.changes(vector, [step]) for step in steps])
            np.testing.assert_allclose(together, alone, rtol=0, atol=1e-13)
            assert not together[:, ~alone.any(axis=0)].any()
    assert name in stacked


def test_a_step_outside_the_domain_spoils_no_other():
    with bind(lambda x: tf.sqrt(x) * 2, np.array([1.0, 4.0])) as call, np.errstate(all="ignore"):
        function = FlatProblem(call, "eager", "reverse").replay
        changes = function.changes(np.array([1.0, 0.0]), [3, -3, 0.44, -0.36])
    np.testing.assert_allclose(changes, [[2, 0], [np.nan, 0], [0.4, 0], [-0.4, 0]])


def test_one_forward_pass_serves_every_row_of_a_plain_jacobian():
    calls = []

    def fn(x):
        calls.append(x)
        return tf.sin(x)

    x = normal(40)
    (analytic,), _ = compute_gradient(fn, [x])
    np.testing.assert_allclose(analytic, np.diag(np.cos(x)))
    assert len(calls) < 10


@pytest.mark.parametrize("shape", [(3, 4), (512, 2048)])
def test_the_recorded_run_serves_every_backward_pass(shape):
    result = check(layer_norm, normal(*shape, dtype="float32"))
    assert result and result.evaluations == 3  # to find variables, to record, and to prove


def test_the_tape_of_the_recorded_run_misses_what_the_users_would():
    def paused(x):
        with private.record.stop_recording():
            sine = tf.sin(x)
        return x * sine

    assert check(paused, normal(4)).verdict == "fail"


def test_a_graph_keeps_its_own_gradient_though_the_recorder_opens_it():
    @tf.function(autograph=False)
    def wrong_when_traced(x):
        return tf.sin(x) if tf.executing_eagerly() else scaled(tf.sin, 1.01)(x)

    assert check(wrong_when_traced, normal(4)).verdict == "fail"


@pytest.fixture
def directions(monkeypatch):
    taken, changes = [], replay.Replay.changes
    monkeypatch.setattr(replay.Replay, "changes", lambda *a: taken.append(1) or changes(*a))
    return taken


def test_a_probe_that_agrees_to_rounding_needs_no_second_direction(directions):
    x = normal(8, 512, dtype="float32")
    results = [check(layer_norm, x, seed=seed) for seed in range(8)]
    assert all(result and result.resolution < 2.5e-4 for result in results)
    assert len(directions) < 12


@pytest.mark.parametrize("seed", range(8))
def test_one_direction_passes_no_faint_fault_of_a_scalar(seed):
    def loss(x):
        return tf.reduce_sum(tf.sin(x))

    x, steeper = normal(4096, dtype="float32", seed=seed), np.ones(4096, np.float32)
    steeper[:64] = 1.01
    assert check(masked(loss, steeper), x, seed=seed).verdict == "fail"
    assert check(scaled(loss, 1 + 2.5e-4), x, seed=seed).verdict == "fail"


def test_a_recorded_backward_pass_gives_the_tapes_own_gradient():
    x = tf.constant(normal(4, 6, dtype="float32"))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.gather(layer_norm(x), [3, 0, 3]) @ tf.transpose(x)

    def pull(upstream):
        return tape.gradient(y, [x], upstream[0])

    _, again = recorded_pull(pull, [tf.ones_like(y)])
    assert again is not pull
    np.testing.assert_array_equal(again([y * 3])[0], pull([y * 3])[0])


@pytest.mark.parametrize(
    "rule",
    [
        lambda dy: dy + dy.numpy(),
        lambda dy: dy if tf.reduce_max(dy) < 2 else dy / 2,
        tf.function(lambda dy: 2 * dy).get_concrete_function(tf.ones(2)),
    ],
    ids=["numpy", "branch", "graph"],
)
def test_a_backward_pass_that_goes_past_the_recorder_is_not_rerun(rule):
    def pull(upstream):
        return [rule(upstream[0])]

    assert recorded_pull(pull, [tf.ones(2)])[1] is pull


@pytest.mark.parametrize("limit, verdict", [(np.inf, "pass"), (100.0, "fail")])
def test_a_users_rule_for_a_built_in_op_runs_every_time(monkeypatch, limit, verdict):
    def clipping(op, dy):
        return dy * tf.cos(op.inputs[0]) * min(1.0, limit / np.abs(dy.numpy()).max())

    monkeypatch.setitem(private.ops.gradient_registry._registry["Sin"], "type", clipping)
    assert check(tf.sin, normal(4)).verdict == verdict


def test_a_proved_recording_stands_in_for_the_function_bit_for_bit():
    weight = tf.Variable(normal(2, dtype="float32"))

    def fn(x):
        return tf.image.resize(x * weight, (4, 5), "bicubic")

    with bind(fn, normal(1, 3, 3, 2, dtype="float32")) as call:
        problem = FlatProblem(call, "eager", "reverse")
        assert problem.replay
        before, moved = call.evaluations, problem.evaluate(problem.x * 1.25)
        assert call.evaluations == before
        np.testing.assert_array_equal(moved, problem.run(problem.x * 1.25))


@pytest.mark.parametrize("effort", Effort)
def test_entries_moved_in_one_run_equal_entries_moved_alone(effort):
    with (
        bind(lambda x: tf.sqrt(x) * tf.cumsum(x), np.array([1e-3, 0.0, 7.0, 4e5])) as call,
        np.errstate(all="ignore"),
    ):
        problem = FlatProblem(call, "eager", "reverse")
        oracle = Differences(problem.replay, problem.scales, np.random.default_rng(0))
        for entry, slope in enumerate(oracle.along_entries(np.arange(4), effort)):
            alone = oracle.slopes(problem.scales.along_entry(entry), effort)
            np.testing.assert_array_equal(slope.smooth, alone.smooth)
            assert (np.abs(slope.value - alone.value) <= alone.bound).all()


def test_a_backward_pass_that_uses_up_what_it_saved_gets_a_forward_pass_each_time():
    @tf.custom_gradient
    def sine(x):
        saved = [tf.cos(x)]
        return tf.sin(x), lambda dy: dy * saved.pop()

    x = normal(4)
    assert check(sine, x)
    np.testing.assert_allclose(compute_gradient(sine, [x])[0][0], np.diag(np.cos(x)))
    assert check(scaled(sine, 1.01), x).verdict == "fail"


def test_a_custom_gradient_is_not_taken_for_the_op_whose_name_it_has():
    def Identity(x):
        return tf.constant(np.sin(x.numpy())), lambda dy: dy * tf.cos(x)

    assert check(tf.custom_gradient(Identity), normal(4))
    assert check(scaled(tf.custom_gradient(Identity), 1.01), normal(4)).verdict == "fail"


def test_the_rounding_of_a_costly_model_is_not_traced():
    """As in DenseNet's stem, a second batch norm all but undoes the scale of the first."""
    layers, start = keras.layers, keras.initializers.GlorotUniform(seed=0)
    first, second = (layers.BatchNormalization(epsilon=1e-5) for _ in range(2))
    model = keras.Sequential(
        [
            keras.Input((256,)),
            layers.Dense(256, kernel_initializer=start),
            *(first, layers.ReLU(), second, layers.ReLU()),
            layers.Dense(256, "tanh", kernel_initializer=start),
            layers.Dense(10, kernel_initializer=start),
        ]
    )
    x, training = normal(1024, 256, dtype="float32"), {"training": True}
    result = check(model, x, kwargs=training, seed=3)
    assert result and result.evaluations <= 30
    with spoiled_layer(first):
        assert check(model, x, kwargs=training, seed=3).verdict == "fail"
