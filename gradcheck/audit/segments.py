"""Reductions over segments."""

from typing import Any

import tensorflow as tf

from gradcheck import KnownFault, array, indices
from gradcheck.audit.declare import COMPLEX, register_op, register_ops

SORTED, IDS = indices("m", below=3, ordered=True), indices("m", below=3)
PICKS, GROUPS = indices("k", below="m"), indices("k", below=3, ordered=True)
DATA = array("m 2")
# It has a script and no case: the memory may happen to hold zeros, and two audits would differ.
UNINITIALISED = KnownFault(
    "with no indices, the gradient is uninitialised memory", versions="TensorFlow 2.22", fault_class="wrong"
)


def never_empty(reduce: Any, segments: int | None = None) -> Any:
    return lambda data, picks, groups: reduce(data, tf.pad(picks, [[1, 0]]), tf.pad(groups, [[1, 0]]), num_segments=segments)


register_ops(tf.math, "segment_sum segment_mean segment_prod", DATA, SORTED, dtypes=COMPLEX)
register_ops(tf.math, "segment_max segment_min", DATA, SORTED)
for name in ("sum", "prod"):
    register_op(f"unsorted_segment_{name}", getattr(tf.math, f"unsorted_segment_{name}"), DATA, IDS, 3, dtypes=COMPLEX)
for name in ("max", "min", "mean", "sqrt_n"):
    register_op(f"unsorted_segment_{name}", getattr(tf.math, f"unsorted_segment_{name}"), DATA, IDS, 3)
for name in ("sum", "mean", "sqrt_n"):
    reduce = getattr(tf.sparse, f"segment_{name}")
    register_op(f"sparse_segment_{name}", never_empty(reduce), DATA, PICKS, GROUPS)
    register_op(f"sparse_segment_{name}_sized", never_empty(reduce, 4), DATA, PICKS, GROUPS)
register_op("bincount_weights", lambda w, k: tf.math.bincount(k, w, minlength=3), array("m"), IDS)
