"""Drives pytest for `gradcheck run`, `list` and `audit`, and does the talking in its place."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pytest

from gradcheck.errors import UsageError
from gradcheck.report import terminal
from gradcheck.report.entries import status
from gradcheck.settings import SHARING_A_GPU
from gradcheck.text import printable


def run_pytest(options: argparse.Namespace) -> int:
    arguments = _targets(options) + _flags(options) + options.for_pytest
    for name, value in {"TF_CPP_MIN_LOG_LEVEL": "3", **SHARING_A_GPU}.items():
        os.environ.setdefault(name, value)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _silenced() as (out, chatter), tempfile.TemporaryDirectory() as cache:
        progress = _Progress(out, options)
        # With a cache of its own, a run leaves nothing behind and `--last-failed` skips nothing.
        code = pytest.main([f"--override-ini=cache_dir={cache}", *arguments], plugins=[progress])
        chatter.seek(0)
        lines = [line for line in chatter.read().splitlines() if line.strip()]
    if progress.reporter is None and code == pytest.ExitCode.OK:  # such as pytest's --help
        print("\n".join(lines))
        return 2
    if progress.errors:
        raise UsageError(progress.errors[0])
    if code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR) and not progress.done:
        raise UsageError(_complaint(lines))
    if code == pytest.ExitCode.NO_TESTS_COLLECTED and not options.shard:
        raise UsageError(f"no case matches -k {options.k!r}" if options.k else "nothing to run")
    if options.command == "list":
        print("\n".join(map(printable, progress.ids)))
        return 0
    report = progress.reporter.report()
    print("\n".join([*terminal.failure_lines(report), "", *terminal.closing_lines(report)]))
    if progress.reporter.written:
        print(f"report: {printable(str(progress.reporter.folder / 'report.html'))}")
    passed = code in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    return 0 if passed and progress.reporter.finished else 1


def _complaint(lines: list[str]) -> str:
    """The line of pytest's own output that says why it did not start."""
    conftest = next((line for line in lines if "while loading conftest" in line), "")
    told = [line for line in lines if line.startswith(("ERROR: ", "E   ", "INTERNALERROR"))]
    last = (told or lines or ["pytest could not start"])[-1]
    reason = last.rpartition("UsageError: ")[2].removeprefix("ERROR: ").removeprefix("E   ")
    return f"{conftest} {reason}".strip()


def _targets(options: argparse.Namespace) -> list[str]:
    if not getattr(options, "paths", None):
        name = "audit" if options.command == "audit" else "suites"
        folder = _locate(f"gradcheck.{name}")
        isolated = ["-c", os.devnull, f"--rootdir={folder}", f"--confcutdir={folder}"]
        selection = [] if getattr(options, "slow", False) else ["-m", "not gradcheck_slow"]
        return [str(folder), *isolated, *selection, f"--gradcheck-command={name}"]
    paths, files = [], []
    for text in options.paths:
        name, separator, case = text.partition("::")
        paths.append(path := _locate(name))
        if not path.is_dir() and path.suffix != ".py":
            raise UsageError(f"{text}: holds no tests and no registered ops")
        files.append(f"{path}{separator}{case}")
    command = "paths:" + "\n".join(map(str, paths))
    return [*dict.fromkeys(files), f"--gradcheck-command={command}"]


def _locate(text: str) -> Path:
    """The file or folder that a path or a module's name stands for."""
    if os.path.exists(text):
        return Path(os.path.abspath(text))
    if all(part.isidentifier() for part in text.split(".")) and not text.endswith(".py"):
        sys.path.append(os.getcwd())
        try:
            spec = importlib.util.find_spec(text)
        except ModuleNotFoundError:
            spec = None
        except Exception as error:
            raise UsageError(f"{text}: its package fails to import: {error!r}") from None
        finally:
            sys.path.pop()
        if spec is not None and (spec.submodule_search_locations or spec.has_location):
            return Path([*(spec.submodule_search_locations or ()), str(spec.origin)][0])
    raise UsageError(f"{text}: no such file, folder or module")


def _flags(options: argparse.Namespace) -> list[str]:
    flags = ["--color=no"] + (["-k", options.k] if options.k else [])
    flags += [f"--gradcheck-with={extra}" for extras in options.extras or () for extra in extras]
    for name in ("report", "seed", "shard", "examples", "time_limit"):
        if (value := getattr(options, name, None)) is not None:
            flags.append(f"--gradcheck-{name.replace('_', '-')}={value}")
    if options.command == "list":
        return [*flags, "--collect-only"]
    if options.command == "audit" or options.coverage:
        flags.append("--gradcheck-coverage")
    # Always in a worker, so that a kernel that aborts the process costs one test.
    workers = options.n or (1 if getattr(options, "paths", None) else min(os.cpu_count() or 1, 4))
    return [*flags, f"--numprocesses={workers}", "--max-worker-restart=1000", "--maxschedchunk=4"]


@contextlib.contextmanager
def _silenced() -> Iterator[tuple[TextIO, TextIO]]:
    """Sends what pytest, its workers and TensorFlow print to a file. Yields the real output."""
    sys.stdout.flush()
    with contextlib.ExitStack() as stack:
        chatter = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
        out = stack.enter_context(
            open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        )
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(chatter.fileno(), descriptor)
        stack.enter_context(contextlib.redirect_stdout(chatter))
        stack.enter_context(contextlib.redirect_stderr(chatter))
        yield out, chatter


class _Progress:
    def __init__(self, out: TextIO, options: argparse.Namespace) -> None:
        self._out, self._quiet = out, getattr(options, "quiet", False)
        self._colour = out.isatty() and not os.environ.get("NO_COLOR")
        self._started: set[str] = set()
        self.errors: list[str] = []
        self.ids: list[str] = []
        self.reporter: Any = None

    @property
    def done(self) -> int:
        return len(self._started)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.reporter = session.config.pluginmanager.get_plugin("gradcheck-reporter")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(report.longreprtext.strip().splitlines()[-1])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.ids = [item.nodeid for item in session.items]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if ids and not self.ids:
            self.ids = ids
            self._say(" " * len(self._counter()) + terminal.HEADER)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from gradcheck.plugin.reporter import entries_of  # after pytest has loaded the plugin

        if report.when != "setup" or not report.passed:
            self._started.add(report.nodeid)
        entries = entries_of(report)
        if not entries and (report.when == "call" or report.skipped):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            entries = [{"id": report.nodeid, "error": None, "tolerance": None, "reason": reason}]
            entries[0] |= {"verdict": "pass" if report.passed else "inconclusive"}
            entries[0] |= {"test_outcome": report.outcome}
        for entry in entries:
            if not self._quiet or status(entry) in ("fail", "inconclusive"):
                self._say(self._counter() + terminal.row(entry, self._colour))

    def _counter(self) -> str:
        return f"[{self.done:{len(str(len(self.ids)))}}/{len(self.ids)}] "

    def _say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # the report is still worth finishing
            print(line, file=self._out, flush=True)
