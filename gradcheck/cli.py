"""The `gradcheck` command. Except for `watch`, it leaves the checks to worker processes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import gradcheck
from gradcheck.errors import UsageError
from gradcheck.frameworks.loading import require_installed
from gradcheck.report.analysis import totals
from gradcheck.report.diff import compare_reports
from gradcheck.report.files import read_report, require_writable, write_report
from gradcheck.report.merge import merge_reports
from gradcheck.text import printable

_STATUSES = "Exit status: 0 all pass; 1 a check failed or was inconclusive, or drift; 2 bad input."
_EXTRAS = {
    "--second-order": ["second-order"],
    "--forward": ["forward"],
    "--xla": ["xla"],
    "--half": ["float16", "bfloat16"],
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors read like the command's other ones."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _count(text: str) -> int:
    if not text.isascii() or not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gradcheck", description="Checks gradients.", epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=gradcheck.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=_STATUSES)

    run = command("run", "run tests and registered ops; with no PATH, the shipped suites")
    watch = command("watch", "run a training script unchanged, and judge one of its updates")
    listing = command("list", "list what `run` would run")
    report = command("report", "merge reports, and render them")
    diff = command("diff", "list what changed between two reports")
    audit = command("audit", "check the gradients of the installed TensorFlow")
    scripts = command("scripts", "write a script that shows each fault that the audit knows")
    scripts.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    for sub in (run, listing):
        sub.add_argument("paths", nargs="*", metavar="PATH", help="a file, folder or module")
        sub.add_argument("--slow", action="store_true", help="include the largest shipped cases")
    for sub in (run, listing, audit):
        sub.add_argument("-k", metavar="EXPR", help="only cases whose id matches, as in pytest")
        sub.add_argument("--shard", metavar="I/N", help="only the I-th of N parts")
        for flag, extras in _EXTRAS.items():
            purpose = f"add {' and '.join(extras)} cases to every registered op"
            sub.add_argument(flag, action="append_const", const=extras, dest="extras", help=purpose)
    for sub in (run, audit):
        sub.add_argument("--report", metavar="DIR", help="write report.json, .html and .md here")
        workers = lambda text: os.cpu_count() if text == "auto" else _count(text)  # noqa: E731
        sub.add_argument("-n", metavar="WORKERS", type=workers, help="a number, or 'auto'")
        sub.add_argument("--seed", metavar="N", type=_count, help="seed for inputs and probes")
        sub.add_argument("--examples", metavar="N", type=_count, help="examples for each search")
        sub.add_argument("--time-limit", metavar="SECONDS", type=float, help="for each check")
        sub.add_argument("-q", "--quiet", action="store_true", help="no line for each passing case")
    watch.add_argument("--skip", metavar="N", type=_count, default=1, help="updates to let go by")
    watch.add_argument("--intended", metavar="NAME", action="append", help="may be given again")
    watch.add_argument("--time-limit", metavar="SECONDS", type=float, help="for the judging")
    watch.add_argument("--report", metavar="DIR", help="write report.json, .html and .md here")
    watch.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARG ...]")
    watch.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG ...]")
    run.add_argument("--coverage", action="store_true", help="list your gradients that never ran")
    report.add_argument("reports", nargs="+", metavar="REPORT.json")
    report.add_argument("--out", required=True, metavar="DIR")
    diff.add_argument("old", metavar="OLD.json")
    diff.add_argument("new", metavar="NEW.json")
    diff.add_argument("--fail-on-vanished", action="store_true", help="also if a case is gone")
    for sub in (run, listing, audit):
        sub.epilog = f"Arguments after -- go to pytest. {_STATUSES}"
    return parser


def _parse(arguments: list[str]) -> argparse.Namespace:
    rest: list[str] = []
    if "--" in arguments and arguments[0] in ("run", "list", "audit"):
        at = arguments.index("--")
        arguments, rest = arguments[:at], arguments[at + 1 :]
    options = _parser().parse_args(arguments)
    while rest and hasattr(options, "paths") and not rest[0].startswith("-"):
        options.paths.append(rest.pop(0))
    options.for_pytest = rest
    return options


def _dispatch(options: argparse.Namespace) -> int:
    if options.command == "diff":
        old, new = read_report(options.old), read_report(options.new)
        lines, regressed = compare_reports(old, new, options.fail_on_vanished)
        print("\n".join(lines))
        return int(regressed)
    if options.command == "report":
        merged = merge_reports([read_report(path) for path in options.reports])
        require_writable(options.out)
        write_report(merged, Path(options.out))
        state = "" if merged["complete"] else " (incomplete)"
        print(f"{totals(merged)}{state}\nreport: {Path(options.out, 'report.html')}")
        return 0
    if options.command == "watch":
        from gradcheck.watching import watch_program  # it imports NumPy and all of the core

        return watch_program(options)
    if options.command in ("audit", "scripts") or not options.paths:
        what = " with no PATH" if hasattr(options, "paths") else ""
        require_installed("tensorflow", f"`gradcheck {options.command}`{what}")
    if options.command == "scripts":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        from gradcheck.audit.scripts import write_scripts  # TensorFlow is slow to import

        for line in write_scripts(options.folder):
            print(printable(line), flush=True)
        return 0
    from gradcheck.runner import run_pytest  # pytest is slow to import

    return run_pytest(options)


def main(argv: Sequence[str] | None = None) -> int:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(_parse(list(sys.argv[1:] if argv is None else argv)))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, OSError) as error:
        print(f"gradcheck: error: {printable(str(error))}", file=sys.stderr)
        return 2
