"""Recovers the definition of a function or class from its source file."""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

Definition = ast.FunctionDef | ast.Lambda | ast.ClassDef


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _nodes(filename: str, namespace: dict[str, Any]) -> Iterator[ast.AST]:
    return ast.walk(_parse("".join(linecache.getlines(filename, namespace))))


def _first_line(node: Any) -> int:
    return int(min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))))


def function_node(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    code = function.__code__
    found = [
        node
        for node in _nodes(code.co_filename, function.__globals__)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and _first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    # Several lambdas can share a line: take the innermost that holds every instruction.
    places = [(line, col) for line, _, col, end in code.co_positions() if line and (col or end)]
    fitting = [
        node
        for node in found
        if not isinstance(node, ast.Lambda)
        or all((node.lineno, node.col_offset) <= p < _end(node) for p in places)
    ]
    return copy.deepcopy(fitting[-1]) if fitting else None


def _end(node: Any) -> tuple[Any, Any]:
    return node.end_lineno, node.end_col_offset


def methods_of(kind: type) -> list[types.FunctionType]:
    """The functions written in a class body, behind their decorators."""
    found = []
    for member in vars(kind).values():
        for name in ("fget", "__func__", "python_function", "__wrapped__"):
            member = getattr(member, name, member)
        if isinstance(member, types.FunctionType):
            found.append(member)
    return found


def class_node(kind: type) -> ast.ClassDef | None:
    module = sys.modules.get(kind.__module__)
    codes = [m.__code__ for m in methods_of(kind) if m.__module__ == kind.__module__]
    filename = codes[0].co_filename if codes else getattr(module, "__file__", "")
    found = [
        node
        for node in _nodes(filename, vars(module) if module else {})
        if isinstance(node, ast.ClassDef)
        and node.name == kind.__name__
        and all(node.lineno <= c.co_firstlineno <= _end(node)[0] for c in codes[:1])
    ]
    return copy.deepcopy(found[-1]) if found else None


def strip_annotations(node: ast.AST) -> None:
    for part in ast.walk(node):
        if isinstance(part, ast.arg):
            part.annotation = None
        elif isinstance(part, ast.FunctionDef):
            part.returns = None


def outer_values(node: Definition, functions: list[types.FunctionType]) -> dict[str, Any]:
    """What the names in a definition refer to, where it is defined outside of it."""
    visible: dict[str, Any] = {}
    for function in functions:
        used = set(_global_names(function.__code__)) if len(functions) == 1 else None
        whole = isinstance(node, ast.ClassDef) or used is None
        visible |= {k: v for k, v in function.__globals__.items() if whole or k in (used or ())}
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        visible |= {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
    if isinstance(node, ast.ClassDef):  # parameters and locals of its methods shadow globals
        local = {name for f in functions for name in f.__code__.co_varnames}
        shared = {
            n for f in functions for n in (*_global_names(f.__code__), *f.__code__.co_freevars)
        }
        names = [name for name in names if name in shared or name not in local]
    return {name: visible[name] for name in names if name in visible}


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def rename(node: ast.AST, names: Mapping[str, str]) -> None:
    """Renames variables throughout. What was a closure cell becomes a global."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            part.id = names.get(part.id, part.id)
        elif isinstance(part, ast.arg):
            part.arg = names.get(part.arg, part.arg)
        elif isinstance(part, ast.Nonlocal | ast.Global):
            if all(name in names for name in part.names):
                part.__class__ = ast.Global
            part.names = [names.get(name, name) for name in part.names]
