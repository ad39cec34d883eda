"""Tells the errors that end a check from those by which a framework refuses something.

A check goes on in many places if a framework cannot run a thing, or refuses a value. Two other
errors have the same types, and must not be read so: a mistake in gradcheck's own code, as when a
new release of a framework has renamed a parameter, and a kernel that has crashed a GPU.
"""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Kinds = tuple[type[Exception], ...]

_MISTAKES = (LookupError, AttributeError, NameError, TypeError, AssertionError)
# The functions that these packages define are checked, like a user's.
_SUBJECTS = ("gradcheck.audit.", "gradcheck.fixtures.", "gradcheck.suites.")
# After one of these, every later kernel of the process fails too.
_DEVICE_LOST = re.compile(
    r"device-side assert|illegal (memory access|instruction)|misaligned address"
    r"|unspecified launch failure|CUDA_ERROR_(ASSERT|ILLEGAL_|MISALIGNED_|LAUNCH_FAILED)"
)


def place_of_mistake(error: BaseException) -> str | None:
    """The module and line of gradcheck's own that raised `error` by mistake, if one did.

    A kernel in C has no frame, and JAX and TensorFlow hide theirs, so their errors seem to start
    at our call or our operator. Only a lookup, an unpacking or an `assert` is surely ours.
    """
    if not isinstance(error, _MISTAKES) or (last := error.__traceback__) is None:
        return None
    while last.tb_next is not None:
        last = last.tb_next
    module = str(last.tb_frame.f_globals.get("__name__"))
    if not module.startswith("gradcheck.") or module.startswith(_SUBJECTS):
        return None
    done = (i for i in dis.get_instructions(last.tb_frame.f_code) if i.offset <= last.tb_lasti)
    *_, instruction = (each.opname for each in done)
    if instruction.startswith("RAISE"):
        is_ours = type(error) is AssertionError
    elif instruction.startswith("BINARY"):  # an operator, or an index
        is_ours = isinstance(error, LookupError) or "subscriptable" in str(error)
    else:
        is_ours = instruction.startswith(("LOAD", "STORE", "UNPACK", "GET_ITER"))
    return f"{module}, line {last.tb_lineno}" if is_ours else None


def has_lost_the_device(error: BaseException) -> bool:
    return bool(_DEVICE_LOST.search(str(error)))


def is_fatal(error: BaseException) -> bool:
    return place_of_mistake(error) is not None or has_lost_the_device(error)


def unless_fatal(kinds: Kinds) -> Kinds:
    """For an `except` clause: these types, or none if the error at hand must end the check."""
    error = sys.exception()
    return () if isinstance(error, kinds) and is_fatal(error) else kinds


@contextmanager
def passing_over(kinds: Callable[[], Kinds]) -> Iterator[None]:
    """`contextlib.suppress`, for types that depend on the error at hand."""
    try:
        yield
    except kinds():
        return
