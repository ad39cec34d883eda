"""Runs the determinism check in a new process, with op determinism on."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from gradcheck.calls.call import Call
from gradcheck.errors import UsageError
from gradcheck.frameworks.emitter import UnwritableError
from gradcheck.results.inconclusive import inconclusive
from gradcheck.results.result import Result, amended
from gradcheck.settings import SHARING_A_GPU

_PROGRAM = """\
{definitions}

import pickle
import gradcheck

{repeatable}
fn, args, kwargs = {fn}, {args}, {kwargs}
fn(*args, **kwargs)  # builds layers
restore()
result = gradcheck.check_determinism(fn, args, kwargs=kwargs, wrt={wrt}, **{options!r})
with open({answer!r}, "wb") as file:
    pickle.dump(gradcheck.results.result.amended(result, args=(), kwargs={{}}), file)
"""


def run_with_op_determinism(call: Call, **options: Any) -> Result:
    call.state.restore()
    emitter = call.framework.emitter_class(call.state, prefer_imports=True)
    try:
        fn = emitter.function(call.fn)
        args, kwargs = map(emitter.expression, call.arguments({}))
        wrt = [v.name if v.variable is None else v.variable for v in call.leaves]
        narrowed = emitter.expression(wrt) if call.narrowed else "None"
    except UnwritableError as error:
        raise UsageError(
            f"fresh_process cannot rebuild fn in another process ({error}): "
            "define it at the top level of a module"
        ) from None
    options["framework"] = call.framework.name
    with tempfile.TemporaryDirectory() as folder:
        program, answer = Path(folder, "check.py"), Path(folder, "result.pickle")
        parts = {"fn": fn, "args": args, "kwargs": kwargs, "wrt": narrowed, "options": options}
        text = _PROGRAM.format(
            definitions=emitter.definitions(),
            repeatable=emitter.dialect.repeatable,
            answer=str(answer),
            **parts,
        )
        program.write_text(text, encoding="utf-8")
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        process = subprocess.run(
            [sys.executable, str(program)],
            env={**SHARING_A_GPU, **os.environ, "PYTHONPATH": path, "TF_DETERMINISTIC_OPS": "1"},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if answer.exists():
            result: Result = pickle.loads(answer.read_bytes())
            notes = [note for note in result.notes if "fresh_process" not in note]
            return amended(result, notes=[*notes, "ran in a fresh process, with op determinism on"])
    errors = [line for line in process.stderr.splitlines() if "Error" in line.split(":")[0]]
    why = errors[-1][:300] if errors else f"the process ended with status {process.returncode}"
    return inconclusive("unsupported", f"this cannot run with op determinism on: {why}")
