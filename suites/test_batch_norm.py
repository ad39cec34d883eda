"""Batch norm: the fused op, the Keras layer and a hand-written layer."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures import batch_norm_reference as reference
from gradcheck.fixtures import layers, references

import gradcheck

from .support import BACKENDS, expect_pass, expect_values, gradients, known_fault, run, uniform

SHAPES = {
    "NHWC": (2, 3, 2, 2),
    "NCHW": (2, 2, 3, 2),
    "NDHWC": (2, 1, 3, 2, 2),
    "NCDHW": (2, 2, 1, 3, 2),
}
SCALE, OFFSET, MEAN, VARIANCE = uniform(4, 2, low=0.25)

each_format = pytest.mark.parametrize("layout", SHAPES)
each_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
each_phase = pytest.mark.parametrize("phase", ["training", "inference"])
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def channel_axis(layout):
    return layout.index("C")


def fused(phase, layout="NHWC", factor=1.0, outputs=0):
    options = {"mean": MEAN, "variance": VARIANCE, "exponential_avg_factor": factor}

    def fused_batch_norm(x, scale, offset):
        training = phase == "training"
        return layers.fused_all(
            x, scale, offset, is_training=training, data_format=layout, **options
        )[outputs]

    return fused_batch_norm


def policy(dtype):
    return f"mixed_{dtype}" if dtype.endswith("16") else dtype


@each_backend
@each_phase
@each_format
def test_fused_gradients(layout, phase, backend):
    args = uniform(*SHAPES[layout]), SCALE, OFFSET
    expect_pass(gradcheck.check(fused(phase, layout), args, backend=backend))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each_phase
@each_format
def test_fused_gradients_in_16_bits(layout, phase, dtype):
    args = uniform(*SHAPES[layout]), SCALE, OFFSET
    expect_pass(gradcheck.check_precision(fused(phase, layout), args, dtype=dtype, narrow=["x"]))


@pytest.mark.parametrize("factor", [1.0, 0.6])
@each_dtype
@each_phase
def test_fused_second_order(phase, dtype, factor):
    """The upstream gradient is one of the inputs."""
    layout = "NHWC" if factor == 1 else "NCHW"
    args = uniform(*SHAPES[layout], dtype=dtype), SCALE, OFFSET
    expect_pass(gradcheck.check(fused(phase, layout, factor), args, order=2))


@each_phase
def test_fused_forward_mode(phase):
    args = uniform(*SHAPES["NHWC"]), SCALE, OFFSET
    expect_pass(gradcheck.check(fused(phase), args, modes=["forward"]))


@each_dtype
@each_format
def test_fused_inference_values(layout, dtype):
    x = uniform(*SHAPES[layout], dtype=dtype)
    expected = reference.normalize(x, SCALE, OFFSET, MEAN, VARIANCE, channel_axis(layout))
    y = layers.fused_inference(x, SCALE, OFFSET, MEAN, VARIANCE, data_format=layout)
    expect_values(
        "fused_batch_norm",
        [y, fused("inference", layout, 0.6)(x, SCALE, OFFSET)],
        [expected, expected],
    )


@each_dtype
@each_format
def test_fused_training_values(layout, dtype):
    """The output uses the biased variance, and the op returns the unbiased one."""
    x, axis = uniform(*SHAPES[layout], dtype=dtype), channel_axis(layout)
    y = reference.normalize(x, SCALE, OFFSET, *reference.moments(x, axis), axis)
    found = [
        layers.fused_training(x, SCALE, OFFSET, data_format=layout),
        *layers.fused_all(x, SCALE, OFFSET, data_format=layout),
    ]
    expect_values("fused_batch_norm", found, [y, y, *reference.moments(x, axis, unbiased=True)])


def test_fused_variance_of_one_example_is_zero():
    expect_values(
        "fused_batch_norm", layers.fused_all(uniform(1, 1, 1, 2), SCALE, OFFSET)[2], np.zeros(2)
    )


@pytest.mark.parametrize("factor", [0.0, 0.6, 1.0, 1.01])
def test_fused_moving_averages(factor):
    """The factor weighs the batch; at 1 no old values are needed."""
    x = uniform(*SHAPES["NHWC"])
    old = {} if factor == 1 else {"mean": MEAN, "variance": VARIANCE}
    found = layers.fused_all(x, SCALE, OFFSET, exponential_avg_factor=factor, **old)[1:]
    batch = np.array(reference.moments(x, unbiased=True))
    expect_values(
        "fused_batch_norm", found, list((1 - factor) * np.array([MEAN, VARIANCE]) + factor * batch)
    )


@each_dtype
@each_format
def test_fused_gradients_equal_the_closed_form(layout, dtype):
    x, dy = (uniform(*SHAPES[layout], dtype=dtype, seed=seed) for seed in (1, 2))
    found = gradients("eager", fused("training", layout), (x, SCALE, OFFSET), dy)
    expect_values(
        "fused_batch_norm", found, reference.training_gradients(x, SCALE, dy, channel_axis(layout))
    )


@known_fault("the batch mean and variance that the fused op returns have zero gradients")
def test_fused_statistics_gradients():
    statistics = fused("training", outputs=slice(1, 3))
    expect_pass(gradcheck.check(statistics, (uniform(*SHAPES["NHWC"]), SCALE, OFFSET), wrt=["x"]))


@known_fault("in inference the fused op gives no gradient to its mean and variance")
def test_fused_gradients_to_given_statistics():
    args = uniform(*SHAPES["NHWC"]), SCALE, OFFSET, MEAN, VARIANCE
    expect_pass(gradcheck.check(layers.fused_inference, args))


@known_fault("under XLA the fused op loses its variance to cancellation when the mean is large")
def test_fused_backends_agree_on_an_offset():
    args = uniform(4, 4, 4, 2) + 100, SCALE, OFFSET
    expect_pass(gradcheck.check_backends(fused("training"), args))


EMPTY, THREE = np.zeros(0, np.float32), np.ones(3, np.float32)
BLEND, INFERENCE = {"exponential_avg_factor": 0.5}, {"is_training": False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": THREE}, "scale"),
        ({"offset": THREE}, "offset"),
        ({"mean": EMPTY, **INFERENCE}, "When is_training=false, mean"),
        ({"variance": EMPTY, **INFERENCE}, "When is_training=false, variance"),
        ({"mean": EMPTY, **BLEND}, "When exponential_avg_factor != 1, mean"),
        ({"variance": EMPTY, **BLEND}, "When exponential_avg_factor != 1, variance"),
    ],
    ids=["scale", "offset", "mean", "variance", "blended_mean", "blended_variance"],
)
def test_fused_rejects_wrong_sizes(change, message):
    arguments = {"scale": SCALE, "offset": OFFSET, "mean": MEAN, "variance": VARIANCE, **change}
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=f"{message} must have the same number"
    ):
        layers.fused_all(uniform(2, 2, 2, 2), **arguments)


@each_dtype
@each_phase
@pytest.mark.parametrize("batch", [2, 64])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_fused_is_deterministic(layout, batch, phase, dtype):
    """With all three outputs, and with the first alone."""
    args = (
        uniform(*((batch, 9, 9, 2) if layout == "NHWC" else (batch, 2, 9, 9)), dtype=dtype),
        SCALE,
        OFFSET,
    )
    expect_pass(gradcheck.check_determinism(fused(phase, layout, 1.01, slice(3)), args))
    expect_pass(gradcheck.check_determinism(fused(phase, layout, 0.99), args))


def test_fused_backward_repeats_on_a_persistent_tape():
    sources = [tf.constant(array) for array in (uniform(64, 9, 9, 2), SCALE, OFFSET)]
    with gradcheck.AbstractGradientTape(persistent=True) as tape:
        tape.watch(sources)
        y = fused("training", factor=0.99)(*sources)
    runs = [tape.gradient(y, sources, uniform(*y.shape, seed=2)) for _ in range(5)]
    bits = [[gradient.numpy().view(np.uint32) for gradient in found] for found in runs]
    expect_values("fused_batch_norm", bits[1:], bits[:1] * 4)


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
def test_deterministic_inference_backward_is_refused_on_a_gpu():
    args = uniform(*SHAPES["NHWC"]), SCALE, OFFSET, MEAN, VARIANCE
    result = gradcheck.check_determinism(layers.fused_inference, args, fresh_process=True)
    assert result.reason_code == "unsupported" and "UnimplementedError" in result.reason


@each_backend
def test_fixed_example(backend):
    x = np.repeat(np.arange(5, 16, 2, dtype=np.float32), 2).reshape(1, 1, 6, 2)
    scale, offset, mean, variance = np.float32([[4, 5], [2, 3], [10, 10], [14, 14]])

    def forward(x):
        y, *statistics = layers.fused_all(x, scale, offset)
        frozen = layers.fused_inference(x, scale, offset, mean, variance)
        return tf.nn.relu(y), *statistics, tf.nn.relu(frozen)

    y = reference.normalize(x, scale, offset, mean, variance * 5 / 6)
    frozen = reference.normalize(x, scale, offset, mean, variance)
    found = [*run(backend, forward, x), *gradients(backend, lambda x: forward(x)[0], [x])]
    dx = reference.training_gradients(x, scale, y > 0)[0]
    expect_values(
        "fused_batch_norm", found, [y.clip(0), mean, variance, frozen.clip(0), dx], backend=backend
    )


def test_five_dimensional_inference_with_relu():
    x, (scale, offset, mean, variance) = uniform(2, 3, 2, 2, 3), uniform(4, 3)

    def batch_norm_relu(x):
        return tf.nn.relu(
            layers.fused_inference(x, scale, -offset, mean, variance, data_format="NCDHW")
        )

    expected = reference.normalize(x, scale, -offset, mean, variance, axis=1).clip(0)
    expect_values(
        "batch_norm_relu", run("function", batch_norm_relu, x), expected, backend="function"
    )
    expect_pass(gradcheck.check_backends(batch_norm_relu, x))


def pooled_block(layout):
    def batch_norm_conv_pool(x, kernel, bias):
        y = layers.fused_inference(x, SCALE, OFFSET, MEAN, VARIANCE, data_format=layout)
        y = tf.nn.bias_add(tf.nn.conv2d(y, kernel, 2, "SAME", layout), bias, layout)
        return tf.squeeze(tf.nn.max_pool2d(tf.identity(tf.nn.relu(y)), 2, 2, "VALID", layout))

    return batch_norm_conv_pool


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_compiled_block_agrees_with_eager(layout, backend):
    """Eager channels-first pooling has no gradient on a CPU, so channels-last stands in."""
    x, kernel, bias = uniform(5, 8, 8, 2), uniform(1, 1, 2, 6, low=-1), uniform(6, low=-1)
    normalized = reference.normalize(x, SCALE, OFFSET, MEAN, VARIANCE)
    y = references.max_pool((references.conv2d(normalized, kernel, 2, "SAME") + bias).clip(0))
    dy = uniform(5, 2, 2, 6, seed=2)
    dx, *to_weights = gradients("eager", pooled_block("NHWC"), (x, kernel, bias), dy)
    if layout == "NCHW":
        x, y, dy, dx = (np.moveaxis(array, -1, 1) for array in (x, y, dy, dx))
    try:
        found = run(backend, pooled_block(layout), x, kernel, bias)
        found = [found, *gradients(backend, pooled_block(layout), (x, kernel, bias), dy)]
    except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError) as error:
        if layout == "NHWC" or "NHWC" not in error.message:
            raise
        pytest.skip("without oneDNN, a CPU has no channels-first convolution")
    expect_values("batch_norm_conv_pool", found, [y, dx, *to_weights], backend=backend)


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
def test_convolution_and_batch_norm_on_unknown_shapes(activation):
    x, kernel = uniform(2, 4, 4, 3, low=-3, high=3), uniform(3, 3, 3, 2, low=-1)

    @tf.function(input_signature=[tf.TensorSpec(None)] * 2, autograph=False)
    def conv_batch_norm(x, kernel):
        y = tf.nn.conv2d(x, kernel, 1, "SAME")
        y = layers.fused_inference(y, SCALE, OFFSET, MEAN, VARIANCE, epsilon=0.02)
        return getattr(tf.nn, activation)(y)

    y = references.conv2d(x, kernel, 1, "SAME")
    y = reference.normalize(y, SCALE, OFFSET, MEAN, VARIANCE, epsilon=0.02)
    expected = {"relu": y.clip(0), "relu6": y.clip(0, 6), "leaky_relu": np.maximum(y, 0.2 * y)}
    expect_values(
        "conv_batch_norm", conv_batch_norm(x, kernel), expected[activation], backend="function"
    )
    expect_pass(gradcheck.check(conv_batch_norm, (x, kernel)))


def keras_layer(layout="NHWC", dtype="float32"):
    return keras.layers.BatchNormalization(channel_axis(layout), momentum=0.9, dtype=policy(dtype))


@each_dtype
@each_phase
@each_format
def test_keras_gradients(layout, phase, dtype):
    x, kwargs = uniform(*SHAPES[layout], dtype=dtype), {"training": phase == "training"}
    expect_pass(gradcheck.check(keras_layer(layout, dtype), x, kwargs=kwargs, exhaustive=False))


@each_format
def test_keras_values_and_moving_averages(layout):
    """Keras averages the biased variance, and its momentum weighs the old value."""
    x, layer, axis = uniform(*SHAPES[layout]), keras_layer(layout), channel_axis(layout)
    mean, variance = reference.moments(x, axis)
    moving = [0.1 * mean, 0.9 + 0.1 * variance]
    found = [layer(x, training=True), layer.moving_mean, layer.moving_variance, layer(x)]
    y, frozen = (reference.normalize(x, 1, 0, *pair, axis) for pair in ((mean, variance), moving))
    expect_values("BatchNormalization", found, [y, *moving, frozen])


STOPPED_MEAN = known_fault(
    "tf.nn.moments stops the gradient of the mean, which drops a second-order term",
    versions="TensorFlow 2.20",
)
BEFORE_2_22 = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)


@pytest.mark.parametrize(
    ("kind", "phase"),
    [
        pytest.param("keras", "training", marks=[STOPPED_MEAN] if BEFORE_2_22 else []),
        ("keras", "inference"),
        *itertools.product(["fused_by_hand", "manual_by_hand"], ["training", "inference"]),
    ],
)
def test_layers_to_second_order_on_every_backend(kind, phase):
    layer = keras_layer() if kind == "keras" else layers.HandWrittenBatchNorm()
    x, kwargs = (
        uniform(*(6, 2) if kind == "manual_by_hand" else SHAPES["NHWC"]),
        {"training": phase == "training"},
    )
    expect_pass(gradcheck.check(layer, x, kwargs=kwargs, order=2, exhaustive=False))
    expect_pass(gradcheck.check_backends(layer, x, kwargs=kwargs))
    expect_pass(gradcheck.check_determinism(layer, x, kwargs=kwargs))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(6, 2), SHAPES["NHWC"]], ids=["manual", "fused"])
def test_hand_written_layer_in_16_bits(shape, dtype):
    layer = layers.HandWrittenBatchNorm(dtype=policy(dtype))
    expect_pass(
        gradcheck.check_precision(layer, uniform(*shape), dtype=dtype, kwargs={"training": True})
    )


@pytest.mark.parametrize("blend", [True, False], ids=["blend", "subtract"])
@pytest.mark.parametrize("shape", [(6, 2), SHAPES["NHWC"]], ids=["manual", "fused"])
def test_hand_written_values_and_moving_averages(shape, blend):
    """Both forms of the average give the same values."""
    layer = functools.partial(layers.HandWrittenBatchNorm(blend=blend), training=True)
    averages = np.array([np.zeros(2), np.ones(2)])
    for seed in range(3):
        x = uniform(*shape, seed=seed)
        mean, unbiased = reference.moments(x, unbiased=True)
        averages = 0.9 * averages + 0.1 * np.array([mean, (unbiased + reference.EPSILON) ** -0.5])
        y = layer(x)
    expected = reference.normalize(x, 1, 0, *reference.moments(x, unbiased=len(shape) != 4))
    found = [y, layer.func.mean, layer.func.inverse_deviation, layer.func(x)]
    expect_values(
        "HandWrittenBatchNorm", found, [expected, *averages, (x - averages[0]) * averages[1]]
    )
