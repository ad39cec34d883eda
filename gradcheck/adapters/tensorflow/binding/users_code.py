"""Opens the user's compiled functions, and tells the user's stops from TensorFlow's own."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from gradcheck.adapters.tensorflow import private
from gradcheck.calls import source_lines
from gradcheck.frameworks.discovery import is_library


def _dispatches(frame: FrameType) -> bool:
    return "handler" in frame.f_code.co_name or frame.f_code.co_name == "wrapper"


def user_stops_gradient() -> bool:
    """Whether the running `stop_gradient` was called by the user, and not by `tf.nn.moments`."""
    frames = list(source_lines.frames())
    calls = [k for k, frame in enumerate(frames) if frame.f_code.co_name == "stop_gradient"]
    callers = (f for f in frames[max(calls, default=0) + 1 :] if not _dispatches(f))
    return not is_library(next((f.f_globals.get("__name__") for f in callers), "__main__"))


def functions_opened() -> AbstractContextManager[None]:
    """Runs the body of each of the user's `tf.function`s eagerly, in this thread."""

    def around(call: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if stays_compiled(function):
            return call(function, *args, **kwargs)
        return function.python_function(*args, **kwargs)

    return private.around_tf_functions(around)


def stays_compiled(function: Any) -> bool:
    """Keras compiles a convolution for which a CPU has no other kernel."""
    body = function.python_function
    inner = "<locals>" in getattr(body, "__qualname__", "")
    is_kernel = inner and not body.__module__.endswith("trainer") and "train" not in body.__name__
    return is_kernel and private.is_jit_compiled(function) and is_library(body.__module__)
