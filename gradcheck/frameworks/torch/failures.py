"""What PyTorch's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re
from types import TracebackType

import torch

from gradcheck.errors import first_line

OUTSIDE_DOMAIN = (RuntimeError, ValueError, ArithmeticError, AssertionError, IndexError)
CANNOT_RUN = (*OUTSIDE_DOMAIN, TypeError, LookupError, AttributeError)

# PyTorch raises RuntimeError for all of these, so only its words tell them apart.
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|bad_alloc")
_NO_RULE = re.compile(r"derivative for .* is not implemented|no autograd formula|must implement")
_NO_KERNEL = re.compile(r"not (currently |yet )?(support|implement)|unsupported", re.IGNORECASE)


class NamingMemory:
    """Raises MemoryError in the place of PyTorch's own errors for that."""

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, RuntimeError) and (
            isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
        ):
            raise MemoryError(first_line(error, 160)) from error


NAMING_MEMORY = NamingMemory()


def lacks_rule(error: BaseException) -> bool:
    return bool(_NO_RULE.search(str(error)))


def lacks_kernel(error: BaseException) -> bool:
    compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    return compiler or isinstance(error, NotImplementedError) or bool(_NO_KERNEL.search(str(error)))
