"""`--gradcheck-replace`: puts our stand-ins in the place of the frameworks' checkers for one run.

Each is replaced once its framework has been imported. To import one earlier would be slow, and
would come before the environment variables that a suite sets for it.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytest
import wrapt

from gradcheck.dropin.namesakes import replaced

# For each module that is waited for: its checkers, each with the module of its stand-in.
_CHECKERS = {
    "torch": {"autograd.gradcheck": "dropin.torch", "autograd.gradgradcheck": "dropin.torch"},
    "jax": {"test_util.check_grads": "dropin.jax"},
    "tensorflow": {
        "test.compute_gradient": "dropin.tensorflow",
        "compat.v1.test.compute_gradient": "v1",
        "compat.v1.test.compute_gradient_error": "v1",
    },
}


def replace_checkers(config: pytest.Config) -> None:
    stack, waiting = ExitStack(), set(_CHECKERS)
    config.add_cleanup(stack.close)
    config.add_cleanup(waiting.clear)  # a hook cannot be taken back

    def on_import(name: str, module: Any) -> None:
        if name not in waiting:
            return
        if name == "jax":
            importlib.import_module("jax.test_util")
        for path, home in _CHECKERS[name].items():
            checker = operator.attrgetter(path)(module)
            stack.enter_context(replaced(checker, _lazily(home, path.rpartition(".")[2])))

    for name in _CHECKERS:
        wrapt.register_post_import_hook(partial(on_import, name), name)


def _lazily(module: str, name: str) -> Callable[..., Any]:
    """The framework may be in the middle of being imported by that very module."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return getattr(importlib.import_module(f"gradcheck.{module}"), name)(*args, **kwargs)

    return stand_in
