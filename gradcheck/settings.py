"""A run's defaults, from `[tool.gradcheck]` in pyproject.toml."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradcheck.errors import (
    UsageError,
    require_choice,
    require_choices,
    require_count,
    require_time_limit,
)

BACKENDS_OF = {
    "tensorflow": ("eager", "function", "graph", "xla"),
    "torch": ("eager", "compile"),
    "jax": ("eager", "jit"),
}
FRAMEWORKS = tuple(BACKENDS_OF)
BACKENDS = tuple(dict.fromkeys(name for names in BACKENDS_OF.values() for name in names))
_COMMON_CONTEXTS = ("reuse", "second_backward", "unused_output", "no_tape", "frozen_inputs")
CONTEXTS_OF = {
    "tensorflow": (
        "dynamic_shapes", *_COMMON_CONTEXTS, "sparse_upstream", "vectorized", "saved_model"
    ),
    "torch": (*_COMMON_CONTEXTS, "strided_inputs", "strided_upstream", "vectorized"),
    "jax": (*_COMMON_CONTEXTS, "vectorized"),
}  # fmt: skip
CONTEXTS = tuple(dict.fromkeys(name for names in CONTEXTS_OF.values() for name in names))
# Those of a registered op. TensorFlow's last two are slow, and meet its own limits.
QUICK_CONTEXTS_OF = CONTEXTS_OF | {"tensorflow": CONTEXTS_OF["tensorflow"][:-2]}
FAULT_CLASSES = {
    "wrong": "a wrong finite number at a smooth point",
    "missing": "None or zero, without a word",
    "raises": "the backward pass raises",
    "precision": "digits are lost",
    "singular": "NaN from an inner op of a smooth function",
    "documented": "the docs say so, or state a precondition that the input breaks",
}
# For the processes that we start: by default, each would claim the whole card.
SHARING_A_GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
MODES = ("reverse", "forward")
DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
NARROW = DTYPES[:2]
_ORDER_NAMES = {1: "gradient", 2: "second_order", 3: "third_order"}


def name_of_dtype(dtype: Any) -> Any:
    """Of any framework's."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)


def order_name(order: int) -> str:
    """The name of the check that goes up to this order."""
    return _ORDER_NAMES.get(order, f"order_{order}")


@dataclass(frozen=True)
class Settings:
    """What a run checks for each op that does not say otherwise."""

    dtypes: tuple[str, ...] = ("float32", "float64")
    backends: tuple[str, ...] = ("eager", "function", "jit")  # each op takes its framework's
    modes: tuple[str, ...] = ("reverse",)
    order: int = 1
    examples: int | None = None  # of each search; by default 24, and the long axes
    seed: int = 0
    report: str | None = None
    time_limit: float | None = None  # of each check
    # From the command line: added to every op, whatever it declares.
    more_dtypes: tuple[str, ...] = ()
    more_backends: tuple[str, ...] = ()


def read_settings(folder: Path) -> Settings:
    """From the nearest pyproject.toml at or above `folder`."""
    path = next(
        (p for f in (folder, *folder.parents) if (p := f / "pyproject.toml").is_file()), None
    )
    if path is None or b"gradcheck" not in (content := path.read_bytes()):
        return Settings()
    try:
        table = tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("gradcheck", {})
        if not isinstance(table, dict):
            raise UsageError("it must be a table")
        return Settings(**{key: _checked(key, value, path) for key, value in table.items()})
    except ValueError as error:
        raise UsageError(f"{path}: [tool.gradcheck]: {error}") from None


def _checked(key: str, value: Any, path: Path) -> Any:
    lists = {"dtypes": DTYPES, "backends": BACKENDS, "modes": MODES}
    require_choice("key", key, (*lists, "order", "examples", "seed", "report", "time_limit"))
    if key in lists:
        return require_choices(key, value, lists[key])
    if key == "report":
        if not isinstance(value, str):
            raise UsageError(f"report={value!r} will not do: give a folder's path")
        return str(path.parent / value)
    if key == "time_limit":
        return require_time_limit(value)
    require_count(key, value, 1 if key == "order" else 0)
    return value
