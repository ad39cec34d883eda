"""Every Keras activation and loss, and the Keras ops with a fault of their own."""

from typing import Any

import keras

from gradcheck import array, indices
from gradcheck.audit.declare import MATRIX, POSITIVE, PROBABILITY, VECTOR, register_op, register_ops

losses = keras.losses
LABELS = array("m n", low=0, high=1)
ACTIVATIONS = """
    celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid
    log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign
    linear sparse_plus sparse_sigmoid sparsemax squareplus tanh tanh_shrink
"""
REGRESSION = "mean_squared_error mean_absolute_error huber log_cosh cosine_similarity"


def like(value: Any, x: Any) -> Any:
    return keras.ops.convert_to_tensor(value, keras.backend.standardize_dtype(x.dtype))


register_ops(keras.activations, ACTIVATIONS, VECTOR, prefix="keras_")
register_ops(keras.ops, "fmod", VECTOR, array("n", low=0.5), prefix="keras_")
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
register_op("keras_threshold", keras.activations.threshold, VECTOR, 0.5, -1.0)
register_ops(losses, "mean_absolute_percentage_error dice tversky", array("m n", low=0.1), array("m n", low=0.1), prefix="keras_")
register_op(
    "keras_categorical_focal_crossentropy",
    lambda z: losses.categorical_focal_crossentropy(like([[0, 1, 0]], z), z, from_logits=True),
    array((1, 3)),
)
if hasattr(losses, "sparse_categorical_focal_crossentropy"):
    register_op(
        "keras_sparse_categorical_focal_crossentropy",
        lambda z: losses.sparse_categorical_focal_crossentropy([1], z, from_logits=True),
        array((1, 3)),
    )
for gamma in (0.0, 0.5):
    register_op(
        f"keras_BinaryFocalCrossentropy_gamma_{gamma:g}",
        lambda z, gamma=gamma: losses.BinaryFocalCrossentropy(gamma=gamma, from_logits=True)(like([1, 0], z), z),
        array(2),
        dtypes="float32",
    )
register_op(
    "keras_categorical_generalized_cross_entropy",
    lambda p: losses.categorical_generalized_cross_entropy(keras.ops.array([1]), p, 0.5),
    array((1, 3), low=0.05, high=1),
)
register_op("keras_circle", lambda z: losses.circle(keras.ops.array([0, 0, 1]), z), array((3, 2), structure="unit"), examples=0)
register_op("keras_ctc", lambda z: losses.ctc(keras.ops.array([[1]]), z), array((1, 3, 3)), dtypes="float32", examples=0)
