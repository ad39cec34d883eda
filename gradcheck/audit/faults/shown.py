"""Scripts for the faults that no one entry of a gradient shows, by the name of an op."""

SCRIPTS = {
    "sparse_segment_sum": """\
import tensorflow as tf

x, none = tf.ones((2, 2), tf.float64), tf.zeros(0, tf.int32)
for attempt in range(1000):
    tf.fill(x.shape, tf.constant(7, tf.float64)) + x  # leaves numbers in freed memory
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sparse.segment_sum(x, none, none)
    if largest := float(abs(tape.gradient(y, x).numpy()).max()):
        break
print("true:", 0.0)
print("observed:", largest)
""",
    "eigvalsh": """\
import numpy as np
import tensorflow as tf

x = np.array([[2, 1j], [-1j, 3]])
print("true:", np.linalg.eigvalsh(x)[1])
print("observed:", tf.function(tf.linalg.eigvalsh, jit_compile=True)(x)[1].numpy().real)
""",
    "strided_slice": """\
import tensorflow as tf


@tf.function(jit_compile=True)
def gradient(x, upstream):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x[::-2, None, 1:]
    return tape.gradient(y, x, upstream)


x = tf.zeros((0, 2), tf.float64)
print("true: a gradient of shape", x.shape)
print("observed: a gradient of shape", gradient(x, tf.zeros((0, 1, 1), tf.float64)).shape)
""",
}
