"""What JAX's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re

import jax

from gradcheck.fatal import Kinds, unless_fatal
from gradcheck.frameworks.protocol import Failure
from gradcheck.memory import NamingMemory

_OUTSIDE_DOMAIN = (RuntimeError, ValueError, ArithmeticError, AssertionError)
_CANNOT_RUN = (*_OUTSIDE_DOMAIN, TypeError, LookupError, AttributeError)
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # so it cannot be traced

_NO_RULE = re.compile(
    r"(Differentiation|Transpose) rule .* not implemented|do not support (JVP|transp)"
)
_NO_KERNEL = re.compile(r"does not work for|not (support|implement)|unsupported", re.IGNORECASE)


def _ran_out(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


NAMING_MEMORY = NamingMemory(_ran_out)


def outside_domain() -> Kinds:
    return unless_fatal(_OUTSIDE_DOMAIN)


def cannot_run() -> Kinds:
    return unless_fatal(_CANNOT_RUN)


def failure_of(error: BaseException) -> Failure:
    found = Failure.NO_RULE if _NO_RULE.search(str(error)) else Failure.OTHER
    refused = isinstance(error, (NotImplementedError, *NEEDS_VALUES))
    if refused or _NO_KERNEL.search(str(error)):
        found |= Failure.NO_KERNEL
    return found
