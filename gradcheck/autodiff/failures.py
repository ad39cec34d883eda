"""What TensorFlow's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re
import traceback

import tensorflow as tf

from gradcheck.autodiff.discovery import is_library

# At a point that gradcheck chose: a guard, or a kernel, refuses the value.
OUTSIDE_DOMAIN = (tf.errors.OpError, ValueError, ArithmeticError, AssertionError)
# While tracing or differentiating: the ways in which TensorFlow refuses, or a rule misuses it.
CANNOT_RUN = (*OUTSIDE_DOMAIN, TypeError, LookupError, RuntimeError, AttributeError)

# TensorFlow raises InvalidArgumentError for all of these, so only its words tell them apart.
_NO_KERNEL = re.compile(
    r"no OpKernel|not find device|kernel.* (for|registered)|list of allowed values|only supports"
    r"|not (currently |yet )?(support|implement)|unsupported|unimplemented",
    re.IGNORECASE,
)
_SHAPE = re.compile(r"shape|dimension|broadcast|size.incompatible|\brank\b", re.IGNORECASE)
_DTYPE = re.compile(r"dtype(?!=variant)|expected to be a \w+ tensor|has type \w+", re.IGNORECASE)


class UnsupportedError(Exception):
    """TensorFlow has no kernel or rule for what the check needs."""


def lacks_kernel(error: BaseException) -> bool:
    """Whether TensorFlow could not run something, as opposed to running it wrongly."""
    missing = tf.errors.UnimplementedError | tf.errors.NotFoundError | NotImplementedError
    if isinstance(error, missing):
        return True
    return isinstance(error, tf.errors.OpError) and bool(_NO_KERNEL.search(error.message))


def lacks_rule(error: BaseException) -> bool:
    return type(error) is LookupError and "gradient" in str(error).lower()


def refuses_16_bits(error: BaseException) -> bool:
    return bool(re.search("float16|half", str(error)))


def refuses_gradient_shape(error: BaseException) -> bool:
    """A graph checks the shape of each gradient as it is built."""
    return "between op input and calculated input gradient" in str(error)


def passed_user_code(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return not all(is_library(frame.f_globals.get("__name__")) for frame, _ in frames)


def subject_of(text: str) -> str:
    """What an exception is about: "dtype", "shape", or else "error"."""
    return "dtype" if _DTYPE.search(text) else "shape" if _SHAPE.search(text) else "error"
