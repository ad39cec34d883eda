"""Sums, products, extremes, scans, sorting and normalisation."""

import tensorflow as tf

from gradcheck import array
from gradcheck.audit.declare import COMPLEX, MATRIX, POSITIVE, SINGLE, VECTOR, register_op, register_ops

raw = tf.raw_ops

for name in ("sum", "mean", "prod", "euclidean_norm", "variance", "std"):
    reduce = getattr(tf.math, f"reduce_{name}")
    register_op(f"reduce_{name}", lambda x, reduce=reduce: reduce(x, 1), MATRIX, dtypes=COMPLEX)
register_ops(tf.math, "reduce_max reduce_min reduce_logsumexp", MATRIX)
register_ops(tf.math, "cumsum cumprod", VECTOR, dtypes=COMPLEX)
register_op("cumsum_exclusive", lambda x: tf.cumsum(x, 1, exclusive=True, reverse=True), MATRIX)
register_op("cumprod_exclusive", lambda x: tf.math.cumprod(x, exclusive=True, reverse=True), VECTOR)
register_op("cumulative_logsumexp", tf.math.cumulative_logsumexp, VECTOR)
register_ops(tf.nn, "softmax log_softmax l2_loss", MATRIX)
register_op("l2_normalize", tf.nn.l2_normalize, VECTOR, dtypes=COMPLEX)
register_op("moments", lambda x: tf.nn.moments(x, [0]), MATRIX)
register_op("weighted_moments", lambda x, w: tf.nn.weighted_moments(x, [0], w), VECTOR, POSITIVE)
register_op("norm", tf.norm, VECTOR, dtypes=COMPLEX)
register_op("norm_1", lambda x: tf.norm(x, 1), VECTOR)
register_op("clip_by_norm", lambda x: tf.clip_by_norm(x, 1.0), VECTOR)
register_op("clip_by_global_norm", lambda x: tf.clip_by_global_norm([x], 1.0)[0], VECTOR)
register_op("sort", tf.sort, VECTOR)
register_op("top_k", lambda x: tf.math.top_k(x, 2).values, array("m 3"))
register_op("approx_top_k", lambda x: tf.math.approx_max_k(x, 2)[0], array((2, 4)), dtypes=SINGLE, backends="xla")
register_op("nth_element", lambda x: raw.NthElement(input=x, n=1), array("m 3"))
register_op("isotonic_regression", lambda x: tf.nn.isotonic_regression(x)[0], MATRIX)
register_op("reduce_max_of_many", lambda x: tf.reduce_max(tf.tile(x, [70_000])), array(1), examples=0)
