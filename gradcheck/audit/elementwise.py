"""Functions of one entry at a time."""

import tensorflow as tf

from gradcheck import array, mask
from gradcheck.audit.declare import COMPLEX, POSITIVE, PROBABILITY, UNIT, VECTOR, like, register_op, register_ops, traced

raw = tf.raw_ops

PAIR = (array("m n"), array("m|1 n"))
tnp = tf.experimental.numpy

register_ops(tf.math, "negative square exp expm1 sin cos tan sinh cosh tanh", VECTOR, dtypes=COMPLEX)
register_ops(tf.math, "asin acos atan asinh atanh log1p", UNIT, dtypes=COMPLEX)
register_ops(tf.math, "sigmoid reciprocal abs sign conj real imag angle", VECTOR, dtypes=COMPLEX)
register_ops(tf.math, "sqrt rsqrt log", POSITIVE, dtypes=COMPLEX)
register_op("acosh", tf.acosh, array("n", low=1), dtypes=COMPLEX)
register_ops(tf.math, "erf erfc lgamma digamma log_sigmoid floor ceil round rint", VECTOR)
register_ops(tf.math, "erfinv ndtri erfcinv", PROBABILITY)
register_ops(tf.math.special, "bessel_i0 bessel_i0e bessel_i1 bessel_i1e bessel_j0", VECTOR)
register_ops(tf.math.special, "bessel_j1 dawsn", VECTOR)
# Far out the values are rounded off to 0.5, though the gradient stays right.
register_ops(tf.math.special, "fresnel_cos fresnel_sin", array("n", low=-100, high=100))
register_ops(tf.math.special, "bessel_k0 bessel_k0e bessel_k1 bessel_k1e bessel_y0", POSITIVE)
register_ops(tf.math.special, "bessel_y1 expint spence", POSITIVE)
register_op("silu_vector_beta", tf.nn.silu, array("m n"), VECTOR)
register_ops(tf.nn, "relu relu6 elu selu leaky_relu softplus softsign gelu silu", VECTOR)
register_op("inv_op", lambda x: raw.Inv(x=x), VECTOR, dtypes=COMPLEX)
register_op("cast", lambda x: tf.cast(x, tf.float64), VECTOR)
register_op("complex", tf.complex, VECTOR, VECTOR)

register_ops(tf.math, "add subtract multiply divide squared_difference", *PAIR, dtypes=COMPLEX)
register_ops(tf.math, "divide_no_nan multiply_no_nan xdivy", *PAIR, dtypes=COMPLEX)
register_ops(tf.math, "maximum minimum atan2 floormod floordiv", *PAIR)
register_ops(tf.math, "xlogy xlog1py", VECTOR, POSITIVE, dtypes=COMPLEX)
register_op("pow", tf.pow, POSITIVE, VECTOR, dtypes=COMPLEX)
register_op("integer_pow", lambda x: x**3 + x**2 + x**1, VECTOR)
register_op("complex_square", lambda x: x**2, VECTOR, dtypes="complex128")
register_op("add_v1", lambda x, y: raw.Add(x=x, y=y), *PAIR)
register_op("div_op", lambda x, y: raw.Div(x=x, y=y), *PAIR, dtypes=COMPLEX)
register_op("truncate_div", lambda x, y: raw.TruncateDiv(x=x, y=y), *PAIR)
register_op("nextafter", tf.math.nextafter, VECTOR, VECTOR)
register_op("add_n", lambda x, y: tf.add_n([x, y, x]), VECTOR, VECTOR, dtypes=COMPLEX)
register_op("accumulate_n", traced(lambda x: raw.AccumulateNV2(inputs=[x, x], shape=[3])), array(3))
register_op("where", tf.where, mask("m n"), *PAIR, dtypes=COMPLEX)
register_op("select", tf.compat.v1.where, mask("n"), VECTOR, VECTOR)
register_op("clip_by_value", lambda x: tf.clip_by_value(x, -1, 1), VECTOR)
register_op("clip_op", lambda x, low: raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=low + 1), VECTOR, VECTOR)

register_ops(tf.math, "igamma igammac", POSITIVE, POSITIVE)
register_op("zeta", tf.math.zeta, array("n", low=1), POSITIVE)
register_op("polygamma", lambda x: tf.math.polygamma(like(2, x), x), POSITIVE)
register_op("betainc", tf.math.betainc, POSITIVE, POSITIVE, PROBABILITY)
register_op("lbeta", tf.math.lbeta, array("m n", low=0))
register_op("polyval", lambda a, b, x: tf.math.polyval([a, b, a], x), VECTOR, VECTOR, VECTOR)
register_ops(tnp, "logaddexp logaddexp2 hypot", VECTOR, VECTOR, prefix="tnp_")
register_ops(tnp, "sinc cbrt", VECTOR, prefix="tnp_")
register_op("tnp_vander", lambda x: tnp.vander(x, 3), VECTOR)

# The ops that first derivatives are made of have gradients of their own.
for name in ("SigmoidGrad", "TanhGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"):
    register_op(name, lambda y, dy, op=name: getattr(raw, op)(y=y, dy=dy), VECTOR, VECTOR, dtypes=COMPLEX)
for name in ("ReluGrad", "Relu6Grad", "LeakyReluGrad", "SoftplusGrad", "SoftsignGrad"):
    register_op(name, lambda dy, x, op=name: getattr(raw, op)(gradients=dy, features=x), VECTOR, VECTOR)
for name in ("EluGrad", "SeluGrad"):
    register_op(name, lambda dy, y, op=name: getattr(raw, op)(gradients=dy, outputs=y), VECTOR, VECTOR)
