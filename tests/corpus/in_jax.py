import jax
import jax.numpy as jnp
import numpy as np

from dialects import Dialect


class Jax(Dialect):
    name, compiled, namespaces = "jax", "jit", (jnp, jax.nn, jax.lax, jnp.linalg)
    stop, rfft = staticmethod(jax.lax.stop_gradient), staticmethod(jnp.fft.rfft)
    singular_values = staticmethod(jnp.linalg.svdvals)

    def tensor(self, array):
        with jax.enable_x64(array.dtype.itemsize >= 8 or jax.enable_x64.value):
            return jnp.asarray(array)

    def in_type_of(self, array):
        return jax.enable_x64(array.dtype.itemsize >= 8)

    def cast(self, x, dtype):
        return x.astype(dtype)

    def pull(self, fn, x, upstream):
        with jax.enable_x64(x.dtype.itemsize >= 8 or jax.enable_x64.value):
            return jax.vjp(fn, x)[1](upstream)[0]

    def with_backward(self, fn, spoil):
        @jax.custom_vjp
        def planted(x):
            return fn(x)

        def backward(x, dy):
            return (spoil(lambda upstream: self.pull(fn, x, upstream), dy, x),)

        planted.defvjp(lambda x: (fn(x), x), backward)
        return planted

    def sum(self, x, axis=None, keep=False):
        return x.sum(axis, keepdims=keep)

    def mean(self, x, axis=None, keep=False):
        return x.mean(axis, keepdims=keep)

    def max(self, x, axis=None, keep=False):
        return x.max(axis, keepdims=keep)

    def take(self, x, rows):
        return x[np.asarray(rows)]

    def logdet(self, x):
        return jnp.linalg.slogdet(x)[1]

    def convolve(self, x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    def max_pool(self, x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def cross_entropy(self, logits, labels):
        return -jax.nn.log_softmax(logits)[np.arange(len(labels)), np.asarray(labels)]

    def batch_norm(self, x, gain, shift):
        return jax.nn.standardize(x, (0, 1, 2)) * self.like(x, gain) + self.like(x, shift)

    def resize(self, x, size):
        return jax.image.resize(x, (len(x), *size, x.shape[-1]), "bilinear")


def tanh_with_slope_times(factor):
    @jax.custom_jvp
    def squash(x):
        return jnp.tanh(x)

    squash.defjvp(lambda x, dx: (jnp.tanh(x[0]), factor * dx[0] / jnp.cosh(x[0]) ** 2))
    return squash


DIALECT = Jax()
