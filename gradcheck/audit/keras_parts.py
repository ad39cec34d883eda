"""Keras activations, losses and common layers."""

import functools
from typing import Any

import keras

from gradcheck import array, indices
from gradcheck.audit.declare import IMAGE, MATRIX, POSITIVE, PROBABILITY, VECTOR, like, register_op, register_ops

layers, losses = keras.layers, keras.losses
SEQUENCE, LABELS = array((1, 3, 2)), array("m n", low=0, high=1)
ACTIVATIONS = """
    celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid
    log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign
    sparse_plus sparsemax squareplus tanh tanh_shrink
"""
REGRESSION = "mean_squared_error mean_absolute_error huber log_cosh cosine_similarity"


def register_layer(name: str, kind: Any, spec: Any, *args: Any, training: bool = False, **config: Any) -> None:
    def factory(dtype: str) -> Any:
        layer = kind(*args, dtype=dtype, **config)
        return functools.partial(layer, training=True) if training else layer

    register_op(f"keras_{name}", factory, spec, examples=6)


def self_attention(dtype: str) -> Any:
    layer = layers.MultiHeadAttention(1, 2, dtype=dtype)
    return lambda x: layer(x, x)


register_ops(keras.activations, ACTIVATIONS, VECTOR, prefix="keras_")
register_op("keras_glu", keras.activations.glu, array(4))
register_ops(losses, REGRESSION, VECTOR, VECTOR, prefix="keras_")
register_ops(losses, "mean_squared_logarithmic_error poisson", POSITIVE, POSITIVE, prefix="keras_")
register_ops(losses, "binary_crossentropy binary_focal_crossentropy kl_divergence", PROBABILITY, PROBABILITY, prefix="keras_")
register_op(
    "keras_categorical_crossentropy",
    lambda y, z: losses.categorical_crossentropy(y, keras.activations.softmax(z)),
    LABELS,
    MATRIX,
)
register_op(
    "keras_sparse_crossentropy",
    lambda k, z: losses.sparse_categorical_crossentropy(k, z, from_logits=True),
    indices("m", below="n"),
    MATRIX,
)
for name in ("hinge", "squared_hinge", "categorical_hinge"):
    register_op(f"keras_{name}", lambda z, name=name: getattr(losses, name)(like([1, 0, 0], z), z), array(3))

register_layer("dense", layers.Dense, MATRIX, 2, "tanh")
register_layer("einsum_dense", layers.EinsumDense, SEQUENCE, "abc,cd->abd", (3, 2))
register_layer("embedding", layers.Embedding, indices("k", below=3), 3, 2)
register_layer("conv1d", layers.Conv1D, SEQUENCE, 2, 2, padding="causal")
register_layer("conv2d", layers.Conv2D, IMAGE, 2, 2)
register_layer("conv2d_transpose", layers.Conv2DTranspose, IMAGE, 1, 2)
register_layer("separable_conv2d", layers.SeparableConv2D, IMAGE, 2, 2)
register_layer("max_pooling2d", layers.MaxPooling2D, IMAGE)
register_layer("average_pooling2d", layers.AveragePooling2D, IMAGE, 2)
register_layer("up_sampling2d", layers.UpSampling2D, IMAGE)
register_layer("batch_normalization", layers.BatchNormalization, array((4, 2)), training=True)
register_layer("layer_normalization", layers.LayerNormalization, array((2, 4)))
register_layer("group_normalization", layers.GroupNormalization, SEQUENCE, 2)
register_layer("rms_normalization", layers.RMSNormalization, array((2, 4)))
register_layer("unit_normalization", layers.UnitNormalization, MATRIX)
register_layer("dropout", layers.Dropout, array(8), 0.25, training=True)
register_layer("prelu", layers.PReLU, MATRIX)
register_layer("simple_rnn", layers.SimpleRNN, array((1, 2, 1)), 1)
register_layer("gru", layers.GRU, array((1, 2, 1)), 1)
register_layer("lstm", layers.LSTM, array((1, 2, 1)), 1)
register_op("keras_multi_head_attention", self_attention, array((1, 2, 2)), examples=3)
