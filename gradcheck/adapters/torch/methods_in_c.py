"""Lets Python stand between a class method that is written in C and those who call it.

In newer releases of PyTorch, `Function.apply` is such a method, and a name that users have bound to
it leads straight into C. All those bound methods share one `PyMethodDef` of CPython's stable ABI.
For a while, its function is replaced by `PyObject_Call`, which has the same parameters. A call
`Rule.apply(x)` then arrives as `Rule(x)`, at the metaclass.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradcheck.frameworks.moved import MovedError

_VARARGS, _KEYWORDS, _CLASS = 0x1, 0x2, 0x10  # the METH_ flags of CPython
_OBJECT = ctypes.py_object


class _Definition(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("function", ctypes.c_void_p), ("flags", ctypes.c_int)]


class ClassMethodInC:
    """While it is `routed`, every call of the method goes through `run(cls, *args, **kwargs)`."""

    def __init__(self, bound: Any) -> None:
        self._metaclass = type(bound.__self__)
        address = ctypes.c_void_p.from_address(id(bound) + object.__basicsize__).value
        self._definition = _Definition.from_address(address or 0)
        if self._definition.flags != _VARARGS | _KEYWORDS | _CLASS:
            raise MovedError(f"torch.autograd.Function.{bound.__name__} in a known form")
        self._address = self._definition.function
        original = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT, _OBJECT, _OBJECT)(self._address)
        self.run: Callable[..., Any] = lambda cls, /, *args, **kwargs: original(cls, args, kwargs)
        self._users, self._lock = 0, threading.Lock()

    @contextmanager
    def routed(self) -> Iterator[None]:
        """In every thread, for as long as any needs it."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        def call(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not args and not kwargs:  # older code writes `Rule().apply(x)`
                return type.__call__(cls)
            return self.run(cls, *args, **kwargs)

        with self._lock:
            self._users += change
            if self._users:
                self._metaclass.__call__ = call
                calling = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
                self._definition.function = calling.value
            else:
                self._definition.function = self._address
                del self._metaclass.__call__
