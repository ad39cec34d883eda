"""Each suite passes as it is, and fails once a fault is planted in what it tests."""

import contextlib

import keras
import pytest
import tensorflow as tf
from gradcheck.fixtures import layers, resnet, revnet
from gradcheck.suites import test_batch_norm as batch_norm
from gradcheck.suites import test_empty_batches as empty_batches
from gradcheck.suites import test_integer_gradients as integers
from gradcheck.suites import test_patches as patches
from gradcheck.suites import test_replicas as replicas
from gradcheck.suites import test_resize as resize
from gradcheck.suites import test_reversible as reversible
from gradcheck.suites import test_scatter as scatter

from gradcheck import GradientError
from planted import scaled

slightly_off = scaled(tf.identity, 1.005)


def off_in_first_argument(op):
    return lambda x, *args, **kwargs: op(slightly_off(tf.convert_to_tensor(x)), *args, **kwargs)


def mean_over_the_shard(call):
    def planted(self, images, labels=None, training=False):
        logits, loss = call(self, images, labels, training)
        return logits, loss * self.batch / images.shape[0]

    return planted


# suite: (owner, attribute, what to put in its place, a test of the suite)
PLANTS = {
    "batch_norm": (
        layers,
        "fused_all",
        off_in_first_argument,
        lambda: batch_norm.test_fused_gradients("NCHW", "training", "eager"),
    ),
    "scatter": (
        tf,
        "scatter_nd",
        lambda op: lambda *args: slightly_off(op(*args)),
        lambda: scatter.test_ranks("scatter_nd", 7, 7),
    ),
    "resize": (
        tf.image,
        "resize",
        off_in_first_argument,
        lambda: resize.test_methods("bicubic", True, "float32", "down"),
    ),
    "patches": (
        tf.image,
        "extract_patches",
        off_in_first_argument,
        lambda: patches.test_windows("dilated", "SAME"),
    ),
    "integers": (
        integers,
        "truncated",
        lambda op: lambda x: x + tf.stop_gradient(op(x) - x),
        lambda: integers.test_only_the_float_path_counts("graph"),
    ),
    "reversible": (
        revnet.RevBlock,
        "statistics_kept",
        lambda _: contextlib.nullcontext,
        lambda: reversible.test_inverse_and_backward("channels_last", True, "float32"),
    ),
    "replicas": (
        resnet.SmallResNet,
        "call",
        mean_over_the_shard,
        lambda: replicas.test_synchronized_replicas_equal_the_full_batch((7, 3), "eager"),
    ),
    "empty_batches": (
        layers.GuardedBatchNorm,
        "call",
        lambda _: keras.layers.BatchNormalization.call,
        lambda: empty_batches.test_empty_batches_change_nothing("guarded", "one_device"),
    ),
}


@pytest.mark.parametrize("suite", PLANTS)
def test_a_planted_fault_fails_the_suite(suite, monkeypatch):
    owner, attribute, spoil, test = PLANTS[suite]
    test()
    monkeypatch.setattr(owner, attribute, spoil(getattr(owner, attribute)))
    with pytest.raises(GradientError):
        test()
