"""Finds the framework of a name or of an object. None is imported before it is needed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from gradcheck.errors import UsageError, require_choice
from gradcheck.settings import FRAMEWORKS

if TYPE_CHECKING:
    from gradcheck.frameworks.protocol import Framework

_PACKAGES = {name: name for name in FRAMEWORKS} | {"tf_keras": "tensorflow"}
_PACKAGES |= dict.fromkeys(("jaxlib", "flax", "equinox"), "jax")
_REMEMBERED = 1 << 12
loaded: dict[str, Framework] = {}


def is_installed(name: str) -> bool:
    try:
        return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # an import hook refuses it
        return False


def require_installed(name: str, needed_by: str = "") -> None:
    require_choice("framework", name, FRAMEWORKS)
    if not is_installed(name):
        raise _not_installed(name, needed_by)


def _not_installed(name: str, needed_by: str = "") -> UsageError:
    package = name if name == "tensorflow" else f'"gradcheck[{name}]"'
    lack = f"{needed_by} needs {name}, which" if needed_by else name
    return UsageError(f"{lack} is not installed: run pip install {package}")


def usual_framework() -> str:
    """For a call that does not tell. It is TensorFlow, unless that was left out of the install."""
    imported = (name for name in FRAMEWORKS if sys.modules.get(name) is not None)
    candidates = (FRAMEWORKS[0], *imported, *FRAMEWORKS)
    return next(filter(is_installed, candidates), FRAMEWORKS[0])


def load(name: str) -> Framework:
    if not isinstance(name, str) or name not in loaded:
        try:
            require_installed(name)
            adapter = importlib.import_module(f"gradcheck.adapters.{name}.adapter")
        except ModuleNotFoundError as error:
            if error.name not in (name, None):
                raise
            raise _not_installed(name) from None
        loaded[name] = adapter.FRAMEWORK
    return loaded[name]


def part_of_tensorflow(check: str, framework: str, module: str) -> Any:
    """A module for a check that has no meaning elsewhere."""
    if framework != "tensorflow":
        raise UsageError(
            f"{check} is about TensorFlow's own ways of running a function, and has no meaning in "
            f"{framework}: use `check` and `check_backends`"
        )
    require_installed(framework, check)
    return importlib.import_module(f"gradcheck.adapters.tensorflow.running.{module}")


def keras_backend() -> str | None:
    """None unless Keras is imported."""
    keras = sys.modules.get("keras")
    return None if keras is None else str(keras.backend.backend())


def name_for_module(module: Any) -> str | None:
    package = str(module).partition(".")[0]
    return keras_backend() if package == "keras" else _PACKAGES.get(package)


@functools.lru_cache(_REMEMBERED)
def name_for_type(kind: type) -> str | None:
    return next(filter(None, (name_for_module(base.__module__) for base in kind.__mro__)), None)


def owner(value: Any) -> Framework | None:
    """The framework that an object's class, or a base of it, comes from."""
    name = name_for_type(type(value))  # type: ignore[arg-type]
    return load(name) if name in FRAMEWORKS else None


def environment() -> dict[str, Any]:
    """The versions and settings that the results so far depend on."""
    found: dict[str, Any] = {
        name: sys.modules[name].__version__ for name in ("keras", "numpy") if sys.modules.get(name)
    }
    if (backend := keras_backend()) not in (None, "tensorflow"):
        found["keras_backend"] = backend
    for name in reversed(FRAMEWORKS):
        found |= loaded[name].environment() if name in loaded else {}
    return found


def refusals() -> tuple[type[Exception], ...]:
    """How the frameworks in use refuse a value."""
    return tuple(kind for each in loaded.values() for kind in each.kernels.outside_domain())


def failures() -> tuple[type[Exception], ...]:
    """Those, and how they refuse to run or to differentiate."""
    return tuple(kind for each in loaded.values() for kind in each.kernels.cannot_run())
