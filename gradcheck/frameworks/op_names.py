"""Names a function in a report, where a lambda must say which op it is."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from contextlib import suppress
from typing import Any

from gradcheck.frameworks.signatures import name_of
from gradcheck.frameworks.source import function_node, outer_values

_LONGEST = 60


def op_name(fn: Any) -> str:
    """`lambda x: tf.nn.softmax(x, 0)` is "softmax", and `lambda x: x * tf.sin(x)` "x * sin(x)"."""
    if (name := name_of(fn)) != "<lambda>":
        return name
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn)
    # Its file may have changed since the import, or a variable that it captures may be unset.
    with suppress(SyntaxError, ValueError):
        if inspect.isfunction(fn) and isinstance(node := function_node(fn), ast.Lambda):
            return _what_it_calls(fn, node)
    return name


def _what_it_calls(fn: types.FunctionType, node: ast.Lambda) -> str:
    parameters = inspect.signature(fn).parameters.values()
    known = outer_values(node, [fn]) | {p.name: p.default for p in parameters}
    body = node.body
    operations = (ast.Call, ast.BinOp)
    is_one_call = sum(isinstance(part, operations) for part in ast.walk(body)) == 1
    for part in ast.walk(body):
        if isinstance(part, ast.Call):
            part.func = _shortened(part.func, known)
    if is_one_call and isinstance(body, ast.Call):
        body = body.func
    text = ast.unparse(body)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def _shortened(callee: ast.expr, known: dict[str, Any]) -> ast.expr:
    """Without its modules. A variable such as `op` gives way to the name of what it holds."""
    if isinstance(callee, ast.Attribute) and inspect.ismodule(_value_of(callee.value, known)):
        return ast.Name(callee.attr)
    if (value := _value_of(callee, known)) is None or name_of(value) == "<lambda>":
        return callee
    return ast.Name(name_of(value))


def _value_of(node: ast.expr, known: dict[str, Any]) -> Any:
    """What a name or a dotted name refers to. None if that depends on the arguments."""
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, known), node.attr, None)
    value = known.get(node.id) if isinstance(node, ast.Name) else None
    return None if value is inspect.Parameter.empty else value
