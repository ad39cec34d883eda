import tensorflow as tf

from dialects import Dialect


class TensorFlow(Dialect):
    name, compiled, namespaces = "tensorflow", "function", (tf, tf.math, tf.nn, tf.linalg)
    tensor, stop = staticmethod(tf.constant), staticmethod(tf.stop_gradient)
    sum, mean, max = map(staticmethod, (tf.reduce_sum, tf.reduce_mean, tf.reduce_max))
    logsumexp, rfft = staticmethod(tf.reduce_logsumexp), staticmethod(tf.signal.rfft)
    take, variance = staticmethod(tf.gather), staticmethod(tf.math.reduce_variance)
    norm = staticmethod(tf.norm)

    def pull(self, fn, x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return tf.convert_to_tensor(tape.gradient(y, x, upstream, unconnected_gradients="zero"))

    def with_backward(self, fn, spoil):
        """`fn` of one tensor, whose gradient is `spoil(pull, dy, x)`. `pull(dy)` is right."""

        @tf.custom_gradient
        def planted(x):
            return fn(x), lambda dy: spoil(
                lambda u: self.pull(fn, x, u), tf.convert_to_tensor(dy), x
            )

        return planted

    def layer_norm(self, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5)

    def singular_values(self, x):
        return tf.linalg.svd(x, compute_uv=False)

    def convolve(self, x, kernel):
        return tf.nn.conv2d(x, kernel, 1, "SAME")

    def max_pool(self, x):
        return tf.nn.max_pool2d(x, 2, 2, "VALID")

    def cross_entropy(self, logits, labels):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    def batch_norm(self, x, gain, shift):
        return tf.compat.v1.nn.fused_batch_norm(x, gain, shift)[0]

    def resize(self, x, size):
        return tf.image.resize(x, size)


DIALECT = TensorFlow()
