"""The pytest plugin. It imports a framework only once a test module has registered an op."""

from __future__ import annotations

import re
from dataclasses import replace

import pytest

from gradcheck.errors import UsageError, require_count, require_time_limit
from gradcheck.frameworks.loading import require_installed
from gradcheck.plugin.collection import Collection
from gradcheck.plugin.listener import Listener
from gradcheck.plugin.renewal import Rescheduling, Retiring
from gradcheck.plugin.replacing import replace_checkers
from gradcheck.plugin.reporter import Reporter
from gradcheck.plugin.startup import Announcing, Watching
from gradcheck.report.files import require_writable
from gradcheck.settings import Settings, read_settings

_MARKERS = (
    "gradcheck: a case generated from a registered op",
    "gradcheck_known_fault(reason, versions='', fault_class=None): expects a GradientError",
    "gradcheck_slow: a large case, which `gradcheck run` includes only with --slow",
)
EXTRAS = ("second-order", "forward", "float16", "bfloat16", "graph", "xla")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gradcheck").addoption
    add("--gradcheck-report", metavar="DIR", help="write report.json, .html and .md to DIR")
    add("--gradcheck-seed", metavar="N", type=int, help="seed for registered ops")
    add("--gradcheck-examples", metavar="N", type=int, help="examples for each search; 0 for none")
    add("--gradcheck-time-limit", metavar="SECONDS", type=float, help="for each check")
    add("--gradcheck-shard", metavar="I/N", help="run only the I-th of N parts of the tests")
    add(
        "--gradcheck-with",
        action="append",
        default=[],
        choices=EXTRAS,
        help="add a check, dtype or backend to every registered op",
    )
    add(
        "--gradcheck-coverage",
        action="store_true",
        help="list the gradients that you registered and no check ran",
    )
    add(
        "--gradcheck-replace",
        action="store_true",
        help="use gradcheck in the place of the checkers of PyTorch, JAX and TensorFlow",
    )
    add("--gradcheck-command", help="set by the gradcheck command")


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    try:
        settings, shard = _settings(config), parse_shard(config.getoption("gradcheck_shard"))
        if config.getoption("gradcheck_coverage"):
            require_installed("tensorflow", "the coverage of registered gradients")
        controller = not hasattr(config, "workerinput")
        if controller and config.getoption("gradcheck_report"):
            require_writable(config.getoption("gradcheck_report"))
        elif controller and settings.report and not config.getoption("collectonly"):
            require_writable(settings.report)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(Collection(settings, shard), "gradcheck-collection")
    config.pluginmanager.register(Listener(config, settings), "gradcheck-listener")
    if config.getoption("gradcheck_replace"):
        replace_checkers(config)
    if config.getoption("gradcheck_command"):  # which restarts its workers without limit
        for plugin in _keepers_of_workers(config):
            config.pluginmanager.register(plugin)
    if controller:
        config.pluginmanager.register(Reporter(config, settings, shard), "gradcheck-reporter")


def _keepers_of_workers(config: pytest.Config) -> list[object]:
    if (given := getattr(config, "workerinput", None)) is None:
        return [Rescheduling(config), Watching(config)]
    announcing = Announcing(given["gradcheck_note"])
    return [announcing, Retiring()] if given["gradcheck_may_retire"] else [announcing]


def _settings(config: pytest.Config) -> Settings:
    shipped = config.getoption("gradcheck_command") in ("suites", "audit")
    settings = Settings() if shipped else read_settings(config.rootpath)
    given = {key: config.getoption(f"gradcheck_{key}") for key in ("report", "seed", "examples")}
    for key in ("seed", "examples"):
        require_count(key, given[key] or 0, 0)
    given["time_limit"] = require_time_limit(config.getoption("gradcheck_time_limit"))
    extras = config.getoption("gradcheck_with")
    return replace(
        settings,
        **{key: value for key, value in given.items() if value is not None},
        order=max(settings.order, 1 + ("second-order" in extras)),
        modes=("reverse", "forward") if "forward" in extras else settings.modes,
        more_dtypes=tuple(extra for extra in extras if extra.endswith("16")),
        more_backends=tuple(extra for extra in extras if extra in ("graph", "xla")),
    )


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"shard {text!r} will not do: write I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])
