"""What JAX's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re
from types import TracebackType

import jax

from gradcheck.errors import first_line

OUTSIDE_DOMAIN = (RuntimeError, ValueError, ArithmeticError, AssertionError)
CANNOT_RUN = (*OUTSIDE_DOMAIN, TypeError, LookupError, AttributeError)
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # so it cannot be traced

_NO_RULE = re.compile(
    r"(Differentiation|Transpose) rule .* not implemented|do not support (JVP|transp)"
)
_NO_KERNEL = re.compile(r"does not work for|not (support|implement)|unsupported", re.IGNORECASE)


class NamingMemory:
    """Raises MemoryError in the place of XLA's own error for that."""

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(first_line(error, 160)) from error


NAMING_MEMORY = NamingMemory()


def lacks_rule(error: BaseException) -> bool:
    return bool(_NO_RULE.search(str(error)))


def lacks_kernel(error: BaseException) -> bool:
    refused = isinstance(error, (NotImplementedError, *NEEDS_VALUES))
    return refused or bool(_NO_KERNEL.search(str(error)))
