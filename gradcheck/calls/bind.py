"""The `bind` stage: every check starts by binding the user's function, and runs inside that.

Binding runs the function once. That builds its layers, and shows which variables it reads and
writes. However the check ends, all its state is put back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gradcheck.calls.call import Call
from gradcheck.calls.choice import require_backends
from gradcheck.calls.first_run import discover
from gradcheck.errors import first_line
from gradcheck.frameworks.patching import ONE_AT_A_TIME


@contextmanager
def bind(
    fn: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    own_stream: bool = False,
    state: Sequence[Any] = (),
    runs_optimizers: bool = False,
    framework: str | None = None,
    backends: Sequence[str] = (),
) -> Iterator[Call]:
    """A call whose variables are put back on leaving, also after an exception.

    With `own_stream`, so are the global random streams, and each run starts from the same place.
    """
    __tracebackhide__ = True
    call = Call(fn, args, kwargs, framework)
    call.runs_optimizers = runs_optimizers
    require_backends(call.framework.name, backends)
    with ONE_AT_A_TIME:
        try:
            call.state.add(state)
            if own_stream:
                call.state.hold_streams()
            with call.framework.session(call):
                discover(call, wrt, variables)
                yield call
        except MemoryError:
            raise
        except call.framework.out_of_memory as error:
            raise MemoryError(first_line(error, 160)) from error
        finally:
            call.state.only_variables = False
            call.state.restore()
