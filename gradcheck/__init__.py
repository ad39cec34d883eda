"""Gradient checks for TensorFlow, PyTorch and JAX, whose verdict needs no tolerance to tune.

Names load on first use, so importing this package imports no framework.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradcheck import v1
    from gradcheck.adapters.tensorflow.binding.tape import AbstractGradientTape
    from gradcheck.adapters.tensorflow.running.devices import use_logical_cpus
    from gradcheck.checks.backends import check_backends
    from gradcheck.checks.blame_on_nan import BlameOnNaN
    from gradcheck.checks.contexts import check_contexts
    from gradcheck.checks.determinism import check_determinism
    from gradcheck.checks.gradients import assert_gradients, blame, check
    from gradcheck.checks.jacobian import compute_gradient, max_error
    from gradcheck.checks.precision import check_precision
    from gradcheck.checks.replicas import check_replicas
    from gradcheck.checks.reversible import check_reversible
    from gradcheck.checks.train_step import check_train_step
    from gradcheck.checks.values import check_values
    from gradcheck.checks.watch import watch
    from gradcheck.errors import UsageError
    from gradcheck.registry.declaration import KnownFault, Tolerance, register
    from gradcheck.registry.search import search
    from gradcheck.registry.specs import array, indices, mask
    from gradcheck.results.result import (
        Culprit,
        Finding,
        GradientError,
        InconclusiveError,
        Result,
        Verdict,
    )
    from gradcheck.testcase import TestCase

__version__ = "0.3.0"

_MODULES = {
    "adapters.tensorflow.running.devices": ["use_logical_cpus"],
    "adapters.tensorflow.binding.tape": ["AbstractGradientTape"],
    "checks.backends": ["check_backends"],
    "checks.blame_on_nan": ["BlameOnNaN"],
    "checks.contexts": ["check_contexts"],
    "checks.determinism": ["check_determinism"],
    "checks.gradients": ["assert_gradients", "blame", "check"],
    "checks.jacobian": ["compute_gradient", "max_error"],
    "checks.train_step": ["check_train_step"],
    "checks.precision": ["check_precision"],
    "checks.replicas": ["check_replicas"],
    "checks.reversible": ["check_reversible"],
    "checks.values": ["check_values"],
    "checks.watch": ["watch"],
    "errors": ["UsageError"],
    "registry.declaration": ["KnownFault", "Tolerance", "register"],
    "registry.search": ["search"],
    "registry.specs": ["array", "indices", "mask"],
    "results.result": [
        "Culprit",
        "Finding",
        "GradientError",
        "InconclusiveError",
        "Result",
        "Verdict",
    ],
    "testcase": ["TestCase"],
}

_OF_TENSORFLOW = ("AbstractGradientTape", "BlameOnNaN", "use_logical_cpus")

__all__ = [
    "AbstractGradientTape",
    "BlameOnNaN",
    "Culprit",
    "Finding",
    "GradientError",
    "InconclusiveError",
    "KnownFault",
    "Result",
    "TestCase",
    "Tolerance",
    "UsageError",
    "Verdict",
    "array",
    "assert_gradients",
    "blame",
    "check",
    "check_backends",
    "check_contexts",
    "check_determinism",
    "check_precision",
    "check_replicas",
    "check_reversible",
    "check_train_step",
    "check_values",
    "compute_gradient",
    "indices",
    "mask",
    "max_error",
    "register",
    "search",
    "use_logical_cpus",
    "v1",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name in ("v1", "dropin"):
        return importlib.import_module(f"gradcheck.{name}")
    if name in _OF_TENSORFLOW:
        loading = importlib.import_module("gradcheck.frameworks.loading")
        if not loading.is_installed("tensorflow"):
            # It raises only when it is called, so that `import *` and `help` still work.
            return lambda *_, **__: loading.require_installed("tensorflow", name)
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"gradcheck.{module}"), name)
    raise AttributeError(f"module 'gradcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
