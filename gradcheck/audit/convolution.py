"""Convolution, pooling, batch norm and recurrent cells."""

from typing import Any

import tensorflow as tf

from gradcheck import array
from gradcheck.adapters.tensorflow.private import onednn_is_on
from gradcheck.audit.declare import COMPLEX, IMAGE, MATRIX, POSITIVE, REAL, SINGLE, VECTOR, VOLUME, register_op

raw = tf.raw_ops

nn, v1 = tf.nn, tf.compat.v1.nn
FILTER, FILTER_3D = array((2, 2, 1, 2)), array((1, 2, 2, 1, 1))
SMALL, CHANNELS, POOLED = array((1, 2, 2, 2)), array(2), array((1, 2, 3, 1))
ONES: dict[str, Any] = {"strides": [1, 1, 1, 1], "padding": "VALID"}
ONES_3D: dict[str, Any] = {"strides": [1, 1, 1, 1, 1], "padding": "VALID"}
WINDOW: dict[str, Any] = {"ksize": [1, 2, 2, 1], **ONES}


def gradient_of(fn: Any, times: int = 1) -> Any:
    """The backward pass as a function, which reaches the gradients of gradient ops."""

    def backward(x: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(fn(x)))
        return tape.gradient(loss, x)

    return backward if times == 1 else gradient_of(backward, times - 1)


def fused(op: Any, training: bool) -> Any:
    def batch_norm(x: Any, scale: Any = (1.5, 0.5), offset: Any = (0.0, 1.0)) -> Any:
        given = {"mean": [0.5, -1.0], "variance": [2.0, 0.5], "is_training": training}
        return op(x=x, scale=scale, offset=offset, epsilon=0.1, **given)[0]

    return batch_norm


def block_lstm(op: Any) -> Any:
    def cell(x: Any, state: Any, w: Any, b: Any) -> Any:
        peepholes = dict.fromkeys(("wci", "wcf", "wco"), b[:1])
        return op(seq_len_max=2, x=x, cs_prev=state, h_prev=state, w=w, b=b, cell_clip=-1, **peepholes).h

    return cell


register_op("conv1d", lambda x, w: nn.conv1d(x, w, 2, "SAME"), array((1, 5, 1)), array((2, 1, 2)))
register_op("conv2d", lambda x, w: nn.conv2d(x, w, [1, 2, 1, 1], "SAME"), IMAGE, FILTER)
if onednn_is_on():  # the plain CPU kernel has no gradient for it
    register_op("conv2d_dilated", lambda x, w: nn.conv2d(x, w, 1, "VALID", dilations=2), IMAGE, FILTER, dtypes=SINGLE)
register_op("conv2d_transpose", lambda x, w: nn.conv2d_transpose(x, w, (1, 4, 4, 1), 2), SMALL, FILTER)
register_op("conv3d", lambda x, w: nn.conv3d(x, w, **ONES_3D), VOLUME, FILTER_3D)
register_op("depthwise_conv2d", lambda x, w: nn.depthwise_conv2d(x, w, **ONES), IMAGE, FILTER)
register_op("dilation2d", lambda x, w: raw.Dilation2D(input=x, filter=w, rates=[1] * 4, **ONES), IMAGE, array((2, 2, 1)))
register_op("bias_add", nn.bias_add, MATRIX, VECTOR, dtypes=COMPLEX)
register_op("bias_add_v1", lambda x, b: raw.BiasAddV1(value=x, bias=b), MATRIX, VECTOR)
register_op("BiasAddGrad", lambda dy: raw.BiasAddGrad(out_backprop=dy), SMALL)
for name, op in (("Conv2D", raw.Conv2DBackpropFilter), ("Depthwise", raw.DepthwiseConv2dNativeBackpropFilter)):
    register_op(
        f"{name}BackpropFilter",
        lambda x, dy, op=op: op(input=x, filter_sizes=(2, 2, 1, 2), out_backprop=dy, **ONES),
        array((1, 3, 3, 1)),
        SMALL,
    )
register_op(
    "DepthwiseBackpropInput", lambda w, dy: nn.depthwise_conv2d_backprop_input((1, 3, 3, 1), w, dy, **ONES), FILTER, SMALL
)
register_op(
    "conv3d_transpose", lambda w, dy: nn.conv3d_transpose(dy, w, (1, 2, 3, 2, 1), **ONES_3D), FILTER_3D, array((1, 2, 2, 1, 1))
)
register_op(
    "Conv3DBackpropFilter",
    lambda x, dy: v1.conv3d_backprop_filter(x, (1, 2, 2, 1, 1), dy, **ONES_3D),
    VOLUME,
    array((1, 2, 2, 1, 1)),
)

POOLS = {
    "avg_pool": (lambda x: nn.avg_pool2d(x, 2, 2, "SAME"), IMAGE, 1),
    "max_pool": (lambda x: nn.max_pool2d(x, 2, 1, "VALID"), POOLED, 2),
    "max_pool_v2": (lambda x: raw.MaxPoolV2(input=x, **WINDOW), POOLED, 1),
    "avg_pool3d": (lambda x: nn.avg_pool3d(x, 2, 1, "VALID"), VOLUME, 1),
    "max_pool3d": (lambda x: nn.max_pool3d(x, 2, 1, "VALID"), VOLUME, 2),
}
for name, (pool, spec, depth) in POOLS.items():
    dtypes = SINGLE if "3d" in name else REAL
    register_op(name, pool, spec, dtypes=dtypes)
    for times in range(1, depth + 1):
        register_op(name + "_grad" * times, gradient_of(pool, times), spec, dtypes=dtypes, examples=6)
register_op("max_pool_with_argmax", lambda x: nn.max_pool_with_argmax(x, 2, 1, "VALID")[0], POOLED)
register_op("fractional_max_pool", lambda x: nn.fractional_max_pool(x, [1, 1.5, 1.5, 1], seed=1)[0], IMAGE)
register_op("fractional_avg_pool", lambda x: nn.fractional_avg_pool(x, [1, 1.5, 1.5, 1], seed=1)[0], IMAGE)
register_op("lrn", lambda x: nn.local_response_normalization(x, 1), array((1, 1, 2, 3)), dtypes=SINGLE)

for version in ("", "V2", "V3"):
    op = getattr(raw, f"FusedBatchNorm{version}")
    register_op(f"FusedBatchNorm{version}", fused(op, True), SMALL, CHANNELS, CHANNELS, dtypes=SINGLE)
    register_op(f"FusedBatchNormGrad{version}", gradient_of(fused(op, True)), SMALL, dtypes=SINGLE)
register_op("fused_batch_norm_inference", fused(raw.FusedBatchNormV3, False), SMALL, CHANNELS, CHANNELS, dtypes=SINGLE)
register_op("fused_batch_norm_batch_mean", lambda x: v1.fused_batch_norm(x, [1.0], [0.0])[1], array((4, 1, 1, 1)), dtypes=SINGLE)
register_op(
    "fused_batch_norm_given_statistics",
    lambda mean, variance: v1.fused_batch_norm(tf.fill([1] * 4, 3.0), [1.0], [0.0], mean, variance, is_training=False)[0],
    array(1),
    array(1, low=0),
    dtypes=SINGLE,
)
register_op("batch_normalization", lambda x, m, v: nn.batch_normalization(x, m, v, m, v, 0.1), MATRIX, VECTOR, POSITIVE)
for name in ("BlockLSTM", "BlockLSTMV2"):
    register_op(name, block_lstm(getattr(raw, name)), array((2, 1, 1)), array((1, 1)), array((2, 4)), array(4), dtypes=SINGLE)
