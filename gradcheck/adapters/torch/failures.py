"""What PyTorch's exceptions mean. Any other, such as a NameError, reaches the user."""

from __future__ import annotations

import re

import torch

from gradcheck.fatal import Kinds, unless_fatal
from gradcheck.frameworks.protocol import Failure
from gradcheck.memory import NamingMemory

_OUTSIDE_DOMAIN = (RuntimeError, ValueError, ArithmeticError, AssertionError, IndexError)
_CANNOT_RUN = (*_OUTSIDE_DOMAIN, TypeError, LookupError, AttributeError)

# PyTorch raises RuntimeError for all of these, so only its words tell them apart.
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|bad_alloc")
_NO_RULE = re.compile(r"derivative for .* is not implemented|no autograd formula|must implement")
_NO_KERNEL = re.compile(r"not (currently |yet )?(support|implement)|unsupported", re.IGNORECASE)


def _ran_out(error: BaseException) -> bool:
    on_a_cpu = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    return on_a_cpu or isinstance(error, torch.OutOfMemoryError)


NAMING_MEMORY = NamingMemory(_ran_out)


def outside_domain() -> Kinds:
    return unless_fatal(_OUTSIDE_DOMAIN)


def cannot_run() -> Kinds:
    return unless_fatal(_CANNOT_RUN)


def failure_of(error: BaseException) -> Failure:
    found = Failure.NO_RULE if _NO_RULE.search(str(error)) else Failure.OTHER
    compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    if compiler or isinstance(error, NotImplementedError) or _NO_KERNEL.search(str(error)):
        found |= Failure.NO_KERNEL
    return found
