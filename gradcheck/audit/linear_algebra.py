"""Products, solves and decompositions."""

from typing import Any

import tensorflow as tf

from gradcheck import array
from gradcheck.audit.declare import COMPLEX, MATRIX, SINGLE, SQUARE, VECTOR, like, register_op, register_ops

raw = tf.raw_ops

linalg = tf.linalg
DEFINITE = array("n n", structure="positive_definite")
SYMMETRIC = array("n n", structure="symmetric")
BATCHES = (array("2 m n"), array("2 n 2"))


def dominant(a: Any) -> Any:
    """Shifts the diagonal, so that a zero matrix stands for a regular one."""
    return a + 5 * tf.eye(tf.shape(a)[-2], tf.shape(a)[-1], dtype=a.dtype)


def eigh_rebuilt(a: Any) -> Any:
    """Eigenvectors are defined up to a phase, which a product of them removes."""
    values, vectors = linalg.eigh(a)
    return tf.matmul(vectors * tf.tanh(values / 4), vectors, adjoint_b=True)


def eig_rebuilt(a: Any) -> Any:
    values, vectors = linalg.eig(a)
    return tf.matmul(vectors * values * values, linalg.inv(vectors))


def qr_signed(a: Any) -> Any:
    """The factors are defined up to signs, which jump where the matrix is already triangular."""
    q, r = linalg.qr(dominant(a))
    signs = tf.cast(tf.sign(tf.math.real(linalg.diag_part(r))), a.dtype)
    return q * signs, r * signs[:, None]


def svd_rebuilt(a: Any) -> Any:
    values, left, right = linalg.svd(a)
    return tf.matmul(left * tf.cast(values**3, a.dtype), right, adjoint_b=True)


def tridiagonal(diagonals: Any) -> Any:
    return diagonals + like([[0], [5], [0]], diagonals)


register_op("matmul", tf.matmul, MATRIX, array("n 2"), dtypes=COMPLEX)
register_op("matmul_adjoint", lambda a, b: tf.matmul(a, b, adjoint_a=True), MATRIX, MATRIX, dtypes=COMPLEX)
register_op("matmul_broadcast", tf.matmul, array("2 m n"), array("n 2"), dtypes=COMPLEX)
register_op("batch_matmul_v1", lambda a, b: raw.BatchMatMul(x=a, y=b), *BATCHES)
register_op("batch_matmul_v3", lambda a, b: raw.BatchMatMulV3(x=a, y=b, Tout=a.dtype), *BATCHES)
register_op("sparse_matmul", lambda a, b: raw.SparseMatMul(a=a, b=b), MATRIX, array("n 2"), dtypes=SINGLE)
register_op("einsum", lambda a, b: tf.einsum("ij,jj->i", a, b), MATRIX, SQUARE, dtypes=COMPLEX)
register_op("tensordot", lambda a, b: tf.tensordot(a, b, 1), MATRIX, VECTOR, dtypes=COMPLEX)
register_op("cross", linalg.cross, array(3), array(3))
register_ops(linalg, "trace det inv", SQUARE, dtypes=COMPLEX)
register_op("slogdet", lambda a: linalg.slogdet(a)[1], SQUARE, dtypes=COMPLEX)
register_ops(linalg, "cholesky logdet sqrtm", DEFINITE, dtypes=COMPLEX)
register_op("expm", linalg.expm, array((2, 2), low=-3, high=3), examples=8)
register_op("pinv", lambda a: linalg.pinv(dominant(a)), array((3, 2)))
register_op("solve", lambda a, b: linalg.solve(dominant(a), b), SQUARE, array("n 2"), dtypes=COMPLEX)
register_op("triangular_solve", lambda a, b: linalg.triangular_solve(dominant(a), b), SQUARE, array("n 2"), dtypes=COMPLEX)
register_op("banded_solve", lambda a, b: linalg.banded_triangular_solve(a + 5, b), array((2, 3)), array((3, 1)), dtypes=COMPLEX)
register_op("lstsq", lambda a, b: linalg.lstsq(dominant(a), b, 0.5), array((3, 2)), array((3, 1)))
register_op(
    "lstsq_op", lambda a, b: raw.MatrixSolveLs(matrix=dominant(a), rhs=b, l2_regularizer=0.5), array((3, 2)), array((3, 1))
)
register_op("cholesky_solve", lambda a, b: linalg.cholesky_solve(linalg.cholesky(a), b), DEFINITE, array("n 1"))
register_op(
    "tridiagonal_solve", lambda d, b: linalg.tridiagonal_solve(tridiagonal(d), b), array((3, 3)), array((3, 1)), dtypes=COMPLEX
)
register_op("tridiagonal_matmul", linalg.tridiagonal_matmul, array((3, 3)), array((3, 1)), dtypes=COMPLEX)
register_op("qr", qr_signed, array((3, 2)), dtypes=COMPLEX)
register_op("eigvalsh", linalg.eigvalsh, SYMMETRIC, dtypes=COMPLEX)
register_op("eigh", eigh_rebuilt, SYMMETRIC, dtypes=COMPLEX)
register_op("eig", eig_rebuilt, array((2, 2)), dtypes=COMPLEX)
register_op("singular_values", lambda a: linalg.svd(a, compute_uv=False), MATRIX, dtypes=COMPLEX)
register_op("svd", svd_rebuilt, array((3, 2)), dtypes=COMPLEX)
register_op("l2_matrix_norm", lambda a: tf.norm(a, 2, (0, 1)), array((2, 2)))
