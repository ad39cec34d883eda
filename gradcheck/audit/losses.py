"""Losses, and samplers that are differentiable by their parameters."""

from typing import Any

import tensorflow as tf

from gradcheck import array, indices
from gradcheck.audit.declare import MATRIX, POSITIVE, PROBABILITY, SINGLE, VECTOR, like, register_op

raw = tf.raw_ops

nn = tf.nn
LOGITS = array((3, 1, 3))


def ctc(op: Any) -> Any:
    labels = {"labels_indices": [[0, 0]], "labels_values": [1], "sequence_length": [3]}
    return lambda logits: op(inputs=logits, **labels).loss


def gamma_sample(op: Any, **seeding: Any) -> Any:
    """A sample, with the implicit gradient that keeps its quantile fixed as the reference."""

    def sample(alpha: Any) -> Any:
        return op(shape=tf.shape(alpha), alpha=alpha, **seeding)

    def reference(alpha: Any) -> Any:
        x, step_size = tf.stop_gradient(sample(alpha)), 1e-4
        a = tf.stop_gradient(alpha)
        by_alpha = sum(w * tf.math.igamma(a + k * step_size, x) for k, w in ((1, 8), (-1, -8), (2, -1), (-2, 1)))
        density = tf.exp((a - 1) * tf.math.log(x) - x - tf.math.lgamma(a))
        return -alpha * by_alpha / (12 * step_size) / density

    return {"fn": sample, "reference": reference, "compare_values": False, "dtypes": "float64"}


def truncated_normal(mean: Any, deviation: Any) -> Any:
    """Bounds this far out never reject a draw, so the sample is smooth in both."""
    return tf.random.stateless_parameterized_truncated_normal([3], [1, 2], mean, deviation, like(-99, mean), like(99, mean))


register_op("softmax_cross_entropy", lambda a, z: nn.softmax_cross_entropy_with_logits(nn.softmax(a), z), MATRIX, MATRIX)
register_op("sparse_softmax_cross_entropy", nn.sparse_softmax_cross_entropy_with_logits, indices("m", below="n"), MATRIX)
register_op("sigmoid_cross_entropy", nn.sigmoid_cross_entropy_with_logits, PROBABILITY, VECTOR)
register_op("weighted_cross_entropy", nn.weighted_cross_entropy_with_logits, PROBABILITY, VECTOR, 2.0)
register_op("log_poisson_loss", nn.log_poisson_loss, POSITIVE, VECTOR)
register_op("CTCLoss", ctc(raw.CTCLoss), LOGITS)
register_op("ctc_loss_dense", lambda z: nn.ctc_loss([[1]], z, [1], [3]), LOGITS, dtypes=SINGLE, examples=0)

SHAPES = array("n", low=0.5, high=5)
for name, options in {
    "stateless_gamma_v2": gamma_sample(raw.StatelessRandomGammaV2, seed=[1, 2]),
    "stateless_gamma_v3": gamma_sample(raw.StatelessRandomGammaV3, key=[1], counter=[2, 3], alg=1),
}.items():
    register_op(name, options.pop("fn"), SHAPES, **options)
register_op("truncated_normal", truncated_normal, array((), low=-1, high=1), array((), low=0.5, high=2))
