"""Writes Python source that rebuilds a function and its arguments in another process."""

from __future__ import annotations

import ast
import base64
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import keyword
import math
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradcheck.frameworks import nests, source
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.keras.layers import is_keras_variable, layer_classes
from gradcheck.frameworks.keras.private import sublayers
from gradcheck.frameworks.state import State

_COMMON_NAMESPACES = (
    "keras",
    "keras.layers",
    "keras.ops",
    "keras.activations",
    "keras.losses",
    "np",
)
_LITERAL_ENTRIES = 64


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A framework's part of a script. Each derivative is of `function` at `own`, for `seeds`."""

    helpers: str  # defines tensor(array), numbers(tensor) and shift(sources, k, change)
    reverse: str  # the body of a function, which returns a gradient for each of `own`
    forward: str  # the same, with a tangent for each output
    decorators: dict[str, str]  # by backend
    special: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)  # backend, mode
    repeatable: str = ""  # turns deterministic kernels on


class UnwritableError(Exception):
    """A value has no source form."""


class Emitter(ABC):
    """`expression` returns source for a value, and collects the definitions that it needs."""

    aliases: dict[str, str]  # the short names of the framework's packages
    namespaces: tuple[str, ...]  # where its public names are found, the preferred first
    dialect: Dialect

    def __init__(self, state: State, prefer_imports: bool = False, reserved: str = "") -> None:
        self._state, self._prefer_imports = state, prefer_imports
        self._aliases = {"numpy": "np", **self.aliases}
        self._imports = {
            f"import {n}" if a == n else f"import {n} as {a}" for n, a in self._aliases.items()
        }
        self._lines: list[str] = []
        self._restores: list[str] = []
        self._names: dict[int, tuple[str, Any]] = {}  # holding the value keeps its id unique
        self._taken = {*self._aliases.values(), "keras", "restore", "io", "base64", "ml_dtypes"}
        self._taken.update(reserved.split())

    @abstractmethod
    def _own_plain(self, value: Any) -> str | None:
        """Source for a tensor or a type of the framework."""

    @abstractmethod
    def _own_object(self, value: Any, hint: str) -> str | None:
        """The name of a variable, a module or a decorated function of the framework."""

    def source_of_leaf(self, leaf: Leaf) -> str:
        if leaf.variable is None:
            return f"tensor({self.expression(leaf.value)})"
        return self.expression(leaf.variable, "weight")

    def start_of_call(self, leaves: list[Leaf]) -> str:
        """Lines that make the weights hold their `sources`, where they are not those already."""
        return ""

    def source_for(self, given: Any, values: str) -> str:
        """An argument like `given`, whose numbers are the expression `values`."""
        return values

    def _public_name(self, value: Any) -> str | None:
        roots = tuple(
            (a, n) for n, a in {**self._aliases, "keras": "keras"}.items() if sys.modules.get(n)
        )
        return _public_names(roots, (*self.namespaces, *_COMMON_NAMESPACES)).get(id(value))

    def definitions(self) -> str:
        """Imports and definitions, and `restore()`, which sets every variable once it is built."""
        restore = "\n    ".join(["def restore():", *(self._restores or ["pass"])])
        return self.module_text(f"\n{restore}")

    def module_text(self, *more: str) -> str:
        """Imports and definitions alone, which is enough where there is no variable."""
        body = "\n".join([*self._lines, *more])
        imports = self._imports | ({"import keras"} if "keras." in body else set())
        return ("\n".join(sorted(imports)) + "\n\n" + body).rstrip()

    def function(self, fn: Any) -> str:
        return self.expression(fn, "fn")

    def expression(self, value: Any, hint: str = "value") -> str:
        if id(value) in self._names:
            return self._names[id(value)][0]
        if (plain := self._plain(value)) is not None:
            return plain
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if public := self._public_name(value):
            return self._library(public)
        importable = self._importable(value)
        if importable and (self._prefer_imports or is_library(value.__module__)):
            return self._import(value)
        try:
            return self._object(value, hint)
        except UnwritableError:
            if not importable:
                raise
            self._names.pop(id(value), None)
            return self._import(value)

    def _library(self, expression: str) -> str:
        if expression.startswith("keras"):
            self._imports.add("import keras")
        return expression

    def _plain(self, value: Any) -> str | None:
        """Values that need no name."""
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}[{value.name!r}]"
        if isinstance(value, np.generic):
            return self._array(np.asarray(value)) + "[()]"
        if value is None or value is ... or isinstance(value, int | str | bytes | slice | range):
            return repr(value)
        if isinstance(value, float | complex):
            finite = math.isfinite(abs(value))
            return repr(value) if finite else f"{type(value).__name__}({str(value)!r})"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            self._imports.add("import collections")
            kind = f"collections.namedtuple({type(value).__name__!r}, {value._fields!r})"
            return kind + self.expression(tuple(value))
        if isinstance(value, list | tuple | set | frozenset):
            items = ", ".join(map(self.expression, value))
            if isinstance(value, tuple):
                return f"({items},)" if len(value) == 1 else f"({items})"
            return f"[{items}]" if isinstance(value, list) else f"set([{items}])"
        if isinstance(value, Mapping):
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, np.dtype):
            return f"np.dtype({value.name!r})"
        if isinstance(value, Verbatim):
            return value.text
        return self._own_plain(value)

    def _array(self, array: np.ndarray[Any, Any]) -> str:
        if array.dtype.name == "bfloat16":
            self._imports.add("import ml_dtypes")
            return self._array(array.astype(np.float32)) + ".astype(ml_dtypes.bfloat16)"
        if array.dtype.kind not in "biufc":
            return f"np.array({self.expression(array.tolist())}, object)"
        if not array.size:
            return f"np.zeros({array.shape}, {array.dtype.name!r})"
        if array.size <= _LITERAL_ENTRIES:
            return f"np.array({self.expression(array.tolist())}, {array.dtype.name!r})"
        self._imports |= {"import base64", "import io"}
        np.save(buffer := io.BytesIO(), array)
        return f"np.load(io.BytesIO(base64.b64decode({base64.b64encode(buffer.getvalue())!r})))"

    def _module(self, module: types.ModuleType) -> str:
        name = module.__name__.replace("._api.v2", "").replace("keras.api.", "keras.")
        root, dot, rest = name.partition(".")
        if name in self._aliases:
            return self._aliases[name]
        if short := {**self._aliases, "keras": "keras"}.get(root):
            return self._library(short + dot + rest.removeprefix("_tf_keras.keras").lstrip("."))
        if getattr(module, "__spec__", None) is None:
            raise UnwritableError(f"the module {name} cannot be imported")
        self._imports.add(f"import {name}")
        return name

    def _importable(self, value: Any) -> bool:
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        return module != "__main__" and getattr(sys.modules.get(str(module)), name, None) is value

    def _import(self, value: Any) -> str:
        """By name, since TensorFlow deletes the attributes that lead to its inner modules."""
        name = self._name(value, value.__name__)
        alias = "" if name == value.__name__ else f" as {name}"
        self._imports.add(f"from {value.__module__} import {value.__name__}{alias}")
        return name

    def _name(self, value: Any, hint: str) -> str:
        base = hint if hint.isidentifier() and not keyword.iskeyword(hint) else "value"
        candidates = itertools.chain([base], (f"{base}_{k}" for k in itertools.count(2)))
        name = next(each for each in candidates if each not in self._taken)
        self._taken.add(name)
        self._names[id(value)] = (name, value)
        return name

    def _assign(self, value: Any, hint: str, text: str) -> str:
        name = self._name(value, hint)
        self._lines.append(f"{name} = {text}")
        return name

    def _saved(self, variable: Any) -> str:
        variable = nests.unwrap(variable)
        known = id(variable) in self._state.variables
        return self._array(self._state.saved_value(variable) if known else nests.to_numpy(variable))

    def _variable(self, value: Any, hint: str, kind: str) -> str:
        start = self._assign(object(), f"{hint}_start", self._saved(value))
        name = self._assign(value, hint, f"{kind}({start}, dtype={str(nests.dtype_of(value))!r})")
        self._restores.append(f"{name}.assign({start})")
        return name

    def _object(self, value: Any, hint: str) -> str:
        if is_keras_variable(value):
            return self._variable(value, hint, "keras.Variable")
        if isinstance(value, layer_classes()[:1]):
            return self._layer(value, hint)
        if (name := self._own_object(value, hint)) is not None:
            return name
        if isinstance(value, functools.partial):
            self._imports.add("import functools")
            parts = [self.expression(p) for p in (value.func, value.args, value.keywords)]
            return "functools.partial({}, *{}, **{})".format(*parts)
        if isinstance(value, types.MethodType):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if isinstance(value, types.FunctionType):
            return self._define(value, value, "", hint)
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value, hint)

    def _define(self, value: Any, function: Any, decorator: str, hint: str = "fn") -> str:
        if not isinstance(function, types.FunctionType) or (
            decorator and self._public_name(function)
        ):
            return self._assign(value, hint, f"{decorator}({self.expression(function)})")
        node = source.function_node(function)
        if node is None or is_library(function.__globals__.get("__name__")):
            raise UnwritableError(f"the source of {function.__name__} is not available")
        name = self._name(value, getattr(node, "name", hint))
        source.strip_annotations(node)
        if isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list = name, [_node(decorator)] if decorator else []
        arguments, named = node.args, function.__kwdefaults__ or {}
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        self._link(node, [function])
        arguments.defaults = [_node(self.expression(d)) for d in function.__defaults__ or ()]
        arguments.kw_defaults = [
            _node(self.expression(named[a.arg])) if a.arg in named else None
            for a in arguments.kwonlyargs
        ]
        text = ast.unparse(node)
        if isinstance(node, ast.Lambda):
            text = f"{name} = {decorator}({text})" if decorator else f"{name} = {text}"
        self._lines.append(f"\n{text}\n")
        return name

    def _link(self, node: source.Definition, functions: list[types.FunctionType]) -> None:
        """Defines what the node refers to, and points it at those definitions."""
        names = {}
        for name, value in source.outer_values(node, functions).items():
            text = self.expression(value, name)
            if not text.isidentifier() or keyword.iskeyword(text):
                shareable = isinstance(value, list | dict) or nests.is_array(value)
                text = self._assign(value if shareable else object(), name, text)
            names[name] = text
        source.rename(node, names)

    def _class(self, kind: type) -> str:
        node = None if is_library(kind.__module__) else source.class_node(kind)
        if node is None:
            raise UnwritableError(f"the source of {kind.__name__} is not available")
        node.name, node.bases, node.decorator_list = self._name(kind, kind.__name__), [], []
        source.strip_annotations(node)
        self._link(node, [m for m in source.methods_of(kind) if m.__module__ == kind.__module__])
        node.bases = [_node(self.expression(b)) for b in kind.__bases__ if b is not object]
        if dataclasses.is_dataclass(kind):
            self._imports.add("import dataclasses")
            node.decorator_list = [_node("dataclasses.dataclass")]
        self._lines.append(f"\n{ast.unparse(node)}\n")
        return node.name

    def _instance(self, value: Any, hint: str) -> str:
        if is_library(type(value).__module__) or not hasattr(value, "__dict__"):
            raise UnwritableError(f"a {type(value).__name__} cannot be written as source")
        kind = self.expression(type(value))
        name = self._assign(value, hint, f"object.__new__({kind})")
        self._lines.append(f"vars({name}).update({self.expression(self._fields(value, name))})")
        return name

    def _fields(self, instance: Any, name: str) -> dict[str, Any]:
        """The attributes to set, once the instance has been made under this name."""
        return dict(vars(instance))

    def _layer(self, layer: Any, hint: str) -> str:
        keras = sys.modules["keras"]
        kinds = {type(p) for p in sublayers(layer) if not is_library(type(p).__module__)}
        if type(layer) is keras.Sequential:
            text = f"keras.Sequential({self.expression(layer.layers)})"
        elif type(layer) is keras.layers.Lambda:
            text = f"keras.layers.Lambda({self.expression(layer.function)}, dtype={layer.dtype!r})"
        elif type(layer) in kinds and (arguments := _constructor_arguments(layer)) is not None:
            text = f"{self.expression(type(layer))}(**{self.expression(arguments)})"
        else:
            try:
                config = keras.saving.serialize_keras_object(layer)
            except Exception as error:
                raise UnwritableError(f"the layer {layer.name} has no config") from error
            custom = self.expression({kind.__name__: kind for kind in kinds})
            text = (
                f"keras.saving.deserialize_keras_object({self.expression(config)}, {custom}, False)"
            )
        name = self._assign(layer, hint, self._library(text))
        for k, variable in enumerate(layer.variables):
            if id(variable) not in self._names:
                start = self._assign(object(), variable.name, self._saved(variable))
                self._restores.append(f"{name}.variables[{k}].assign({start})")
                self._names[id(variable)] = (f"{name}.variables[{k}]", variable)
                if (own := nests.unwrap(variable)) is not variable:
                    self._names[id(own)] = (f"{name}.variables[{k}].value", own)
        return name


class Verbatim:
    """Stands for source text inside a nest that is being written."""

    def __init__(self, text: str) -> None:
        self.text = text


def _node(text: str) -> ast.expr:
    return ast.parse(text or "None", mode="eval").body


def _constructor_arguments(layer: Any) -> dict[str, Any] | None:
    """Arguments for `__init__`, from attributes of the same names. None if one is missing."""
    arguments = {}
    for name, parameter in list(inspect.signature(type(layer).__init__).parameters.items())[1:]:
        if parameter.kind == parameter.VAR_KEYWORD:
            arguments["dtype"] = layer.dtype_policy.name
        elif hasattr(layer, name) or hasattr(layer, f"_{name}"):
            arguments[name] = getattr(layer, name if hasattr(layer, name) else f"_{name}")
        elif parameter.kind != parameter.VAR_POSITIONAL:
            return None
    return arguments


@functools.cache
def _public_names(
    roots: tuple[tuple[str, str], ...], namespaces: tuple[str, ...]
) -> dict[int, str]:
    names, modules = dict[int, str](), {alias: sys.modules[name] for alias, name in roots}
    for path in reversed(namespaces):
        root, *rest = path.split(".")
        members = vars(functools.reduce(getattr, rest, modules[root])) if root in modules else {}
        names |= {id(v): f"{path}.{k}" for k, v in members.items() if callable(v) and k[0] != "_"}
    return names
