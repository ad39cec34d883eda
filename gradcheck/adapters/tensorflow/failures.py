"""What TensorFlow's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re

import tensorflow as tf

from gradcheck.fatal import Kinds, unless_fatal
from gradcheck.frameworks.protocol import Failure

OUT_OF_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)
# Running out of memory says nothing about a point or a gradient, so it is not among these.
_REFUSALS = tuple(k for k in tf.errors.OpError.__subclasses__() if k not in OUT_OF_MEMORY)
# At a point that gradcheck chose: a guard, or a kernel, refuses the value.
_OUTSIDE_DOMAIN = (*_REFUSALS, ValueError, ArithmeticError, AssertionError)
# While tracing or differentiating: the ways in which TensorFlow refuses, or a rule misuses it.
_CANNOT_RUN = (*_OUTSIDE_DOMAIN, TypeError, LookupError, RuntimeError, AttributeError)

# TensorFlow raises InvalidArgumentError for all of these, so only its words tell them apart.
_NO_KERNEL = re.compile(
    r"no OpKernel|not find device|kernel.* (for|registered)|list of allowed values|only supports"
    r"|not (currently |yet )?(support|implement)|unsupported|unimplemented",
    re.IGNORECASE,
)


def outside_domain() -> Kinds:
    return unless_fatal(_OUTSIDE_DOMAIN)


def cannot_run() -> Kinds:
    return unless_fatal(_CANNOT_RUN)


def failure_of(error: BaseException) -> Failure:
    # Python itself raises only the subclasses of LookupError: KeyError and IndexError.
    found = Failure.NO_RULE if type(error) is LookupError else Failure.OTHER
    missing = tf.errors.UnimplementedError | tf.errors.NotFoundError | NotImplementedError
    says_so = isinstance(error, tf.errors.OpError) and _NO_KERNEL.search(error.message)
    if isinstance(error, missing) or says_so:
        found |= Failure.NO_KERNEL
    if "between op input and calculated input gradient" in str(error):  # as a graph is built
        found |= Failure.WRONG_SHAPE
    return found
