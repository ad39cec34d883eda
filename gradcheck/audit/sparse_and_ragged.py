"""Sparse and ragged tensors, differentiated by their values."""

from typing import Any

import tensorflow as tf

from gradcheck import array
from gradcheck.audit.declare import COMPLEX, register_op, traced

raw = tf.raw_ops

VALUES, DENSE = array(4), array((3, 3))
PLACES = [[0, 0], [0, 2], [2, 0], [2, 1]]
OTHER_PLACES = [[0, 0], [1, 1], [2, 0], [2, 2]]


def sparse(values: Any, places: Any = PLACES) -> Any:
    return tf.SparseTensor(places, values, (3, 3))


def ragged(values: Any) -> Any:
    return tf.RaggedTensor.from_row_lengths(values, [3, 0, 1])


def csr(values: Any, places: Any = PLACES) -> Any:
    return raw.SparseTensorToCSRSparseMatrix(indices=places, values=values, dense_shape=(3, 3))


def from_csr(matrix: Any, like: Any) -> Any:
    return raw.CSRSparseMatrixToDense(sparse_input=matrix, type=like.dtype)


def csr_round_trip(x: Any) -> Any:
    matrix = raw.DenseToCSRSparseMatrix(dense_input=x, indices=PLACES)
    return raw.CSRSparseMatrixToSparseTensor(sparse_matrix=matrix, type=x.dtype).values


def dense_operand(op: Any) -> Any:
    return lambda v, d: op(sp_indices=PLACES, sp_values=v, sp_shape=(3, 3), dense=d)


register_op("sparse_to_dense", lambda v, rest: tf.sparse.to_dense(sparse(v), rest), VALUES, array(()))
register_op("sparse_add", lambda a, b: tf.sparse.add(sparse(a), sparse(b, OTHER_PLACES)), VALUES, VALUES, dtypes=COMPLEX)
register_op("sparse_add_dense", lambda v, d: tf.sparse.add(sparse(v), d), VALUES, DENSE)
for name in ("Mul", "Div"):
    register_op(f"SparseDenseCwise{name}", dense_operand(getattr(raw, f"SparseDenseCwise{name}")), VALUES, array(3))
for name in ("maximum", "minimum"):
    register_op(
        f"sparse_{name}", lambda a, b, op=name: getattr(tf.sparse, op)(sparse(a), sparse(b, OTHER_PLACES)), VALUES, VALUES
    )
register_op("sparse_dense_matmul", lambda v, d: tf.sparse.sparse_dense_matmul(sparse(v), d), VALUES, array("3 n"), dtypes=COMPLEX)
register_op("sparse_reduce_sum", lambda v: tf.sparse.reduce_sum(sparse(v), 1), VALUES)
register_op("sparse_softmax", lambda v: tf.sparse.softmax(sparse(v)), VALUES)
register_op("sparse_transpose", lambda v: tf.sparse.transpose(sparse(v)), VALUES)
register_op("sparse_slice", lambda v: tf.sparse.slice(sparse(v), [0, 1], [3, 2]), VALUES)
register_op("sparse_fill_empty_rows", lambda v, rest: tf.sparse.fill_empty_rows(sparse(v), rest)[0], VALUES, array(()))
register_op(
    "embedding_lookup_sparse",
    lambda t, w: tf.nn.embedding_lookup_sparse(t, sparse([0, 1, 1, 2]), sparse(w), "sum"),
    DENSE,
    VALUES,
)

register_op("csr_round_trip", csr_round_trip, DENSE)
register_op("csr_transpose", lambda v: from_csr(raw.SparseMatrixTranspose(input=csr(v), type=v.dtype), v), VALUES)
register_op("csr_matmul", lambda v, d: raw.SparseMatrixMatMul(a=csr(v), b=d), VALUES, DENSE, dtypes=COMPLEX)
register_op(
    "csr_sparse_matmul",
    lambda v: from_csr(raw.SparseMatrixSparseMatMul(a=csr(v), b=csr(v + 1, OTHER_PLACES), type=v.dtype), v),
    VALUES,
    backends="graph",
)

register_op("ragged_to_tensor", lambda v, rest: ragged(v).to_tensor(rest), VALUES, array(()))
register_op("ragged_to_sparse", lambda v: ragged(v).to_sparse(), VALUES)
register_op("ragged_gather", lambda v: tf.gather(ragged(v), [2, 0, 0]), VALUES)
register_op("ragged_reduce_mean", lambda v: tf.reduce_mean(ragged(v), 0), VALUES)
register_op("ragged_map_fn", traced(lambda v: tf.map_fn(tf.sin, ragged(v))), VALUES)
register_op(
    "ragged_fill_empty_rows",
    lambda v, rest: raw.RaggedFillEmptyRows(value_rowids=[0, 0, 0, 2], values=v, nrows=3, default_value=rest).output_values,
    VALUES,
    array(()),
)
