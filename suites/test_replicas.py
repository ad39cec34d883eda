"""A small ResNet on two replicas against one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures import resnet

import gradcheck

from .support import expect_pass, expect_values, known_fault, uniform

IMAGES, LABELS = uniform(10, 8, 8, 4, low=-1, seed=0), np.arange(10)

each_backend = pytest.mark.parametrize("backend", ["eager", "function"])
each_split = pytest.mark.parametrize("shards", [(5, 5), (7, 3)], ids=["even", "uneven"])


def expect_agreement(model, training=True, dtype="float32", **options):
    args, kwargs = (IMAGES.astype(dtype), LABELS), {"training": training}
    expect_pass(gradcheck.check_replicas(model, args, kwargs=kwargs, **options))


@each_backend
@each_split
def test_each_replica_equals_one_device_on_its_shard(shards, backend):
    """The loss is divided by the whole batch, so the sum is the halves' mean."""
    expect_agreement(resnet.SmallResNet(), shards=shards, backend=backend)


@each_backend
@each_split
def test_synchronized_replicas_equal_the_full_batch(shards, backend):
    model = resnet.SmallResNet(synchronized=True)
    expect_agreement(model, expect="full_batch", shards=shards, backend=backend)


def test_synchronized_with_an_empty_shard():
    """In float64, which keeps clear of oneDNN's wrong shape for an empty convolution."""
    model = resnet.SmallResNet(synchronized=True, dtype="float64")
    expect_agreement(model, dtype="float64", expect="full_batch", shards=(10, 0))


@pytest.mark.parametrize("expect", ["per_shard", "full_batch"])
def test_inference_meets_both_expectations(expect):
    expect_agreement(resnet.SmallResNet(), training=False, expect=expect)


@known_fault("synchronized batch norm loses its variance to cancellation when the mean is large")
def test_synchronized_batch_norm_on_an_offset():
    x = IMAGES + 100
    plain, synchronized = (
        keras.layers.BatchNormalization(synchronized=flag) for flag in (False, True)
    )
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    found = strategy.run(lambda: synchronized(x, training=True))
    expect_values("SynchronizedBatchNorm", found, plain(x, training=True), atol=1e-4)


@pytest.mark.parametrize(
    "flags", [(True, False), (False, False), (False,)], ids=["train_validate", "two", "one"]
)
def test_builders_share_variables(flags):
    models = resnet.shared_models(*flags)
    before, alone = models[-1](IMAGES), resnet.SmallResNet()
    expect_values("SmallResNet", before, alone(IMAGES))
    for model in models:
        expect_pass(gradcheck.check_replicas(model, (IMAGES, LABELS)))
    models[0].func.head.bias.assign_add(np.ones(resnet.CLASSES, np.float32))
    expect_values("SmallResNet", models[-1](IMAGES), before + 1)
