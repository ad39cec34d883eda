import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import UsageError, check_replicas
from inputs import normal
from planted import scaled

X = normal(10, 3, dtype="float32")


TRAINING = {"training": True}


def model(synchronized=False):
    norm = keras.layers.BatchNormalization(synchronized=synchronized)
    return keras.Sequential([keras.layers.Dense(4, "tanh"), norm])


@pytest.mark.parametrize("synchronized", [False, True])
@pytest.mark.parametrize("expect", ["per_shard", "full_batch"])
def test_each_kind_of_batch_norm_meets_its_own_expectation(synchronized, expect):
    result = check_replicas(model(synchronized), X, kwargs=TRAINING, expect=expect, shards=(7, 3))
    assert result.verdict == ("pass" if synchronized == (expect == "full_batch") else "fail")


def test_a_closure_and_a_model_built_under_a_strategy():
    plain = model()
    assert check_replicas(lambda x: plain(x, training=True), X)
    with tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"]).scope():
        mirrored = model()
        mirrored.build(X.shape)
    before = [variable.numpy() for variable in mirrored.variables]
    assert check_replicas(mirrored, X, kwargs=TRAINING)
    assert check_replicas(lambda x: mirrored(x, training=True), X)
    np.testing.assert_equal([variable.numpy() for variable in mirrored.variables], before)


def test_a_loss_must_be_scaled_by_the_whole_batch():
    w = normal(3, dtype="float32")
    assert check_replicas(lambda x, w: tf.reduce_sum(x * w) / 10, (X, w), expect="full_batch")
    assert (
        check_replicas(lambda x, w: tf.reduce_mean(x * w), (X, w), expect="full_batch").verdict
        == "fail"
    )

    def all_reduced(x, w):
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.reduce_sum(x * w))

    assert check_replicas(all_reduced, (X, w), expect="full_batch")


def test_a_gradient_that_is_wrong_on_one_replica():
    def fn(x):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return scaled(tf.sin, 1 + 0.01 * tf.cast(replica, x.dtype))(x)

    result = check_replicas(fn, X)
    assert [finding.input for finding in result.findings] == ["x"]


def test_nan_hidden_in_the_second_copy_of_the_state():
    layer = keras.layers.BatchNormalization()
    result = check_replicas(layer, X, kwargs=TRAINING, shards=(10, 0))
    state = {
        (finding.mode, finding.cause) for finding in result.findings if finding.kind == "state"
    }
    assert state == {("replica 1", "non_finite")} and not layer.moving_mean.numpy().any()


def test_bad_shards():
    with pytest.raises(UsageError, match="add up to 10"):
        check_replicas(tf.sin, X, shards=(3, 3))


def test_too_few_devices_says_how_to_set_them_up():
    assert "gradcheck.use_logical_cpus(5)" in check_replicas(tf.sin, X, replicas=5).reason


def test_a_process_that_has_not_started_gets_its_devices():
    program = "import gradcheck as g, numpy; assert g.check_replicas(abs, numpy.ones(4))"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_one_replica_is_refused():
    """replicas=1 compares one device with itself, so it is a UsageError."""
    with pytest.raises(gradcheck.UsageError, match="replicas"):
        gradcheck.check_replicas(tf.sin, normal(4, 2), replicas=1)
