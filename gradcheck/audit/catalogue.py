"""The audit's ops and known faults, outside a pytest run."""

from __future__ import annotations

import importlib
import itertools
import pkgutil

import gradcheck.audit
from gradcheck.registry.cases import Case, cases_of
from gradcheck.registry.declaration import Op
from gradcheck.settings import Settings

_OPTIONS = {
    "First order": Settings(),
    "Second order": Settings(order=2),
    "Forward mode": Settings(modes=("reverse", "forward")),
    "XLA": Settings(more_backends=("xla",)),
    "16 bits": Settings(more_dtypes=("float16", "bfloat16")),
}


def audited_ops() -> list[Op]:
    names = [module.name for module in pkgutil.iter_modules(gradcheck.audit.__path__)]
    modules = [importlib.import_module(f"gradcheck.audit.{name}") for name in names]
    return [op for module in modules for op in vars(module).get("__gradcheck_ops__", {}).values()]


def fault_cases() -> list[tuple[str, Case]]:
    """The case at each fault's own input, under the first heading whose options bring it out."""
    found: dict[tuple[str, int], tuple[str, Case]] = {}
    for (heading, settings), op in itertools.product(_OPTIONS.items(), audited_ops()):
        for case in cases_of(op, settings):
            if case.example is not None:
                found.setdefault((op.name, case.example), (heading, case))
    return list(found.values())
