"""Training on empty batches and on a ragged last batch, with and without strategies."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures import batch_norm_reference as reference
from gradcheck.fixtures import layers

import gradcheck

from .support import expect_pass, expect_values, known_fault, uniform

STEPS, MOMENTUM, RATE = 100, 0.9, 0.01
EMPTY = np.zeros((0, 4, 4, 3), np.float32)
START = [np.ones(3), np.zeros(3), np.zeros(3), np.ones(3)]

KERAS_NAN = known_fault("Keras batch norm turns its statistics and gamma to NaN on an empty batch")
FUSED_NAN = known_fault("the fused op returns NaN statistics for an empty batch")
DECAY = known_fault("synchronized batch norm decays its statistics when every replica is empty")

LAYERS = {
    "keras": lambda: keras.layers.BatchNormalization(momentum=MOMENTUM),
    "synchronized": lambda: keras.layers.BatchNormalization(momentum=MOMENTUM, synchronized=True),
    "fused": lambda: layers.HandWrittenBatchNorm(MOMENTUM),
    "guarded": lambda: layers.GuardedBatchNorm(momentum=MOMENTUM),
}
OPS = {  # as the report names them
    "keras": "BatchNormalization",
    "synchronized": "SynchronizedBatchNorm",
    "fused": "HandWrittenBatchNorm",
    "guarded": "GuardedBatchNorm",
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
each_strategy = pytest.mark.parametrize("name", ["one_device", "mirrored"])


def make_strategy(name):
    if name == "one_device":
        strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    elif gradcheck.use_logical_cpus(2):
        strategy = tf.distribute.MirroredStrategy(
            ["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice()
        )
    else:
        pytest.skip("TensorFlow started with one CPU device")
    strategy.extended.experimental_enable_get_next_as_optional = True
    return strategy


class Trainer:
    """SGD on a mean squared error over the whole batch, which is 0 for an empty one."""

    def __init__(self, kind, strategy):
        self.strategy = strategy
        with strategy.scope():
            self.layer, self.optimizer = LAYERS[kind](), keras.optimizers.SGD(RATE)
            self.layer.build((None, 4, 4, 3))
            self.optimizer.build(self.layer.trainable_variables)
        self.step = tf.function(self._step, reduce_retracing=True, autograph=False)

    def _step(self, x, target):
        return self.strategy.reduce("SUM", self.strategy.run(self._on_replica, (x, target)), None)

    @tf.autograph.experimental.do_not_convert
    def _on_replica(self, x, target):
        count = tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(tf.size(x), x.dtype))
        with tf.GradientTape() as tape:
            errors = tf.square(self.layer(x, training=True) - target)
            loss = tf.math.divide_no_nan(tf.reduce_sum(errors), count)
        weights = self.layer.trainable_variables
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def copies(self):
        """The four variables, as each replica holds them."""
        local = [self.strategy.experimental_local_results(v.value) for v in self.layer.variables]
        return [[part.numpy() for part in replica] for replica in zip(*local, strict=True)]


@each_strategy
@each_layer
def test_initial_state(kind, name):
    for copy in Trainer(kind, make_strategy(name)).copies():
        np.testing.assert_array_equal(copy, START)


@each_strategy
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("keras", marks=KERAS_NAN),
        pytest.param("synchronized", marks=DECAY),
        pytest.param("fused", marks=FUSED_NAN),
        "guarded",
    ],
)
def test_empty_batches_change_nothing(kind, name):
    trainer = Trainer(kind, make_strategy(name))
    step = trainer.step.get_concrete_function(*[tf.TensorSpec((None, 4, 4, 3))] * 2)
    assert [float(step(tf.constant(EMPTY), tf.constant(EMPTY))) for _ in range(STEPS)] == [
        0
    ] * STEPS
    copies = trainer.copies()
    expect_values(OPS[kind], copies, [START] * len(copies), backend="function")
    np.testing.assert_array_equal(copies, [START] * len(copies))


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
def test_loss_is_zero_in_a_session(fused):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4, 4, 3))
        scale, offset = tf.Variable(tf.ones(3)), tf.Variable(tf.zeros(3))
        if fused:
            y = layers.fused_training(x, scale, offset)
        else:
            y = tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), offset, scale, 1e-3)
        loss = v1.losses.mean_squared_error(x, y)
        step = v1.train.GradientDescentOptimizer(RATE).minimize(loss)
        session.run(v1.global_variables_initializer())
        assert [session.run([loss, step], {x: EMPTY})[0] for _ in range(STEPS)] == [0] * STEPS


@each_layer
def test_inference_on_an_empty_batch(kind):
    layer = LAYERS[kind]()
    assert layer(EMPTY).shape == EMPTY.shape
    expect_pass(gradcheck.check(layer, EMPTY))


@pytest.mark.parametrize("kind", [pytest.param("keras", marks=KERAS_NAN), "guarded"])
def test_an_empty_shard(kind):
    options = {"kwargs": {"training": True}, "shards": (4, 0)}
    expect_pass(gradcheck.check_replicas(LAYERS[kind](), uniform(4, 4, 4, 3), **options))


def test_the_guard_changes_nothing_else():
    x, guarded, plain = uniform(4, 2, 2, 3), LAYERS["guarded"](), LAYERS["keras"]()
    found, expected = ([layer(x, training=True), *layer.variables] for layer in (guarded, plain))
    expect_values("GuardedBatchNorm", found, expected)
    expect_pass(gradcheck.check(guarded, x, kwargs={"training": True}, backend="function"))


def train_on_ragged_batches(kind, name, offset):
    """11 examples in batches of 10. Two replicas split the last batch 1 and 0."""
    x, target = uniform(11, 4, 4, 3) + offset, uniform(11, 4, 4, 3, seed=2)
    trainer = Trainer(kind, make_strategy(name))
    dataset = tf.data.Dataset.from_tensor_slices((x, target)).batch(10).repeat(STEPS // 2)
    for batch in trainer.strategy.experimental_distribute_dataset(dataset):
        trainer.step(*batch)
    batches = [(x[part], target[part]) for part in (slice(10), slice(10, 11))] * (STEPS // 2)
    return trainer.copies(), reference.train(batches, MOMENTUM, RATE)


@pytest.mark.parametrize(
    ("kind", "name", "offset"),
    [("keras", "one_device", 100), ("guarded", "one_device", 100), ("synchronized", "mirrored", 0)],
)
def test_a_ragged_last_batch_trains_like_the_reference(kind, name, offset):
    """Synchronized batch norm is inexact on an offset, which the replica suite records."""
    copies, expected = train_on_ragged_batches(kind, name, offset)
    expect_values(OPS[kind], copies, [expected] * len(copies), backend="function", atol=1e-5)
    assert (np.abs(np.array(copies) - START) > 1e-2).all()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("fused", "one_device"),
        ("guarded", "mirrored"),
        pytest.param("keras", "mirrored", marks=KERAS_NAN),
        pytest.param("fused", "mirrored", marks=FUSED_NAN),
    ],
)
def test_a_ragged_last_batch_leaves_every_copy_finite(kind, name):
    """Here each shard has statistics of its own."""
    copies, expected = train_on_ragged_batches(kind, name, 100)
    expect_values(OPS[kind], np.isfinite(copies), np.ones_like(copies, bool), backend="function")
    np.testing.assert_allclose(
        [copy[:3] for copy in copies], [expected[:3]] * len(copies), 0.01, 1e-3
    )
    assert (np.abs(np.array(copies) - START) > 1e-2).all()


@known_fault("with oneDNN, a float32 convolution of an empty batch returns the input's shape")
def test_convolution_of_an_empty_batch():
    y = tf.nn.conv2d(tf.zeros((0, 8, 8, 4)), tf.zeros((3, 3, 4, 5)), 1, "VALID")
    expect_values("conv2d", y, np.zeros((0, 6, 6, 5)))
