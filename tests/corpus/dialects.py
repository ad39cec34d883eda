"""One small set of ops in each framework, so that a labelled case is written once."""

import contextlib
import functools
import importlib

import ml_dtypes
import numpy as np

NAMES = ("tensorflow", "torch", "jax")


class Dialect:
    """A name that is not defined here is looked up in the framework's own `namespaces`."""

    namespaces = ()

    def __getattr__(self, name):
        found = (getattr(space, name) for space in self.namespaces if hasattr(space, name))
        if name.startswith("_") or (op := next(found, None)) is None:
            raise AttributeError(name)
        return op

    def like(self, x, values):
        return self.cast(self.tensor(np.asarray(values, self.widest(x))), x.dtype)

    def in_type_of(self, array):
        """For running a function outside a check."""
        return contextlib.nullcontext()

    def numbers(self, tensor):
        return np.asarray(tensor)

    def widest(self, x):
        return "float64" if "64" in str(x.dtype) else "float32"

    def array(self, values, dtype):
        kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
        return self.tensor(np.asarray(values).astype(kind))

    def layer_norm(self, x):
        centred = x - self.mean(x, -1, True)
        return centred * self.rsqrt(self.mean(centred * centred, -1, True) + 1e-5)

    def norm(self, x):
        return self.sqrt(self.sum(x * x))

    def variance(self, x, axis=None):
        return self.mean((x - self.mean(x, axis, True)) ** 2, axis)

    # Each of these wraps a right function, so that its backward pass makes one mistake.

    def scaled(self, fn, factor):
        return self.with_backward(fn, lambda pull, dy, x: pull(dy) * factor)

    def steeper(self, x, factor):
        return self.scaled(lambda x: x * 1, factor)(x)

    def masked(self, fn, keep):
        return self.with_backward(fn, lambda pull, dy, x: pull(dy) * self.like(x, keep))

    def dropped(self, fn, shape, index):
        keep = np.ones(shape, np.float32)
        keep[index] = 0
        return self.masked(fn, keep)

    def one_wrong_entry(self, fn, row, column, amount):
        """Adds `amount` to one entry of the flattened Jacobian."""

        def spoil(pull, dy, x):
            extra = np.zeros(tuple(x.shape))
            extra.flat[column] = amount
            return pull(dy) + self.like(x, extra) * self.cast(self.reshape(dy, [-1])[row], x.dtype)

        return self.with_backward(fn, spoil)

    def ignoring_upstream(self, fn):
        return self.with_backward(fn, lambda pull, dy, x: pull(self.ones_like(dy)))

    def unsigned_upstream(self, fn):
        return self.with_backward(fn, lambda pull, dy, x: pull(self.abs(dy)))


@functools.cache
def dialect(name):
    return importlib.import_module(f"in_{name}").DIALECT
