"""What JAX's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re

import jax

from gradcheck.memory import NamingMemory

OUTSIDE_DOMAIN = (RuntimeError, ValueError, ArithmeticError, AssertionError)
CANNOT_RUN = (*OUTSIDE_DOMAIN, TypeError, LookupError, AttributeError)
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # so it cannot be traced

_NO_RULE = re.compile(
    r"(Differentiation|Transpose) rule .* not implemented|do not support (JVP|transp)"
)
_NO_KERNEL = re.compile(r"does not work for|not (support|implement)|unsupported", re.IGNORECASE)


def _ran_out(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


NAMING_MEMORY = NamingMemory(_ran_out)


def lacks_rule(error: BaseException) -> bool:
    return bool(_NO_RULE.search(str(error)))


def lacks_kernel(error: BaseException) -> bool:
    refused = isinstance(error, (NotImplementedError, *NEEDS_VALUES))
    return refused or bool(_NO_KERNEL.search(str(error)))
