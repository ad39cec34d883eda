"""Ops that move entries: slices, gathers, scatters, pads and diagonals."""

from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import array, indices, mask
from gradcheck.audit.declare import COMPLEX, MATRIX, SQUARE, VECTOR, register_op, register_ops, traced

raw = tf.raw_ops

BLOCKS, ROWS, UPDATES = array((1, 2, 2, 4)), indices("k 1", below="m"), array("k n")
BAND: dict[str, Any] = {"k": (-1, 0), "padding_value": 0}

register_ops(tf, "identity transpose squeeze unstack", MATRIX, dtypes=COMPLEX)
register_op("adjoint", tf.linalg.adjoint, MATRIX, dtypes=COMPLEX)
register_op("identity_n", lambda x, y: tf.identity_n([x, y]), VECTOR, MATRIX)
register_op("reshape", lambda x: tf.reshape(x, [-1]), MATRIX)
register_op("expand_dims", lambda x: tf.expand_dims(x, 1), VECTOR)
register_op("broadcast_to", lambda x: tf.broadcast_to(x, (2, 3, 2)), array((3, 1)), dtypes=COMPLEX)
register_op("fill", lambda x: tf.fill((2, 3), x), array(()))
register_op("tile", lambda x: tf.tile(x, (2, 2)), MATRIX, dtypes=COMPLEX)
register_op("repeat", lambda x: tf.repeat(x, [2, 0, 1]), array(3))
register_op("concat", lambda x, y: tf.concat([x, y, x], -1), MATRIX, array("m 2"))
register_op("concat_v1", lambda x, y: raw.Concat(concat_dim=0, values=[x, y]), VECTOR, array("m"))
register_op("stack", lambda x, y: tf.stack([x, y], 1), VECTOR, VECTOR)
register_op("split", lambda x: tf.split(x, 2, 1), array("m 4"))
register_op("split_v", lambda x: tf.split(x, [1, 3], 1), array("m 4"))
register_op("slice", lambda x: tf.slice(x, [1, 0], [-1, 1]), MATRIX)
register_op("strided_slice", lambda x: x[::-2, None, 1:], MATRIX, dtypes=COMPLEX)
register_op("StridedSliceGrad", lambda dy: raw.StridedSliceGrad(shape=[5], begin=[0], end=[5], strides=[2], dy=dy), array(3))
register_op(
    "strided_slice_update",
    lambda x, y: raw.TensorStridedSliceUpdate(input=x, begin=[0], end=[4], strides=[2], value=y),
    array(4),
    array(2),
)
register_op("reverse", lambda x: tf.reverse(x, [1]), MATRIX)
register_op("reverse_v1", lambda x: raw.Reverse(tensor=x, dims=[True, False]), MATRIX)
register_op("reverse_sequence", lambda x: tf.reverse_sequence(x, [2, 3], 1, 0), array((2, 3)))
register_op("roll", lambda x: tf.roll(x, 2, 1), MATRIX)
register_op("pad", lambda x: tf.pad(x, [[1, 2]]), VECTOR)
register_op("pad_constant", lambda x, value: tf.pad(x, [[1, 2]], constant_values=value), VECTOR, array(()))
register_op("pad_reflect", lambda x: tf.pad(x, [[1, 2]], "REFLECT"), array(4))
register_op("pad_symmetric", lambda x: tf.pad(x, [[1, 2]], "SYMMETRIC"), array(4))
register_op("MirrorPadGrad", lambda dy: raw.MirrorPadGrad(input=dy, paddings=[[1, 1]], mode="REFLECT"), array(5))
register_op("boolean_mask", tf.boolean_mask, MATRIX, mask("m"))
register_op("one_hot_values", lambda on, off: tf.one_hot([0, 2], 3, on, off), array(()), array(()))

register_op("gather", tf.gather, MATRIX, indices("k", below="m"), dtypes=COMPLEX)
register_op("gather_batched", lambda x, k: tf.gather(x, k, batch_dims=1), MATRIX, indices("m k", below="n"))
register_op("gather_v1", lambda x, k: raw.Gather(params=x, indices=k), MATRIX, indices("k", below="m"))
register_op("gather_nd", tf.gather_nd, MATRIX, ROWS, dtypes=COMPLEX)
register_op("scatter_nd", lambda k, u: tf.scatter_nd(k, u, [4]), indices("k 1", below=4), array("k"), dtypes=COMPLEX)
for name in ("add", "sub", "update", "min", "max"):
    register_ops(tf, f"tensor_scatter_nd_{name}", MATRIX, ROWS, UPDATES)
register_op(
    "scatter_nd_non_aliasing_add",
    lambda x, k, u: raw.ScatterNdNonAliasingAdd(input=x, indices=k, updates=u),
    MATRIX,
    ROWS,
    UPDATES,
)
register_op("dynamic_partition", lambda x, k: tf.dynamic_partition(x, k, 3), VECTOR, indices("n", below=3))
register_op("dynamic_stitch", lambda x, y: tf.dynamic_stitch([[0, 1], [1, 2]], [x, y]), array(2), array(2))
register_op(
    "parallel_dynamic_stitch", lambda x, y: raw.ParallelDynamicStitch(indices=[[0, 3], [1, 2]], data=[x, y]), array(2), array(2)
)

register_op("tensor_diag", tf.linalg.tensor_diag, VECTOR)
register_op("tensor_diag_part", tf.linalg.tensor_diag_part, SQUARE)
register_op("band_part", lambda x: tf.linalg.band_part(x, 1, 0), MATRIX, dtypes=COMPLEX)
register_op("diag", lambda x: tf.linalg.diag(x, k=1), VECTOR)
register_op("diag_part", lambda x: tf.linalg.diag_part(x, **BAND), array((3, 3)))
register_op("set_diag", tf.linalg.set_diag, SQUARE, VECTOR)
register_op("diag_v1", lambda x: raw.MatrixDiag(diagonal=x), VECTOR)
register_op("diag_v2", lambda x: raw.MatrixDiagV2(diagonal=x, k=1, num_rows=-1, num_cols=-1, padding_value=0), VECTOR)
register_op("diag_part_v1", lambda x: raw.MatrixDiagPart(input=x), MATRIX)
register_op("diag_part_v2", lambda x: raw.MatrixDiagPartV2(input=x, **BAND), array((3, 3)))
register_op("set_diag_v1", lambda x, d: raw.MatrixSetDiag(input=x, diagonal=d), SQUARE, VECTOR)
register_op("set_diag_v2", lambda x, d: raw.MatrixSetDiagV2(input=x, diagonal=d, k=0), SQUARE, VECTOR)

register_op("space_to_depth", lambda x: tf.nn.space_to_depth(x, 2), BLOCKS)
register_op("depth_to_space", lambda x: tf.nn.depth_to_space(x, 2), BLOCKS)
register_op("space_to_batch", lambda x: tf.space_to_batch(x, [2], [[1, 0]]), array((1, 3, 2)))
register_op("batch_to_space", lambda x: tf.batch_to_space(x, [2], [[1, 0]]), array((2, 2, 2)))
register_op("space_to_batch_v1", lambda x: raw.SpaceToBatch(input=x, paddings=[[0, 0]] * 2, block_size=2), array((1, 2, 2, 1)))
register_op("batch_to_space_v1", lambda x: raw.BatchToSpace(input=x, crops=[[0, 0]] * 2, block_size=2), array((4, 1, 1, 1)))

register_op("ensure_shape", lambda x: tf.ensure_shape(x, [None]), VECTOR)
register_op("check_numerics", lambda x: tf.debugging.check_numerics(x, "x"), VECTOR)
register_op("check_numerics_v2", lambda x: raw.CheckNumericsV2(tensor=x, message="x"), VECTOR)
register_op("placeholder_with_default", traced(lambda x: raw.PlaceholderWithDefault(input=x, shape=[3])), array(3))
register_op("print", lambda x: raw.Print(input=x, data=[x], first_n=0), VECTOR)
register_op("debug_identity", lambda x: raw.DebugIdentityV2(input=x), VECTOR)


def embedding(dtype: Any) -> Any:
    table = tf.Variable(np.arange(6.0).reshape(3, 2) - 2, dtype=dtype)
    return lambda k: tf.gather(table, k) * table.gather_nd(k[:, None]) + tf.reduce_sum(table)


register_op("variable_reads", embedding, indices("k", below=3))
