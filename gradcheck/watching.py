"""`gradcheck watch`: runs a script or a module as Python would, under `watch`."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType

import gradcheck
from gradcheck.checks.watch import watch
from gradcheck.errors import UsageError
from gradcheck.frameworks.loading import environment
from gradcheck.report.entries import FORMAT, own_environment
from gradcheck.report.files import require_writable, write_report
from gradcheck.results.entry import entry_of
from gradcheck.results.result import Result


def watch_program(options: argparse.Namespace) -> int:
    if not (program := options.module or options.program[options.program[:1] == ["--"] :]):
        raise UsageError("watch needs a SCRIPT, or -m MODULE (see gradcheck watch --help)")
    if not options.module and not os.path.exists(program[0]):
        raise UsageError(f"{program[0]}: no such file")
    folder = options.report and Path(options.report).absolute()  # a script may change directory
    if folder:
        require_writable(folder)

    def show(result: Result, rank: int) -> None:
        if rank == 0:
            print(f"\n{result}", file=sys.__stdout__, flush=True)
            if folder:
                _write_report(result, folder)

    seen = watch(options.skip, options.intended, options.time_limit)
    seen.name, seen.on_result = program[0], show
    try:
        with seen:
            _run_as_main(program, is_module=bool(options.module))
    except SystemExit as exit:
        how = f"status {exit.code}" if isinstance(exit.code, int) else repr(str(exit.code))
        raise UsageError(f"{program[0]} exited with {how}, before an update was judged") from None
    except Exception as error:
        frames = _from_the_program(error.__traceback__)
        if isinstance(error, UsageError):
            raise
        traceback.print_exception(type(error), error, frames)
        raise UsageError(
            f"{program[0]} raised {type(error).__name__}, so it has no verdict"
        ) from None
    return 0 if seen.result else 1


def _from_the_program(frames: TracebackType | None) -> TracebackType | None:
    """Without those of gradcheck and of runpy that it begins with."""
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("gradcheck.", "runpy")
    ):
        frames = frames.tb_next
    return frames


def _run_as_main(program: list[str], is_module: bool) -> None:
    sys.argv = program
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def _write_report(result: Result, folder: Path) -> None:
    report = {
        "format": FORMAT,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": True,
        "seed": result.seed,
        "shards": [],
        "environment": own_environment(gradcheck.__version__) | environment(),
        "results": [entry_of(result, f"watch {result.name}", result.name)],
    }
    write_report(report, folder)
    print(f"report: {folder / 'report.html'}", file=sys.__stdout__, flush=True)
