"""What TensorFlow's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re

import tensorflow as tf

OUT_OF_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)
# Running out of memory says nothing about a point or a gradient, so it is not among these.
_REFUSALS = tuple(k for k in tf.errors.OpError.__subclasses__() if k not in OUT_OF_MEMORY)
# At a point that gradcheck chose: a guard, or a kernel, refuses the value.
OUTSIDE_DOMAIN = (*_REFUSALS, ValueError, ArithmeticError, AssertionError)
# While tracing or differentiating: the ways in which TensorFlow refuses, or a rule misuses it.
CANNOT_RUN = (*OUTSIDE_DOMAIN, TypeError, LookupError, RuntimeError, AttributeError)

# TensorFlow raises InvalidArgumentError for all of these, so only its words tell them apart.
_NO_KERNEL = re.compile(
    r"no OpKernel|not find device|kernel.* (for|registered)|list of allowed values|only supports"
    r"|not (currently |yet )?(support|implement)|unsupported|unimplemented",
    re.IGNORECASE,
)


def lacks_kernel(error: BaseException) -> bool:
    """Whether TensorFlow could not run something, as opposed to running it wrongly."""
    missing = tf.errors.UnimplementedError | tf.errors.NotFoundError | NotImplementedError
    if isinstance(error, missing):
        return True
    return isinstance(error, tf.errors.OpError) and bool(_NO_KERNEL.search(error.message))


def lacks_rule(error: BaseException) -> bool:
    """Python itself raises only the subclasses, KeyError and IndexError."""
    return type(error) is LookupError


def refuses_gradient_shape(error: BaseException) -> bool:
    """A graph checks the shape of each gradient as it is built."""
    return "between op input and calculated input gradient" in str(error)
